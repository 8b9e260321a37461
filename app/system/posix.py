"""Locks, signals and processes on Linux and macOS. windows.py has the same names."""

import contextlib
import fcntl
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    import asyncio

assert sys.platform != "win32"  # so that mypy skips the rest on Windows

APART: dict[str, Any] = {"start_new_session": True}  # Popen's options for `start_apart`


def try_lock(file: IO[bytes]) -> bool:
    """Take a lock that lasts until the file is closed or the process ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def stop_group(process: "subprocess.Popen[bytes] | asyncio.subprocess.Process", gently: bool) -> None:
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
