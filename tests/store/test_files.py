import json
import stat
import sys

import pytest

from neargpu.discovery import interfaces
from neargpu.errors import StoreError
from neargpu.protocol.addresses import Address
from neargpu.store import files
from neargpu.store.choices import Choices
from neargpu.store.identity import load_identity
from neargpu.store.models import Models, StoredEndpoint
from neargpu.store.pairings import Lender, Pairings
from neargpu.store.settings import Settings
from neargpu.store.window import Remembered

CLEAN = '{\n  "version": 1,\n  "name": "Büro // 2",\n  "port": 9000\n}\n'


@pytest.mark.parametrize(
    "content",
    [
        *[CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")],
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("9000", "9000,").encode(),
        CLEAN.replace("9000", '" 9000 "').encode(),
        CLEAN.replace("9000", "9000 // moved\n /* for now */").encode(),
        CLEAN.replace('"port"', '"Port "').encode(),
        CLEAN.replace('"version": 1,', '"worker_python": "",').encode(),
        CLEAN.replace("  ", "\u00a0\u00a0").encode(),
        CLEAN.replace('"name"', "“name”").encode(),
    ],
)
def test_settings_as_editors_save_them(tmp_path, content):
    (tmp_path / "settings.json").write_bytes(content)
    assert Settings.load(tmp_path) == Settings(name="Büro // 2", port=9000)


def test_the_cache_size_may_be_written_as_people_write_sizes(tmp_path):
    sizes = {'"2,5 gb"': 5 * 2**29, "1073741824": 2**30, '"OFF"': 0, "0": 0, '"0 GB"': 0, "false": 0, '""': 64 * 2**30}
    for text, size in sizes.items():
        (tmp_path / "settings.json").write_text(f'{{"cache_size": {text}}}')
        assert Settings.load(tmp_path).cache_size == size
    for text in ("16", '"50%"', "-1", '"lots"'):
        (tmp_path / "settings.json").write_text(f'{{"cache_size": {text}}}')
        with pytest.raises(StoreError, match=r"settings\.json is damaged.*cache\. Write it like 16G, or off\. Mend"):
            Settings.load(tmp_path)


@pytest.mark.parametrize("written", ['["eth0", "Wi-Fi 2"]', '[" eth0", "Wi-Fi 2",]', '"eth0, Wi-Fi 2"'])
def test_interfaces_may_be_a_list_or_a_line(tmp_path, written):
    (tmp_path / "settings.json").write_text(f'{{"Interfaces": {written}}}')
    assert Settings.load(tmp_path).interfaces == ["eth0", "Wi-Fi 2"]


def test_an_interface_is_found_however_its_name_was_typed(monkeypatch):
    monkeypatch.delenv("NEARGPU_INTERFACE")
    monkeypatch.setattr(interfaces, "interfaces", lambda: {"127.0.0.2": "Wi-Fi 2", "127.0.0.3": "eth0"})
    assert interfaces.Network(["wi-fi\u00a02"]).addresses() == ["127.0.0.2"]


@pytest.mark.parametrize("written", [r"C:\new\env", r"C:\\new\\env", r"C:\\new\\env\u0000"])
def test_a_windows_path_may_be_pasted_as_it_is(tmp_path, written):
    (tmp_path / "settings.json").write_text(f'{{"worker_python": "{written}"}}')
    assert Settings.load(tmp_path).worker_python == r"C:\new\env"


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (CLEAN[:30], "line 3"),
        (CLEAN.replace("9000", "70000"), r"<= 65535.*port"),
        (CLEAN.replace("port", "prot"), "unknown field `prot`"),
        (CLEAN.replace("name", "port"), "given twice"),
        ("[]", "Expected `object`"),
    ],
)
def test_damaged_settings_name_the_file_the_fault_and_the_way_out(tmp_path, content, says):
    (tmp_path / "settings.json").write_text(content, "utf-8")
    with pytest.raises(StoreError, match=rf"settings\.json is damaged: .*{says}.*delete it"), Settings.edit(tmp_path):
        pass
    assert (tmp_path / "settings.json").read_text("utf-8") == content


@pytest.mark.parametrize("kind", [Settings, Pairings, Choices, Remembered, Models, StoredEndpoint])
def test_each_file_has_a_version_and_a_newer_one_is_left_alone(tmp_path, kind):
    kind().save(tmp_path)
    assert json.loads((tmp_path / kind.FILE).read_text())["version"] == (2 if kind is Settings else 1)
    (tmp_path / kind.FILE).write_text(json.dumps({"version": kind.VERSION + 1, "future": True}))
    with pytest.raises(StoreError, match="newer NearGPU"):
        kind.load(tmp_path)


def test_an_older_file_is_written_back_with_the_version_of_its_writer(tmp_path, monkeypatch):
    Choices().save(tmp_path)
    with monkeypatch.context() as later_release:
        later_release.setattr(Choices, "VERSION", Choices.VERSION + 1)
        Choices.load(tmp_path).save(tmp_path)
    with pytest.raises(StoreError, match="newer NearGPU"):
        Choices.load(tmp_path)


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    Pairings(lenders=[Lender("ab" * 32, "den", b"token", [Address("den")])]).save(tmp_path)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files.os, "fsync", full_disk)
    with pytest.raises(StoreError, match="No space left"), Pairings.edit(tmp_path) as pairings:
        pairings.lenders.clear()
    assert Pairings.load(tmp_path).lenders[0].token == b"token"
    assert [path.name for path in tmp_path.iterdir()] == ["pairings.json"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no mode bits")
def test_only_the_owner_can_read_the_home(tmp_path):
    home = tmp_path / "home"
    load_identity(home)
    Pairings().save(home)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (home, *home.iterdir())] == [0o700, 0o600, 0o600]


def test_an_identity_is_kept_and_a_damaged_one_is_never_replaced(tmp_path):
    assert load_identity(tmp_path).fingerprint == load_identity(tmp_path).fingerprint
    path = tmp_path / "identity.pem"
    path.write_bytes(damaged := path.read_bytes()[:200])
    with pytest.raises(StoreError, match=r"identity\.pem is damaged"):
        load_identity(tmp_path)
    assert path.read_bytes() == damaged
