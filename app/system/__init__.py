"""Everything that differs between Linux, macOS and Windows: locks, signals, processes and socket options."""

import contextlib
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
from typing import IO, TYPE_CHECKING, NoReturn, TypeVar

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

DEAD_PEER_S = 10
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPALIVE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}
_KEEPALIVE |= {"TCP_USER_TIMEOUT": 1000 * DEAD_PEER_S}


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


def open_private(path: Path) -> IO[bytes]:
    """Open a file to append to, which only its owner can read."""
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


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


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    def try_lock(file: IO[bytes]) -> bool:
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except OSError:
            return False
        return True

    def start_apart(
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        stdin: int = subprocess.DEVNULL,
        output: IO[bytes] | int | None = None,
        folder: Path | None = None,
    ) -> subprocess.Popen[bytes]:
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        errors = None if output is None else subprocess.STDOUT
        return subprocess.Popen(
            command, env=env, stdin=stdin, stdout=output, stderr=errors, cwd=folder, creationflags=flags
        )

    def stop_group(process: subprocess.Popen[bytes], gently: bool) -> None:
        # Ctrl-C cannot be sent to a process that has no console.
        command = ["taskkill", "/T", "/F", "/PID", str(process.pid)]
        if process.poll() is None:
            subprocess.run(command, capture_output=True, creationflags=subprocess.CREATE_NO_WINDOW)

    def yield_the_foreground() -> None:
        any_process = -1
        ctypes.windll.user32.AllowSetForegroundWindow(any_process)

    def name_the_application() -> None:
        ctypes.windll.shell32.SetCurrentProcessExplicitAppUserModelID("NearGPU")

    def exec_program(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
        # Windows cannot replace a process. Ctrl-C reaches the child through the console.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command, env=env))

    def on_termination(loop: "asyncio.AbstractEventLoop", stop: Callable[[], object]) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))

    def after_fork(callback: Callable[[], None]) -> None:
        """Windows does not fork."""

    class _JobLimits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION. Only the flags are set."""

        _fields_ = (
            ("times", ctypes.c_int64 * 2),
            ("flags", wintypes.DWORD),
            ("working_set", ctypes.c_size_t * 2),
            ("processes", wintypes.DWORD),
            ("affinity", ctypes.c_size_t),
            ("classes", wintypes.DWORD * 2),
            ("io_counters", ctypes.c_uint64 * 6),
            ("memory", ctypes.c_size_t * 4),
        )

    def hold_child(pid: int) -> Callable[[], object]:
        # A Job Object ends its processes when its last handle closes, which the system does if this process dies.
        kill_on_close, extended_limits, set_quota_and_terminate = 0x2000, 9, 0x0101
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = wintypes.HANDLE
        job = wintypes.HANDLE(kernel.CreateJobObjectW(None, None))
        process = wintypes.HANDLE(kernel.OpenProcess(set_quota_and_terminate, False, pid))
        limits = _JobLimits(flags=kill_on_close)
        held = kernel.SetInformationJobObject(
            job, extended_limits, ctypes.byref(limits), ctypes.sizeof(limits)
        ) and kernel.AssignProcessToJobObject(job, process)
        error = ctypes.get_last_error()
        kernel.CloseHandle(process)
        if not held:
            kernel.CloseHandle(job)
            raise ctypes.WinError(error)
        return lambda: kernel.CloseHandle(job)

    def allow_descriptors(count: int) -> None:
        """Windows has no such limit on sockets."""

else:
    import fcntl
    import resource

    def try_lock(file: IO[bytes]) -> bool:
        """Take a lock that lasts until the file is closed or the process ends."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def start_apart(
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        stdin: int = subprocess.DEVNULL,
        output: IO[bytes] | int | None = None,
        folder: Path | None = None,
    ) -> subprocess.Popen[bytes]:
        """Start a process that Ctrl-C in this terminal does not reach. Both of its streams go to `output`."""
        errors = None if output is None else subprocess.STDOUT
        return subprocess.Popen(
            command, env=env, stdin=stdin, stdout=output, stderr=errors, cwd=folder, start_new_session=True
        )

    def stop_group(process: subprocess.Popen[bytes], gently: bool) -> None:
        """Interrupt, as Ctrl-C does, or kill a process from `start_apart` and all that it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGINT if gently else signal.SIGKILL)

    def yield_the_foreground() -> None:
        """Let another process raise its window. Only Windows asks for that."""

    def name_the_application() -> None:
        """Keep the window from being shown as Python's, with its icon. Only Windows' taskbar has to be told."""

    def exec_program(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
        """Run a program in place of this one, so that its streams, signals and exit code are its own."""
        os.execve(command[0], list(command), env)

    def on_termination(loop: "asyncio.AbstractEventLoop", stop: Callable[[], object]) -> None:
        """Call `stop` on Ctrl-C, on a request to end, and when the terminal closes (unless under nohup)."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, stop)

    def after_fork(callback: Callable[[], None]) -> None:
        os.register_at_fork(after_in_child=callback)

    def hold_child(pid: int) -> Callable[[], object]:
        """Tie a child to this process, and return what lets go. Here the child does the work: `die_with_parent`."""
        return lambda: None

    def allow_descriptors(count: int) -> None:
        """Raise this process's limit on open files, which starts as low as 256."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
