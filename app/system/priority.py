"""Lets the owner's programs have the processor first."""

import contextlib
import sys
import threading
import time
from pathlib import Path

import psutil

_NICE = 10
_RATE_S = 0.11  # Linux lets a user change one session's priority in that time


def lower_priority(process: psutil.Process) -> None:
    """The process must lead a session of its own."""
    with contextlib.suppress(psutil.Error):
        if sys.platform == "win32":
            process.nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
        else:
            process.nice(max(_NICE, process.nice()))
    if sys.platform == "linux":
        threading.Thread(target=_lower_session, args=(process,), name="neargpu-priority", daemon=True).start()


def _lower_session(process: psutil.Process) -> None:
    """Linux may share the cores out by session first, and then a process's own priority counts only within that."""
    with contextlib.suppress(OSError):
        while process.is_running():
            with contextlib.suppress(BlockingIOError):
                Path(f"/proc/{process.pid}/autogroup").write_text(str(_NICE))
                return
            time.sleep(_RATE_S)
