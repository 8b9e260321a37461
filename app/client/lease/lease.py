"""One program's use of one device.

A front end calls `define`, `submit`, `request`, `upload` and `download`, which take the lock and keep the meter.
Results are made by a function that it passes in, before their call is queued, so that an interruption cannot leave
results that nothing frees.
"""

import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from threading import get_ident
from time import perf_counter
from typing import Any, TypeVar

import msgspec

from ...api.actions import PostFigures
from ...api.records import LeaseState
from ...control.client import Control
from ...errors import Error, LeaseClosed, LenderLost, ProtocolError
from ...link.channel import Channel, Loss, Notice
from ...link.opening import Link
from ...protocol.codec import encode
from ...protocol.lease import (
    Call,
    Fetch,
    Free,
    Reply,
    Spec,
    Synchronize,
    Upload,
)
from ...protocol.limits import HEARTBEAT_S, INLINE_BYTES
from ...store.pairings import Lender
from . import notices, signals
from .commands import METERED, CommandStream, metered
from .meter import Meter, inside_any
from .panel import Panel
from .templates import Slots, Template
from .uploads import Cached, chunks_of

_FREES_TOGETHER = 32  # may gather behind small calls, which saves a command for each

FORKED = (
    "A forked process cannot use its parent's lease. Start it with the spawn method, or call neargpu.borrow() in it."
)

R = TypeVar("R")

log = logging.getLogger(__name__)


class Held:
    """Owns a handle to something on the lender that needs no other object here, such as an event."""

    __slots__ = ("__weakref__", "handle")
    handle: int


def _no_results(first: int) -> Any:
    return None


