"""Carries one lease's frames between its borrower and its worker, across any number of connections.

The relay numbers, acknowledges and replays frames, and answers heartbeats, so the worker knows nothing of
connections. It reads headers only, and trusts neither side's.
"""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic, perf_counter_ns
from typing import NamedTuple

from ..api.records import LeaseState
from ..errors import Error, Failure, LenderLost, ProtocolError
from ..protocol.codec import encode
from ..protocol.frames import ACK, CHUNK, END, HEADER_BYTES, KERNELS, PAUSED, PING, REPLY, REQUEST, Outbox, pack
from ..protocol.lease import Ending
from ..protocol.limits import (
    ACK_EVERY_BYTES,
    HANG_UP_S,
    HEARTBEAT_S,
    MAX_PAYLOAD,
    READ_AHEAD_BYTES,
    SILENCE_S,
    WINDOW_BYTES,
)
from ..system import DEAD_PEER_S, notice_dead_peer
from .streams import FrameStream, drop
from .workers.process import last_word

_WORKER_BUFFER = 1024 * 1024  # past this much unread by the worker, acknowledgements are held back
_MOST_BUFFERED = WINDOW_BYTES + _WORKER_BUFFER + 4 * (HEADER_BYTES + MAX_PAYLOAD)
_LINGER_S = 2.0  # closing on a borrower that is still sending would wipe out the reason that we sent it

log = logging.getLogger(__name__)


class Notice(NamedTuple):
    at: float  # when the lease ends
    reason: str
    ending: Error
    idle: bool = False


