"""A TCP proxy that adds delay, and cuts its connections when a line arrives on standard input."""

import contextlib
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue
from socket import IPPROTO_TCP, SHUT_RDWR, TCP_NODELAY, create_connection, create_server, socket

from neargpu.protocol.addresses import Address

from .machine import Machine


class Proxy:
    """Runs on `machine`, in a process of its own. Half of `round_trip_s` is added each way."""

    def __init__(self, machine: Machine, target: Address, round_trip_s: float = 0.0) -> None:
        arguments = [target.host, str(target.port), str(round_trip_s / 2)]
        self._process = machine.spawn(sys.executable, "-m", __name__, *arguments, cwd=Path(__file__).parents[1])
        self.address = Address("127.0.0.1", int(self._answer()))

    def cut(self) -> None:
        print(file=self._process.stdin, flush=True)
        self._answer()

    def _answer(self) -> str:
        return self._process.stdout.readline() if self._process.stdout else ""


def _carry(source: socket, target: socket, delay_s: float) -> None:
    in_flight: SimpleQueue[tuple[float, bytes]] = SimpleQueue()

    def deliver() -> None:
        with contextlib.suppress(OSError):
            while (item := in_flight.get())[1]:
                # Sleeping overshoots, so the last stretch is spun.
                time.sleep(max(0.0, item[0] - time.perf_counter() - 0.0003))
                while time.perf_counter() < item[0]:
                    pass
                target.sendall(item[1])
            target.shutdown(SHUT_RDWR)

    threading.Thread(target=deliver, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 20):
            in_flight.put((time.perf_counter() + delay_s, data))
    in_flight.put((0.0, b""))


def _accept(listener: socket, target: tuple[str, int], delay_s: float, connections: list[socket]) -> None:
    while True:
        near, _ = listener.accept()
        try:
            far = create_connection(target)
        except OSError:
            near.close()
            continue
        connections += [near, far]
        for one, other in ((near, far), (far, near)):
            one.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
            threading.Thread(target=_carry, args=(one, other, delay_s), daemon=True).start()


def _main(host: str, port: str, delay_s: str) -> None:
    listener = create_server(("127.0.0.1", 0))
    connections: list[socket] = []
    threading.Thread(
        target=_accept, args=(listener, (host, int(port)), float(delay_s), connections), daemon=True
    ).start()
    print(listener.getsockname()[1], flush=True)
    for _ in sys.stdin:
        for connection in [connections.pop() for _ in range(len(connections))]:
            with contextlib.suppress(OSError):
                connection.shutdown(SHUT_RDWR)
        print(flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
