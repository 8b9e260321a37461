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
from ..protocol.lease import Assignment
from ..system import die_with_parent
from .loop import serve
from .probe import probe
from .session import Session
from .start import start_engine


def main() -> None:
    warnings.simplefilter("ignore")
    if "--probe" in sys.argv:
        print(msgspec.json.encode(probe(sys.argv[2:])).decode())
        return
    assignment = msgspec.json.decode(sys.stdin.buffer.readline(), type=Assignment)
    lender, device = assignment.lender, assignment.device
    die_with_parent()
    with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", assignment.port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(assignment.secret)
        try:
            session = Session(functools.partial(start_engine, lender, device), lender, device.memory_limit)
            for name in assignment.engines:
                session.engine(name)
            connection.sendall(pack(ACK))
            serve(connection, session)
        except Error as error:
            connection.sendall(pack(END, payload=encode(Failure.of(error))))
            while connection.recv(65536):  # closing with unread bytes could lose the reason
                pass
    os._exit(0)  # tearing down the arrays one by one only delays their release


main()
