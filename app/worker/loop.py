"""Reads frames from the broker and answers them, all on one thread: a second busy one would add milliseconds."""

import select
import socket
from collections.abc import Iterator
from time import monotonic, perf_counter_ns

from ..errors import ProtocolError
from ..protocol.codec import encode
from ..protocol.frames import ACK, CALLS, CHUNK, KERNELS, PING, REPLY, REQUEST, FrameReader, pack
from ..protocol.lease import decode_raw_request
from .permit import Permit
from .session import Session


class _Backlog:
    """A run of frames, to tell how much of a wait was spent finishing them."""

    def __init__(self) -> None:
        self.ended_ns = 0
        self.elapsed_s = 0.0
        self.device_s = 0.0

    def add(self, started_ns: int, device_s: float) -> None:
        self.ended_ns = perf_counter_ns()
        self.elapsed_s += max(self.ended_ns - started_ns, 1) / 1e9
        self.device_s += device_s

    def device_s_after(self, moment_ns: int) -> float:
        if self.ended_ns <= moment_ns:
            return 0.0
        return min(1.0, (self.ended_ns - moment_ns) / 1e9 / self.elapsed_s) * self.device_s


def _send_chunks(connection: socket.socket, chunks: Iterator[memoryview]) -> None:
    for chunk in chunks:
        connection.sendall(pack(CHUNK, 0, 0, 0, chunk))


def serve(connection: socket.socket, session: Session, permit: Permit) -> None:
    """Answer frames until the broker hangs up."""
    # The run since the last reply, and the one before it, which a wait meets only if that reply's was interrupted.
    reader, backlog, earlier = FrameReader(), _Backlog(), _Backlog()
    budget = session.budget
    while True:
        frame = reader.take()
        if frame is None:
            if budget.tidy_at and not select.select([connection], [], [], max(0, budget.tidy_at - monotonic()))[0]:
                session.keep_house(budget.tidy)
            count = connection.recv_into(reader.space())
            if not count:
                return
            reader.filled(count)
            continue
        kind, number, _, arrived_ns, payload = frame
        device_before, started_ns = session.device_s, perf_counter_ns()
        if kind == REQUEST:
            request = decode_raw_request(payload)
            session.execute_encoded(bytes(request.commands))
            reply, chunks = session.answer(request.id, request.question)
            own_s = session.device_s - device_before
            reply.device_s = own_s + backlog.device_s_after(arrived_ns) + earlier.device_s_after(arrived_ns)
            connection.sendall(pack(REPLY, 0, 0, arrived_ns, encode(reply)))
            backlog.add(started_ns, own_s)
            backlog, earlier = _Backlog(), backlog
            if chunks is not None:
                _send_chunks(connection, chunks)
        elif kind == CALLS:
            session.execute_encoded(bytes(payload))
            backlog.add(started_ns, session.device_s - device_before)
        elif kind == CHUNK:
            session.receive_chunk(payload)
        elif kind == PING:
            connection.sendall(pack(ACK, budget.used))
            session.keep_house(budget.heed)
        elif kind == ACK:
            permit.kernels, permit.borrower = number == KERNELS, str(payload, "utf-8")
        else:
            raise ProtocolError(f"A worker takes no frame of kind {kind}.")
