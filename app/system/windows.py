"""Locks, signals and processes on Windows. posix.py has the same names, and says what each does."""

import ctypes
import msvcrt
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from ctypes import wintypes
from typing import IO, TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    import asyncio

assert sys.platform == "win32"  # so that mypy skips the rest on other systems

APART: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}


def try_lock(file: IO[bytes]) -> bool:
    try:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    except OSError:
        return False
    return True


def stop_group(process: "subprocess.Popen[bytes] | asyncio.subprocess.Process", gently: bool) -> None:
    # Ctrl-C cannot be sent to a process that has no console.
    command = ["taskkill", "/T", "/F", "/PID", str(process.pid)]
    if process.returncode is None:  # until that is known, its handle is open, and the id cannot be another's
        subprocess.run(command, capture_output=True, creationflags=subprocess.CREATE_NO_WINDOW)


def yield_the_foreground() -> None:
    any_process = -1
    ctypes.windll.user32.AllowSetForegroundWindow(any_process)


def name_the_application() -> None:
    ctypes.windll.shell32.SetCurrentProcessExplicitAppUserModelID("NearGPU")


def exec_program(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    end_as(run_in_front(command, env))  # Windows cannot replace a process


def run_in_front(command: Sequence[str], env: Mapping[str, str]) -> int:
    for number in (signal.SIGINT, signal.SIGBREAK):  # they reach the child through the console
        signal.signal(number, lambda *_: None)
    return subprocess.call(command, env=env)


def end_as(code: int) -> NoReturn:
    sys.exit(ctypes.c_int32(code).value)  # a crash's code has its top bit set


def on_termination(loop: "asyncio.AbstractEventLoop", stop: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))


def after_fork(callback: Callable[[], None]) -> None:
    """Do nothing, since Windows does not fork."""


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
    """Do nothing, since Windows has no such limit on sockets."""
