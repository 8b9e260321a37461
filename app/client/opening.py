"""Opens a program's leases, and closes those that are left when it ends or forks."""

import atexit
import contextlib
import logging
import os
import sys
import weakref
from pathlib import Path
from time import perf_counter, sleep
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ..environments.variables import DEBUG, GRACE, MEMORY, SYNC, WAIT
from ..errors import BadInput, Busy, Error, LenderLost, NotPaired, NotShared, Unreachable
from ..link.channel import ARRAYS_LOST, Loss, Notice
from ..link.choosing import given_turn, means_any
from ..link.opening import Link
from ..link.queueing import take_turn
from ..protocol.lease import Open
from ..protocol.limits import DEFAULT_GRACE_S, MAX_GRACE_S
from ..protocol.version import FEATURES, TURNS, VERSIONS
from ..sizes import parse_need
from ..store.files import home
from ..store.targets import Target, alias, attached_devices, identity, resolve_target
from ..system import after_fork
from . import program
from .lease.lease import Lease
from .lease.meter import Meter

_TRIES = 3  # at devices that were free a moment ago
_AGAIN_S = 0.2

_leases = weakref.WeakSet[Lease]()  # one that is open is held by its own threads

if os.environ.get(DEBUG):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("%(asctime)s neargpu: %(message)s"))
    for _log in map(logging.getLogger, ("neargpu.client", "neargpu.link")):
        _log.addHandler(_handler)
        _log.setLevel(logging.DEBUG)


class Needs(NamedTuple):
    """What a program asks of a lease. A pool, which has other devices to go on with, asks none of it."""

    anywhere: bool = False  # the target is only a first choice
    wait: bool = False
    memory: int = 0
    wakes: bool = False
    loss: Loss = ARRAYS_LOST

    @classmethod
    def given(cls, wait: bool | None = None, memory: str | int | None = None) -> "Needs":
        """None stands for what `neargpu run` or `activate` was given."""
        memory = os.environ.get(MEMORY) or None if memory is None else memory
        waits = bool(os.environ.get(WAIT)) if wait is None else bool(wait)
        return cls(wait=waits, memory=0 if memory is None else parse_need(memory), wakes=True)


_NO_NEEDS = Needs()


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


def open_lease(
    target: str | Target | None,
    grace: float | None,
    engine: str | None,
    name: str | None = None,
    needs: Needs = _NO_NEEDS,
) -> Lease:
    """Open a lease and start `engine`, so that its faults show at once. For ARRAYS, WebGPU may stand in.

    `name` replaces the program's own in the window.
    """
    program.begin_borrowing()
    folder, name = home(), name or program.name()
    request = Open(VERSIONS, [*FEATURES], None, parse_grace(grace), engines=[engine] if engine else [], program=name)
    request.memory, request.waits = needs.memory, needs.wait
    anywhere = needs.anywhere or means_any(folder, target)
    named = None if anywhere else target if isinstance(target, tuple) else resolve_target(folder, target)
    try:
        link, meter = _link(folder, named, request, needs.wakes)
    except (NotPaired, NotShared, Unreachable) as error:
        raise type(error)(error.what, f"{error.advice} {_how_to_detach(folder, named)}".strip()) from None
    if request.memory and TURNS not in link.opened.features:
        link.first_connection.close()
        link.require(TURNS)
    lease = Lease(folder, link, needs.loss, meter, name, sync=bool(os.environ.get(SYNC)))
    program.count(meter)
    _leases.add(lease)
    return lease


def _how_to_detach(folder: Path, target: Target | None) -> str:
    """A device that has gone still holds its number, and so keeps a program from those that were attached after it."""
    earlier = [*map(identity, attached_devices(folder))][:-1]
    if target is None or identity(target) not in earlier:
        return ""
    name = alias(earlier.index(identity(target)))
    return (
        f"It is still attached as {name}. Click Detach, or run `neargpu detach {name}`, and the next takes its place."
    )


def _link(folder: Path, target: Target | None, request: Open, wakes: bool) -> tuple[Link, Meter]:
    """Ask the target, or with none the device that `neargpu run` took a turn on. Failing that, take a turn."""

    def attempt(on: Target, ticket: bytes | None, wakes: bool = False) -> tuple[Link, Meter]:
        (meter := Meter(perf_counter())).enter()  # the time in a queue is no overhead
        return Link(folder, on[0], replace(request, device=on[1], ticket=ticket), wakes), meter

    given, tries = given_turn(folder), 0
    passing = (Busy,) * request.waits if target else (Busy, NotShared, NotPaired, Unreachable, LenderLost)
    if first := target or (given and given[0]):
        with contextlib.suppress(*passing):
            return attempt(first, given[1] if given and given[0][0].id == first[0].id else None, wakes and bool(target))
    while True:
        with (turn := take_turn(folder, target, request)).connection:
            try:
                return attempt(turn.target, turn.ticket)
            except passing:
                if (tries := tries + 1) >= _TRIES and not request.waits:
                    raise
        sleep(_AGAIN_S)


def notice() -> Notice | None:
    """Return the most pressing notice that a lender has given this program, if there is one. It never waits."""
    return min(filter(None, [lease.notice for lease in list(_leases)]), key=lambda each: each.seconds, default=None)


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
