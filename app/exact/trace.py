"""Writes an exact computation down as a list of steps, and plays it back anywhere."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import BadInput
from .namespace import Computer, Exact, Shape, shape_of

PUT = "upload"


class Step(NamedTuple):
    name: str
    inputs: tuple[int, ...]  # earlier steps
    argument: Any  # the array, for an upload


class _Symbol(NamedTuple):
    step: int
    shape: Shape


class _Tracer:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._numbers: dict[bytes, _Symbol] = {}

    def _add(self, step: Step, shape: Shape) -> _Symbol:
        self.steps.append(step)
        return _Symbol(len(self.steps) - 1, shape)

    def put(self, host: np.ndarray[Any, Any]) -> _Symbol:
        if host.ndim:
            return self._add(Step(PUT, (), host.copy()), host.shape)
        if (bits := host.tobytes()) not in self._numbers:
            self._numbers[bits] = self._add(Step(PUT, (), host.copy()), ())
        return self._numbers[bits]

    def get(self, value: Any) -> np.ndarray[Any, Any]:
        raise BadInput("A computation that is verified cannot read its own values. Return them, and read them after.")

    def apply(self, name: str, values: list[_Symbol], argument: Any = None) -> _Symbol:
        step = Step(name, tuple(each.step for each in values), argument)
        return self._add(step, shape_of(name, [each.shape for each in values], argument))

    def adopt(self, array: Any) -> None:
        return None


class Trace(NamedTuple):
    steps: list[Step]
    outputs: list[int]
    several: bool  # the function returned a tuple or a list


def trace(function: Callable[..., Any], inputs: Sequence[Any]) -> Trace:
    tracer = _Tracer()
    exact = Exact(tracer)
    returned = function(exact, *map(exact.asarray, inputs))
    several = isinstance(returned, tuple | list)
    if returned is None or (several and not returned):
        raise BadInput("The function returned nothing to verify. Return an exact array, or a tuple of them.")
    outputs = [exact.asarray(each).array.step for each in (returned if several else [returned])]
    return Trace(tracer.steps, outputs, several)


def carry_out(computer: Computer, step: Step, inputs: list[Any]) -> Any:
    return computer.put(step.argument) if step.name == PUT else computer.apply(step.name, inputs, step.argument)


def play(
    computer: Computer, steps: list[Step], kept: Collection[int], each: Callable[[Any], None] = lambda value: None
) -> dict[int, Any]:
    """Return the values of the steps that are `kept`. Any other goes as soon as it has been used."""
    last_use = {read: at for at, step in enumerate(steps) for read in (at, *step.inputs)}
    values: dict[int, Any] = {}
    for at, step in enumerate(steps):
        values[at] = carry_out(computer, step, [values[read] for read in step.inputs])
        each(values[at])
        for done in {at, *step.inputs}:
            if last_use[done] == at and done not in kept:
                del values[done]
    return values
