import pytest
from hypothesis import given
from hypothesis import strategies as st

from neargpu.errors import BadInput
from neargpu.protocol.addresses import Address, matching, parse_address, split_target
from neargpu.protocol.devices import Device, find_device
from neargpu.protocol.invitation import Invitation, is_invitation, parse_invitation
from neargpu.protocol.pairing import parse_code
from neargpu.sizes import format_size, parse_size
from neargpu.store.pairings import Lender
from neargpu.text import plain_text

GB = 2**30


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[
            (text, 8 * GB)
            for text in ("8G", "8 GB", "8gib", " 8\u00a0GiB ", "8g", "8192M", "８ＧＢ", "'8G'", "8 gbytes")
        ],
        *[(text, 8 * GB) for text in ("50%", "50 %", str(8 * GB), f"{8 * GB} bytes")],
        *[(text, 15 * GB // 2) for text in ("7.5GB", "7,5 GB", "7.500G")],
        (".5G", GB // 2),
        ("16.3G", 16 * GB),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text, 16 * GB) == size


@pytest.mark.parametrize(
    ("text", "says"),
    [
        *[(text, "not a size") for text in ("", "lots", "-1G", "8 X", "1e9", "nan", "8G 2M")],
        *[(text, "too little") for text in ("8", "0G", "0%")],
        *[(text, "more than the device's 16 GB") for text in ("101%", "1T")],
        ("1,024 MB", "could mean 1024 or 1.024"),
    ],
)
def test_bad_sizes_name_the_cause(text, says):
    with pytest.raises(BadInput, match=says):
        parse_size(text, 16 * GB)


def test_sizes_are_written_short():
    assert [format_size(size) for size in (0, 1536, 8 * GB, 100 * GB)] == ["0 bytes", "1.5 KB", "8 GB", "100 GB"]


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("Den-PC", "den-pc", 24816),
        (" den-pc.local.:900 ", "den-pc.local", 900),
        ("10.77.0.4", "10.77.0.4", 24816),
        ("010.077.000.040", "10.77.0.40", 24816),
        ("https://10.77.0.4:24817/", "10.77.0.4", 24817),
        ("10.77.0.4：24817", "10.77.0.4", 24817),
        ("FD00:0::4", "fd00::4", 24816),
        ("[fd00::4]", "fd00::4", 24816),
        ("[fd00::4]:99", "fd00::4", 99),
        ("fe80::1%eth0", "fe80::1%eth0", 24816),
        ("büro", "xn--bro-hoa", 24816),
    ],
)
def test_addresses_as_people_type_them(text, host, port):
    assert parse_address(text) == Address(host, port) == parse_address(str(Address(host, port)))


@pytest.mark.parametrize(
    "text", ["", "10.77.0", "10.77.0.256", "den pc", "den:0", "den:65536", "den:x", "1::2::3", "a@b"]
)
def test_bad_addresses_are_refused(text):
    with pytest.raises(BadInput):
        parse_address(text)


def test_targets_split_at_the_slash():
    texts = ["den", "den/cuda:0", "den / cpu", "[::1]:9/cpu", "https://den:9/", "den/"]
    assert [split_target(text) for text in texts] == [
        ("den", None),
        ("den", "cuda:0"),
        ("den", "cpu"),
        ("[::1]:9", "cpu"),
        ("den:9", None),
        ("den", None),
    ]


def test_a_peer_is_a_name_in_any_case_an_id_or_an_address():
    den = Lender("ab" * 32, "Mira’s Größe", b"", [Address("10.77.0.1")])
    impostors = [Lender("cd" * 32, name, b"", []) for name in (den.id, "10.77.0.1:24816")]
    for text in ("mira's GRÖSSE", den.id, den.id[:8].upper(), "10.77.0.1:24816"):
        assert matching([den, *impostors], text) == [den]
    assert matching([den], "ab") == matching([den], "10.77.0.1:9") == []


def test_a_device_is_found_by_its_usual_spellings():
    cpu = Device(id="cpu", name="CPU", kind="cpu", memory_total=64 * GB)
    small, large = (Device(id=f"cuda:{n}", name="", kind="cuda", memory_total=n + 1, uuid=f"GPU-{n}") for n in (0, 1))
    found = [find_device([cpu, small, large], text) for text in (None, "gpu", "CUDA:0", "0", "GPU-0", "CPU", "cuda:2")]
    assert found == [large, large, small, small, small, cpu, None]


@pytest.mark.parametrize("text", ["012345", "012 345", " 012-345\r\n", "０１２３４５", "0 1 2 3 4 5", "012.345"])
def test_codes_as_people_type_them(text):
    assert parse_code(text) == "012345"


@pytest.mark.parametrize("text", ["", "12345", "1234567", "12345x"])
def test_a_code_has_six_digits(text):
    with pytest.raises(BadInput, match="six digits"):
        parse_code(text)


INVITATION = Invitation(b"f" * 32, b"s" * 16, [Address("10.77.0.1"), Address("fd00::1", 9)])


def test_an_invitation_survives_being_pasted():
    text = str(INVITATION)
    for pasted in (
        text,
        f' "{text}"\r\n',
        text.upper(),
        f"> {text[:50]}\n> {text[50:]}",
        f'neargpu pair "{text}".',
        f"{text[:50]}\n  {text[50:]}",
        f"<{text}>",
        f"\ufeff{text}.",
        f"Here it is: {text}\nsee you at 10",
    ):
        assert is_invitation(pasted) and parse_invitation(pasted) == INVITATION


@given(st.integers(len("neargpu1-"), len(str(INVITATION)) - 2))
def test_a_damaged_invitation_is_noticed(at):
    text = str(INVITATION)
    for damaged in (text[:at], text[:at] + ("a" if text[at] != "a" else "b") + text[at + 1 :]):
        with pytest.raises(BadInput, match="cut short or mistyped"):
            parse_invitation(damaged)


def test_names_lose_what_could_steer_a_terminal():
    assert plain_text("\x1b[2Jden\r\npc\u202e\x9b") == "[2Jden pc"
    assert len(plain_text("長" * 500)) == 63
