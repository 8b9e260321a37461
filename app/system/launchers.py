"""The entry in the system's list of applications: a desktop file, an application bundle, or a Start menu shortcut."""

import ctypes
import os
import plistlib
import re
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
import uuid
from importlib.resources import files
from pathlib import Path

from ..errors import SetupError

SUMMARY = "Lend and borrow GPUs on a local network"
BUNDLE_ID = "local.neargpu"

_ICON_SIDE = 256  # of resources/icon.png


def neargpu_command(*arguments: str, console: bool = True) -> list[str]:
    """Return what runs this very installation from any folder, whatever the PATH."""
    python = Path(sys.executable)
    if not console and sys.platform == "win32":
        python = python.with_name("pythonw.exe")
    return [str(python), "-P", "-m", "neargpu", *arguments]


def xdg_folder(variable: str, default: str) -> Path:
    chosen = Path(os.environ.get(variable, ""))
    return chosen if chosen.is_absolute() else Path.home() / default


def bundle_path() -> Path:
    return Path.home() / "Applications" / "NearGPU.app"


def _desktop_value(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def _desktop_word(word: str) -> str:
    if not re.fullmatch(r"[\w./=-]+", word):
        word = '"' + re.sub(r'["`$\\]', r"\\\g<0>", word) + '"'
    return _desktop_value(word.replace("%", "%%"))


def desktop_entry(command: list[str]) -> str:
    if "%" in command[0]:  # GLib looks for the program before it has turned %% back
        command = ["env", *command]
    keys = {
        "Type": "Application",
        "Name": "NearGPU",
        "Comment": SUMMARY,
        "Exec": " ".join(map(_desktop_word, command)),
        "Icon": "neargpu",
        "Terminal": "false",
        "Categories": "Network;",
        "Keywords": "GPU;CUDA;PyTorch;CuPy;",
        "StartupWMClass": "NearGPU",
    }
    return "[Desktop Entry]\n" + "".join(f"{key}={value}\n" for key, value in keys.items())


def _write(path: Path, content: bytes, mode: int = 0o644) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode)
    return path


def _resource(name: str) -> bytes:
    return files("neargpu.resources").joinpath(name).read_bytes()


def write_desktop_files(share: Path, command: list[str]) -> list[Path]:
    icons = share / "icons" / "hicolor"
    return [
        _write(share / "applications" / "neargpu.desktop", desktop_entry(command).encode()),
        _write(icons / "scalable" / "apps" / "neargpu.svg", _resource("icon.svg")),
        _write(icons / f"{_ICON_SIDE}x{_ICON_SIDE}" / "apps" / "neargpu.png", _resource("icon.png")),
    ]


