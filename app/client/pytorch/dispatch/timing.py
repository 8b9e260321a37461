"""Times each call on the device while PyTorch's profiler runs, and leaves the figure in its trace as a mark."""

import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ...lease.lease import Lease
from .. import internals

_MARK = re.compile(r"neargpu mark (\d+) (\S+) (\d+)")


class Timing(threading.local):
    on = False  # like the profiler, it is a thread's own


timing = Timing()


class Timed(NamedTuple):
    device: int
    operation: str
    microseconds: float


def read_mark(name: str) -> Timed | None:
    found = _MARK.fullmatch(name)
    return Timed(int(found[1]), found[2], int(found[3]) / 1000) if found else None


def timed(lease: Lease, wait: Callable[[], None], device: int, operation: str, run: Callable[[], Any]) -> Any:
    """Run a call by itself. Every reply has the device's busy time so far, so the call's is a difference."""
    try:
        timing.on = False
        with lease.exclusive, internals.unprofiled():  # or the trace would show how results are predicted and made
            if lease.observer is not None:  # a wait would spoil the recording of a graph
                return run()
            if not lease.settled:
                wait()
            before = lease.meter.device_busy_s
            results = run()
            if not lease.settled:
                wait()
            nanoseconds = round((lease.meter.device_busy_s - before) * 1e9)
        with internals.profiled_range(f"neargpu mark {device} {operation} {nanoseconds}"):
            return results
    finally:
        timing.on = True
