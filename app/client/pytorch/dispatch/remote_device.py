"""One borrowed device, as PyTorch's kernels see it. `run` is the path of every operation."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from operator import call
from time import perf_counter
from typing import Any

import torch
from msgspec.structs import replace

from ....errors import ProtocolError
from ....protocol.lease import Define, Reply, Spec
from ....protocol.ops.tensors import ENGINE, NOTHING, Properties, Service, Usage
from ...lease.lease import Lease
from ..internals import SETTINGS, is_deterministic, only_warns
from .allocator import Allocator
from .arguments import Writer, scan
from .copies import Copies
from .doubts import always, doubt_of, trial_of
from .lane import CoreAllocator, Lane
from .layout import DTYPES_BY_NAME, GONE, OFFSET_MASK, Layout, dtype_name, layout_of, like
from .library import library
from .operators import Backward, Operator
from .orders import Order, family_of, in_order, order_of
from .plans import TOKEN, Plan
from .predict import Layouts, Unknown, predict
from .scratch import guess_scratch
from .services import Services, service_named
from .timing import timed, timing

# How many calls may be on their way without a wait. It adapts, to keep the device's backlog near _BACKLOG_S.
_FEWEST_AHEAD, _FIRST_AHEAD, _MOST_AHEAD = 32, 1024, 4096
_BACKLOG_S = 0.5
_GRAPHS_AHEAD = 16
_SMALL_BYTES = 1 << 16

_default_dtype = torch.get_default_dtype


class Misfit(Exception):
    """A call's results cannot be written straight into its out= tensors."""


