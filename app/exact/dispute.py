"""Settles which of two lenders is wrong, by computing one operation here.

Each lender hashes every result onto a chain. If the chains end alike, and one lender is honest, both are right.
Otherwise bisection finds the step at which they part. Both have vouched for that step's inputs, so those can be taken
from either and checked, and the step itself shows who is wrong. An honest lender is never named.
"""

import functools
import hashlib
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import Error
from .local import Local
from .namespace import Computer
from .trace import Trace, carry_out, play

Host = np.ndarray[Any, Any]


class Prover(Computer, Protocol):
    def digest(self, value: Any, before: Any) -> Any: ...
    def reveal(self, digest: Any) -> bytes: ...


class Verdict(NamedTuple):
    wrong: dict[int, str]  # what each lender did, by its position
    step: int | None  # at which they parted, if they did
    comparisons: int
    results: list[Host] | None  # from a lender that was not found wrong


class _Run:
    def __init__(self, prover: Prover, trace: Trace) -> None:
        self._prover, self._trace = prover, trace
        self._digests: list[Any] = [None]
        self._revealed = {-1: b""}
        self._outputs = play(prover, trace.steps, {*trace.outputs}, self._extend)

    def _extend(self, value: Any) -> None:
        self._digests.append(self._prover.digest(value, self._digests[-1]))

    def chain(self, step: int) -> bytes:
        if step not in self._revealed:
            self._revealed[step] = self._prover.reveal(self._digests[step + 1])
        return self._revealed[step]

    def vouched_for(self, step: int, value: Host) -> bool:
        return hashlib.sha256(self.chain(step - 1) + value.tobytes()).digest() == self.chain(step)

    def fetch(self, steps: Collection[int]) -> dict[int, Host] | None:
        """Return those steps' results, or None if they are not what it hashed. What is gone, it computes again."""
        values = self._outputs
        if not values.keys() >= {*steps}:
            values = play(self._prover, self._trace.steps[: max(steps) + 1], {*steps})
        fetched = {step: self._prover.get(values[step]) for step in {*steps}}
        return fetched if all(map(self.vouched_for, fetched, fetched.values())) else None


def settle(trace: Trace, provers: list[Prover]) -> Verdict:
    runs, wrong = [_Run(prover, trace) for prover in provers], dict[int, str]()

    @functools.cache
    def differ(step: int) -> bool:
        return runs[0].chain(step) != runs[1].chain(step)

    def unsettled(steps: Collection[int]) -> int | None:
        """Find a disputed link among those that these steps rest on: a chain need not be true to itself."""
        return next((link for step in steps for link in (step - 1, step) if link >= 0 and differ(link)), None)

    def fetch(steps: Collection[int], among: Collection[int]) -> dict[int, Host] | None:
        """Fetch from the first lender that can answer. One that fails is not accused of it, nor escapes by it."""
        failure = None
        for at in among:
            try:
                if (fetched := runs[at].fetch(steps)) is not None:
                    return fetched
                wrong[at] = "returned other results than those that it had hashed"
            except Error as error:
                failure = error
        if failure is not None and not wrong:
            raise failure
        return None

    last, parted = len(trace.steps) - 1, None
    found = last if differ(last) else unsettled(trace.outputs)
    while found is not None:
        agreed, parted = -1, found
        while parted - agreed > 1:
            middle = (agreed + parted) // 2
            agreed, parted = (agreed, middle) if differ(middle) else (middle, parted)
        found = unsettled(trace.steps[parted].inputs)
    if parted is not None and (inputs := fetch((step := trace.steps[parted]).inputs, range(2))) is not None:
        right = carry_out(Local(), step, [inputs[each] for each in step.inputs])
        what = f"got operation {parted + 1:,} of {last + 1:,} ({step.name}) wrong"
        wrong |= {at: what for at, run in enumerate(runs) if not run.vouched_for(parted, right)}
    results = fetch(trace.outputs, [at for at in range(2) if at not in wrong])
    outputs = None if results is None else [results[each] for each in trace.outputs]
    return Verdict(wrong, parted, differ.cache_info().currsize, outputs)
