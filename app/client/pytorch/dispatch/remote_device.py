"""One borrowed device, as PyTorch's kernels see it: forwards calls, and makes the tensors that stand for results."""

import contextlib
import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from operator import call
from time import perf_counter
from typing import Any, TypeVar, cast

import msgspec
import torch

from ....errors import Error, OperationFailed, OutOfMemory, ProtocolError, blended, familiar_type
from ....protocol.lease import Call, Define, Fetch, Question, Reply, Spec, Synchronize, Upload
from ....protocol.limits import INLINE_BYTES, MAX_RESULTS
from ....protocol.ops.tensors import ENGINE, NOTHING, Memory, Properties, Usage
from ...lease.lease import Lease
from ...lease.uploads import Cached
from ..compile.recording import Recording
from ..internals import SETTINGS, is_deterministic, only_warns
from .allocator import Allocator
from .arguments import Held, Writer, scan
from .doubts import Doubt, always, doubt_of, trial_of
from .layout import (
    DTYPES_BY_NAME,
    OFFSET_BITS,
    OFFSET_MASK,
    Layout,
    dtype_name,
    handles,
    layout_of,
    like,
)
from .operators import Backward, Operator
from .orders import Order, family_of, in_order, order_of
from .predict import Layouts, Unknown, predict
from .scratch import guess_scratch

T = TypeVar("T")

TOKEN = layout_of(torch.uint8, (1,))  # the last result of a taped call. The tape lasts as long as it does

# How many calls may be on their way without a wait. It adapts, to keep the device's backlog near _BACKLOG_S.
_FEWEST_AHEAD, _FIRST_AHEAD, _MOST_AHEAD = 32, 1024, 4096
_BACKLOG_S = 0.5
_GRAPHS_AHEAD = 16

_MOST_ON_HOST, _ON_HOST_BYTES = 8, 1 << 22  # copies that are kept on their way to another device, and the size of each

# Small calls let frees gather, which saves a command for each.
_SMALL_BYTES, _FREES_TOGETHER = 1 << 16, 32

_default_dtype = torch.get_default_dtype
_SETTINGS, _ROOM, _WATCH, _GROW = map(Operator, ("device.settings", "memory.room", "memory.watch", "storage.grow"))


class Misfit(Exception):
    """A call's results cannot be written straight into its out= tensors."""


@dataclass(slots=True)
class _Plan:
    slot: int
    define: Define
    layouts: Layouts | None  # None if the lender must describe the results
    waits: bool
    needs: int = 0  # bytes that it may take while it runs
    hidden: int = 0  # bytes that its tape goes on holding
    single: Layout | None = None  # the only result, if there is just one
    backward: Backward | None = None  # if it leaves a tape
    doubt: Doubt | None = None
    trial: tuple[Hashable, Doubt | None] | None = None  # its untried family, and the doubt that is left afterwards


