"""Carries out a lease's commands in order. A failure poisons what it touches and is kept for the next wait."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, cast

from ..errors import Error, Failure, OperationFailed, OutOfMemory, ProtocolError, Unsupported, familiar_type
from ..protocol.codec import encode
from ..protocol.devices import ARRAYS, TORCH
from ..protocol.lease import (
    Abandon,
    Call,
    Caller,
    Command,
    Define,
    Fetch,
    Free,
    Hints,
    Question,
    Recall,
    Reply,
    Synchronize,
    Upload,
    decode_commands,
    join_commands,
)
from ..protocol.limits import INLINE_BYTES, MAX_TEMPLATE_BYTES
from ..protocol.ops import services
from .budget import Budget
from .core_loop import CoreLoop
from .engine import Answer, DeviceFault, Engine, Prepared
from .handles import Handles, Poisoned
from .interchange import Interchange
from .services import Services
from .unreported import Unreported
from .uploads import Keeping, UploadCache

# Memory can run out half way through a call, and a result is held to its prediction once it is there.
_AFTER_WRITING = (OutOfMemory.__name__, Unsupported.__name__)
_NO_COMMANDS = join_commands([])


_Server = Engine | Services | Interchange


class _Template(NamedTuple):
    operation: str
    results: int | None
    written: list[int]
    ready: tuple[_Server, Prepared] | Failure


@dataclass(slots=True)
class _Arriving:
    """An upload whose chunks are still coming. It has no handle yet, so nothing can read it half filled."""

    handle: int
    engine: Engine
    array: Any
    size: int
    keeping: Keeping | None
    offset: int = 0


class Session:
    def __init__(
        self, start: Callable[[str, Handles], Engine], lender: str, budget: Budget, cache: UploadCache | None = None
    ) -> None:
        self.budget = budget
        self._cache = cache
        self.device_s = 0.0  # spent in the engines
        self._start = start
        self._engines: dict[str, Engine] = {}
        self._lender = lender
        self._handles = Handles(budget)
        self._templates: dict[int, _Template] = {}
        self._core_loop: CoreLoop | None = None
        self._thread = 0
        self._unreported = Unreported()
        self._arriving: _Arriving | None = None
        self._answered: tuple[Reply, Question, int] | None = None  # the latest, with its thread
        self._steps: dict[type, Callable[[Any], object]] = {
            Call: self.call,
            Free: self._free,
            Define: self._define,
            Upload: self._upload,
            Caller: self._switch_thread,
            Abandon: self._abandon,
        }

    def execute_encoded(self, commands: bytes) -> None:
        if self._core_loop is None or commands == _NO_COMMANDS:
            self.execute(decode_commands(commands))
        else:
            self._in_a_batch(self._core_loop.execute, commands)

    def execute(self, commands: list[Command]) -> None:
        self._in_a_batch(self._run_each, commands)

    def _run_each(self, commands: list[Command]) -> None:
        for command in commands:
            self._steps[type(command)](command)

    def _in_a_batch(self, run: Callable[[Any], None], commands: list[Command] | bytes) -> None:
        if self._arriving is not None:  # the borrower was interrupted, and never learnt that handle
            self._drop_arriving()
        if commands:
            if self.budget.pools:
                self.keep_house(self.budget.settle)  # so that their caps follow what other leases have taken meanwhile
            self._mark(True)
            run(commands)
            self._mark(False)
            self.keep_house(self.budget.settle)

    def step(self, command: Command) -> None:
        self._steps[type(command)](command)

    def prepared(self, slot: int) -> Prepared | None:
        ready = self._templates[slot].ready
        return None if isinstance(ready, Failure) else ready[1]

    def keep_house(self, chore: Callable[[], None]) -> None:
        """Run a chore of the budget's and note its failure: an allocator can be first to meet a kernel's fault."""
        try:
            chore()
        except Exception as error:
            self.budget.tidy_at = None
            self._note("An earlier call", error)

    def receive_chunk(self, data: bytes | memoryview) -> None:
        arriving = self._arriving
        if arriving is None:
            return  # the upload has already failed
        if arriving.offset + len(data) > arriving.size:
            raise ProtocolError("An upload is longer than its array.")
        try:
            arriving.engine.write(arriving.array, arriving.offset, data)
            arriving.offset += len(data)
            if arriving.keeping is not None:
                arriving.keeping.add(data)
            if arriving.offset == arriving.size:
                self._arriving = None
                if arriving.keeping is not None:
                    arriving.keeping.finish()
                self._handles.put(arriving.handle, arriving.array, *arriving.engine.storage(arriving.array))
        except Exception as error:
            self._drop_arriving()
            self._handles.put_poison(arriving.handle, self._note("An upload", error))

    def _drop_arriving(self) -> None:
        arriving, self._arriving = self._arriving, None
        if arriving is not None and arriving.keeping is not None:
            arriving.keeping.abandon()

    def answer(self, request: int, question: Question) -> tuple[Reply, Iterator[memoryview] | None]:
        """Return the reply, and the chunks that follow it."""
        reply, chunks = Reply(request), None
        try:
            every_thread = isinstance(question, Synchronize) and question.every_thread
            if failure := self._unreported.take(self._thread, every_thread):
                raise Poisoned(failure)
            if isinstance(question, Call):
                self._answer_call(question, reply)
            elif isinstance(question, Recall | Hints):  # which need not wait for the device
                reply.value = self._cache and (
                    self._recall(question) if type(question) is Recall else self._cache.hints()
                )
                reply.device_total_s, self._answered = self.device_s, (reply, question, self._thread)
                return reply, None
            reply.busy_total_s = self._synchronize()
            if isinstance(question, Fetch):
                chunks = self._fetch(question, reply)
            elif isinstance(question, Synchronize):
                reply.memory_used = self.budget.used
        except Exception as error:
            reply.failure = self._failure("A wait", error)
        reply.device_total_s = self.device_s
        self._answered = reply, question, self._thread
        return reply, chunks

    def _recall(self, recall: Recall) -> bool:
        engine = self.engine(recall.engine)
        self._handles.check_room(size := engine.size_of(recall.spec))
        array = engine.allocate(recall.spec)
        found = self._cache is not None and self._cache.recall(
            recall.name, size, functools.partial(engine.write, array)
        )
        if found:
            self._handles.put(recall.handle, array, *engine.storage(array))
        return found

    def _answer_call(self, call: Call, reply: Reply) -> None:
        self._mark(True)
        result = self.call(call, unseen=False)
        self._mark(False)
        if isinstance(result, Failure):
            self._unreported.take(self._thread)
            raise Poisoned(result)
        engine, values = result
        if type(values) is Answer:
            reply.value = values.value
        elif self._templates[call.slot].results is None:
            reply.sequence = type(values) is tuple
            reply.results = [engine.describe(value) for value in (values if reply.sequence else (values,))]
        elif isinstance(engine, Engine):
            reply.value = engine.usage()

    def _fetch(self, fetch: Fetch, reply: Reply) -> Iterator[memoryview] | None:
        (array,) = self._handles.values([fetch.handle])
        chunks = self.engine(fetch.engine).read(array, fetch.part)
        first = next(chunks, memoryview(b""))
        if len(first) > INLINE_BYTES:
            return itertools.chain((first,), chunks)
        reply.data = first.tobytes()
        return None

    def _synchronize(self) -> float:
        started = perf_counter()
        timed = [busy for engine in self._engines.values() if (busy := engine.synchronize()) is not None]
        if not timed:
            return self.device_s
        self.device_s += perf_counter() - started
        return max(timed)  # each engine's clock runs through every batch

    def _mark(self, busy: bool) -> None:
        started = perf_counter()
        for engine in self._engines.values():
            try:
                engine.mark(busy)
            except Exception as error:  # a GPU reports an earlier kernel's fault on whatever touches it next
                self._note("An earlier call", error)
        self.device_s += perf_counter() - started  # a device whose queue is full makes us wait here

    def engine(self, name: str) -> Engine:
        if name not in self._engines:
            engine = self._engines[name] = self._start(name, self._handles)
            if engine.core is not None:
                self._core_loop = CoreLoop(engine.core, self._handles, self)
        return self._engines[name]

    def _define(self, define: Define) -> None:
        if len(encode(define)) > MAX_TEMPLATE_BYTES:
            raise ProtocolError("A template is too large.")
        ready: tuple[_Server, Prepared] | Failure
        try:
            engine = self.engine(define.engine)
            if define.operation.startswith(services.PREFIX):
                server = Services(engine, self.budget)
                ready = server, server.prepare(define.operation, self._lender)
            elif define.operation in (services.TO_ARRAY, services.TO_TENSOR):
                both = Interchange(cast(Any, self.engine(ARRAYS)), cast(Any, self.engine(TORCH)), self._handles)
                ready = both, both.prepare(define)
            else:
                ready = engine, engine.prepare(define)
        except Exception as error:
            ready = self._failure(define.operation, error)
        results = None if define.results is None else sum(bool(spec.dtype) for spec in define.results)
        self._templates[define.slot] = _Template(define.operation, results, define.written, ready)
        if self._core_loop is not None:
            self._core_loop.note(define)

    def call(self, call: Call, unseen: bool = True, raised: Exception | None = None) -> tuple[_Server, Any] | Failure:
        """Run a call. Only an `unseen` failure poisons: one that the program waits for stops it at that line.

        If the core has run it already, this only sees to what it `raised`.
        """
        template = self._templates.get(call.slot)
        if template is None:
            raise ProtocolError(f"Template {call.slot} was never defined.")
        handles, stored, inputs, checks_first = self._handles, 0, [], False
        for handle in call.frees:
            handles.free(handle)
        try:
            if isinstance(template.ready, Failure):
                raise Poisoned(self._keep(template.ready))
            engine, (run, needs, overwrites, checks_first, _, _) = template.ready
            if overwrites and call.inputs and call.inputs[0] not in call.inputs[1:]:
                handles.cure(call.inputs[0], overwrites)
            inputs = handles.values(call.inputs)
            if raised is not None:
                raise raised
            if self.budget.used + needs > self.budget.granted:
                handles.check_room(needs)
            started = perf_counter()
            try:
                result = run(inputs, call.numbers)
            finally:
                self.device_s += perf_counter() - started
            for value in result if type(result) is tuple else (result,):
                if value is not None and type(value) is not Answer:
                    key, size = engine.storage(value)
                    handles.put(call.output + stored, value, key, size)
                    stored += 1
            return engine, result
        except Poisoned as poisoned:
            failure = poisoned.failure  # not news: it was kept when it first happened
            refused = isinstance(template.ready, Failure)
        except Exception as error:
            shapes = ", ".join(str(getattr(value, "shape", "")) for value in inputs[:3])
            failure = self._note(f"{template.operation} of {shapes}" if shapes else template.operation, error)
            refused = checks_first and failure.kind not in _AFTER_WRITING
        for offset in range(stored):
            handles.free(call.output + offset)
        if not unseen:
            return failure
        for offset in range(template.results or 0):
            handles.put_poison(call.output + offset, failure)
        if template.written and refused and self._unreported.keep_refusal(self._thread, failure):
            return failure
        for position in template.written:
            if position < len(call.inputs):
                handles.poison(call.inputs[position], failure)
        return failure

    def _free(self, free: Free) -> None:
        for handle in free.handles:
            self._handles.free(handle)

    def _upload(self, upload: Upload) -> None:
        self._drop_arriving()
        try:
            engine = self.engine(upload.engine)
            size = engine.size_of(upload.spec)
            if upload.data is not None and len(upload.data) != size:
                raise OperationFailed("Its bytes do not fit its shape.")
            self._handles.check_room(size)
            array = engine.allocate(upload.spec)
            keeping = self._cache.keep(upload.keep, size) if self._cache and upload.keep else None
            self._arriving = _Arriving(upload.handle, engine, array, size, keeping)
        except Exception as error:
            self._handles.put_poison(upload.handle, self._note("An upload", error))
        if upload.data is not None:
            self.receive_chunk(upload.data)

    def _abandon(self, abandon: Abandon) -> None:
        if self._answered is None or self._answered[0].id != abandon.request:
            return
        (reply, question, thread), self._answered = self._answered, None
        if reply.failure is not None:
            self._unreported.put_back(thread, reply.failure)
        if isinstance(question, Call):
            for offset in range(len(reply.results or ())):
                self._handles.free(question.output + offset)

    def _switch_thread(self, caller: Caller) -> None:
        self._thread = caller.thread

    def _note(self, what: str, error: Exception) -> Failure:
        return self._keep(self._failure(what, error))

    def _keep(self, failure: Failure) -> Failure:
        self._unreported.keep(self._thread, failure)
        return failure

    def _failure(self, what: str, error: Exception) -> Failure:
        if isinstance(error, Poisoned):
            return error.failure
        if isinstance(error, Error):
            kind, advice = type(error), ""
        elif any(engine.is_out_of_memory(error) for engine in self._engines.values()):
            kind, advice = OutOfMemory, ". Free some arrays, or use smaller ones."
        else:
            kind, advice = OperationFailed, ""
        cause = " ".join([str(error)[:1000] or type(error).__name__, *getattr(error, "__notes__", ())[-1:]])
        if not isinstance(error, Error):
            self._check_device(what[:160])
            if kind is OutOfMemory:
                self.budget.tidy()  # another engine's cache may be what was in the way
        return Failure(kind.__name__, f"{what[:160]} failed on {self._lender}: {cause}{advice}", familiar_type(error))

    def _check_device(self, what: str) -> None:
        """Raise DeviceFault if an error comes back from every call, as CUDA's illegal address or assertion does."""
        for engine in self._engines.values():
            with contextlib.suppress(Exception):
                engine.synchronize()
                continue
            try:
                engine.synchronize()
            except Error:
                pass  # work that the engine had put off failed, and its array keeps the reason
            except Exception as fault:
                cause = str(fault).strip().partition("\n")[0][:300]
                raise DeviceFault(
                    f"The device reported an error that cannot be cleared ({cause}), at or before this: {what}. "
                    "An index out of range is the usual cause; `neargpu run --sync` finds its line."
                ) from None
