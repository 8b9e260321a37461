"""The framed byte stream of a lease: bytes in, frames out, and the window that lets it be resumed.

Frames that carry work are numbered from 1 in each direction, and every frame acknowledges the other direction.
A sender keeps what is unacknowledged, up to the window, and sends it again on a new connection. The window is also
the flow control. Because of it a receiver always has room to read, so heartbeats get through while the worker is
busy and neither end can block on the other's writes.
"""

import struct
from typing import Final

from ..errors import ProtocolError
from .limits import MAX_PAYLOAD, WINDOW_BYTES

# Plain integers and tuples, not enums and records: every wait passes through here six times.
CALLS: Final = 1  # commands that need no reply
REQUEST: Final = 2  # commands, then a question
REPLY: Final = 3
CHUNK: Final = 4  # raw bytes of the upload or download under way
ACK: Final = 5  # from here on, frames have no number
PING: Final = 6
END: Final = 7  # the lease is over; from a lender, the payload says why

PAUSED: Final = 1  # in the number of a lender's ACK: its owner is using the device
KERNELS: Final = 1  # in the number of an ACK from a broker to its worker: the owner allows this borrower's kernels

_HEADER = struct.Struct("<BIQQQ")
HEADER_BYTES = _HEADER.size

Frame = tuple[int, int, int, int, memoryview]
"""Kind, number, acknowledgement, a time in nanoseconds (docs/protocol.md says which), payload."""


def pack(kind: int, number: int = 0, ack: int = 0, time_ns: int = 0, payload: bytes | memoryview = b"") -> bytes:
    return _HEADER.pack(kind, len(payload), number, ack, time_ns) + payload


class FrameReader:
    """Cuts a byte stream into frames. Fill `space()`, call `filled`, then take frames until there are none."""

    def __init__(self) -> None:
        self._buffer = memoryview(bytearray(2 * (HEADER_BYTES + MAX_PAYLOAD)))
        self._start = 0
        self._end = 0

    def space(self) -> memoryview:
        """Return room to receive into. This spoils the payloads of frames already taken."""
        if self._start == self._end:
            self._start = self._end = 0
            return self._buffer
        if self._start > MAX_PAYLOAD:
            held = self._end - self._start
            self._buffer[:held] = self._buffer[self._start : self._end]
            self._start, self._end = 0, held
        return self._buffer[self._end :]

    def filled(self, count: int) -> None:
        self._end += count

    def clear(self) -> None:
        self._start = self._end

    def retire(self) -> None:
        """Let go of the buffer now, and not when the collector finds its owner. What is left will do for discarding."""
        self._buffer, self._start, self._end = memoryview(bytearray(16384)), 0, 0

    def take(self) -> Frame | None:
        body = self._start + HEADER_BYTES
        if body > self._end:
            return None
        kind, length, number, ack, time_ns = _HEADER.unpack_from(self._buffer, self._start)
        if length > MAX_PAYLOAD or not CALLS <= kind <= END:
            raise ProtocolError(f"A frame of kind {kind} and {length} bytes is not part of the protocol.")
        if body + length > self._end:
            return None
        self._start = body + length
        return kind, number, ack, time_ns, self._buffer[body : self._start]


class Outbox:
    """Numbers outgoing frames and keeps each until it is acknowledged."""

    def __init__(self) -> None:
        self.frames: dict[int, bytes] = {}
        self.last = 0
        self.acknowledged = 0
        self.room = WINDOW_BYTES  # a frame may be added while this is above zero

    def add(
        self, kind: int, ack: int, time_ns: int, payload: bytes | memoryview, source: list[bytes] | None = None
    ) -> bytes:
        """Make the next frame. `source`, the queue that the payload came from, is emptied in the same step."""
        number = self.last + 1
        frame = _HEADER.pack(kind, len(payload), number, ack, time_ns) + payload
        room = self.room - len(frame)
        # CPython runs signal handlers only at calls and loops. There are none from here to the return, so
        # Ctrl-C finds the commands either still queued or in a whole frame, never both or neither.
        self.frames[number] = frame
        self.last = number
        self.room = room
        if source is not None:
            del source[:]
        return frame

    def acknowledge(self, number: int) -> None:
        if number > self.last:
            raise ProtocolError(f"Frame {number} was acknowledged before it was sent.")
        while self.acknowledged < number:
            oldest = self.acknowledged + 1
            room = self.room + len(self.frames[oldest])
            del self.frames[oldest]
            self.acknowledged = oldest
            self.room = room

    def check_resume(self, received: int) -> None:
        """Refuse to resume from a frame that is no longer, or not yet, here."""
        if not self.acknowledged <= received <= self.last:
            raise ProtocolError(f"The lease cannot be resumed from frame {received}.")
