"""A program under `neargpu run`: its name, how its errors are shown, and the report that it leaves behind."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from pathlib import Path
from types import TracebackType

from ..control.client import post_summary
from ..environments import runs
from ..environments.variables import QUIET, REPORT
from ..errors import (
    Busy,
    Error,
    IdentityChanged,
    LenderLost,
    NotPaired,
    NotShared,
    SetupError,
    Unreachable,
    VersionMismatch,
)
from ..system import after_fork, pip_command
from ..text import plain_text
from .lease.meter import Meter
from .tally import Tally

ABOUT_THE_LENDER = (Busy, IdentityChanged, LenderLost, NotPaired, NotShared, SetupError, Unreachable, VersionMismatch)

_runs = runs.folders(os.environ)
_tally: Tally | None = None
_beginning = threading.RLock()


def name() -> str:
    path = Path(sys.argv[0] if sys.argv and sys.argv[0] not in ("-", "-c", "-m") else "")
    return plain_text((path.parent if path.name == "__main__.py" else path).name) or "Python"


def begin_borrowing() -> None:
    global _tally
    with _beginning:
        if _runs and _tally is None:
            _tally = Tally(_runs)
    explain_errors()


@functools.cache
def explain_errors() -> None:
    """Under `run`, a missing lender ends the program with a message. Errors in its own code keep their traceback."""
    if _runs:
        previous = sys.excepthook

        def explain(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            if isinstance(error, ABOUT_THE_LENDER):
                print(f"neargpu: {error}", file=sys.stderr)
            else:
                previous(kind, error, traceback)

        sys.excepthook = explain


def count(meter: Meter) -> None:
    if _tally is not None:
        _tally.add(meter)


def end_in_failure() -> None:
    """Make the exit code 1, from an exit handler. `sys` is the last module to go, so files are closed first."""
    if not hasattr(sys, "_neargpu_failure"):
        vars(sys)["_neargpu_failure"] = type("Failure", (), {"__del__": staticmethod(functools.partial(os._exit, 1))})()


@atexit.register
def _close_tally() -> None:
    """Leave the last report. This runs after the leases have closed, whose handler is registered later."""
    if isinstance(getattr(sys, "last_value", None), Error):  # then "did not use a borrowed device" would only distract
        begin_borrowing()
    if _tally is not None:
        _tally.close()


def _forget_tally() -> None:
    global _tally, _beginning
    _tally, _beginning = None, threading.RLock()


after_fork(_forget_tally)


def _why_unused() -> str | None:
    """Say why a program borrowed nothing, unless its own error has."""
    error = getattr(sys, "last_value", None)
    if not isinstance(error, ModuleNotFoundError):
        return runs.UNUSED if error is None else None
    install = f"Install it with `{pip_command('torch')}`" if error.name == "torch" else "Install it there"
    return f"NearGPU: {sys.executable} has no {error.name}. {install}, or choose another Python environment."


def finish(wall_s: float) -> None:
    """Sum up the run, in the program that `neargpu run` became."""
    _close_tally()
    processes = runs.collect(_runs[0]) if _runs else {}
    if _tally is not None:
        processes[_tally.name] = _tally.report()  # even if the disk is full
    with contextlib.suppress(OSError, ValueError, AttributeError):  # its reader may have gone, as `head` does
        sys.stdout.flush()
    quiet = bool(os.environ.get(QUIET))
    report = runs.summarise([*processes.values()], wall_s, os.environ.get(REPORT), quiet, _why_unused())
    if _runs:
        post_summary(_runs[0].name, report)
