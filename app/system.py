"""Everything that differs between Linux, macOS and Windows: locks, signals, processes and socket options."""

import contextlib
import os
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

_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPALIVE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 10_000}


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


def firewall_command(platform: str, port: int) -> str:
    """Return the command that lets neighbours reach a lender that runs `platform`."""
    if platform == "win32":
        return f"netsh advfirewall firewall add rule name=NearGPU dir=in action=allow protocol=TCP localport={port}"
    if platform == "darwin":
        return "sudo /usr/libexec/ApplicationFirewall/socketfilterfw --unblockapp PATH-OF-PYTHON"
    return f"sudo ufw allow {port}/tcp || sudo firewall-cmd --add-port={port}/tcp"


def patiently(operation: Callable[[], T]) -> T:
    """Retry a file operation briefly on Windows, which refuses to replace a file that another process has open."""
    for _ in range(20 if sys.platform == "win32" else 0):
        with contextlib.suppress(PermissionError):
            return operation()
        time.sleep(0.025)
    return operation()


def has_display() -> bool:
    if sys.platform in ("win32", "darwin"):
        return "SSH_CONNECTION" not in os.environ
    return any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))


def available_memory() -> int | None:
    """Return the bytes of main memory to be had now, where the standard library can tell."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    return None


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
        output: IO[bytes] | None = None,
    ) -> subprocess.Popen[bytes]:
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        return subprocess.Popen(command, env=env, stdin=stdin, stdout=output, stderr=output, creationflags=flags)

    def become(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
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

    def die_with_parent() -> None:
        """The parent's Job Object sees to it."""

else:
    import fcntl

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
        output: IO[bytes] | None = None,
    ) -> subprocess.Popen[bytes]:
        """Start a process that Ctrl-C in this terminal does not reach."""
        return subprocess.Popen(command, env=env, stdin=stdin, stdout=output, stderr=output, start_new_session=True)

    def become(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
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

    def die_with_parent() -> None:
        """Exit, even in mid-call, when the parent's end of standard input closes."""

        def watch() -> None:
            while os.read(0, 4096):
                pass
            os._exit(1)

        threading.Thread(target=watch, name="neargpu-parent", daemon=True).start()
