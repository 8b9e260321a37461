"""The floor for any design in Python: two blocking TLS 1.3 sockets with nothing in between."""

import socket
import ssl
import struct
import sys
import time
from pathlib import Path

from neargpu.store.identity import load_identity
from testbed.machine import Machine

_ORDER = struct.Struct("<QQ")  # bytes that follow, bytes wanted back
_BLOCK = memoryview(bytes(256 * 1024))
_SCRATCH = bytearray(256 * 1024)


def _send(connection: ssl.SSLSocket, count: int) -> None:
    for start in range(0, count, len(_BLOCK)):
        connection.sendall(_BLOCK[: count - start])


def _receive(connection: ssl.SSLSocket, count: int) -> None:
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


def start_server(machine: Machine, host: str) -> int:
    """Serve one connection after another on `machine`, and return the port."""
    server = machine.spawn(sys.executable, "-m", __name__, machine.home, host, cwd=Path(__file__).parents[1])
    return int(server.stdout.readline() if server.stdout else 0)


def _serve(home: str, host: str) -> None:
    tls, listener = load_identity(Path(home)).tls, socket.create_server((host, 0))
    print(listener.getsockname()[1], flush=True)
    while True:
        plain, _ = listener.accept()
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with tls.wrap_socket(plain, server_side=True) as connection:
            while order := connection.recv(_ORDER.size):
                up, down = _ORDER.unpack(order)
                _receive(connection, up)
                _send(connection, down)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