class Relay:
    def __init__(self, worker: FrameStream, lender: str, grace_s: float, end: Callable[[Error], None]) -> None:
        self.grace_s = grace_s
        self.kept_s: Callable[[], float] = lambda: 0  # for a borrower that vanishes, if its grace period is shorter
        self.away_since: float | None = None
        self.worked_at = monotonic()
        self.notice: Notice | None = None
        self.paused = False
        self.received = self.bytes_moved = 0
        self.memory_used: int | None = None
        self._terms_unannounced = False
        self.memory_told = asyncio.Event()  # clear while the worker owes an answer
        self.memory_told.set()
        self._worker = worker
        self._lender = lender
        self._end = end
        self._loop = asyncio.get_running_loop()
        self._link: FrameStream | None = None
        self._resume_after: int | None = None  # set until the borrower's first frame on a new connection
        self._outbox = Outbox()
        self._acknowledged = 0
        self._unacknowledged_bytes = 0
        self._spoke_at = self._heard_at = self._loop.time()
        self._stalled_since: int | None = None
        self._stalled_ns = 0
        self._read_ahead = 0
        self._worker_paused = False
        self._link_congested = False
        self._expiry: asyncio.TimerHandle | None = None
        self._gives_up_at: float | None = None  # on the latest break in the link
        self._frames_seen, self._asked_after_work = 0, False
        worker.transport.set_write_buffer_limits(_WORKER_BUFFER)
        worker.on_data, worker.on_congestion = self._from_worker, self._on_worker_congestion

    def start(self) -> None:
        self._worker.transport.resume_reading()
        self._expire_in(HANG_UP_S)

    @property
    def connected(self) -> bool:
        return self._link is not None

    @property
    def silent_s(self) -> float:
        """A running program sends a heartbeat every second."""
        return self._loop.time() - self._heard_at

    @property
    def state(self) -> LeaseState:
        if self._link is None:
            return "reconnecting"
        return "paused" if self.paused else "silent" if self.silent_s > SILENCE_S else "borrowing"

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self._acknowledge()

    def give_notice(self, notice: Notice | None) -> None:
        before, self.notice = self.notice, notice
        if (before and before[:2]) != (notice and notice[:2]):
            self._acknowledge()

    def note_work(self) -> None:
        """Call this every second or so. A worker that has not answered since the last time is in a long call."""
        frames = self.received + self._outbox.last
        if frames != self._frames_seen or self.paused or (self._asked_after_work and not self.memory_told.is_set()):
            self.worked_at = monotonic()
        self._asked_after_work, self._frames_seen = frames == self._frames_seen, frames
        if self._asked_after_work:
            self.ask_memory()

    def ask_memory(self) -> None:
        """Ask only when someone looks, so that calls pay nothing for it. A busy worker answers after its call."""
        if self.memory_told.is_set() and not self._worker.transport.is_closing():
            self.memory_told.clear()
            self._worker.transport.write(pack(PING))

    def announce_terms(self) -> None:
        """A worker looks at its limit whenever it is asked for its memory. An answer that it owes may predate this."""
        self._terms_unannounced = not self.memory_told.is_set()
        self.ask_memory()

    def permit_kernels(self, allowed: bool, borrower: str) -> None:
        """It holds for every call that arrives from now on. No frame of this kind is ever passed on from a borrower."""
        if not self._worker.transport.is_closing():
            self._worker.transport.write(pack(ACK, KERNELS * allowed, payload=borrower.encode()))

    def check_resume(self, borrower_has: int) -> None:
        self._outbox.check_resume(borrower_has)

    def connect(self, link: FrameStream, borrower_has: int) -> None:
        if self._link is not None:
            self._gives_up_at = self._loop.time() + max(self.grace_s, self.kept_s())
            self._link.release()
            drop(self._link.transport)
        if self._expiry is not None:
            self._expiry.cancel()
        self._link, self._resume_after, self.away_since = link, borrower_has, None
        notice_dead_peer(link.transport.get_extra_info("socket"))
        link.on_data, link.on_lost = self._from_borrower, self._on_link_lost
        link.on_congestion, self._link_congested = self._on_link_congestion, False

    def close(self, reason: Error) -> FrameStream | None:
        """Tell the borrower why. Return its connection, which closes shortly."""
        link, self._link = self._link, None
        if self._expiry is not None:
            self._expiry.cancel()
        self._worker.release()
        self._worker.transport.abort()
        self._outbox = Outbox()
        if link is not None:
            link.release()
            if self._resume_after is None:
                link.transport.write(pack(END, payload=encode(Failure.of(reason))))
            self._loop.call_later(_LINGER_S if self._resume_after is None else 0, drop, link.transport)
        return link

    def _from_borrower(self) -> None:
        link = self._link
        if link is None:
            return
        self._heard_at = self._loop.time()
        try:
            if self._resume_after is not None:
                for number in range(self._resume_after + 1, self._outbox.last + 1):
                    link.transport.write(self._outbox.frames[number])
                self._resume_after = None
            pinged = False
            while (frame := link.reader.take()) is not None:
                kind, number, ack, _, payload = frame
                self._outbox.acknowledge(ack)
                if kind <= CHUNK:
                    self._to_worker(kind, number, payload)
                elif kind == END:
                    self._end(LenderLost("The borrower closed this lease."))
                    return
                pinged = pinged or kind == PING
        except ProtocolError as error:
            self._end(self._because(error))
            return
        # On a slow link a heartbeat waits behind the upload, so bytes that keep arriving are answered too.
        if (
            pinged
            or (self._unacknowledged_bytes >= ACK_EVERY_BYTES and self._stalled_since is None)
            or (self._unacknowledged_bytes and self._heard_at - self._spoke_at > HEARTBEAT_S)
        ):
            self._acknowledge()
        self._carry_on()

    def _to_worker(self, kind: int, number: int, payload: memoryview) -> None:
        transport = self._worker.transport
        if transport.is_closing():  # it has died, and the lease is about to end with the cause
            return
        if kind == REPLY or number != self.received + 1:
            raise ProtocolError(f"Frame {number} of kind {kind} came out of turn.")
        if (kind == CHUNK or self._read_ahead) and self._stalled_since is None:
            self._make_room(len(payload) if kind == CHUNK else 0)
        transport.write(pack(kind, 0, 0, perf_counter_ns() if kind == REQUEST else 0, payload))
        self.received = number
        self.bytes_moved += len(payload)
        self._unacknowledged_bytes += HEADER_BYTES + len(payload)
        if self._stalled_since is None:
            self._acknowledged = number
        elif transport.get_write_buffer_size() > _MOST_BUFFERED + self._read_ahead:
            raise ProtocolError("The borrower sent more than its window.")

    def _make_room(self, size: int) -> None:
        """Take in the next batch while the worker computes on this one. Calls gain nothing by queueing here."""
        transport = self._worker.transport
        waiting = transport.get_write_buffer_size()
        if (ahead := min(self._read_ahead + size, READ_AHEAD_BYTES) if waiting else 0) != self._read_ahead:
            self._read_ahead = ahead
            transport.set_write_buffer_limits(_WORKER_BUFFER + ahead, _WORKER_BUFFER // 4 + ahead)

    def _from_worker(self) -> None:
        outbox, reader = self._outbox, self._worker.reader
        try:
            while self._can_send() and (frame := reader.take()) is not None:
                kind, number, _, arrived_ns, payload = frame
                if kind == END:
                    self._end(self._because(last_word(payload)))
                    return
                if kind not in (REPLY, CHUNK):
                    if kind != ACK or self.memory_told.is_set():
                        raise ProtocolError(f"Its worker sent a frame of kind {kind}.")
                    self.memory_used = number
                    self.memory_told.set()
                    if self._terms_unannounced:
                        self.announce_terms()
                    continue
                held_ns = max(0, perf_counter_ns() - arrived_ns) if kind == REPLY else 0
                self.bytes_moved += len(payload)
                self._to_borrower(outbox.add(kind, self._acknowledged, held_ns, payload))
        except ProtocolError as error:
            self._end(self._because(error))
            return
        if self._worker_paused == self._can_send():
            self._worker_paused = not self._worker_paused
            (self._worker.transport.pause_reading if self._worker_paused else self._worker.transport.resume_reading)()

    def _can_send(self) -> bool:
        # Writing to a congested link would hold the window a second time, in the transport's buffer.
        return self._outbox.room > 0 and not self._link_congested

    def _on_link_congestion(self, congested: bool) -> None:
        self._link_congested = congested
        if not congested:
            self._loop.call_soon(self._carry_on)  # not from within the transport's own write

    def _carry_on(self) -> None:
        if self._link is not None and self._worker_paused:
            self._from_worker()

    def _to_borrower(self, frame: bytes) -> None:
        if self._link is None or self._resume_after is not None or self._link.transport.is_closing():
            return
        self._link.transport.write(frame)
        if self._link.transport.get_write_buffer_size() > _MOST_BUFFERED:
            drop(self._link.transport)  # it acknowledges, or pings, without reading

    def _acknowledge(self) -> None:
        stalled_ns = self._stalled_ns + (perf_counter_ns() - self._stalled_since if self._stalled_since else 0)
        notice = self.notice
        ending = encode(Ending(max(0.0, notice.at - monotonic()), notice.reason, notice.idle)) if notice else b""
        self._to_borrower(pack(ACK, PAUSED * self.paused, self._acknowledged, stalled_ns, ending))
        self._unacknowledged_bytes, self._spoke_at = 0, self._loop.time()

    def _on_worker_congestion(self, congested: bool) -> None:
        if congested:
            self._stalled_since = perf_counter_ns()
        elif self._stalled_since is not None:
            self._stalled_ns += perf_counter_ns() - self._stalled_since
            self._stalled_since, self._acknowledged = None, self.received
            self._acknowledge()

    def _on_link_lost(self, error: Exception | None) -> None:
        """Only the end of a connection that was in use says that the program has died.

        A reset after a short silence may come from a system that dropped its sockets along with its Wi-Fi. (After a
        long one that system has kept answering.) And a borrower closes a new connection that it has given up on.
        """
        log.debug("A borrower's connection has ended after %.1f s of silence. %s", self.silent_s, error or "")
        if self._link is not None:
            self._link.release()
        self._link = None
        reset = isinstance(error, ConnectionError) and not 3 * HEARTBEAT_S <= self.silent_s <= DEAD_PEER_S + 2
        if (error is None or reset) and (self._resume_after is None or self._gives_up_at is None):
            self._expire_in(min(HANG_UP_S, self.grace_s))
            return
        if self._resume_after is None or self._gives_up_at is None:
            # The borrower notices a little later than the link falls silent, and counts from then.
            kept_s = max(self.grace_s + SILENCE_S, self.kept_s())
            self._gives_up_at = self._loop.time() - min(self.silent_s, DEAD_PEER_S) + kept_s
        self.away_since = monotonic()
        self._expire_in(max(HANG_UP_S, self._gives_up_at - self._loop.time()))

    def _because(self, cause: Error) -> LenderLost:
        return LenderLost(f"{self._lender} ended the lease: {cause.what}", cause.advice)

    def _expire_in(self, seconds: float) -> None:
        reason = LenderLost(
            f"{self._lender} ended the lease, because its connection did not come back", "Borrow again."
        )
        self._expiry = self._loop.call_later(seconds, self._end, reason)
