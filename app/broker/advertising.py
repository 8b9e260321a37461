"""Keeps a lender on the network: its port open on the chosen interfaces, and its name in mDNS."""

from collections.abc import Awaitable, Callable

from ..discovery.interfaces import Network
from ..discovery.mdns import Mdns
from ..protocol.addresses import Address, peer_id
from ..protocol.limits import MAX_ADDRESSES
from ..store.identity import Identity
from .listener import Lender, Listener


class Advertising:
    def __init__(self, lender: Lender, identity: Identity, network: Network, mdns: Mdns) -> None:
        self.problem: str | None = None  # why stored shares are not on offer
        self._lender, self._identity, self._network, self._mdns = lender, identity, network, mdns
        self._listener: Listener | None = None

    @property
    def port(self) -> int | None:
        return self._listener.port if self._listener else None

    @property
    def addresses(self) -> list[Address]:
        port = self.port
        return [Address(host, port) for host in self._network.recent_addresses()[:MAX_ADDRESSES]] if port else []

    async def listen(self, port: int, before_leaving: Callable[[], Awaitable[None]]) -> None:
        """Open a port. If another was open, call `before_leaving` and close that one."""
        listener = Listener(self._lender, self._identity.tls, port)
        await listener.follow(self._network)
        previous, self._listener, self.problem = self._listener, listener, None
        await self.announce()
        if previous is not None:
            await before_leaving()
            await previous.stop()

    async def follow(self, hang_up: bool = False) -> None:
        """Listen on the addresses that the network has now. After `hang_up`, neighbours probe afresh."""
        if (listener := self._listener) is not None:
            await listener.follow(self._network)
            self.problem = None
            if hang_up:
                await listener.hang_up()

    async def announce(self) -> None:
        if self.port:
            await self._mdns.announce(peer_id(self._identity.fingerprint), self._lender.name, self.port)

    async def stop(self) -> None:
        listener, self._listener, self.problem = self._listener, None, None
        if listener is not None:
            await self._mdns.withdraw()
            await listener.stop()