def _applescript_text(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _applet(command: list[str]) -> str:
    """Return the bundle's AppleScript. It stays while any of NearGPU runs, since macOS's permissions are its own."""
    start = f'{shlex.join(command)} "$@" >/dev/null 2>&1 &'
    tray = 'case "$(ps -ww -o args= -p $PPID)" in *" --tray") set -- --tray;; esac'  # an applet is told no arguments
    running = shlex.join(["pgrep", "-f", "[-]m neargpu"])
    return f"""\
on run
    do shell script {_applescript_text(f"{tray}; {start}")}
end run

on reopen
    do shell script {_applescript_text(start)}
end reopen

on idle
    try
        do shell script {_applescript_text(running)}
    on error
        quit
    end try
    return 30
end idle
"""


def _apple_tool(*command: str | Path) -> None:
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        said = os.fsdecode(getattr(error, "stderr", b"")).strip() or error
        raise SetupError(f"{command[0]} could not make NearGPU.app ({said}). Run `neargpu` from Terminal.") from None


def write_bundle(bundle: Path, command: list[str], version: str) -> list[Path]:
    """Make the macOS bundle, as a signed applet. One whose program is a script is never offered the local network."""
    information = {
        "CFBundleName": "NearGPU",
        "CFBundleIdentifier": BUNDLE_ID,
        "CFBundleIconFile": "icon.icns",
        "CFBundleShortVersionString": version,
        "CFBundleVersion": version,
        "LSUIElement": True,  # the window has a Dock icon of its own
        "NSBonjourServices": ["_neargpu._tcp"],
        "NSLocalNetworkUsageDescription": "NearGPU finds, lends and borrows GPUs on your local network.",
    }
    png = _resource("icon.png")
    bundle.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=bundle.parent, prefix=".") as scratch:
        draft = Path(scratch, bundle.name)
        _apple_tool("osacompile", "-s", "-o", draft, "-e", _applet(command))
        keys, resources = draft / "Contents" / "Info.plist", draft / "Contents" / "Resources"
        information = plistlib.loads(keys.read_bytes()) | information
        information.pop("CFBundleIconName", None)  # the applet's own icon, which would come first
        _write(keys, plistlib.dumps(information))
        _write(resources / "icon.icns", struct.pack(">4sI4sI", b"icns", len(png) + 16, b"ic08", len(png) + 8) + png)
        _apple_tool("xattr", "-cr", draft)  # or codesign refuses it
        _apple_tool("codesign", "--force", "--sign", "-", draft)
        (resources / "Scripts" / "main.scpt").chmod(0o444)  # an applet saves its state there, and breaks its signature
        shutil.rmtree(bundle, ignore_errors=True)
        draft.rename(bundle)
    return [bundle]


def windows_icon() -> bytes:
    png, header_bytes = _resource("icon.png"), 22
    return struct.pack("<3H4B2H2I", 0, 1, 1, 0, 0, 0, 0, 1, 32, len(png), header_bytes) + png  # a side of 0 is 256


if sys.platform == "win32":

    def _write_shortcut(path: Path, command: list[str], icon: Path) -> None:
        """Write a shortcut with IShellLinkW. The scripting host loses letters outside the system's code page."""

        def guid(number: int) -> bytes:
            return uuid.UUID(f"{number:08x}-0000-0000-c000-000000000046").bytes_le

        def call(interface: ctypes.c_void_p, slot: int, *arguments: object) -> None:
            methods = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
            words = [ctypes.c_void_p] * (1 + len(arguments))  # each takes a pointer, a string or a small number
            ctypes.WINFUNCTYPE(ctypes.HRESULT, *words)(methods[slot])(interface, *arguments)

        shell_link, its_interface, persist_file, in_process = guid(0x21401), guid(0x214F9), guid(0x10B), 1
        query, set_description, set_folder, set_arguments, set_icon, set_path, save = 0, 7, 9, 11, 17, 20, 6
        link, file = ctypes.c_void_p(), ctypes.c_void_p()
        ctypes.oledll.ole32.CoInitialize(None)
        ctypes.oledll.ole32.CoCreateInstance(shell_link, None, in_process, its_interface, ctypes.byref(link))
        call(link, set_path, command[0])
        call(link, set_arguments, subprocess.list2cmdline(command[1:]))
        call(link, set_folder, str(Path.home()))
        call(link, set_description, SUMMARY)
        call(link, set_icon, str(icon), 0)
        call(link, query, persist_file, ctypes.byref(file))
        path.parent.mkdir(parents=True, exist_ok=True)
        call(file, save, str(path), 1)

    def add_launcher(version: str) -> list[Path]:
        shortcut = Path(os.environ["APPDATA"], "Microsoft", "Windows", "Start Menu", "Programs", "NearGPU.lnk")
        icon = _write(Path(sys.prefix, "neargpu.ico"), windows_icon())
        _write_shortcut(shortcut, neargpu_command(console=False), icon)
        return [shortcut]

else:

    def add_launcher(version: str) -> list[Path]:
        """Add the launcher for this user, and return what has to be deleted to take it away."""
        if sys.platform == "darwin":
            return write_bundle(bundle_path(), neargpu_command(), version)
        return write_desktop_files(xdg_folder("XDG_DATA_HOME", ".local/share"), neargpu_command())
