"""Starting at login and at boot, launchers, the firewall's rules, and consoles that are not UTF-8."""

import io
import json
import os
import plistlib
import re
import shutil
import struct
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from neargpu.api import actions
from neargpu.cli.main import app
from neargpu.cli.output import print_json
from neargpu.errors import SetupError
from neargpu.store.settings import Settings
from neargpu.system import boot, launchers, libraries, login, streams
from testbed.machine import until
from testbed.workers import Rig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it would change the developer's own account")

SYSTEMD_ANALYZE, VALIDATE = shutil.which("systemd-analyze"), shutil.which("desktop-file-validate")
FOLDERS = ["plain", "Zoë 100% $HOME", """O'Brien "x" `y`"""]


def neargpu(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.stdout, result.stderr


def stand_in(home, name, script=""):
    """Put a program on the PATH that only notes how it was called."""
    program = home / "bin" / name
    program.write_text(f'#!/bin/sh\necho {name} "$@" >> {home}/calls\n{script}\n')
    program.chmod(0o755)


def python_in(folder, monkeypatch):
    folder.mkdir()
    (folder / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (folder / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(folder / "python"))


def test_start_at_login_follows_the_command_and_the_desktops_own_switch(home):
    assert json.loads(neargpu("autostart", "--login", "--json")[0]) == {"login": True, "boot": False}
    entry = home / ".config/autostart/neargpu.desktop"
    assert "NEARGPU_INTERFACE=127.0.0.1" in entry.read_text() and "-m neargpu --tray\n" in entry.read_text()
    entry.write_text(entry.read_text() + "Hidden=true\n")
    assert not login.starts_at_login()
    neargpu("autostart", "--no-login", "--no-boot")
    assert not entry.exists()


def test_start_at_boot_needs_systemd_and_says_when_it_cannot_linger(home):
    with pytest.raises(SetupError, match="needs systemd"):
        neargpu("autostart", "--boot")
    stand_in(home, "systemctl", 'test "$2" != is-active')
    stand_in(home, "loginctl", "echo Linger=no")
    advice = neargpu("autostart", "--boot")[1]
    assert "sudo loginctl enable-linger" in advice and "Nothing is shared yet" in advice
    calls = (home / "calls").read_text()
    assert "enable-linger" in calls and "systemctl --user start neargpu.service" in calls
    assert "serve" in (home / ".config/systemd/user/default.target.wants/neargpu.service").read_text()
    stand_in(home, "loginctl", "echo Linger=yes")
    assert neargpu("autostart")[1] == ""
    neargpu("autostart", "--no-boot")
    assert not any(home.glob(".config/**/*.service"))


@pytest.mark.skipif(not (SYSTEMD_ANALYZE and VALIDATE), reason="needs systemd and desktop-file-utils")
@pytest.mark.parametrize("folder", FOLDERS)
def test_the_systems_own_checkers_accept_the_unit_and_the_entries(home, monkeypatch, folder):
    python_in(home / folder, monkeypatch)
    monkeypatch.setenv("NEARGPU_HOME", str(home / folder / "state"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(home))
    (home / boot.UNIT).write_text(boot.unit_text(), "utf-8")
    login.start_at_login(True)
    entries = launchers.add_launcher("1.0")[0], home / ".config/autostart/neargpu.desktop"
    for command in ([SYSTEMD_ANALYZE, "--user", "--man=no", "verify", home / boot.UNIT], [VALIDATE, *entries]):
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0 and "neargpu" not in result.stdout + result.stderr, result


@pytest.fixture
def apple_tools(home):
    """Stand-ins. The bundle's script is the AppleScript as it was given, and its signature is a copy of its keys."""
    keys = plistlib.dumps({"CFBundleExecutable": "applet", "CFBundleIconName": "applet"}).decode()
    applet = 'mkdir -p "$3/Contents/Resources/Scripts"; cd "$3/Contents"; printf %s "$5" > Resources/Scripts/main.scpt'
    stand_in(home, "osacompile", f"PATH={os.defpath}; {applet}; echo '{keys}' > Info.plist")
    stand_in(home, "xattr")
    stand_in(home, "codesign", f'PATH={os.defpath}; cp "$4/Contents/Info.plist" "$4/Contents/signed"')


def test_the_macos_launcher_is_signed_with_the_local_network_keys_and_login_goes_through_it(home, apple_tools):
    from neargpu.discovery.mdns import SERVICE

    old = launchers.bundle_path() / "Contents/MacOS/NearGPU"
    old.parent.mkdir(parents=True)
    old.touch()
    (bundle,) = launchers.write_bundle(launchers.bundle_path(), launchers.neargpu_command(), "1.0")
    keys = plistlib.loads((bundle / "Contents/signed").read_bytes())
    assert keys["NSBonjourServices"] == [SERVICE.removesuffix(".local.")] and keys["NSLocalNetworkUsageDescription"]
    assert keys["CFBundleExecutable"] == "applet" and "CFBundleIconName" not in keys and not old.exists()
    icon = (bundle / "Contents/Resources" / keys["CFBundleIconFile"]).read_bytes()
    assert struct.unpack(">4sI", icon[:8]) == (b"icns", len(icon)) and struct.unpack(">II", icon[32:40]) == (256, 256)
    assert plistlib.loads(login.launch_agent())["ProgramArguments"][-3:] == [str(bundle), "--args", "--tray"]

    stand_in(home, "codesign", "echo no space left >&2; exit 1")
    with pytest.raises(SetupError, match="no space left"):
        launchers.write_bundle(bundle, launchers.neargpu_command(), "2.0")
    assert plistlib.loads((bundle / "Contents/Info.plist").read_bytes()) == keys
    assert [*bundle.parent.iterdir()] == [bundle]


@pytest.mark.parametrize(("opened", "passed_on"), [("applet", []), ("applet --tray", ["--tray"])])
def test_the_macos_applet_starts_neargpu_as_it_was_opened(home, apple_tools, opened, passed_on):
    python = home / FOLDERS[2] / "python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\necho "$@" > {home}/started\n')
    python.chmod(0o755)
    stand_in(home, "ps", f"echo {opened}")
    (bundle,) = launchers.write_bundle(launchers.bundle_path(), [str(python), "-m", "neargpu"], "1.0")
    script = (bundle / "Contents/Resources/Scripts/main.scpt").read_text()
    line = json.loads(re.search(r"on run\s+do shell script (.*)", script)[1])  # whose quoting is JSON's
    subprocess.run(["/bin/sh", "-c", f"{line} wait"], check=True)
    assert (home / "started").read_text().split() == ["-m", "neargpu", *passed_on]


def test_firewall_rules_are_for_the_chosen_port_last_and_are_never_run(home, monkeypatch):
    monkeypatch.setenv("NEARGPU_HOME", str(home))
    Settings(port=24900).save(home)
    for name in ("sudo", "firewall-cmd"):
        stand_in(home, name)
    rules = neargpu("firewall")[0]
    assert "--permanent --add-port=24900/tcp" in rules and "--add-port=5353/udp" in rules
    assert not (home / "calls").exists()


def test_only_the_libraries_that_are_missing_are_named(monkeypatch):
    monkeypatch.setattr(libraries, "QT_LIBRARIES", {"libc.so.6": "libc6", "libabsent.so.1": "libabsent1"})
    assert libraries.lacking_for_qt().endswith("`sudo apt install libabsent1`.")


@pytest.mark.parametrize("encoding", ["cp1252", "cp932", "ascii", "utf-8"])
def test_json_reads_back_the_same_whatever_the_consoles_encoding(monkeypatch, encoding):
    output = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", output)
    print_json({"name": "Büro 東京 🖥"})
    assert json.loads(output.buffer.getvalue()) == {"name": "Büro 東京 🖥"}


def test_under_pythonw_printing_works_and_children_get_a_console_to_hide(tmp_path, monkeypatch):
    (tmp_path / "python.exe").touch()
    for name, value in {"stdout": None, "stderr": None, "executable": str(tmp_path / "pythonw.exe")}.items():
        monkeypatch.setattr(sys, name, value)
    streams.prepare_streams()
    with sys.stdout, sys.stderr:
        assert not sys.stderr.isatty() and sys.executable == str(tmp_path / "python.exe")


def test_a_node_outlives_its_installed_engines_and_takes_up_a_driver_that_loads_late(machine, hollow):
    den = machine("den", start=False)
    card = Rig(den).card
    Settings(worker_python=str(den.home / "engines/gone/bin/python")).save(den.home)
    loaded, card.state.driver = card.state.driver, 0
    (cpu,) = den.start("--port", "0").ask(actions.GetGpus())
    assert "arrays" in cpu.engines
    card.state.driver = loaded
    until(lambda: [each for each in den.ask(actions.GetGpus()) if each.kind == "cuda" and "arrays" in each.engines], 60)
