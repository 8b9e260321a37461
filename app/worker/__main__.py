"""Starts a worker."""

import contextlib
import functools
import gc
import os
import socket
import sys
import traceback
import warnings
from pathlib import Path

import msgspec

from ..errors import Error, Failure
from ..protocol.codec import encode
from ..protocol.frames import ACK, END, pack
from ..protocol.worker_ipc import CLAIM, GRANT, MEMORY, SOFTWARE, UPLOADS, WORK, Assignment, Claim, Grant, Start
from ..system.restraints import die_with_parent
from .budget import Budget
from .engine import DeviceFault
from .loop import serve
from .permit import Permit
from .sandbox import confine
from .session import Session
from .start import load_libraries, start_engine, try_engine
from .uploads import UploadCache


def _connect(assignment: Assignment, purpose: bytes) -> socket.socket:
    connection = socket.socket()
    connection.connect(("127.0.0.1", assignment.port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(assignment.secret + purpose)
    return connection


def _claim(connection: socket.socket, claim: Claim) -> Grant:
    connection.sendall(CLAIM.pack(*claim))
    answer = connection.recv(GRANT.size, socket.MSG_WAITALL)
    if len(answer) < GRANT.size:
        os._exit(0)  # the broker has hung up
    return Grant(*GRANT.unpack(answer))


def _await_start(memory: socket.socket) -> Start:
    length = int.from_bytes(memory.recv(4, socket.MSG_WAITALL), "big")
    if not length:
        os._exit(0)
    return msgspec.json.decode(memory.recv(length, socket.MSG_WAITALL), type=Start)


def _work(assignment: Assignment, connection: socket.socket, memory: socket.socket) -> None:
    gc.disable()
    confine(assignment.confinement, gpu=assignment.kind not in ("cpu", SOFTWARE), vulkan=assignment.kind != "cpu")
    load_libraries(assignment.kind, assignment.libraries_of)
    gc.freeze()  # or each full collection would stall a call, to look through the libraries again
    gc.enable()
    start = _await_start(memory)
    cache = UploadCache(Path(assignment.confinement.scratch) / UPLOADS, start.cache_size)
    budget = Budget(functools.partial(_claim, memory))
    permit = Permit(start.lender)
    session = Session(
        functools.partial(start_engine, permit, start.device, failed=start.failed, core=assignment.confinement.core),
        start.lender,
        budget,
        cache,
    )
    for name in map(start.device.engine_for, start.engines):
        engine = session.engine(name)
        if start.probe:
            try_engine(name, engine)
    connection.sendall(pack(ACK))
    serve(connection, session, permit)


def main() -> None:
    warnings.simplefilter("ignore")
    assignment = msgspec.json.decode(sys.stdin.buffer.readline(), type=Assignment)
    die_with_parent()
    with contextlib.suppress(ConnectionError):
        connection, memory = _connect(assignment, WORK), _connect(assignment, MEMORY)
        try:
            _work(assignment, connection, memory)
        except (Error, DeviceFault) as error:
            connection.sendall(pack(END, payload=encode(Failure(type(error).__name__, str(error)))))
            while connection.recv(65536):  # closing with unread bytes could lose the reason
                pass
        except Exception as error:
            if isinstance(error, ConnectionError):
                raise
            traceback.print_exc()  # the broker passes on its last line, and waits only a moment for the exit
            os._exit(1)
    os._exit(0)  # tearing down the arrays one by one only delays their release


main()
