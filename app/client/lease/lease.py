"""One program's use of one device: batches commands, does the waits, and frees what the program has dropped.

The calling thread does its own I/O, because handing it to another thread costs milliseconds under the GIL. A keeper
thread, under the same lock, only sends a batch that has gone quiet and keeps an unused lease alive.
"""

import contextlib
import ssl
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from threading import get_ident
from time import perf_counter, sleep
from types import FrameType
from typing import Any, TypeVar

from ...api.records import LeaseState
from ...errors import Error, LenderLost, ProtocolError, Unreachable, Unsupported, VersionMismatch
from ...protocol.codec import encode
from ...protocol.frames import CALLS, CHUNK, REPLY, REQUEST
from ...protocol.lease import (
    Abandon,
    Call,
    Caller,
    Command,
    Define,
    Free,
    Open,
    Question,
    Reply,
    Resume,
    Synchronize,
    Upload,
    decode_reply,
    join_commands,
    join_request,
)
from ...protocol.limits import (
    CONNECT_S,
    HEARTBEAT_S,
    MAX_PAYLOAD,
    MAX_RESULTS,
    MAX_TEMPLATE_BYTES,
    MAX_TEMPLATES,
    WORKER_START_S,
)
from ...protocol.version import FEATURES, VERSIONS
from ...store.pairings import Lender, Pairings
from . import signals
from .channel import Channel
from .dial import dial, upgrade
from .meter import Meter
from .progress import Progress

_BATCH_BYTES = 1024  # a few dozen calls: few system calls, and the device starts early
_RUSHED_BYTES, _RUSHED_S = 4096, 0.002  # a program that fills batches faster than this gets larger ones
_MAX_COMMAND_BYTES = MAX_PAYLOAD // 2
_FREES_PER_COMMAND = 4096
_QUIET_S = 0.002  # how often the keeper looks for a batch that nobody is filling
_BUSY_CALLS = 8  # in that time
_DOZE_AFTER_S = 0.01  # any longer, and the keepers of a large pool would poll without a break

FORKED = (
    "A forked process cannot use its parent's lease. Start it with the spawn method, or call neargpu.borrow() in it."
)

R = TypeVar("R")


class Watch(weakref.ref[Any]):
    """Notices that the owner of a handle has died."""

    __slots__ = ("handle", "note")
    handle: int
    note: Any  # if not None, it is passed to `Lease.on_free`


