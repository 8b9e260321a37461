"""Starts a worker, or with `--probe KIND...` says which engines this interpreter has for such devices."""

import contextlib
import functools
import os
import socket
import sys
import warnings

import msgspec

from ..protocol.codec import encode
from ..protocol.errors import Error, Failure
from ..protocol.frames import ACK, END, pack
from ..protocol.workers import CLAIM, GRANT, MEMORY, WORK, Assignment, Claim, Grant
from ..system.restraints import die_with_parent
from .budget import Budget
from .loop import serve
from .probe import probe
from .sandbox import confine
from .session import DeviceFault, Session
from .start import start_engine, try_engine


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


def _work(assignment: Assignment, connection: socket.socket, memory: socket.socket) -> None:
    lender, device = assignment.lender, assignment.device
    confine(assignment.confinement, gpu=device.kind != "cpu")
    session = Session(
        functools.partial(start_engine, lender, device), lender, Budget(functools.partial(_claim, memory))
    )
    for name in assignment.engines:
        engine = session.engine(name)
        if assignment.trial:
            try_engine(name, engine)
    connection.sendall(pack(ACK))
    serve(connection, session)


def main() -> None:
    warnings.simplefilter("ignore")
    if "--probe" in sys.argv:
        print(msgspec.json.encode(probe(sys.argv[2:])).decode())
        return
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
    os._exit(0)  # tearing down the arrays one by one only delays their release


main()
