"""Locks, signals and processes on Linux and macOS. windows.py has the same names."""

import contextlib
import ctypes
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

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_SET_PARENT_DEATH_SIGNAL = 1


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
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a shell would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], list(command), env)


def run_in_front(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Run a command with this process's streams and signals, and return its exit code. Signals stay held back."""
    watched = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # or macOS would drop it
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if sys.platform == "linux":  # SIGKILL cannot be passed on
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)

    process = subprocess.Popen(command, env=env, close_fds=False, preexec_fn=prepare)
    while process.poll() is None:
        if sys.platform == "darwin":  # which does not say who sent it
            number, typed = int(signal.sigwait(watched)), os.isatty(0)
        else:
            received = signal.sigwaitinfo(watched)
            number, typed = received.si_signo, received.si_code > 0
        # The terminal sends its keys to the command too.
        if number in _PASSED_ON and not (typed and number in (signal.SIGINT, signal.SIGQUIT)):
            process.send_signal(number)
    return process.returncode


def end_as(code: int) -> NoReturn:
    """End as a command did: with its exit code, or by its signal."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    sys.exit(code)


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
