"""The borrower's end of a lease's frame stream, over whichever connection currently carries it.

One thread uses it at a time. Whatever leaves a method half done, be it Ctrl-C or a dead link, marks the connection
as torn. The next use resumes on a fresh one from the last whole frame, so half a frame never counts.
"""

import contextlib
import logging
import selectors
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..api.records import LeaseState
from ..errors import Error, IdentityChanged, LenderLost, ProtocolError, Unreachable
from ..protocol.frames import ACK, CHUNK, END, PAUSED, PING, REPLY, Frame, FrameReader, Outbox, pack
from ..protocol.lease import decode_ending, decode_failure
from ..protocol.limits import ACK_EVERY_BYTES, HEARTBEAT_S, MAX_NOTICES, SILENCE_S
from ..protocol.times import format_duration
from .clock import awake_s
from .dial import TICK_S, Refused, clear_tls_errors
from .news import say

_UNEASY_S = 2.0  # without an answer, the user is told
_REOPENING_S = 4.0  # for a lender to listen again once its network is back
_MUTE_RESUMES = 3  # in a row, of which nothing comes
_NOT_NOW = (TimeoutError, ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError)
_SAME_NOTICE_S = 5.0  # by which its end may seem to move, on a slow link
_NOTHING = memoryview(b"")

Reconnect = Callable[[int], tuple[ssl.SSLSocket, int]]
"""Takes the last frame that arrived; returns a resumed connection and the last frame that the lender has."""

log = logging.getLogger(__name__)


class Loss(NamedTuple):
    """What a lender's going means to the borrower."""

    what: str
    advice: str
    in_any_case: str = ""  # follows whatever ends the lease


@dataclass(frozen=True)
class Notice:
    """A lender's word that it will end a lease."""

    peer: str
    reason: str
    idle: bool  # the reason is that the program does nothing, so any call withdraws it
    _at: float = field(repr=False)

    @property
    def seconds(self) -> float:
        """How long there is left."""
        return max(0.0, self._at - time.monotonic())

    def __str__(self) -> str:
        return f"{self.peer} ends this lease in {format_duration(self.seconds)}, because {self.reason}."


ARRAYS_LOST = Loss(
    "this lease and its arrays are gone",
    "Borrow again when it is back, or attach another GPU in the window or with `neargpu attach`.",
)


