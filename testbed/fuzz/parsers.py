"""Each parser as a function of raw bytes, with valid samples to start from. Only a NearGPU error may come out."""

import base64
import contextlib
import copy
import datetime
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from hypothesis import strategies as st
from zeroconf import DNSCache, DNSIncoming, DNSOutgoing
from zeroconf import Error as ZeroconfError
from zeroconf.asyncio import AsyncServiceInfo

from neargpu.broker.models.own_server import permitted
from neargpu.discovery import mdns
from neargpu.errors import Error, Failure
from neargpu.protocol import frames, groups, lease, models, pairing, probes, times
from neargpu.protocol.addresses import Address
from neargpu.protocol.codec import encode
from neargpu.protocol.devices import Device, Room, User
from neargpu.protocol.invitation import Invitation, parse_invitation
from neargpu.protocol.limits import MAX_ADDRESSES, MAX_PAYLOAD
from neargpu.protocol.membership import Memberships
from neargpu.protocol.version import VERSIONS
from neargpu.store.identity import load_identity
from neargpu.text import MAX_NAME

_FINGERPRINT = "ab" * 32
_INSTANCE = f"den (abababab).{mdns.SERVICE}"
_DEVICE = Device(id="cpu", name="CPU", kind="cpu", memory_total=2**30)
_DEVICE.room = Room(places=1, free_places=0, memory=1, waiting=1, users=[User("a", "b")], queue=[], closed="why")
_SIGNER = load_identity(Path(__file__).parents[2] / "tests/compatibility/0.1.0/den").signer  # a throwaway
_ADMIN = Memberships(_SIGNER, [])
_GROUP = _ADMIN.create("lab", "den")
_PAIR = lease.Spec("float64", (2,))
_LOAD = models.Load(
    name="a", files=[models.ModelFile(_FINGERPRINT, 9)], context=9, least_context=9, fixed_bytes=1, token_bytes=1
)
_COMMANDS: list[lease.Command] = [
    lease.Upload(1, "arrays", _PAIR, bytes(16)),
    lease.Define(0, "arrays", "add", [[0], [1]], {}, [_PAIR], []),
    lease.Call(0, [1], [2.5], 2),
    lease.Free([1]),
]


def _plain(text: str) -> None:
    assert not any(letter < " " or "\x7f" <= letter <= "\x9f" for letter in text), repr(text)
    text.encode()


def _frames(data: bytes) -> None:
    decoders: dict[int, Callable[[memoryview], object]] = {
        frames.CALLS: lease.decode_commands,
        frames.REQUEST: lease.decode_request,
        frames.REPLY: lease.decode_reply,
        frames.ACK: lambda payload: _plain(lease.decode_ending(payload).reason),
        frames.END: lambda payload: _plain(str(lease.decode_failure(payload).error())),
    }
    reader = frames.FrameReader()
    for start in range(0, len(data), 37):
        piece = data[start : start + 37]
        reader.space()[: len(piece)] = piece
        reader.filled(len(piece))
        while frame := reader.take():
            assert len(frame[4]) <= MAX_PAYLOAD
            with contextlib.suppress(Error):
                decoders.get(frame[0], len)(frame[4])


def _handshake(data: bytes) -> None:
    for shape in (lease.Introduction, lease.Open, lease.Opened):
        for text in (base64.b64encode(data).decode(), data.decode("latin-1")):
            with contextlib.suppress(Error):
                lease.from_header(text, shape)


def _standing(data: bytes) -> None:
    standing = lease.decode_standing(data)
    _plain(standing.device + standing.name + (standing.closed or ""))


