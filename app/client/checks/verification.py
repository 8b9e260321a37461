"""`neargpu.verify`: runs an exact computation on two lenders, and names the one that is wrong."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import BadInput, CheckFailed, NotAttached
from ...exact.dispute import settle
from ...exact.trace import trace
from ...protocol.devices import ARRAYS
from ...store.files import home
from ...store.targets import attached_devices
from ..exact.record import accuse
from ..exact.remote import Remote
from ..gpu import Gpu, dispatcher_of, lease_of, open_gpu


class Disputed(CheckFailed):
    lenders: list[str]  # the names of those that were wrong
    operation: int | None  # the first on which the two differed, counted from 1
    comparisons: int
    result: Any  # of the other lender, which nobody has confirmed; None if there is none


def _of_two_lenders() -> list[Any]:
    """Two devices of one machine would tell the same lie."""
    firsts: dict[str, Any] = {}
    for target in attached_devices(home()):
        firsts.setdefault(target[0].fingerprint, target)
    if len(firsts) < 2:
        raise NotAttached("Verifying takes two lenders. Attach another's device with `neargpu attach`, or give on=.")
    return [*firsts.values()][:2]


def _two_devices(on: Sequence[Gpu | str] | None, stack: contextlib.ExitStack) -> list[Gpu]:
    targets: list[Any] = _of_two_lenders() if on is None else [on] if isinstance(on, Gpu | str) else [*on]
    if len(targets) != 2:
        raise BadInput(f"Verifying takes two devices, and on= has {len(targets)}. Give two targets, or two leases.")
    gpus = [each if isinstance(each, Gpu) else stack.enter_context(open_gpu(each, None, ARRAYS)) for each in targets]
    if len({(lease_of(gpu).lender.id, gpu.device.id, gpu.engine) for gpu in gpus}) < 2:
        raise BadInput(
            f"Both are {gpus[0].device.name} on {gpus[0].peer}, which would agree with itself. Name another."
        )
    return gpus


def verify(function: Callable[..., Any], *inputs: Any, on: Sequence[Gpu | str] | None = None) -> Any:
    """Compute `function(exact, *inputs)` on two lenders, and return what it returns as NumPy arrays.

    They are the first two that are attached, or those of `on`. If one is wrong, `CheckFailed` names it.
    """
    traced = trace(function, inputs)
    with contextlib.ExitStack() as stack:
        gpus = _two_devices(on, stack)
        verdict = settle(traced, [Remote(dispatcher_of(gpu)) for gpu in gpus])
        errors = [accuse(lease_of(gpus[at]), what) for at, what in verdict.wrong.items()]
    result = verdict.results and (tuple(verdict.results) if traced.several else verdict.results[0])
    if not errors:
        return result
    error = Disputed(" ".join(map(str, errors)))
    error.lenders, error.result = [gpus[at].peer for at in verdict.wrong], result
    error.operation, error.comparisons = None if verdict.step is None else verdict.step + 1, verdict.comparisons
    raise error