class Channel:
    def __init__(
        self, connection: ssl.SSLSocket, reconnect: Reconnect, lender: str, grace_s: float, loss: Loss = ARRAYS_LOST
    ) -> None:
        self.outbox = Outbox()
        self.received = 0
        self.stalled_s = 0.0  # for which the lender has held our frames back because its worker was busy
        self.lost: Error | None = None
        self.state: LeaseState = "borrowing"
        self.notice: Notice | None = None
        self.on_notice: Callable[[Notice], None] = lambda notice: None
        self.on_outage: Callable[[float], None] = lambda seconds: None  # called as it ends
        self._silent_since: float | None = None
        self._reconnect = reconnect
        self._lender = lender
        self._grace_s, self._loss = grace_s, loss
        self._down_since: float | None = None  # by `awake_s`, like `_asked`; until the lender is next heard
        self._mute_resumes = self._notices = 0
        self._adopt(connection, 0)

    def _adopt(self, connection: ssl.SSLSocket, lender_has: int) -> None:
        self._connection = connection
        self._timeout: float | None = None
        self._reader = FrameReader()
        self._written = lender_has
        self._rest = memoryview(pack(PING, 0, self.received))  # the lender stays silent until it hears from us
        self._unacknowledged_bytes = 0
        self._heard = self._pinged = time.monotonic()
        self._asked: float | None = awake_s()  # since when an answer has been due
        self._refused_since: float | None = None
        self._torn = False

    @property
    def left_s(self) -> float | None:
        """How much longer it waits for a link that is down."""
        since = self._down_since or self._asked
        return max(0.0, self._grace_s - (awake_s() - since)) if since and self.state == "reconnecting" else None

    def add(self, kind: int, payload: bytes | memoryview, source: list[bytes] | None = None) -> None:
        """Put a frame in the outbox, which must have room."""
        self.outbox.add(kind, self.received, 0, payload, source)

    def send(self, patient: bool = True) -> bool:
        """Write what is in the outbox. Return whether all went and the window has room, which patience ensures."""
        while True:
            self._begin()
            try:
                written = self._write(TICK_S if patient else 0)
                done = written and self.outbox.room > 0
                if not done:
                    self._listen(TICK_S if patient and written else 0)
            except OSError as error:
                log.debug("The connection to %s broke. %s", self._lender, error)
                continue
            self._torn = False
            if done or not patient:
                return done

    def receive(self) -> Frame:
        """Write what is left, and wait for the next reply or chunk."""
        while True:
            self._begin()
            try:
                frame = self._take()
                if frame is None and self._read(TICK_S if self._write(TICK_S) else 0):
                    frame = self._take()
            except OSError as error:
                log.debug("The connection to %s broke. %s", self._lender, error)
                continue
            self._torn = False
            if frame is not None:
                return frame

    def exchange(self, deliver: Callable[[memoryview], None], wake: socket.socket) -> None:
        """Write what can go, and deliver what has come. Wait a tick at most, or until `wake` can be read."""
        self._begin()
        if (now := time.monotonic()) - self._pinged > HEARTBEAT_S:  # also while an answer streams in
            self._ping(now)
        with contextlib.suppress(OSError), selectors.DefaultSelector() as selector:
            selector.register(self._connection, selectors.EVENT_READ | (0 if self._write(0) else selectors.EVENT_WRITE))
            selector.register(wake, selectors.EVENT_READ)
            selector.select(TICK_S)
            while self._read(0):
                while (frame := self._take()) is not None:
                    deliver(frame[4])
            self._torn = False
        if self._torn:
            clear_tls_errors()

    def await_answer(self) -> None:
        """Wait until the lender has answered the latest heartbeat."""
        while self._asked is not None:
            self._begin()
            with contextlib.suppress(OSError):
                self._write(TICK_S)
                self._listen(TICK_S)
                self._torn = False

    def poll(self) -> None:
        """Keep an unused lease alive without waiting for the lender."""
        if self.lost is None and (not self._torn or self._try_resume()):
            self._torn = True
            with contextlib.suppress(OSError):
                self._listen(0)
                self._write(0)
                self._torn = False
            if self._torn:
                clear_tls_errors()

    def close(self, say_goodbye: bool) -> None:
        if say_goodbye and not (self._torn or self._rest or self.lost):
            with contextlib.suppress(OSError):
                self._set_timeout(TICK_S)
                self._connection.send(pack(END))
        self._connection.close()
        clear_tls_errors()

    def retire(self) -> None:
        self._reader.retire()
        self.outbox.frames.clear()

    def fail(self, error: Error) -> Error:
        log.debug("The lease on %s is lost. %s", self._lender, error)
        if self._loss.in_any_case and type(error) is LenderLost:
            error = LenderLost(error.what, f"{error.advice} {self._loss.in_any_case}".strip())
        self.lost, self.notice = error, None
        self._end_outage()
        self.close(say_goodbye=False)
        return error

    def _begin(self) -> None:
        if self.lost is not None:
            raise self.lost.with_traceback(None)
        while self._torn and not self._try_resume():
            time.sleep(TICK_S)
        self._torn = True

    def _try_resume(self) -> bool:
        self._read_last_words()
        began = awake_s()
        self._down_since = self._down_since or self._asked or began
        # Only an attempt that begins after the grace period is the last, so a link that is back within it is found.
        last = began - self._down_since >= self._grace_s
        if last and self._mute_resumes > _MUTE_RESUMES:
            raise self._gone("takes each new connection, and says nothing on it")
        try:
            connection, lender_has = self._reconnect(self.received)
            self.outbox.check_resume(lender_has)
        except Refused:
            self._refused_since = self._refused_since or began
            if self.state == "reconnecting" and not last and began - self._refused_since < _REOPENING_S:
                return False
            raise self._gone("stopped sharing or shut down") from None
        except (OSError, Unreachable, IdentityChanged) as error:  # another machine may have taken over its address
            log.debug("Resuming on %s failed. %s", self._lender, error)
            if not last:
                if awake_s() - self._down_since > HEARTBEAT_S:  # a lender that is dying fails one attempt too
                    self._show("reconnecting")
                return False
            raise self._gone(f"has not answered for {awake_s() - self._down_since:.0f} s") from None
        except Error as error:
            raise self.fail(error if isinstance(error, LenderLost) else LenderLost(error.what, error.advice)) from None
        # Closed only now: a lender takes a closed connection as a sign that the program has died.
        self._connection.close()
        self._adopt(connection, lender_has)
        self._mute_resumes += 1
        log.debug("Resumed on %s, which has frame %d of %d.", self._lender, lender_has, self.outbox.last)
        return True

    def _end_outage(self) -> None:
        if (since := self._silent_since) is not None:
            self._silent_since = None
            self.on_outage(time.monotonic() - since)

    def _show(self, state: LeaseState) -> None:
        if state == "reconnecting" and self._silent_since is None:
            self._silent_since = self._heard
        if state != self.state:
            self.state = state
            news = {
                "reconnecting": f"{self._lender} does not answer; reconnecting for up to {self._grace_s:.0f} s.",
                "paused": f"The owner of {self._lender} is using the device. This program waits until they are done.",
                "borrowing": f"{self._lender} is back.",
            }
            self._say(news[state])

    def _say(self, news: str) -> bool:
        self._notices += 1
        if self._notices <= MAX_NOTICES:
            say(news)
        return self._notices <= MAX_NOTICES

    def _take_notice(self, payload: memoryview) -> None:
        before, self.notice = self.notice, None
        if not payload:
            self._say(f"{self._lender} has withdrawn its notice.")
            return
        ending = decode_ending(payload)
        notice = self.notice = Notice(self._lender, ending.reason, ending.idle, time.monotonic() + ending.seconds)
        new = not before or before.reason != notice.reason or abs(before.seconds - notice.seconds) > _SAME_NOTICE_S
        if new and self._say(str(notice)):
            self.on_notice(notice)

    def _gone(self, what: str) -> Error:
        return self.fail(LenderLost(f"{self._lender} {what}, so {self._loss.what}", self._loss.advice))

    def _read_last_words(self) -> None:
        """A write can fail before we have read the frame that says why."""
        with contextlib.suppress(OSError, ProtocolError):
            reader = FrameReader()
            self._set_timeout(0)
            reader.filled(self._connection.recv_into(reader.space()))
            while frame := reader.take():
                if frame[0] == END:
                    raise self.fail(decode_failure(frame[4]).error())

    def _set_timeout(self, timeout: float) -> None:
        if timeout != self._timeout:
            self._timeout = None
            self._connection.settimeout(timeout)
            self._timeout = timeout

    def _write(self, timeout: float) -> bool:
        """Return whether everything has been written."""
        while True:
            if not self._rest:
                if self._written < self.outbox.last:
                    self._written += 1
                    self._rest = memoryview(self.outbox.frames[self._written])
                elif self._unacknowledged_bytes >= ACK_EVERY_BYTES:
                    self._rest, self._unacknowledged_bytes = memoryview(pack(ACK, 0, self.received)), 0
                else:
                    return True
            self._set_timeout(timeout)
            try:
                sent = self._connection.send(self._rest)
            except _NOT_NOW:
                return False
            self._rest = self._rest[sent:] if sent < len(self._rest) else _NOTHING

    def _ping(self, now: float) -> None:
        self._pinged, self._asked = now, self._asked or awake_s()
        self._rest = self._rest or memoryview(pack(PING, 0, self.received))

    def _read(self, timeout: float) -> bool:
        """Return whether anything arrived. Silence leads to a heartbeat, and then to a new connection."""
        self._set_timeout(timeout)
        try:
            count = self._connection.recv_into(self._reader.space())
        except _NOT_NOW:
            now, unanswered_s = time.monotonic(), 0.0 if self._asked is None else awake_s() - self._asked
            if unanswered_s > min(SILENCE_S, max(self._grace_s, 2 * HEARTBEAT_S)):
                raise ConnectionError("no answer to heartbeats") from None
            if unanswered_s > _UNEASY_S:
                self._show("reconnecting")
            if now - max(self._heard, self._pinged) > HEARTBEAT_S:
                self._ping(now)
            return False
        if not count:
            raise ConnectionError("closed by the lender")
        self._reader.filled(count)
        self._heard, self._asked = time.monotonic(), None
        if self._silent_since is not None:
            self._end_outage()
        if self._down_since is not None:
            self._down_since, self._mute_resumes = None, 0
        return True

    def _listen(self, timeout: float) -> None:
        """Take in acknowledgements. A reply that arrives here belongs to a wait that was interrupted."""
        while True:
            while self._take() is not None:
                pass
            if not self._read(timeout):
                return
            timeout = 0

    def _take(self) -> Frame | None:
        try:
            while (frame := self._reader.take()) is not None:
                kind, number, ack, time_ns, payload = frame
                if kind == END:
                    raise self.fail(decode_failure(payload).error())
                self.outbox.acknowledge(ack)
                if kind == ACK:
                    self.stalled_s = time_ns / 1e9
                    self._show("paused" if number == PAUSED else "borrowing")
                    if payload or self.notice:
                        self._take_notice(payload)
                elif kind in (REPLY, CHUNK) and number == self.received + 1:
                    self.received = number
                    self._unacknowledged_bytes += len(payload) + 64
                    return frame
                else:
                    raise ProtocolError(f"Frame {number} of kind {kind} came out of turn.")
        except ProtocolError as error:
            raise self.fail(LenderLost(f"The lease on {self._lender} broke", str(error))) from None
        return None
