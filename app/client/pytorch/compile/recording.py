"""Notes the calls that a link forwards, and turns them into a graph."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ....protocol.codec import encode
from ....protocol.lease import Call, Define, Spec
from ....protocol.ops.graphs import Constant, Graph, Step
from ..dispatch.operators import READ_THEIR_OUTPUT


class Unrepeatable(Exception):
    """What was run depends on more than its inputs, or does more than a graph can."""


class _Noted(NamedTuple):
    template: Define | Constant
    inputs: list[int]
    numbers: list[bool | int | float]
    results: list[int]


@dataclass
class Recording:
    """Storages go by their handles, which are never used twice."""

    spoilt: bool = False
    made: dict[int, Spec] = field(default_factory=dict)
    read: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    taped: set[int] = field(default_factory=set)  # what a layer's tape reads
    scratch: int = 0  # the most that one call may take while it runs
    _calls: list[_Noted] = field(default_factory=list)

    def call(self, define: Define, call: Call, needs: int = 0, taped: bool = False) -> None:
        results = self._make(call.output, define.results or [])
        self._calls.append(_Noted(define, call.inputs, call.numbers, results))
        self.read.update(call.inputs)
        self.written.update(call.inputs[at] for at in define.written)
        if taped:
            self.taped.update([*call.inputs, results[-1], *results[: define.operation in READ_THEIR_OUTPUT]])
        self.scratch = max(self.scratch, needs)

    def upload(self, handle: int, spec: Spec, data: bytes) -> None:
        self._calls.append(_Noted(Constant(spec, data), [], [], self._make(handle, [spec])))

    def _make(self, first: int, specs: list[Spec]) -> list[int]:
        made = dict(enumerate((spec for spec in specs if spec.dtype), first))
        self.made |= made
        return list(made)

    def graph(self, inputs: list[int], restored: list[int], results: Iterable[int], saved: Iterable[int]) -> Graph:
        registers = {handle: register for register, handle in enumerate([*inputs, *restored, *self.made])}
        if self.spoilt or not registers.keys() >= self.read:
            raise Unrepeatable
        numbered: dict[bytes, int] = {}
        graph = Graph(len(inputs), len(restored), [], [], *([registers[h] for h in part] for part in (results, saved)))
        for template, handles, numbers, _ in self._calls:
            if (number := numbered.setdefault(encode(template), len(numbered))) == len(graph.templates):
                graph.templates.append(template)
            graph.steps.append(Step(number, [registers[handle] for handle in handles], numbers))
        return graph