def _groups(data: bytes) -> None:
    """Nothing that an outsider can say, or send as an answer, changes a list."""
    admin = Memberships(_SIGNER, [group := copy.deepcopy(_GROUP)])
    with contextlib.suppress(Error):
        admin.take(group, groups.decode_outcome(data).signed or group.signed)
    with contextlib.suppress(Error):
        groups.decode_roster(data)
    with contextlib.suppress(Error):
        match probes.decode_question(data):
            case groups.Swap() as asked:
                admin.answer_swap(asked)
            case groups.Enrol() as asked:
                raise AssertionError(admin.answer_enrol(asked, b""))
            case groups.Join() as asked:
                admin.answer_join(asked, b"", 0)
            case groups.Leave() as asked:
                admin.answer_leave(asked, b"")
    assert admin.groups == [_GROUP]


def _times(data: bytes) -> None:
    with contextlib.suppress(Error):
        assert times.parse_duration(data.decode(errors="replace")) >= 0
    hours = times.parse_hours(data.decode(errors="replace"))
    assert times.parse_hours(times.format_hours(hours)) == hours
    assert times.open_for_s(hours, datetime.datetime(2026, 1, 1)) >= 0


def _models(data: bytes) -> None:
    with contextlib.suppress(Error):
        models.decode_downward(data)
    if isinstance(load := models.decode_upward(data), models.Load):
        assert load.estimate(load.context) >= load.size > 0 and load.key.isalnum()


def _for_an_own_server(data: bytes) -> None:
    assert msgspec.json.decode(msgspec.json.encode(permitted(data, ["lent"], "den")))["model"] == "lent"


def _probes(data: bytes) -> None:
    for decode in (probes.decode_greeting, probes.decode_question):
        with contextlib.suppress(Error):
            decode(data)
    offer = probes.decode_offer(data)
    for text in (*(device.name + device.id for device in offer.devices), *map(str, offer.addresses)):
        _plain(text)
    for room in filter(None, (device.room for device in offer.devices)):
        _plain("".join(each.peer + each.program for each in room.users + room.queue) + (room.closed or ""))


def _pairing(data: bytes) -> None:
    """Messages lie between bytes of 0xC1, which MessagePack never uses as a marker. No person acts."""
    lender = pairing.LenderSide("den", _FINGERPRINT, lambda _: pairing.parse_code("no invitation is open"))
    for side in (lender, pairing.BorrowerSide("laptop", _FINGERPRINT)):
        for payload in data.split(b"\xc1"):
            with contextlib.suppress(Error):
                side.receive(pairing.decode_message(payload))
        assert not side.trusted and side.token is None


def _invitation(data: bytes) -> None:
    with contextlib.suppress(Error):
        parse_invitation(data.decode(errors="replace"))
    # With a right checksum, which chance would never find.
    body = base64.b32encode(data + zlib.crc32(data).to_bytes(4, "big")).decode().rstrip("=")
    invitation = parse_invitation(f"neargpu1-{body}")
    assert parse_invitation(str(invitation)) == invitation
    _plain("".join(map(str, invitation.addresses)))


def _announcement(data: bytes) -> None:
    packet, cache = DNSIncoming(data), DNSCache()
    records = packet.answers() if packet.valid else []
    cache.async_add_records(records)
    for instance in {_INSTANCE, *(record.name for record in records)}:
        with contextlib.suppress(ZeroconfError):
            info = AsyncServiceInfo(mdns.SERVICE, instance)
            info.load_from_cache(msgspec.defstruct("Holder", ["cache"])(cache))
            heard = mdns._announcement(instance, info)
            assert len(heard.addresses) <= MAX_ADDRESSES and len(heard.name) <= MAX_NAME
            _plain(heard.name + heard.id + heard.platform + "".join(map(str, heard.addresses)))


def announcing(node_id: str = _FINGERPRINT[:16], port: int = 24816) -> bytes:
    info, packet = mdns._service_info(node_id, "den", port, ["127.0.0.1"]), DNSOutgoing(0x8400)
    for record in (info.dns_pointer(), info.dns_service(), info.dns_text(), *info.dns_addresses()):
        packet.add_answer_at_time(record, 0)
    return packet.packets()[0]


