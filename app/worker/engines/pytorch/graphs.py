"""Runs a graph. Each of its templates is checked as any other is, so a graph can do nothing that calls could not."""

import functools
from collections.abc import Callable
from typing import Any

from ....errors import OperationFailed, ProtocolError, blended
from ....protocol.lease import Define
from ....protocol.ops.graphs import Constant, Graph
from ....protocol.ops.tensors import Service
from ...engine import Prepared, Run
from ...handles import Handles
from .stored import Layout, Single, Stored, keep

Prepare = Callable[[Define | Constant], Prepared]


def _sizes(template: Define | Constant) -> list[int]:
    specs = [template.spec] if isinstance(template, Constant) else template.results
    if specs is None:
        raise ProtocolError("A graph's steps must say what they return.")
    return [Layout.predicted(spec).nbytes for spec in specs if spec.dtype]


def _checked_once(single: Single, marked: bool) -> Run:
    """A step is the same call every time. Once its result has been right as it came, its strides are check enough.

    It then lacks the mark by which `keep` and tapes know a storage, unless something will look for that.
    """
    call, layout, nbytes, place = single
    right: list[Any] = []  # the strides of that result, or None if it had to be copied

    def run(inputs: list[Any], numbers: list[Any]) -> Stored:
        result = call(inputs, numbers)
        result = result[0] if type(result) is list else result
        if not right:
            stored = keep(result, layout, nbytes, place)
            right.append(result.stride() if stored.base.data_ptr() == result.data_ptr() else None)
            return stored
        if result.stride() != right[0]:
            return keep(result.clone(), layout, nbytes, place)  # it may be one of its inputs, unmarked
        return keep(result, layout, nbytes, place) if marked else Stored(result, layout, nbytes)

    return run


def prepare_graph(graph: Graph, prepare: Prepare, new_token: Callable[[], Stored], handles: Handles) -> Prepared:
    prepared, sizes = [*map(prepare, graph.templates)], [*map(_sizes, graph.templates)]
    runs = [each.run for each in prepared]
    given = graph.inputs + graph.restored
    held: dict[int, int] = {}  # bytes, by register
    last_use: dict[int, int] = {}
    for at, step in enumerate(graph.steps):
        known = given + len(held)
        if step.template >= len(runs) or any(register >= known for register in step.inputs):
            raise ProtocolError("A graph's step reads what is not there yet.")
        made = range(known, known + len(sizes[step.template]))
        held |= zip(made, sizes[step.template], strict=True)
        last_use |= dict.fromkeys([*step.inputs, *made], at)
    kept = [*graph.results, *graph.saved]
    if len(set(kept)) < len(kept) or not held.keys() >= set(kept):
        raise ProtocolError("A graph's results must be its own, and distinct.")
    frees: list[list[int]] = [[] for _ in graph.steps]
    for register in last_use.keys() - set(kept):
        frees[last_use[register]].append(register)
    live = needs = 0
    for step, freed in zip(graph.steps, frees, strict=True):
        live += sum(sizes[step.template])
        needs, live = max(needs, live), live - sum(held.get(register, 0) for register in freed)
    singles = [owner if isinstance(owner := getattr(run, "__self__", None), Single) else None for run in runs]
    marked = {*kept, *(each for step in graph.steps if not singles[step.template] for each in step.inputs)}
    steps, made_next = [], given
    for step, freed in zip(graph.steps, frees, strict=True):
        single = singles[step.template]
        steps.append((_checked_once(single, made_next in marked) if single else runs[step.template], step, freed))
        made_next += len(sizes[step.template])

    def run(inputs: list[Any], numbers: list[Any]) -> tuple[Stored, ...]:
        registers = inputs[: graph.inputs]
        if graph.restored:
            registers += _restored(inputs[-1], numbers[0], handles)
        if len(registers) != given:
            raise ProtocolError("A graph was given too few inputs, or another graph's token.")
        read, append = registers.__getitem__, registers.append
        try:
            for call, step, freed in steps:
                result = call([*map(read, step.inputs)], step.numbers)
                if type(result) is Stored:
                    append(result)
                elif result:
                    registers += filter(None, result)
                for register in freed:
                    registers[register] = None
        except Exception as error:
            error.add_note(f"(in {getattr(graph.templates[step.template], 'operation', 'a constant')})")
            raise
        results = [*map(read, graph.results)]
        if graph.saved:
            token = new_token()
            token.tape = [*map(read, graph.saved)]
            token.charged += sum(each.charged for each in token.tape)
            results.append(token)
        return tuple(results)

    needs = 0 if graph.restored else needs  # a backward pass makes its own room as it goes
    calls = [step for step in graph.steps if isinstance(graph.templates[step.template], Define)]
    if not calls or getattr(graph.templates[calls[0].template], "operation", "") != Service.DEVICE_SETTINGS:
        return Prepared(run, needs)
    settings = functools.partial(runs[calls[0].template], [], calls[0].numbers)
    return Prepared(run, needs, plain=all(prepared[step.template].plain for step in calls[1:]), first=settings)


def _restored(token: Stored, last_time: bool, handles: Handles) -> list[Stored]:
    """Handing them over lets each go as soon as its last step has run."""
    saved = token.tape
    if type(saved) is not list:
        raise blended(OperationFailed, "RuntimeError", "Its forward pass is no longer there. Set retain_graph=True.")
    if last_time:
        token.tape, token.charged = None, token.nbytes
        handles.shrink(id(token), token.nbytes)
    return saved
