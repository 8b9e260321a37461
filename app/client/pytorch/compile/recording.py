"""Notes the calls that a lease forwards, and turns them into a graph."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ....protocol.codec import encode
from ....protocol.lease import Call, Define, Question, Spec, Synchronize, Upload
from ....protocol.ops.graphs import Constant, Graph, Step
from ....protocol.ops.tensors import ENGINE, Service
from ...lease.templates import Template
from ..dispatch.operators import READ_THEIR_OUTPUT
from ..dispatch.plans import Plan
from ..dispatch.remote_device import RemoteDevice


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

    unrepeatable: bool = False
    made: dict[int, Spec] = field(default_factory=dict)
    read: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    taped: set[int] = field(default_factory=set)  # what a layer's tape reads
    scratch: int = 0  # the most that one call may take while it runs
    _calls: list[_Noted] = field(default_factory=list)

    def observe(self, sent: Call | Upload | Question, plan: Template | None) -> None:
        if isinstance(sent, Upload) and sent.engine == ENGINE and sent.data is not None:
            # Nothing that is recorded reads more of the host than single numbers.
            self._calls.append(_Noted(Constant(sent.spec, sent.data), [], [], self._make(sent.handle, [sent.spec])))
        elif not (isinstance(sent, Call) and isinstance(plan, Plan)):
            self.unrepeatable = True
        elif plan.define.operation not in (Service.MEMORY_ROOM, Service.MEMORY_WATCH):
            self.unrepeatable |= not plan.repeatable
            self._note(plan.define, sent, plan.needs, plan.backward is not None)

    def _note(self, define: Define, call: Call, needs: int, taped: bool) -> None:
        results = self._make(call.output, define.results or [])
        self._calls.append(_Noted(define, call.inputs, call.numbers, results))
        self.read.update(call.inputs)
        self.written.update(call.inputs[at] for at in define.written)
        if taped:
            self.taped.update([*call.inputs, results[-1], *results[: define.operation in READ_THEIR_OUTPUT]])
        self.scratch = max(self.scratch, needs)

    def _make(self, first: int, specs: list[Spec]) -> list[int]:
        made = dict(enumerate((spec for spec in specs if spec.dtype), first))
        self.made |= made
        return list(made)

    def graph(self, inputs: list[int], restored: list[int], results: Iterable[int], saved: Iterable[int]) -> Graph:
        registers = {handle: register for register, handle in enumerate([*inputs, *restored, *self.made])}
        if self.unrepeatable or not registers.keys() >= self.read:
            raise Unrepeatable
        numbered: dict[bytes, int] = {}
        graph = Graph(len(inputs), len(restored), [], [], *([registers[h] for h in part] for part in (results, saved)))
        for template, handles, numbers, _ in self._calls:
            if (number := numbered.setdefault(encode(template), len(numbered))) == len(graph.templates):
                graph.templates.append(template)
            graph.steps.append(Step(number, [registers[handle] for handle in handles], numbers))
        return graph


@contextlib.contextmanager
def recorded(remote: RemoteDevice) -> Iterator[Recording]:
    """Note the calls that this thread forwards. Other threads wait meanwhile."""
    lease = remote.lease
    with lease.exclusive:
        outer, recording, caching = lease.observer, Recording(), torch.is_autocast_cache_enabled()
        if outer is not None:
            outer(Synchronize(), None)  # it misses what follows, so it cannot be repeated
        try:
            lease.observer = recording.observe
            remote.forget_settings()  # so that it carries its own, and the core sends nothing unseen
            torch.set_autocast_cache_enabled(False)  # a cast from an earlier call would not be in it
            yield recording
        finally:
            lease.observer = outer
            torch.set_autocast_cache_enabled(caching)
