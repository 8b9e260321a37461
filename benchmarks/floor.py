"""Floors to measure against: two blocking TLS 1.3 sockets, directly or through an asyncio relay that does nothing."""

import asyncio
import socket
import ssl
import struct
import sys
import time
from pathlib import Path
from typing import cast

from neargpu.store.identity import load_identity
from testbed.machine import Machine

_ORDER = struct.Struct("<QQ")  # bytes that follow, bytes wanted back
_BLOCK = memoryview(bytes(256 * 1024))
_SCRATCH = bytearray(256 * 1024)


def _send(connection: socket.socket, count: int) -> None:
    for start in range(0, count, len(_BLOCK)):
        connection.sendall(_BLOCK[: count - start])


def _receive(connection: socket.socket, count: int) -> None:
    while count > 0:
        received = connection.recv_into(_SCRATCH, min(count, len(_SCRATCH)))
        if not received:
            raise ConnectionError("the other end hung up")
        count -= received


class RawTls:
    def __init__(self, port: int, host: str) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        plain = socket.create_connection((host, port))
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = context.wrap_socket(plain)

    def exchange(self, up: int = 0, down: int = 8) -> float:
        """Send and receive this many bytes, and return the seconds that it took."""
        started = time.perf_counter()
        self._connection.sendall(_ORDER.pack(up, down))
        _send(self._connection, up)
        _receive(self._connection, down)
        return time.perf_counter() - started

    def close(self) -> None:
        self._connection.close()


def start_server(machine: Machine, host: str, role: str = "direct") -> int:
    """Start a server on `machine`, and return its port."""
    behind = start_server(machine, "127.0.0.1", "plain") if role == "relay" else 0
    arguments = [role, str(machine.home), host, str(behind)]
    server = machine.spawn(sys.executable, "-m", __name__, *arguments, cwd=Path(__file__).parents[1])
    return int(server.stdout.readline() if server.stdout else 0)


def _serve(listener: socket.socket, tls: ssl.SSLContext | None) -> None:
    while True:
        plain, _ = listener.accept()
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with tls.wrap_socket(plain, server_side=True) if tls else plain as connection:
            while order := connection.recv(_ORDER.size):
                up, down = _ORDER.unpack(order)
                _receive(connection, up)
                _send(connection, down)


class _Half(asyncio.BufferedProtocol):
    """One direction of a relay that looks at nothing."""

    other: "_Half"

    def __init__(self) -> None:
        self._buffer = memoryview(bytearray(65536))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.other.transport.write(bytes(self._buffer[:nbytes]))


async def _relay(listener: socket.socket, tls: ssl.SSLContext, behind: int) -> None:
    loop, near, far = asyncio.get_running_loop(), _Half(), _Half()
    near.other, far.other = far, near
    await loop.create_connection(lambda: far, "127.0.0.1", behind)
    connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    await loop.connect_accepted_socket(lambda: near, connection, ssl=tls)
    await asyncio.Event().wait()


def _main(role: str, home: str, host: str, behind: str) -> None:
    tls, listener = load_identity(Path(home)).tls, socket.create_server((host, 0))
    print(listener.getsockname()[1], flush=True)
    if role == "relay":
        asyncio.run(_relay(listener, tls, int(behind)))
    else:
        _serve(listener, tls if role == "direct" else None)


if __name__ == "__main__":
    _main(*sys.argv[1:])