def _joined(*messages: Any) -> bytes:
    return b"\xc1".join(map(encode, messages))


PARSERS: dict[str, tuple[Callable[[bytes], None], list[bytes]]] = {
    "frames": (
        _frames,
        [
            frames.pack(frames.CALLS, 1, payload=encode(_COMMANDS)) + frames.pack(frames.PING),
            frames.pack(frames.REQUEST, 1, payload=encode(lease.Request(1, _COMMANDS, lease.Fetch(2, "arrays")))),
            frames.pack(frames.REPLY, 1, payload=encode(lease.Reply(1, results=[_PAIR], data=bytes(16)))),
            frames.pack(frames.END, payload=encode(Failure("OperationFailed", "It failed.", "AxisError"))),
            frames.pack(frames.ACK, payload=encode(lease.Ending(5.0, "it is idle", True))),
        ],
    ),
    "handshake": (
        _handshake,
        [
            encode(lease.Open(VERSIONS, ["resume"], "cpu", resume=lease.Resume("a", bytes(32), 0))),
            encode(lease.Opened(1, ["resume"], "a", bytes(32), 0, _DEVICE)),
        ],
    ),
    "probes": (
        _probes,
        [encode(probes.Describe(bytes(32))), encode(probes.Offer([_DEVICE], True, [Address("127.0.0.1")]))],
    ),
    "pairing": (
        _pairing,
        [
            _joined(pairing.Hello(VERSIONS, "a"), pairing.Nonce(bytes(32)), pairing.Confirm(), pairing.Acknowledge()),
            _joined(pairing.Commit(1, "a", bytes(32)), pairing.Reveal(bytes(32)), pairing.Grant("a", bytes(32))),
            _joined(pairing.Hello(VERSIONS, "a", bytes(16)), pairing.Abort(Failure("Busy", "Later."))),
        ],
    ),
    "standing": (_standing, [encode(lease.Standing("cpu", "CPU", 2, bytes(16), "it is paused"))]),
    "groups": (
        _groups,
        [
            encode(_ADMIN.swap(_GROUP, _ADMIN.me)),
            encode(_ADMIN.enrol(_GROUP, _ADMIN.me, bytes(32), b"")),
            encode(_ADMIN.join(_ADMIN.me, bytes(16), "laptop", b"")),
            encode(_ADMIN.farewell(_GROUP, b"")),
            encode(groups.Outcome(_GROUP.signed, bytes(32))),
            _GROUP.signed.roster,
        ],
    ),
    "times": (_times, [b"1h 30 min", b"Mon-Fri 18:00-8.30; weekends", b"6pm to 8am mon, wed"]),
    "models": (_models, [encode(_LOAD), encode(models.Ask(1, "/v1/messages", 9)), encode(models.Wanted([5]))]),
    "own-server": (
        _for_an_own_server,
        [b'{"model": "lent", "tools": [{"type": "function"}], "messages": [{"content": [{"url": "data:,a"}]}]}'],
    ),
    "invitation": (_invitation, [encode(Invitation(bytes(32), bytes(16), [Address("127.0.0.1")], "lab"))]),
    "announcement": (_announcement, [announcing()]),
}


def parse(name: str, data: bytes) -> None:
    with contextlib.suppress(Error):
        PARSERS[name][0](data)


@st.composite
def damaged(draw: st.DrawFn, name: str) -> bytes:
    """A valid sample with a few bytes overwritten, put in or taken out."""
    data = bytearray(draw(st.sampled_from(PARSERS[name][1])))
    for _ in range(draw(st.integers(0, 4))):
        at = draw(st.integers(0, len(data)))
        if draw(st.booleans()):
            data[at : at + 1] = draw(st.binary(min_size=1, max_size=1))
        else:
            data[at : at + draw(st.integers(0, 8))] = draw(st.binary(max_size=8) | st.just(b"\x91" * 5000))
    return bytes(data)
