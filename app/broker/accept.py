"""Accepts connections to the lending port, and bounds what strangers can hold open before they say what they want.

A real neighbour is through in milliseconds, so when there is no room it is the oldest arrival that goes. A flood of
idle connections then never keeps a borrower from resuming its lease.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field

from ..protocol.limits import ARRIVAL_S, MAX_ARRIVALS, MAX_PER_ADDRESS
from .streams import drop

_RETRY_S = 0.1


@dataclass(eq=False)
class _Arrival:
    host: str
    task: asyncio.Task[None] = field(init=False)
    transport: asyncio.BaseTransport | None = None
    admitted: asyncio.Event = field(default_factory=asyncio.Event)


class Acceptor:
    def __init__(self, tls: ssl.SSLContext, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._tls = tls
        self._protocol = protocol
        self._arrivals: list[_Arrival] = []  # the oldest first

    async def serve(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                connection, address = await loop.sock_accept(listener)
            except OSError:  # it hung up at once, or descriptors have run out
                await asyncio.sleep(_RETRY_S)
                continue
            neighbours = [each for each in self._arrivals if each.host == address[0]]
            if len(neighbours) >= MAX_PER_ADDRESS or len(self._arrivals) >= MAX_ARRIVALS:
                self._turn_away(neighbours[0] if len(neighbours) >= MAX_PER_ADDRESS else self._arrivals[0])
            arrival = _Arrival(address[0])
            arrival.task = asyncio.create_task(self._hold(arrival, connection))
            self._arrivals.append(arrival)
            await asyncio.sleep(0)  # which also starts that task, so that it is there to close the connection

    def admit(self, transport: asyncio.BaseTransport | None) -> None:
        """Leave this connection to a handler that has limits of its own."""
        for arrival in [each for each in self._arrivals if transport is not None and each.transport is transport]:
            arrival.admitted.set()
            self._arrivals.remove(arrival)

    def close(self) -> None:
        for arrival in self._arrivals.copy():
            self._turn_away(arrival)

    def _turn_away(self, arrival: _Arrival) -> None:
        self._arrivals.remove(arrival)
        arrival.task.cancel()

    async def _hold(self, arrival: _Arrival, connection: socket.socket) -> None:
        loop, protocol = asyncio.get_running_loop(), self._protocol()

        class Noting(asyncio.Protocol):
            """A request can arrive with the handshake, before the call below has returned its transport."""

            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                arrival.transport = transport
                transport.set_protocol(protocol)
                protocol.connection_made(transport)

        try:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(ARRIVAL_S):
                    await loop.connect_accepted_socket(Noting, connection, ssl=self._tls)
                    await arrival.admitted.wait()
        finally:
            if not arrival.admitted.is_set() and arrival.transport is not None:
                drop(arrival.transport)
            if arrival in self._arrivals:
                self._arrivals.remove(arrival)
