"""A program under `neargpu run`: its name, how its errors are shown, and the report that it leaves behind."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from types import TracebackType

from ..api.formatting import advice
from ..environments.variables import REPORT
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
from ..text import plain_text
from .lease.meter import Meter, combine, inside_any_s

ABOUT_THE_LENDER = (Busy, IdentityChanged, LenderLost, NotPaired, NotShared, SetupError, Unreachable, VersionMismatch)

_meters: list[Meter] = []
_under_run = REPORT in os.environ
_tried = False


def name() -> str:
    path = Path(sys.argv[0] if sys.argv and sys.argv[0] not in ("-", "-c", "-m") else "")
    return plain_text((path.parent if path.name == "__main__.py" else path).name) or "Python"


def begin_borrowing() -> None:
    global _tried
    _tried = True
    explain_errors()


@functools.cache
def explain_errors() -> None:
    """Under `run`, a missing lender ends the program with a message. Errors in its own code keep their traceback."""
    if _under_run:
        previous = sys.excepthook

        def explain(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            if isinstance(error, ABOUT_THE_LENDER):
                print(f"neargpu: {error}", file=sys.stderr)
            else:
                previous(kind, error, traceback)

        sys.excepthook = explain


def count(meter: Meter) -> None:
    if _under_run:
        _meters.append(meter)


def end_in_failure() -> None:
    """Make the exit code 1, from an exit handler. `sys` is the last module to go, so files are closed first."""
    if not hasattr(sys, "_neargpu_failure"):
        vars(sys)["_neargpu_failure"] = type("Failure", (), {"__del__": staticmethod(functools.partial(os._exit, 1))})()


def finish(wall_s: float) -> None:
    report = combine(_meters, wall_s, inside_any_s())
    if path := os.environ.get(REPORT):
        try:
            Path(path).write_text(report.to_json() + "\n", "utf-8")
        except OSError as error:
            print(f"neargpu: Cannot write the report to {path}: {error.strerror}.", file=sys.stderr)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # its reader may have gone, as `head` does
        sys.stdout.flush()
    unused = 'NearGPU: this process opened no lease. Use PyTorch\'s "cuda" device, CuPy, or neargpu.borrow().'
    if _meters or not (_tried or isinstance(getattr(sys, "last_value", None), Error)):
        print(f"{report}\n  {advice(report)}" if _meters else unused, file=sys.stderr)
