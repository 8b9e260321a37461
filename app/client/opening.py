"""Opens a program's leases, and closes those that are left when it ends or forks."""

import atexit
import logging
import os
import sys
import weakref
from time import perf_counter

import msgspec

from ..environments.variables import DEBUG, GRACE, SYNC
from ..errors import BadInput, Error
from ..protocol.lease import Open
from ..protocol.limits import DEFAULT_GRACE_S, MAX_GRACE_S
from ..protocol.version import FEATURES, VERSIONS
from ..store.files import home
from ..store.targets import Target, resolve_target
from ..system import after_fork
from . import program
from .lease.lease import Lease
from .lease.meter import Meter

_leases = weakref.WeakSet[Lease]()  # one that is open is held by its own threads

if os.environ.get(DEBUG):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("%(asctime)s neargpu: %(message)s"))
    for _log in map(logging.getLogger, ("neargpu.client", "neargpu.link")):
        _log.addHandler(_handler)
        _log.setLevel(logging.DEBUG)


def parse_grace(value: float | str | None) -> float:
    """None stands for what `neargpu run --grace` gave, or else the default."""
    value = (os.environ.get(GRACE) or DEFAULT_GRACE_S) if value is None else value
    try:
        seconds = msgspec.convert(value, float, strict=False)
    except msgspec.ValidationError:
        seconds = -1.0
    if not 0 <= seconds <= MAX_GRACE_S:
        raise BadInput(f"{value!r} is not a grace period. Give seconds from 0 to {MAX_GRACE_S:.0f}.")
    return seconds


def open_lease(target: str | Target | None, grace: float | None, engine: str | None, name: str | None = None) -> Lease:
    """Open a lease and start `engine`, so that its faults show at once. For ARRAYS, WebGPU may stand in.

    `name` replaces the program's own in the window.
    """
    program.begin_borrowing()
    meter = Meter(perf_counter())
    meter.enter()
    folder = home()
    grace_s = parse_grace(grace)
    lender, device = target if isinstance(target, tuple) else resolve_target(folder, target)
    request = Open(VERSIONS, [*FEATURES], device, grace_s, engines=[engine] if engine else [])
    lease = Lease(folder, lender, request, meter, name or program.name(), sync=bool(os.environ.get(SYNC)))
    program.count(meter)
    _leases.add(lease)
    return lease


@atexit.register
def _close_all() -> None:
    failing = hasattr(sys, "last_value")  # an exception is ending the program
    for lease in list(_leases):
        try:
            lease.close(finish=not failing)
        except Error as error:
            print(f"neargpu: {error}", file=sys.stderr)
            program.end_in_failure()


def _disown_all() -> None:
    while _leases:
        _leases.pop().disown()


after_fork(_disown_all)