class Lease(CommandStream):
    def __init__(self, home: Path, link: Link, loss: Loss, meter: Meter, program: str, sync: bool) -> None:
        self.sync = sync  # every call waits, so that an error is raised at its own line
        signals.wrap_handlers()
        self.home = home
        self._program = program  # as the window's panel calls it
        self._closed = False
        self._link, lender = link, link.lender
        self.earlier_end: Error | None = None  # of the lease whose place it has taken
        self.id, self.device, self.require = link.opened.lease, link.opened.device, link.require
        number = self.device.id.partition(":")[2]  # which tells two of a kind apart
        self.label = f"{self.device.name}{f' #{number}' * (number not in ('', '0'))} on {lender.name}"
        super().__init__(
            Channel(link.first_connection, link.resume, lender.name, link.grace_s, loss), meter, lender.name
        )
        self._channel.on_notice = notices.Callbacks(lambda: self.all_calls).call
        self._channel.on_outage = meter.book_outage
        self.next_handle = 1  # none is ever used twice
        self._slots, self._cached = Slots(), Cached()
        pinged = perf_counter()
        self._channel.await_answer()
        meter.opened(self.label, perf_counter() - pinged)
        threading.Thread(target=self._flush_loop, name="neargpu-flush", daemon=True).start()
        self.panel = Panel(Control(home), self._figures)

    @property
    def lender(self) -> Lender:
        return self._link.lender

    @property
    def state(self) -> LeaseState:
        return self._channel.state

    @property
    def notice(self) -> Notice | None:
        return None if self.over else self._channel.notice

    def gone(self, what: str = "This tensor") -> Error:
        """Return the error for something that was made on a lease that has ended: this one, or an earlier one."""
        if self.over:
            return self._refusal()
        why = f" ({self.earlier_end.what})" if self.earlier_end else ""
        return LenderLost(f"{what} is from a lease that has ended{why}", "It is gone for good, and new ones work.")

    def raise_lost_work(self) -> None:
        """Raise why it is over, if calls were under way and the program has not heard of it."""
        if self.over and not (self.settled or self._end_raised):
            raise self._refusal()

    def notes(self) -> list[Any]:
        """Return those given to `free_with`, of all that has not been freed."""
        return [ref.note for ref in self._refs.copy().values() if ref.note is not None]

    def hold(self, handle: int) -> Held:
        held = Held()
        held.handle = handle
        self.free_with(held, handle)
        return held

    @metered
    def define(self, template: Template, cache: dict[Any, Any], key: Hashable, began: float = 0.0) -> None:
        """Send a template, and keep it in `cache` for as long as the lender has it."""
        if began > self.meter.left:
            self.meter.entered = began
        self._define(template, cache, key, True)

    def submit(
        self,
        template: Template,
        inputs: list[int],
        numbers: list[Any],
        make: Callable[[int], R] = _no_results,
        began: float = 0.0,
    ) -> R:
        """Queue a call, and return what `make` makes of its first handle. The caller's own work on it `began` then.

        Nearly every call comes here, so `metered`, `_new_call` and `_send` are written out. That saves some 4%.
        """
        with self.exclusive:
            meter, slot, frees = self.meter, template.slot, self._pending_frees
            if slot is None or template.kind != "work" or template.urgent or self.sync or self.observer or self.lane:
                return self._submit_unusual(template, inputs, numbers, make, began)
            if self._channel.lost is not None or meter.entered is not None:
                raise self._refusal()
            try:
                meter.inside_any_at_entry, meter.entered = (
                    inside_any[0],
                    began if began > meter.left else perf_counter(),
                )
                if self._interrupted or get_ident() != self._thread:
                    self._change_caller()
                call = Call(slot, inputs, numbers, self.next_handle)
                self.next_handle += template.handles
                self.calls += 1
                meter.ops += 1
                if frees and (not template.small or len(frees) > _FREES_TOGETHER):
                    if len(frees) == 1:  # the call carries it, which spares a command
                        call.frees = (frees[0].handle,)
                    else:
                        self._collect()
                results = make(call.output)
                if self._batch_bytes + len(encoded := encode(call)) < self._batch_limit:
                    self._batch_bytes += len(encoded)
                    self._batch.append(encoded)
                else:
                    self._send(call)
                if call.frees:
                    self._refs.pop((ref := frees.popleft()).handle, None)
                    if ref.note is not None:
                        self.on_free(ref.note)
                return results
            finally:
                try:
                    meter.leave()
                finally:
                    meter.entered = None
                if self._idle or signals.pending:
                    self._after_call()

    @metered
    def _submit_unusual(
        self, template: Template, inputs: list[int], numbers: list[Any], make: Callable[[int], R], began: float
    ) -> R:
        call = self._new_call(template, inputs, numbers, began)
        if self.sync and template.kind != "service":
            return (make(call.output), self._ask(call))[0]
        if not template.small:
            self._collect()
        if not template.urgent:
            results = make(call.output)
            self._send(call)
            return results
        try:
            self._send(call, now=True)
            return make(call.output)
        except BaseException:  # free the results that an interruption has left with no owner
            self._queue(encode(Free([each for each in range(call.output, self.next_handle) if each not in self._refs])))
            raise

    @metered
    def request(
        self,
        template: Template,
        inputs: list[int],
        numbers: list[Any],
        make: Callable[..., R] = _no_results,
        began: float = 0.0,
    ) -> tuple[R, Reply]:
        """As `submit`, but wait, so that a failure is raised here and poisons nothing.

        If the template does not give the results, `make` is called afterwards, and also gets the reply.
        """
        call = self._new_call(template, inputs, numbers, began)
        if template.define.results is not None:
            return make(call.output), self._ask(call)
        reply = self._ask(call)
        return make(call.output) if make is _no_results else make(call.output, reply), reply

    @metered
    def upload(
        self,
        engine: str,
        spec: Spec,
        size: int,
        data: memoryview | Iterable[memoryview],
        make: Callable[[int], R],
        lasting: bool = False,
    ) -> R:
        """Send an array. Bytes that come whole may be in the lender's cache, and stay there if they are `lasting`."""
        self._collect()
        command, meter = Upload(self.next_handle, engine, spec, None), self.meter
        self.next_handle += 1
        result = make(command.handle)
        if size <= INLINE_BYTES:
            command.data = bytes(data) if isinstance(data, memoryview) else b"".join(data)
        if self.observer is not None:
            self.observer(command, None)
        meter.ops += 1
        meter.moves += 1
        self.calls += 1
        if command.data is not None:
            meter.bytes_up += size
            self._send(command)
        elif isinstance(data, memoryview) and self._cached.recall(self._ask, command, data, lasting):
            meter.bytes_cached += size
            self.progress.begin(size)
            self.progress.advance(size)
        else:
            self.calls += 1  # the cache may have answered since
            self._send_chunks(command, chunks_of(data) if isinstance(data, memoryview) else data, size)
        return result

    @metered
    def download(self, fetch: Fetch, into: memoryview) -> None:
        self._ask(fetch, into)

    @metered
    def synchronize(self, every_thread: bool = False, /) -> Reply:
        return self._ask(Synchronize(every_thread))

    @metered
    def collect(self) -> None:
        """Free what the program has dropped."""
        self._collect()

    @metered
    def resume_lane(self) -> None:
        """Take what the lane has written, and let it go on."""
        if self._batch_bytes >= self._batch_limit:
            self._send_full_batch()

    def note_local(self, operator: str, seconds: float) -> None:
        """Count an operator that had to run on this machine."""
        with self.exclusive:
            calls, before = self.meter.local.get(operator, (0, 0.0))
            self.meter.local[operator] = calls + 1, before + seconds

    def answer(self, reply: Reply, shape: type[R]) -> R:
        """Return a reply's value, checked."""
        try:
            return msgspec.convert(reply.value, shape)
        except msgspec.ValidationError as error:
            raise ProtocolError(
                f"{self.lender.name} gave a malformed answer ({error}). Update NearGPU there."
            ) from None

    def _define(self, template: Template, cache: dict[Any, Any], key: Hashable, alone: bool = False) -> int:
        slot = self._slots.take(template, cache, key)
        if self.lane is not None:
            self.lane.forget(slot, alone)
        self._send(template.define)
        template.slot, cache[key] = slot, template
        return slot

    def _new_call(self, template: Template, inputs: list[int], numbers: list[Any], began: float) -> Call:
        meter, slot = self.meter, template.slot
        if began > meter.left:
            meter.entered = began
        if slot is None:  # it was never sent, or has lost its slot since the caller looked it up
            slot = self._define(template, {}, None)
        call = Call(slot, inputs, numbers, self.next_handle)
        self.next_handle += template.handles
        if (kind := template.kind) != "service":
            self.calls += 1
            meter.ops += 1
            if kind == "move":
                meter.moves += 1
        if self.observer is not None:
            self.observer(call, template)
        return call

    def _figures(self) -> PostFigures:
        where, ending = (self.id, self.lender.id, self.device.id), self.ending
        lost = ending is not None and not isinstance(ending, LeaseClosed)
        figures = PostFigures(*where, self._program, not ending, self.meter.report(), self.state, pid=os.getpid())
        figures.lost, figures.working, figures.left_s = lost, self.in_mid_call, self._channel.left_s
        return figures

    def close(self, finish: bool) -> None:
        """End the lease. With `finish`, first wait for queued work, and raise any error that nobody has seen."""
        if self._closed:
            return
        self._closed = True
        try:
            if finish and (self._turns > 1 or not self.settled) and not self.over:
                self.synchronize(True)
        finally:
            # Another thread may be deep in a wait. Closing the connection under it ends the lease as well.
            locked = self.exclusive.acquire(timeout=HEARTBEAT_S)
            self._end("This lease is closed, and its arrays are gone. Call .get() on results before it closes.", locked)
            if locked:
                self.exclusive.release()
            self.panel.close()

    def disown(self) -> None:
        """In a forked child: leave the parent's lease alone."""
        self.exclusive, self._closed = threading.RLock(), True
        self._end(FORKED, False)

    def _end(self, message: str, say_goodbye: bool) -> None:
        self._channel.close(say_goodbye)
        self._channel.lost = self._channel.lost or LeaseClosed(message)
        if self.lane is not None:
            self.lane.close()
        log.debug("Lease %s is over. %s", self.id, self._channel.lost)
        if say_goodbye:  # and so no other thread is reading
            self._channel.retire()
        self.progress.end()
        self.meter.stop()


METERED.add(Lease.submit.__code__)
