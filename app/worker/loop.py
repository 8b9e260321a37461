"""Reads frames from the broker and answers them, all on one thread: a second busy one would add milliseconds."""

import socket
from time import perf_counter_ns

from ..protocol.codec import encode
from ..protocol.errors import ProtocolError
from ..protocol.frames import CALLS, CHUNK, REPLY, REQUEST, FrameReader, pack
from ..protocol.lease import decode_commands, decode_request
from .session import Session


class _Backlog:
    """The batches that ran since the last reply, to tell how much of a wait was spent finishing them."""

    def __init__(self) -> None:
        self.ended_ns = 0
        self.elapsed_s = 0.0
        self.device_s = 0.0

    def device_s_after(self, moment_ns: int) -> float:
        if self.ended_ns <= moment_ns:
            return 0.0
        return min(1.0, (self.ended_ns - moment_ns) / 1e9 / self.elapsed_s) * self.device_s


def serve(connection: socket.socket, session: Session) -> None:
    """Return when the broker hangs up."""
    reader, backlog = FrameReader(), _Backlog()
    while True:
        frame = reader.take()
        if frame is None:
            count = connection.recv_into(reader.space())
            if not count:
                return
            reader.filled(count)
            continue
        kind, _, _, arrived_ns, payload = frame
        device_before = session.device_s
        if kind == REQUEST:
            request = decode_request(payload)
            session.execute(request.commands)
            reply, chunks = session.answer(request.id, request.question)
            reply.device_s = session.device_s - device_before + backlog.device_s_after(arrived_ns)
            connection.sendall(pack(REPLY, 0, 0, arrived_ns, encode(reply)))
            for chunk in chunks or ():
                connection.sendall(pack(CHUNK, 0, 0, 0, chunk))
            # Let go of the array, which the next command may free.
            chunks, chunk, backlog = None, payload, _Backlog()
        elif kind == CALLS:
            started_ns = perf_counter_ns()
            session.execute(decode_commands(payload))
            backlog.ended_ns = perf_counter_ns()
            backlog.elapsed_s += max(backlog.ended_ns - started_ns, 1) / 1e9
            backlog.device_s += session.device_s - device_before
        elif kind == CHUNK:
            session.receive_chunk(payload)
        else:
            raise ProtocolError(f"A worker takes no frame of kind {kind}.")