class Lease:
    def __init__(self, home: Path, lender: Lender, request: Open, meter: Meter, sync: bool = False) -> None:
        self.lender = lender
        self.meter = meter
        self.sync = sync  # every call waits, so that an error is raised at its own line
        self.on_free: Callable[[Any], None] = lambda note: None
        self.progress = Progress(lender.name)
        signals.wrap_handlers()
        self._home = home
        self._grace_s = request.grace_s
        connection, self._address = dial(lender)
        try:
            self._opened = upgrade(connection, lender, request, WORKER_START_S)
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):
                raise Unreachable(f"{lender.name} hung up while opening the lease ({error}). Try again.") from None
            raise
        self.id = self._opened.lease
        self.device = self._opened.device
        self._channel = Channel(connection, self._resume, lender.name, request.grace_s)
        self._lock = threading.RLock()
        self._batch: list[bytes] = []
        self._batch_bytes = 0
        self._batch_limit, self._filled_at = _BATCH_BYTES, 0.0
        self._thread = 0
        self._turns = 0  # how often the calling thread has changed
        self._unanswered = False
        self._next_handle = 1
        self._requests = 0
        self._watches: dict[int, Watch] = {}
        self.dead: deque[Watch] = deque()  # until `collect`
        self._bury = self.dead.append
        self._slots: dict[int, tuple[dict[Any, Any], Hashable]] = {}
        self._defined = 0
        self._wake = threading.Event()
        self._dozing = False
        pinged = perf_counter()
        self._channel.await_answer()
        meter.opened(f"{self.device.name} on {lender.name}", perf_counter() - pinged)
        threading.Thread(target=self._keep, name="neargpu-keeper", daemon=True).start()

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
        return self.meter.ops == self.meter.ops_at_reply and not self._unanswered

    @property
    def settled_here(self) -> bool:
        """Whether this thread has no error to come. An answer to another thread does not bring it."""
        return self.settled and self._thread in (0, get_ident())

    @property
    def state(self) -> LeaseState:
        return self._channel.state

    def within(self, work: Callable[..., R], *args: Any) -> R:
        """Run `work` with the lease to itself and the meter running. All of the methods below need this."""
        with self._lock:
            if self._channel.lost is not None:
                raise self._channel.lost.with_traceback(None)
            meter = self.meter
            if meter.entered is not None:
                raise Unsupported(
                    "A borrowed device cannot be used from a finalizer, or while a wait for it is being broken off."
                )
            try:
                meter.enter()
                if self._unanswered:
                    self._queue(encode(Abandon(self._requests)))
                    self._unanswered = False
                if (thread := get_ident()) != self._thread:
                    self._queue(encode(Caller(thread)))
                    self._thread = thread
                    self._turns += 1
                return work(*args)
            finally:
                try:
                    meter.leave()
                finally:
                    meter.entered = None  # even if Ctrl-C struck in the line above
                if self._dozing and self._batch:
                    self._dozing = False
                    self._wake.set()
                if signals.pending:
                    signals.run_pending()

    @property
    def alone(self) -> AbstractContextManager[bool]:
        """Keeps other threads out across several calls."""
        return self._lock

    def new_handles(self, count: int) -> int:
        """Return the first of `count` handles in a row. None is ever used twice."""
        first = self._next_handle
        self._next_handle += count
        return first

    def require(self, feature: str) -> None:
        if feature not in self._opened.features:
            name = self.lender.name
            raise VersionMismatch(f"NearGPU on {name} is too old for this program. Update NearGPU on {name}.")

    def free_with(self, owner: object, handle: int, note: Any = None) -> None:
        # The callback is written in C, so no Python runs in a finalizer, where Ctrl-C would be swallowed.
        watch = Watch(owner, self._bury)
        watch.handle = handle
        watch.note = note
        self._watches[handle] = watch

    def define(self, define: Define, templates: dict[Any, Any], key: Hashable) -> int:
        """Send a template, and return its slot. When the slot is next used, `key` is taken out of `templates`.

        Slots are reused in turn, so a program with ever-changing shapes grows neither side.
        """
        if len(encode(define)) >= MAX_TEMPLATE_BYTES - 8 or len(define.results or ()) > MAX_RESULTS:
            raise Unsupported(f"{define.operation} has too many arguments or results for one call. Split the work.")
        define.slot = self._defined % MAX_TEMPLATES
        self._defined += 1
        evicted_from, evicted = self._slots.get(define.slot, (templates, key))
        evicted_from.pop(evicted, None)
        self._slots[define.slot] = templates, key
        self.send(define)
        return define.slot

    def send(self, command: Command, now: bool = False) -> None:
        """Queue a command. It is on its way within milliseconds."""
        encoded = encode(command)
        if self._batch_bytes + len(encoded) < self._batch_limit and not now:  # the usual case, spared a call
            self._batch_bytes += len(encoded)
            self._batch.append(encoded)
        else:
            self._queue(encoded)
            filled_at, self._filled_at = self._filled_at, perf_counter()
            self._batch_limit = _RUSHED_BYTES if self._filled_at - filled_at < _RUSHED_S else _BATCH_BYTES
            self._flush()

    def drop(self, handles: Iterable[int]) -> None:
        """Free results that an interruption has left with no owner."""
        self._queue(encode(Free([handle for handle in handles if handle not in self._watches])))

    def upload(self, command: Upload, chunks: Iterable[memoryview], size: int) -> None:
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

    def ask(self, question: Question, into: memoryview | None = None) -> Reply:
        """Send what is queued and wait for the answer. A download's bytes go `into`."""
        channel = self._channel
        encoded = self._bounded(encode(question))
        self.collect()
        if channel.outbox.room <= 0 or self._batch_bytes >= _BATCH_BYTES:
            self._flush()
        self._requests += 1
        self._unanswered = True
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
            raise channel.fail(LenderLost(f"The lease on {self.lender.name} broke. {error}")) from None
        except BaseException:
            # No reply has said where the time went. If one comes later, it moves the device's share out.
            unexplained_s = perf_counter() - started
            self.meter.book_sending(unexplained_s, stalled_s=unexplained_s)
            raise
        download_s = 0.0 if into is None or reply.data is not None else perf_counter() - replied
        self.meter.book_wait(replied - started, held_ns / 1e9, download_s, reply)
        errors = [] if reply.failure is None else [reply.failure.error()]
        self._unanswered = False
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

    def collect(self) -> None:
        """Free what the program has dropped. Do so before a call that may need the memory."""
        while self.dead:
            self._queue_frees()

    def _queue_frees(self) -> None:
        count = min(len(self.dead), _FREES_PER_COMMAND)  # finalizers may add more meanwhile
        self._queue(encode(Free([self.dead[at].handle for at in range(count)])))
        self._forget(count)

    def send_call(self, call: Call) -> None:
        """Do as `collect` and then `send`, with the call carrying a lone free itself."""
        if len(self.dead) == 1:
            call.frees = (self.dead[0].handle,)
            self.send(call)
            self._forget(1)
        else:
            self.collect()
            self.send(call)

    def _forget(self, count: int) -> None:
        """Only once their frees are queued, so that Ctrl-C loses none. A second free does no harm."""
        for _ in range(count):
            watch = self.dead.popleft()
            self._watches.pop(watch.handle, None)
            if watch.note is not None:
                self.on_free(watch.note)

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

    def _keep(self) -> None:
        # Polling while the program is active spares every call the cost of waking a thread.
        seen, ops, active_at = -1, 0, perf_counter()
        while not self.over:
            if perf_counter() - active_at < _DOZE_AFTER_S:
                sleep(_QUIET_S)
            else:
                self._dozing = True
                if not self._batch:
                    self._wake.wait(HEARTBEAT_S / 4)
                self._wake.clear()
                self._dozing = False
            if self._channel.outbox.last != seen:  # the program is sending for itself
                seen, active_at = self._channel.outbox.last, perf_counter()
                ops = self.meter.ops
                continue
            if self.meter.ops > ops + _BUSY_CALLS:  # and soon will. Taking the lock from it would stall both threads
                ops = self.meter.ops
                continue
            with self._lock, contextlib.suppress(Error):  # the channel keeps the error for the program's next call
                if self._channel.outbox.room > 0 and not self.over:
                    if self.dead and self._batch_bytes < _RUSHED_BYTES:
                        self._queue_frees()
                    self._frame_batch()
                self._channel.tend()
                self.progress.tend()
            if self._batch:
                sleep(_QUIET_S)

    def _resume(self, received: int) -> tuple[ssl.SSLSocket, int]:
        with contextlib.suppress(Error):  # our node may have found the lender at a new address
            self.lender = Pairings.load(self._home).lender(self.lender.fingerprint) or self.lender
        request = Open(VERSIONS, [*FEATURES], None, self._grace_s, Resume(self.id, self._opened.secret, received))
        connection, self._address = dial(self.lender, self._address)
        try:
            return connection, upgrade(connection, self.lender, request, CONNECT_S).received
        except BaseException:
            connection.close()
            raise

    def close(self, finish: bool) -> None:
        """End the lease. With `finish`, first wait for queued work, and raise any error that nobody has seen."""
        try:
            if finish and (self._turns > 1 or not self.settled) and not self.over:
                self.within(self.ask, Synchronize(every_thread=True))
        finally:
            # Another thread may be deep in a wait. Closing the connection under it ends the lease as well.
            locked = self._lock.acquire(timeout=HEARTBEAT_S)
            self._end("This lease is closed, and its arrays are gone. Call .get() on results before it closes.", locked)
            if locked:
                self._lock.release()

    def disown(self) -> None:
        """In a forked child: leave the parent's lease alone."""
        self._lock = threading.RLock()
        self._end(FORKED, False)

    def _end(self, message: str, say_goodbye: bool) -> None:
        self._channel.close(say_goodbye)
        self._channel.lost = self._channel.lost or Error(message)
        if say_goodbye:  # and so no other thread is reading
            self._channel.retire()
        self.progress.end()
        self.meter.stop()


def _in_mid_call(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code is Lease.within.__code__ and frame.f_locals["self"].meter.entered is not None:
            return True
        frame = frame.f_back
    return False


signals.in_mid_call.append(_in_mid_call)
