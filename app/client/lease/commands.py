"""The inside of a lease: batches commands, does the waits, and frees what the program has dropped.

The calling thread does its own I/O, because handing it to another thread costs milliseconds under the GIL. The flush
thread, under the same lock, only sends a batch that has gone quiet and keeps an unused lease alive.
"""

import contextlib
import functools
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from threading import get_ident
from time import perf_counter, sleep
from types import FrameType
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast

from ...errors import Error, LenderLost, ProtocolError, Unsupported
from ...link.channel import Channel
from ...protocol.codec import encode
from ...protocol.frames import CALLS, CHUNK, REPLY, REQUEST
from ...protocol.lease import (
    Abandon,
    Call,
    Caller,
    Command,
    Free,
    Question,
    Reply,
    Upload,
    decode_reply,
    join_commands,
    join_request,
)
from ...protocol.limits import HEARTBEAT_S, MAX_PAYLOAD
from . import signals
from .meter import Meter
from .progress import Progress
from .templates import Template

_BATCH_BYTES = 1024  # a few dozen calls: few system calls, and the device starts early
_RUSHED_BYTES, _RUSHED_S = 4096, 0.002  # a program that fills batches faster than this gets larger ones
_MAX_COMMAND_BYTES = MAX_PAYLOAD // 2
_FREES_PER_COMMAND = 4096
_QUIET_S = 0.002  # how often the flush thread looks for a batch that nobody is filling
_BUSY_CALLS = 8  # in that time
_IDLE_AFTER_S = 0.01  # any longer, and the flush threads of a large pool would poll without a break

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound="CommandStream")


class HandleRef(weakref.ref[Any]):
    """Notices that the owner of a handle has died."""

    __slots__ = ("handle", "note")
    handle: int
    note: Any  # if not None, it is passed to `Lease.on_free`


class Lane(Protocol):
    """Compiled code that writes a front end's calls and frees by itself, while no thread is inside the lease."""

    @property
    def waiting(self) -> bool: ...
    def unbooked_calls(self) -> int: ...

    def take(self, batch: list[bytes]) -> int:
        """Stop it, count its calls, and add its commands to the batch. Return their bytes."""

    def open(self, unanswered: int, space: int) -> None:
        """Let it write about that many bytes for this thread."""

    def shut(self) -> None: ...
    def close(self) -> None: ...
    def forget(self, slot: int, defined: bool = False) -> None: ...


