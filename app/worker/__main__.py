"""Starts a worker, or with `--probe KIND...` says which engines this interpreter has for such devices."""

import contextlib
import os
import socket
import sys
import warnings

import msgspec

from ..protocol.arrays import ENGINE
from ..protocol.codec import encode
from ..protocol.errors import Error, Failure, SetupError
from ..protocol.frames import ACK, END, pack
from ..protocol.lease import Assignment, Engines
from ..system import die_with_parent
from .arrays import ArrayEngine
from .backends import BACKENDS
from .loop import serve
from .session import Session


def _probe(kinds: list[str]) -> Engines:
    engines = Engines({"cpu": [ENGINE]}, {})
    if "cuda" not in kinds:
        return engines
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except ModuleNotFoundError:
        engines.problems["cuda"] = "CuPy is not installed"
    except Exception as error:
        engines.problems["cuda"] = f"CuPy cannot start ({str(error).strip()[:300]})"
    else:
        engines.usable["cuda"] = [ENGINE]
    return engines


def _start(assignment: Assignment) -> Session:
    device = assignment.device
    try:
        backend = BACKENDS[device.kind](device.memory_limit)
    except Exception as error:
        raise SetupError(
            f"{assignment.lender} could not start its {device.name}: {error}. Its owner should check `neargpu gpus`."
        ) from error
    return Session({ENGINE: ArrayEngine(backend, assignment.lender)}, assignment.lender, device.memory_limit)


def main() -> None:
    warnings.simplefilter("ignore")
    if "--probe" in sys.argv:
        print(msgspec.json.encode(_probe(sys.argv[2:])).decode())
        return
    assignment = msgspec.json.decode(sys.stdin.buffer.readline(), type=Assignment)
    die_with_parent()
    with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", assignment.port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(assignment.secret)
        try:
            session = _start(assignment)
            connection.sendall(pack(ACK))
            serve(connection, session)
        except Error as error:
            connection.sendall(pack(END, payload=encode(Failure.of(error))))
            while connection.recv(65536):  # closing with unread bytes could lose the reason
                pass
    os._exit(0)  # tearing down the arrays one by one only delays their release


main()
