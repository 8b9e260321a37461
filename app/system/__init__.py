"""Everything that differs between Linux, macOS and Windows: locks, signals, processes and socket options."""

import contextlib
import errno
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, TypeVar

if sys.platform == "win32":
    from .windows import APART as APART
    from .windows import after_fork as after_fork
    from .windows import allow_descriptors as allow_descriptors
    from .windows import end_as as end_as
    from .windows import exec_program as exec_program
    from .windows import hold_child as hold_child
    from .windows import name_the_application as name_the_application
    from .windows import on_termination as on_termination
    from .windows import run_in_front as run_in_front
    from .windows import stop_group as stop_group
    from .windows import try_lock as try_lock
    from .windows import yield_the_foreground as yield_the_foreground
else:
    from .posix import APART as APART
    from .posix import after_fork as after_fork
    from .posix import allow_descriptors as allow_descriptors
    from .posix import end_as as end_as
    from .posix import exec_program as exec_program
    from .posix import hold_child as hold_child
    from .posix import name_the_application as name_the_application
    from .posix import on_termination as on_termination
    from .posix import run_in_front as run_in_front
    from .posix import stop_group as stop_group
    from .posix import try_lock as try_lock
    from .posix import yield_the_foreground as yield_the_foreground

T = TypeVar("T")

DEAD_PEER_S = 10
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPALIVE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}
_KEEPALIVE |= {"TCP_USER_TIMEOUT": 1000 * DEAD_PEER_S}
_UNANSWERED = {"win32": 5, "darwin": 0x80}  # TCP_MAXRT and TCP_RXT_CONNDROPTIME, in seconds, which Python does not name
LOCAL_NETWORK_ADVICE = (
    "macOS may be keeping this program off the local network. Allow NearGPU, or the app that you run it from, in "
    "System Settings, Privacy & Security, Local Network. Apple's Terminal needs no permission while it stays open."
)


def notice_dead_peer(connection: socket.socket) -> None:
    """Have the system end a connection about ten seconds after the other machine falls silent.

    The system answers for a program that sits in a debugger, so this tells a paused borrower from a vanished one.
    One that is frozen in mid-download counts as vanished, and has the grace period to come back.
    """
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        with contextlib.suppress(OSError, AttributeError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    if sys.platform in _UNANSWERED:
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, _UNANSWERED[sys.platform], DEAD_PEER_S)


def may_be_denied(error: object) -> bool:
    """Whether a failure to connect is what macOS gives a program that it denies the local network."""
    return sys.platform == "darwin" and isinstance(error, OSError) and error.errno == errno.EHOSTUNREACH


def answers_arp(host: str) -> bool:
    """Whether an IPv4 address has lately answered on the wire, which a machine does even behind its firewall."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if sys.platform == "linux":
            rows = [line.split() for line in Path("/proc/net/arp").read_text().splitlines()]
            return any(row[0] == host and row[2] != "0x0" for row in rows)
        command = ["arp", "-a" if sys.platform == "win32" else "-n", host]
        said = subprocess.run(command, capture_output=True, timeout=3).stdout.decode(errors="replace")
        return bool(re.search(r"([0-9a-f]{1,2}[:-]){5}[0-9a-f]{1,2}", said))
    return False


def has_nvidia_card(pci: Path = Path("/sys/bus/pci/devices")) -> bool:
    """Whether the PCI bus shows an NVIDIA GPU, driver or not. Only Linux says."""
    for slot in pci.glob("*"):
        with contextlib.suppress(OSError):
            if (slot / "vendor").read_text().strip() == "0x10de" and (slot / "class").read_text().startswith("0x03"):
                return True
    return False


def retry_on_windows(operation: Callable[[], T]) -> T:
    """Retry a file operation briefly on Windows, which refuses to replace a file that another process has open."""
    for _ in range(20 if sys.platform == "win32" else 0):
        with contextlib.suppress(PermissionError):
            return operation()
        time.sleep(0.025)
    return operation()


def make_private_folder(path: Path) -> None:
    """Make a folder that only its owner can open, unless it is there.

    In a Windows profile it inherits that. Asking for it would lock the user out of one that was made from an
    administrator's terminal, since the owner is then Administrators.
    """
    profile = os.environ.get("USERPROFILE") if sys.platform == "win32" else None
    path.mkdir(mode=0o777 if profile and path.is_relative_to(profile) else 0o700, parents=True, exist_ok=True)


def as_others_see(folder: Path) -> Path:
    """Return a path that other programs can use. What the Microsoft Store's Python makes in AppData lies elsewhere."""
    return folder.resolve() if sys.platform == "win32" and "WindowsApps" in Path(sys.base_prefix).parts else folder


def open_private(path: Path) -> IO[bytes]:
    """Open a file to append to, which only its owner can read."""
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


def start_apart(
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
    stdin: int = subprocess.DEVNULL,
    output: IO[bytes] | int | None = None,
    folder: Path | None = None,
) -> subprocess.Popen[bytes]:
    """Start a process that Ctrl-C in this terminal does not reach. Both of its streams go to `output`."""
    errors = None if output is None else subprocess.STDOUT
    return subprocess.Popen(command, env=env, stdin=stdin, stdout=output, stderr=errors, cwd=folder, **APART)


def on_end_of_input(callback: Callable[[], object]) -> None:
    """Call back, on another thread, when the parent closes this process's standard input or dies."""
    # A private copy: on Windows, starting a child or loading a library can hang on a handle that is being read.
    descriptor = os.dup(0)
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        while os.read(descriptor, 4096):
            pass
        callback()

    threading.Thread(target=watch, name="neargpu-parent", daemon=True).start()


def has_display() -> bool:
    if sys.platform in ("win32", "darwin"):
        return "SSH_CONNECTION" not in os.environ
    return any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))


def available_memory() -> int | None:
    """Return the bytes of main memory to be had now, where the standard library can tell."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    return None


def signal_name(code: int) -> str | None:
    """Name the signal that ended a process with this exit code."""
    return next((each.name for each in signal.Signals if each == -code), None)


def expanded(path: str | Path) -> Path:
    """Expand a leading ~. Path.expanduser raises for ~nobody, which is more often a slip than a user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def pip_command(*arguments: str) -> str:
    """Return a command to paste that installs into this Python, whose path may have spaces."""
    if sys.platform == "win32":  # PowerShell runs a quoted path only after &
        python = f'& "{sys.executable}"' if " " in sys.executable else sys.executable
        return " ".join([python, "-m pip install", *(f'"{each}"' for each in arguments)])
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def python_in(environment: Path) -> Path | None:
    """Return the interpreter of a virtual or conda environment."""
    places = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
    return next((environment / place for place in places if (environment / place).is_file()), None)