class CommandStream:
    def __init__(self, channel: Channel, meter: Meter, lender: str) -> None:
        self.meter = meter
        self.progress = Progress(lender)
        self.on_free: Callable[[Any], None] = lambda note: None
        self.observer: Callable[[Call | Upload | Question, Template | None], None] | None = None  # of all that is sent
        self.lane: Lane | None = None
        self.exclusive = threading.RLock()  # `with` it, a run of calls has no other thread's in between
        self.calls = self.answered = 0  # how many there have been, and how many at the latest reply
        self._channel, self._lender = channel, lender
        self._batch: list[bytes] = []
        self._batch_bytes = 0
        self._batch_limit, self._filled_at = _BATCH_BYTES, 0.0
        self._thread = 0
        self._turns = 0  # how often the calling thread has changed
        self._interrupted = False  # a wait has not seen its reply
        self._end_raised = False  # the program has been told that it is over
        self._requests = 0
        self._refs: dict[int, HandleRef] = {}
        self._pending_frees: deque[HandleRef] = deque()
        self._queue_free = self._pending_frees.append
        self._wake = queue.SimpleQueue[None]()  # an Event's lock would deadlock a signal's handler
        self._idle = False

    @property
    def over(self) -> bool:
        return self._channel.lost is not None

    @property
    def ending(self) -> Error | None:
        """Why it is over."""
        return self._channel.lost

    @property
    def settled(self) -> bool:
        """Whether the lender has answered since the latest call."""
        return self.all_calls == self.answered and not self._interrupted

    @property
    def all_calls(self) -> int:
        return self.calls + (self.lane.unbooked_calls() if self.lane else 0)

    @property
    def settled_here(self) -> bool:
        """Whether this thread has no error to come. An answer to another thread does not bring it."""
        return self.settled and self._thread in (0, get_ident())

    @property
    def in_mid_call(self) -> bool:
        return self.meter.entered is not None

    def free_with(self, owner: object, handle: int, note: Any = None) -> None:
        # The callback is written in C, so no Python runs in a finalizer, where Ctrl-C would be swallowed.
        ref = HandleRef(owner, self._queue_free)
        ref.handle = handle
        ref.note = note
        self._refs[handle] = ref

    def _refusal(self) -> Error:
        if self._channel.lost is not None:
            self._end_raised = True
            return self._channel.lost.with_traceback(None)
        return Unsupported(
            "A borrowed device cannot be used from a finalizer, or while a wait for it is being broken off."
        )

    def _after_call(self) -> None:
        if (lane := self.lane) is not None and self._thread == get_ident() and not (self._interrupted or self.observer):
            lane.open(self.calls - self.answered, self._batch_limit - self._batch_bytes)
        if self._idle and (self._batch or lane is not None):
            self._idle = False
            self._wake.put(None)
        if signals.pending:
            signals.run_pending()

    def _take_the_rest(self) -> None:
        """A lane may have more frees than one command holds."""
        while self.lane is not None and self._batch_bytes > _RUSHED_BYTES and self.lane.waiting:
            self._flush()
            self._batch_bytes += self.lane.take(self._batch)

    def _change_caller(self) -> None:
        if self._interrupted:
            self._queue(encode(Abandon(self._requests)))
            self._interrupted = False
        if (thread := get_ident()) != self._thread:
            self._queue(encode(Caller(thread)))
            self._thread = thread
            self._turns += 1

    def _send(self, command: Command, now: bool = False) -> None:
        """Queue a command. It is on its way within milliseconds."""
        encoded = encode(command)
        if self._batch_bytes + len(encoded) < self._batch_limit and not now:  # the usual case, spared a call
            self._batch_bytes += len(encoded)
            self._batch.append(encoded)
        else:
            self._queue(encoded)
            self._send_full_batch()

    def _send_full_batch(self) -> None:
        filled_at, self._filled_at = self._filled_at, perf_counter()
        self._batch_limit = _RUSHED_BYTES if self._filled_at - filled_at < _RUSHED_S else _BATCH_BYTES
        self._flush()

    def _send_chunks(self, command: Upload, chunks: Iterable[memoryview], size: int) -> None:
        self._queue(encode(command))
        self._flush()
        channel = self._channel
        started, stalled = perf_counter(), channel.stalled_s
        self.meter.note_upload(size)
        self.progress.begin(size)
        try:
            for chunk in chunks:
                channel.send()
                channel.add(CHUNK, chunk)
                self.meter.bytes_up += len(chunk)
                self.progress.advance(len(chunk))
            channel.send()
        finally:
            self.meter.book_sending(perf_counter() - started, channel.stalled_s - stalled)

    def _ask(self, question: Question, into: memoryview | None = None) -> Reply:
        """Send what is queued and wait for the answer. A download's bytes go `into`."""
        if self.observer is not None and type(question) is not Call:
            self.observer(question, None)
        channel = self._channel
        encoded = self._bounded(encode(question))
        self._collect()
        if channel.outbox.room <= 0 or self._batch_bytes >= 2 * _RUSHED_BYTES:  # a smaller batch goes along
            self._flush()
        self._requests += 1
        self._interrupted = True
        channel.add(REQUEST, join_request(self._requests, self._batch, encoded), self._batch)
        self._batch_bytes = 0
        started = perf_counter()
        try:
            while True:
                kind, _, _, held_ns, payload = channel.receive()
                # Anything else is left over from a wait that was interrupted.
                if kind == REPLY and (reply := decode_reply(payload)).id == self._requests:
                    break
            replied = perf_counter()
            if into is not None:
                self.progress.end()
            if into is not None and reply.failure is None:
                self._download(reply, into)
        except ProtocolError as error:
            raise channel.fail(LenderLost(f"The lease on {self._lender} broke", str(error))) from None
        except BaseException:
            self._end_raised = self.over
            # No reply has said where the time went. If one comes later, it moves the device's share out.
            unexplained_s = perf_counter() - started
            self.meter.book_sending(unexplained_s, stalled_s=unexplained_s)
            raise
        download_s = 0.0 if into is None or reply.data is not None else perf_counter() - replied
        self.meter.book_wait(replied - started, held_ns / 1e9, download_s, reply)
        self.answered = self.calls
        errors = [] if reply.failure is None else [reply.failure.error()]
        self._interrupted = False
        if errors:
            raise errors.pop()  # a name for it here would make a cycle, which holds the callers' arrays until collected
        return reply

    def _download(self, reply: Reply, into: memoryview) -> None:
        offset, inline = 0, reply.data
        while offset < len(into):
            kind, _, _, _, chunk = self._channel.receive() if inline is None else (CHUNK, 0, 0, 0, memoryview(inline))
            end = offset + len(chunk)
            if kind != CHUNK or not offset < end <= len(into) or (inline is not None and end != len(into)):
                raise ProtocolError("A download does not fit its array.")
            into[offset:end] = chunk
            self.meter.bytes_down += len(chunk)
            offset = end

    def _queue(self, encoded: bytes) -> None:
        if self._batch_bytes + len(encoded) > _MAX_COMMAND_BYTES:
            self._bounded(encoded)
            self._flush()
        self._batch_bytes += len(encoded)
        self._batch.append(encoded)

    @staticmethod
    def _bounded(encoded: bytes) -> bytes:
        if len(encoded) > _MAX_COMMAND_BYTES:
            raise Unsupported("This call has too many arguments for one message. Split it into smaller calls.")
        return encoded

    def _collect(self) -> None:
        while self._pending_frees:
            self._queue_frees()

    def _queue_frees(self) -> None:
        frees, refs, on_free = self._pending_frees, self._refs, self.on_free
        count = min(len(frees), _FREES_PER_COMMAND)  # finalizers may add more meanwhile
        self._queue(encode(Free([frees[at].handle for at in range(count)])))
        for _ in range(count):  # only now, so that Ctrl-C loses none. A second free does no harm
            refs.pop((ref := frees.popleft()).handle, None)
            if ref.note is not None:
                on_free(ref.note)

    def _flush(self) -> None:
        channel = self._channel
        if channel.outbox.room > 0:
            self._frame_batch()
            if channel.send(patient=False):
                return
        started, stalled = perf_counter(), channel.stalled_s
        try:
            channel.send()
            self._frame_batch()
            channel.send()
        finally:
            self.meter.book_sending(perf_counter() - started, channel.stalled_s - stalled)

    def _frame_batch(self) -> None:
        if self._batch:
            self._channel.add(CALLS, join_commands(self._batch), self._batch)
        self._batch_bytes = 0

    def _flush_loop(self) -> None:
        # Polling while the program is active spares every call the cost of waking a thread.
        seen, calls, active_at = -1, 0, perf_counter()
        while not self.over:
            if perf_counter() - active_at < _IDLE_AFTER_S:
                sleep(_QUIET_S)
            else:
                self._idle = True
                if self.lane is not None:
                    self.lane.shut()  # so the next call comes through Python, and wakes this thread
                if not (self._batch or (self.lane and self.lane.waiting)):
                    with contextlib.suppress(queue.Empty):
                        self._wake.get(timeout=HEARTBEAT_S / 4)
                self._idle = False
            if self._channel.outbox.last != seen:  # the program is sending for itself
                seen, active_at = self._channel.outbox.last, perf_counter()
                calls = self.all_calls
                continue
            if self.all_calls > calls + _BUSY_CALLS:  # and soon will. Taking the lock from it would stall both threads
                calls = self.all_calls
                continue
            with self.exclusive, contextlib.suppress(Error):  # the channel keeps the error for the program's next call
                if self._channel.outbox.room > 0 and not self.over:
                    if self.lane is not None and self.lane.waiting:
                        self._batch_bytes += self.lane.take(self._batch)
                    if self._pending_frees and self._batch_bytes < _RUSHED_BYTES:
                        self._queue_frees()
                    self._frame_batch()
                self._channel.poll()
                self.progress.poll()
            if self._batch or (self.lane and self.lane.waiting):
                sleep(_QUIET_S)
        if self.lane is not None:
            self.lane.close()


def metered(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Run a method with the lease to itself and the meter running. Its arguments go by position."""

    work: Callable[..., R] = method

    @functools.wraps(method)
    def run(self: S, *args: Any) -> R:  # keywords would cost every call a dict
        with self.exclusive:
            if self._channel.lost is not None or self.meter.entered is not None:
                raise self._refusal()
            try:
                if self.lane is not None:
                    self._batch_bytes += self.lane.take(self._batch)
                self.meter.enter()
                if self._batch_bytes > _RUSHED_BYTES:
                    self._take_the_rest()
                self._change_caller()
                return work(self, *args)
            finally:
                try:
                    self.meter.leave()
                finally:
                    self.meter.entered = None  # even if Ctrl-C struck in the line above
                self._after_call()

    return cast(Callable[Concatenate[S, P], R], run)


METERED = {metered(CommandStream._flush).__code__}  # all that are decorated share this code


def _in_mid_call(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code in METERED and frame.f_locals["self"].in_mid_call:
            return True
        frame = frame.f_back
    return False


signals.in_mid_call.append(_in_mid_call)