class RemoteDevice:
    def __init__(self, index: int, lease: Lease) -> None:
        self.device = torch.device("cuda", index)
        self.lease = lease
        self._lane = None if library is None else Lane(index, lease)
        self.memory = CoreAllocator(self.device, lease, self._lane) if self._lane else Allocator(self.device, lease)
        self.services = Services(self.device, lease, self.memory)
        self.copies = Copies(lease, self.memory, self.services)
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._basic_settings: tuple[Any, ...] = ()
        self._settings: dict[str, list[Any]] = {}  # by family
        self._settings_keys = {"": ""}  # the same, for the keys of plans
        self._orders: dict[Hashable, list[Order | None]] = {}
        self.norms: set[Hashable] = set()  # these two are what fused.py has learnt
        self.takes_flash: dict[Hashable, bool] = {}
        self._tried: set[Hashable] = set()
        self._ahead = _FIRST_AHEAD
        self._graphs = [0] * _GRAPHS_AHEAD  # the numbers of the latest calls that were graphs
        self.elsewhere: Callable[[Operator, Any, dict[str, Any]], Any] = lambda *_: None  # for what the lender lacks
        self.properties = self.services.ask(Service.DEVICE_PROPERTIES, Properties)
        lease.meter.cores = {"borrower": self._lane is not None, "lender": self.properties.core}
        if self._lane is not None:
            lease.lane, lease.meter.unbooked_calls, self._lane.ahead = (
                self._lane,
                self._lane.unbooked_calls,
                self._ahead,
            )
        self.services.measure_room()

    def resume(self) -> None:
        self.lease.resume_lane()

    def tell(self, service: str, *args: Any) -> None:
        self.run(service_named(service), args, {}, (), ())

    def synchronize(self) -> None:
        self.services.wait(self.lease.synchronize)

    def current_settings(self) -> str:
        """See that the lender has all of PyTorch's settings, and return them as a key."""
        if not self._basic_settings or [*map(call, SETTINGS["all"])] != self._settings["all"]:
            self._send_settings((_default_dtype(), is_deterministic(), only_warns()))
        return self._settings_keys["all"] + repr(is_deterministic())

    def forget_settings(self) -> None:
        """Have the next call send PyTorch's settings afresh."""
        self._basic_settings = ()
        if self._lane is not None:
            self._lane.note_settings(False)

    def run(
        self,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        leaves: tuple[bool, ...] = (),
        known: tuple[Layout | None, ...] | None = None,
    ) -> Any:
        """Forward a call and return its new tensors, whose layouts may be `known`. With `leaves`, a tape is kept.

        The last result is then the tape's token, and the token's `backward_pass` the operator that runs it.
        """
        if timing.on:
            return self._timed(operator.name, self.run, operator, args, kwargs, leaves, known)
        began, lease, memory = perf_counter(), self.lease, self.memory
        basic = _default_dtype(), is_deterministic(), only_warns()
        tuned = operator.tuned
        if basic != self._basic_settings or (tuned and [*map(call, SETTINGS[tuned])] != self._settings[tuned]):
            self._send_settings(basic)
        parts: list[Any] = [operator, basic[0], leaves, known, self._settings_keys[tuned]]
        inputs: list[int] = []
        numbers: list[Any] = []
        scan(args, parts, inputs, numbers, operator.varying)
        if kwargs:
            parts += kwargs
            scan(kwargs.values(), parts, inputs, numbers, operator.varying)
        if GONE in inputs:
            raise lease.gone()
        key = tuple(parts)
        plan = self._plans.get(key)
        if plan is None:
            with lease.exclusive:
                return self._run_new(operator, args, kwargs, key, inputs, numbers, began)
        if (
            plan.waits
            or (memory.held + plan.needs > memory.safe and self._is_tight(plan))
            or (lease.all_calls if self._lane else lease.calls) - lease.answered >= self._ahead
            or (plan.doubt is not None and plan.doubt(args, kwargs, inputs))
        ):
            return self._run_waiting(plan, inputs, numbers, began)
        make = plan.make or functools.partial(self._make, plan)
        if self._lane is None:
            return lease.submit(plan, inputs, numbers, make, began)
        with lease.exclusive:
            results = lease.submit(plan, inputs, numbers, make, began)
            self._lane.offer(plan, inputs, numbers)
        return results

    def run_graph(self, plan: Plan, inputs: list[int], numbers: list[Any]) -> Any:
        """Run a graph. Equal graphs, such as those of a model's layers, share one template."""
        if timing.on:
            return self._timed("graph", self.run_graph, plan, inputs, numbers)
        lease = self.lease
        if GONE in inputs:
            raise lease.gone()
        with lease.exclusive:
            if (known := self._plans.get(key := (plan.define.args[0], *plan.define.written))) is None:
                lease.define(known := plan, self._plans, key)
            self.forget_settings()  # it leaves the lender with its own
            if lease.sync or self._is_tight(known) or self._graphs[0] > lease.answered:
                return self._run_waiting(known, inputs, numbers)
            self._graphs = [*self._graphs[1:], lease.all_calls + 1]
            return lease.submit(known, inputs, numbers, functools.partial(self._make, known))

    def _timed(self, name: str, run: Callable[..., Any], *args: Any) -> Any:
        return timed(self.lease, self.synchronize, self.device.index, name, functools.partial(run, *args))

    def _is_tight(self, plan: Plan) -> bool:
        """Whether a call may not fit in memory, even once what the program has dropped is free."""
        if self.memory.held + plan.needs > self.memory.safe:
            self.lease.collect()
        return self.memory.held + plan.needs > self.memory.safe

    def _make(self, plan: Plan, first: int, reply: Reply | None = None) -> Any:
        if reply is not None and reply.results is None:
            return reply.value
        layouts = [*map(self._described, reply.results or ())] if reply else plan.layouts or []
        results = self.memory.tensors(layouts, plan.hidden, first)
        if plan.backward is not None:
            results[-1].backward_pass = plan.backward
        return results

    def _run_new(
        self,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        key: tuple[Any, ...],
        inputs: list[int],
        numbers: list[Any],
        began: float,
    ) -> Any:
        _, _, leaves, known, settings, *_ = key
        if not any(leaves) and (results := self.elsewhere(operator, args, kwargs)) is not None:
            return results
        named = operator.named(args, kwargs)
        writer, changed = Writer(operator.name, self.device, operator.varying, leaves), operator.changed(named)
        written = [writer.write(value, name, name in changed) for name, value in named.items()]
        define = Define(
            0,
            ENGINE,
            operator.name,
            written[: len(args)],
            dict(zip(kwargs, written[len(args) :], strict=True)),
            None,
            writer.written,
        )
        predicted = predict(operator, args, kwargs, bool(self.properties.cuda)) if known is None else list(known)
        outs = [kwargs[name] for name in operator.outs if kwargs[name].numel()]
        if outs and (
            isinstance(predicted, Unknown) or [each and each.shape for each in predicted] != [out.shape for out in outs]
        ):
            raise Misfit
        if known is None and (outs or operator.in_place) and not isinstance(predicted, Unknown):
            predicted = []
        family = family_of(operator, args, kwargs, leaves, settings) if predicted else None
        if family is not None and isinstance(predicted, list):
            predicted = self._in_learnt_order(predicted, family)
        trial = trial_of(operator, named)
        if not isinstance(predicted, Unknown):
            plan = self._plan(define, [*predicted, TOKEN] if any(leaves) else predicted, key, args, named, family)
            if trial is not None and trial not in self._tried:
                plan.doubt, plan.trial = always, (trial, plan.doubt)
            self.lease.define(plan, self._plans, key, began)
            return self.run(operator, args, kwargs, leaves, known)
        self.lease.define(plan := self._plan(define, None, key, args, named, family), self._plans, key, began)
        results = self._run_waiting(plan, inputs, numbers)
        self._tried.add(trial)
        if predicted is Unknown.LEARN:
            layouts = [each if each is None else like(each) for each in results]
            self.lease.define(self._plan(define, layouts, key, args, named, family), self._plans, key)
            if family is not None:
                self._orders[family] = [each and order_of(each.shape, each.strides) for each in layouts]
        return results

    def _in_learnt_order(self, layouts: Layouts, family: Hashable) -> Layouts | Unknown:
        if (orders := self._orders.get(family)) is None:
            return Unknown.LEARN if self.lease.observer is None else layouts  # a wait would spoil the recording
        return [
            in_order(layout, order) if layout and order and len(order) == len(layout.shape) else layout
            for layout, order in zip(layouts, itertools.chain(orders, itertools.repeat(None)), strict=False)
        ]

    def _plan(
        self, define: Define, layouts: Layouts | None, key: Any, args: Any, named: dict[str, Any], family: Hashable
    ) -> Plan:
        operator, _, leaves, *_ = key
        specs = None if layouts is None else [each.spec if each else NOTHING for each in layouts]
        plan = Plan(define=replace(define, results=specs), layouts=layouts, kind="move" if operator.moves else "work")
        plan.waits = layouts is None or operator.waits or self.lease.sync
        plan.repeatable = not plan.waits and operator.name != Service.STORAGE_GROW
        scratch, single = guess_scratch(operator, args, plan.size), None
        plan.needs = plan.size + scratch
        plan.small = plan.needs <= _SMALL_BYTES
        if any(leaves):
            plan.backward, plan.hidden = Backward(family, scratch), scratch if operator.tuned == "all" else 0
        elif layouts and len(layouts) == 1 and (single := layouts[0]):
            tensor, layout = self.memory.tensor, single
            plan.make = lambda first: [tensor(layout, first)]  # quicker than a partial, which goes through C
        if layouts is not None:
            plan.doubt = doubt_of(operator, named, single and single.dtype)
        return plan

    def _run_waiting(self, plan: Plan, inputs: list[int], numbers: list[Any], began: float = 0.0) -> Any:
        """Run a call so that it fails at its own line, and poisons nothing.

        A call that may not fit in memory comes here. The program can then catch the error and carry on.
        """
        lease, memory, make = self.lease, self.memory, functools.partial(self._make, plan)
        with lease.exclusive:
            far_ahead, started = lease.all_calls - lease.answered >= self._ahead, perf_counter()
            if measuring := plan.layouts is not None and self._is_tight(plan):
                self.services.send(Service.MEMORY_WATCH)
            results, reply = self.services.wait(lease.request, plan, inputs, numbers, make, began)
            if plan.trial is not None:
                (family, plan.doubt), plan.trial = plan.trial, None
                self._tried.add(family)
            if far_ahead:
                fitting = self._ahead * min(2.0, _BACKLOG_S / (perf_counter() - started))
                self._ahead = int(min(max(fitting, _FEWEST_AHEAD), _MOST_AHEAD))
                if self._lane is not None:
                    self._lane.ahead = self._ahead
            if measuring:
                self._take_measure(plan, results, lease.answer(reply, Usage))
            elif memory.held > memory.safe and (plan.layouts is not None or reply.results is not None):
                self.services.measure_room()
        return results

    def _take_measure(self, plan: Plan, results: list[torch.Tensor], usage: Usage) -> None:
        if plan.hidden or plan.backward:
            plan.hidden = max(0, usage.kept - plan.size)
            self.memory.recount(results[-1], plan.hidden)
        if usage.taken is not None:
            plan.needs = max(usage.taken, usage.kept)
            plan.small = plan.needs <= _SMALL_BYTES
        if self._lane is not None and plan.slot is not None:
            self._lane.forget(plan.slot)  # with its guess
        self.memory.note_room(usage.room)

    def _described(self, spec: Spec) -> Layout | None:
        too_large = math.prod(size or 1 for size in spec.shape) > (2**62 if 0 in spec.shape else OFFSET_MASK)
        if spec.dtype and (spec.dtype not in DTYPES_BY_NAME or len(spec.shape) != len(spec.strides) or too_large):
            raise ProtocolError(f"{self.lease.lender.name} described a result that is no tensor. Update NearGPU there.")
        return layout_of(DTYPES_BY_NAME[spec.dtype], spec.shape, spec.strides) if spec.dtype else None

    def _send_settings(self, basic: tuple[Any, ...]) -> None:
        with self.lease.exclusive:
            settings = {family: [*map(call, readers)] for family, readers in SETTINGS.items()}
            self.services.send(Service.DEVICE_SETTINGS, dtype_name(basic[0]), *basic[1:], *settings["all"])
            self._settings_keys |= {family: repr(values) for family, values in settings.items()}
            self._settings, self._basic_settings = settings, basic
            if self._lane is not None:
                self._lane.note_settings(True)