class Link:
    """Public methods take the lease."""

    def __init__(self, index: int, lease: Lease) -> None:
        self.device = torch.device("cuda", index)
        self.lease = lease
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._memory = Allocator(self.device, lease)
        self._basic_settings: tuple[Any, ...] = ()
        self._settings: dict[str, list[Any]] = {}  # by family
        self._settings_keys = {"": ""}  # the same, for the keys of plans
        self._orders: dict[Hashable, list[Order | None]] = {}
        self._tried: set[Hashable] = set()
        self._answers: dict[Hashable, Any] = {}
        self._ahead = _FIRST_AHEAD
        self._cached = Cached(lease, ENGINE)
        self._on_host: dict[tuple[Any, ...], Any] = {}
        self._on_host_at = 0
        self._graphs_ahead = 0
        self._recording: Recording | None = None
        self.beside = self._memory.beside
        self.properties = self.ask("device.properties", Properties)
        lease.within(self._measure_room)

    def call(self, operator: Operator, *args: Any, **kwargs: Any) -> list[Any]:
        results: list[Any] = self.lease.within(self.run, operator, args, kwargs)
        return results

    def move(self, operator: Operator, *args: Any, **kwargs: Any) -> list[Any]:
        """Call what only copies or converts."""
        results = self.call(operator, *args, **kwargs)
        self.lease.meter.moves += 1
        return results

    def tell(self, service: str, *args: Any) -> None:
        self.lease.within(self.run, _service(service), args, {}, (), ())

    def ask(self, service: str, answer: type[T], *args: Any) -> T:
        return self.lease.within(lambda: self._ask_service(_service(service), answer, args))

    def ask_once(self, service: str, answer: type[T], *args: Hashable) -> T:
        """For what stays the same throughout a lease."""
        if (key := (service, args)) not in self._answers:
            self._answers[key] = self.ask(service, answer, *args)
        return cast(T, self._answers[key])

    def hold(self, service: str) -> Held:
        return self.lease.within(self._hold, _service(service))

    def synchronize(self) -> None:
        self.lease.within(self._wait, Synchronize())

    def upload(self, host: Any, weights: bool) -> Any:
        """Copy a dense CPU tensor. Only what is known to be a model's `weights` may stay on the lender's disk."""
        return self.lease.within(self._upload, host, weights)

    def download(self, tensor: Any, host: Any) -> None:
        """Copy a dense tensor into a CPU tensor of the same layout."""
        if size := tensor.numel() * tensor.element_size():
            pointer = tensor.data_ptr()
            fetch = Fetch(handles[pointer >> OFFSET_BITS], ENGINE, (pointer & OFFSET_MASK, size))
            self.lease.within(self._wait, fetch, _bytes_of(host, size))

    def on_host(self, tensor: Any, download: Callable[[Any], Any]) -> Any:
        """Return a CPU copy that nobody may change. It is used again until this device is next given a call.

        A model that is split over devices hands the same mask and positions to each of its layers.
        """
        with self.lease.alone:
            meter, kept = self.lease.meter, self._on_host
            if meter.ops != self._on_host_at or self._recording is not None:
                kept.clear()
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
            if (host := kept.get(key)) is None:
                host = download(tensor)
                if len(kept) < _MOST_ON_HOST and host.nbytes <= _ON_HOST_BYTES:
                    kept[key] = host
            self._on_host_at = meter.ops
            return host

    def grown(self, storage_bytes: Any, nbytes: int) -> Any:
        """Enlarge the storage of a tensor of bytes, and return all of it under a new pointer."""
        return self.call_as(_GROW, (storage_bytes, nbytes), [layout_of(torch.uint8, (nbytes,))])[0]

    def rehome(self, storage: Any, other: Any) -> None:
        self.lease.within(self._memory.rehome, storage, other)

    def call_as(self, operator: Operator, args: Any, layouts: Layouts, leaves: tuple[bool, ...] = ()) -> list[Any]:
        """Call a service whose results are known."""
        results: list[Any] = self.lease.within(self.run, operator, args, {}, leaves, tuple(layouts))
        return results

    @contextlib.contextmanager
    def recorded(self) -> Iterator[Recording]:
        """Note the calls that this thread forwards. Other threads wait meanwhile."""
        with self.lease.alone:
            outer, recording, caching = self._recording, Recording(), torch.is_autocast_cache_enabled()
            if outer is not None:
                outer.spoilt = True
            try:
                self._recording, self._basic_settings = recording, ()  # so that it carries its own settings
                torch.set_autocast_cache_enabled(False)  # a cast from an earlier call would not be in it
                yield recording
            finally:
                self._recording = outer
                torch.set_autocast_cache_enabled(caching)

    def run_graph(
        self, define: Define, layouts: Layouts, needs: int, hidden: int, inputs: list[int], numbers: list[Any]
    ) -> list[Any]:
        def run() -> Any:
            lease, memory, key = self.lease, self._memory, (define.args[0], *define.written)
            lease.collect()
            if (plan := self._plans.get(key)) is None:
                slot = lease.define(define, self._plans, key)
                plan = self._plans[key] = _Plan(slot, define, layouts, lease.sync, needs, hidden)
            if self._recording is not None:
                self._recording.spoilt = True
            self._basic_settings = ()  # it leaves the lender with its own
            if plan.waits or memory.held + plan.needs > memory.safe or self._graphs_ahead >= _GRAPHS_AHEAD:
                return self._run_waiting(plan, inputs, numbers)
            self._graphs_ahead += 1
            lease.meter.ops += 1
            first = lease.new_handles(len(layouts))
            try:  # it is sent first, so that the lender computes while its results are made here
                lease.send(Call(plan.slot, inputs, numbers, first), now=True)
                return memory.tensors(layouts, first, plan.hidden)
            except BaseException:
                lease.drop(range(first, first + len(layouts)))
                raise

        results: list[Any] = self.lease.within(run)
        return results

    def run(
        self,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        leaves: tuple[bool, ...] = (),
        known: tuple[Layout | None, ...] | None = None,
    ) -> Any:
        """With the lease taken, forward a call and return its new tensors. With `leaves`, a tape is kept.

        The last result is then the tape's token, and the token's `backward_pass` the operator that runs it.
        """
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
        key = tuple(parts)
        plan = self._plans.get(key)
        if plan is None:
            return self._run_new(operator, args, kwargs, key, inputs, numbers)
        lease = self.lease
        meter = lease.meter
        layouts, single, needs = plan.layouts, plan.single, plan.needs
        memory = self._memory
        if needs > _SMALL_BYTES or len(lease.dead) > _FREES_TOGETHER or memory.held + needs > memory.safe:
            lease.collect()
        if (
            plan.waits
            or layouts is None
            or memory.held + needs > memory.safe
            or meter.ops - meter.ops_at_reply > self._ahead
            or (plan.doubt is not None and plan.doubt(args, kwargs, inputs))
        ):
            return self._run_waiting(plan, inputs, numbers)
        meter.ops += 1
        first = lease.new_handles(len(layouts))
        # Made before the call is queued, so that an interruption cannot leave results that nothing frees.
        results = [memory.tensor(single, first)] if single else self._results(plan, layouts, first)
        command = Call(plan.slot, inputs, numbers, first)
        lease.send(command)
        if self._recording is not None:
            self._note(plan, command)
        return results

    def _results(self, plan: _Plan, layouts: Layouts, first: int) -> list[Any]:
        results = self._memory.tensors(layouts, first, plan.hidden)
        if plan.backward is not None:
            results[-1].backward_pass = plan.backward
        return results

    def _note(self, plan: _Plan, call: Call) -> None:
        if (recording := self._recording) is not None:
            repeatable = plan.layouts is not None and not plan.waits and plan.define.operation != _GROW.name
            recording.spoilt |= not repeatable
            recording.call(plan.define, call, plan.needs, plan.backward is not None)

    def _run_new(
        self, operator: Operator, args: Any, kwargs: Any, key: tuple[Any, ...], inputs: list[int], numbers: list[Any]
    ) -> Any:
        _, _, leaves, known, settings, *_ = key
        self.lease.collect()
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
        if outs and (isinstance(predicted, Unknown) or [each and each.shape for each in predicted] != _shapes(outs)):
            raise Misfit
        if known is None and (outs or operator.in_place) and not isinstance(predicted, Unknown):
            predicted = []
        family = family_of(operator, args, kwargs, leaves, settings) if predicted else None
        if family is not None and isinstance(predicted, list):
            predicted = self._in_learnt_order(predicted, family)
        trial = trial_of(operator, named)
        if not isinstance(predicted, Unknown):
            plan = self._plan(define, [*predicted, TOKEN] if any(leaves) else predicted, key, args, family)
            plan.doubt = doubt_of(operator, named, plan.single and plan.single.dtype)
            if trial is not None and trial not in self._tried:
                plan.doubt, plan.trial = always, (trial, plan.doubt)
            return self.run(operator, args, kwargs, leaves, known)
        results = self._run_waiting(self._plan(define, None, key, args, family), inputs, numbers)
        self._tried.add(trial)
        if predicted is Unknown.LEARN:
            layouts = [each if each is None else like(each) for each in results]
            plan = self._plan(define, layouts, key, args, family)
            plan.doubt = doubt_of(operator, named, plan.single and plan.single.dtype)
            if family is not None:
                self._orders[family] = [each and order_of(each.shape, each.strides) for each in layouts]
        return results

    def _in_learnt_order(self, layouts: Layouts, family: Hashable) -> Layouts | Unknown:
        if (orders := self._orders.get(family)) is None:
            return Unknown.LEARN if self._recording is None else layouts  # a wait would spoil the recording
        return [
            in_order(layout, order) if layout and order and len(order) == len(layout.shape) else layout
            for layout, order in zip(layouts, itertools.chain(orders, itertools.repeat(None)), strict=False)
        ]

    def _define(self, define: Define, layouts: Layouts | None, key: tuple[Any, ...]) -> _Plan:
        define.results = None if layouts is None else [each.spec if each else NOTHING for each in layouts]
        slot = self.lease.define(define, self._plans, key)
        plan = self._plans[key] = _Plan(slot, define, layouts, key[0].waits or self.lease.sync)
        return plan

    def _plan(self, define: Define, layouts: Layouts | None, key: tuple[Any, ...], args: Any, family: Any) -> _Plan:
        operator, _, leaves, *_ = key
        plan, size = self._define(define, layouts, key), _size(layouts)
        scratch = guess_scratch(operator, args, size)
        plan.needs = size + scratch
        if any(leaves):
            plan.backward, plan.hidden = Backward(family, scratch), scratch if operator.tuned == "all" else 0
        elif layouts and len(layouts) == 1:
            plan.single = layouts[0]
        return plan

    def _run_waiting(self, plan: _Plan, inputs: list[int], numbers: list[Any]) -> Any:
        """A call that is waited for fails at its own line, and poisons nothing.

        So a call that may not fit in memory waits. The program can then catch the error and carry on.
        """
        lease, layouts = self.lease, plan.layouts
        far_ahead = lease.meter.ops - lease.meter.ops_at_reply > self._ahead
        tight = self._memory.held + plan.needs > self._memory.safe
        if measuring := tight and layouts is not None:
            lease.send(self._service_call(_WATCH, (), 0, False))
        lease.meter.ops += 1
        first = lease.new_handles(MAX_RESULTS if layouts is None else len(layouts))
        results = [] if layouts is None else self._results(plan, layouts, first)
        started = perf_counter()
        call = Call(plan.slot, inputs, numbers, first)
        self._note(plan, call)
        reply = self._wait(call)
        if plan.trial is not None:
            (family, plan.doubt), plan.trial = plan.trial, None
            self._tried.add(family)
        if far_ahead:
            fitting = self._ahead * min(2.0, _BACKLOG_S / (perf_counter() - started))
            self._ahead = int(min(max(fitting, _FEWEST_AHEAD), _MOST_AHEAD))
        if layouts is None:
            if reply.results is None:
                return reply.value
            results = self._results(plan, [self._described(spec) for spec in reply.results], first)
        if measuring:
            self._take_measure(plan, results, self._converted(reply.value, Usage))
        elif self._memory.held > self._memory.safe:
            self._measure_room()
        return results

    def _take_measure(self, plan: _Plan, results: list[Any], usage: Usage) -> None:
        size = _size(plan.layouts)
        if plan.hidden or plan.backward:
            plan.hidden = max(0, usage.kept - size)
            self._memory.recount(results[-1], plan.hidden)
        if usage.taken is not None:
            plan.needs = max(usage.taken, usage.kept)
        self._memory.note_room(usage.room)

    def _measure_room(self) -> None:
        self._memory.note_room(self._ask_service(_ROOM, Memory, ()))

    def _described(self, spec: Spec) -> Layout | None:
        too_large = math.prod(size or 1 for size in spec.shape) > (2**62 if 0 in spec.shape else OFFSET_MASK)
        if spec.dtype and (spec.dtype not in DTYPES_BY_NAME or len(spec.shape) != len(spec.strides) or too_large):
            raise ProtocolError(f"{self.lease.lender.name} described a result that is no tensor. Update NearGPU there.")
        return layout_of(DTYPES_BY_NAME[spec.dtype], spec.shape, spec.strides) if spec.dtype else None

    def _wait(self, question: Question, into: memoryview | None = None) -> Reply:
        self._graphs_ahead = 0
        if self._recording is not None and type(question) is not Call:
            self._recording.spoilt = True
        try:
            return self.lease.ask(question, into)
        except (OutOfMemory, OperationFailed) as error:
            raise self._as_pytorch_would(error) from None

    def _as_pytorch_would(self, error: Error) -> Error:
        if isinstance(error, OutOfMemory):
            self._memory.safe = 0
            # Libraries know the case by these first words.
            return blended(OutOfMemory, "OutOfMemoryError", f"CUDA out of memory. {error}")
        return blended(OperationFailed, familiar_type(error) or "RuntimeError", str(error))

    def _service_call(self, service: Operator, args: Any, output: int, waits: bool) -> Call:
        self.lease.collect()
        key: list[Any] = [service]
        call = Call(0, [], [], output)
        scan(args, key, call.inputs, call.numbers, service.varying)
        plan = self._plans.get(tuple(key))
        if plan is None:
            writer = Writer(service.name, self.device, service.varying, ())
            define = Define(0, ENGINE, service.name, [writer.write(arg, "", False) for arg in args], {}, None, [])
            plan = self._define(define, None if waits else [], tuple(key))
        call.slot = plan.slot
        if self._recording is not None and service not in (_ROOM, _WATCH):
            self._recording.spoilt |= service is not _SETTINGS
            self._recording.call(plan.define, call)
        return call

    def _ask_service(self, service: Operator, answer: type[T], args: Any) -> T:
        return self._converted(self._wait(self._service_call(service, args, 0, True)).value, answer)

    def _converted(self, value: Any, answer: type[T]) -> T:
        try:
            return msgspec.convert(value, answer)
        except msgspec.ValidationError as error:
            raise ProtocolError(
                f"{self.lease.lender.name} gave a malformed answer ({error}). Update NearGPU."
            ) from None

    def _hold(self, service: Operator) -> Held:
        held = Held(self.lease.new_handles(1))
        self.lease.free_with(held, held.handle)
        self.lease.send(self._service_call(service, (), held.handle, False))
        return held

    def _send_settings(self, basic: tuple[Any, ...]) -> None:
        settings = {family: [*map(call, readers)] for family, readers in SETTINGS.items()}
        values = (dtype_name(basic[0]), *basic[1:], *settings["all"])
        self.lease.send(self._service_call(_SETTINGS, values, 0, False))
        self._basic_settings, self._settings = basic, settings
        self._settings_keys |= {family: repr(values) for family, values in settings.items()}

    def _upload(self, host: Any, weights: bool) -> Any:
        lease, layout = self.lease, layout_of(host.dtype, host.shape, host.stride())
        spec, data = layout.spec, _bytes_of(host, layout.nbytes)
        lease.collect()
        handle = lease.new_handles(1)
        tensor = self._memory.tensor(layout, handle)
        lease.meter.ops += 1
        lease.meter.moves += 1
        if layout.nbytes <= INLINE_BYTES:
            lease.meter.bytes_up += layout.nbytes
            lease.send(Upload(handle, ENGINE, spec, data.tobytes()))
            if self._recording is not None:  # nothing that is recorded reads more of the host than single numbers
                self._recording.upload(handle, spec, data.tobytes())
        else:
            if self._recording is not None:
                self._recording.spoilt = True
            try:
                self._cached.upload(handle, spec, data, weights)
            except (OutOfMemory, OperationFailed) as error:
                raise self._as_pytorch_would(error) from None
        if self._memory.held > self._memory.safe:
            self._measure_room()  # which also raises if there was none
        return tensor


_service: Callable[[str], Operator] = functools.cache(Operator)


def _shapes(tensors: list[Any]) -> list[Any]:
    return [tuple(tensor.shape) for tensor in tensors]


def _size(layouts: Layouts | None) -> int:
    return sum(layout.nbytes for layout in layouts or () if layout)


def _bytes_of(host: Any, size: int) -> memoryview:
    """Not through NumPy, after which PyTorch never lets a storage grow. The caller keeps the tensor alive."""
    return memoryview((ctypes.c_char * size).from_address(host.data_ptr()) if size else b"").cast("B")
