"""Announces this node over mDNS while it shares, and collects the announcements of others.

An announcement is only a hint. A killed host's stays in caches for twenty minutes, and anyone can forge one.
"""

import asyncio
import contextlib
import secrets
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zeroconf import (
    DNSOutgoing,
    DNSQuestion,
    DNSQuestionType,
    IPVersion,
    ServiceStateChange,
    current_time_millis,
)
from zeroconf import Error as ZeroconfError
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

from ..protocol.addresses import Address, is_link_local
from ..protocol.limits import MAX_ADDRESSES, MAX_ANNOUNCEMENTS
from ..protocol.version import VERSIONS
from ..text import plain_text
from .interfaces import Network, confinement, is_loopback, link_number

SERVICE = "_neargpu._tcp.local."

# DNS's own numbers
_QUERY, _PTR, _SRV, _INTERNET = 0, 12, 33, 1

_CHECK_S = 1.0
_SLEPT_S = 10.0
_ANSWER_S = 1.6  # a responder may hold back an answer for a second if it has just sent it


@dataclass(frozen=True)
class Announcement:
    instance: str
    id: str
    name: str
    platform: str
    addresses: tuple[Address, ...]
    run: str  # new each time the lender starts to announce


class Mdns:
    def __init__(self, network: Network, changed: Callable[[], None]) -> None:
        self.heard: dict[str, Announcement] = {}
        self.fault: str | None = None  # why mDNS cannot be used
        self._network = network
        self._changed = changed
        self._zeroconf: AsyncZeroconf | None = None
        self._browser: AsyncServiceBrowser | None = None
        self._offer: tuple[str, str, int] | None = None
        self._service: AsyncServiceInfo | None = None
        self._broadcast: asyncio.Future[None] | None = None
        self._resolving: dict[str, asyncio.Task[None]] = {}
        self._updating = asyncio.Lock()

    async def run(self) -> None:
        """Follow the machine's interfaces and its sleep, neither of which zeroconf watches."""
        known: list[str] = []
        try:
            while True:
                before = time.time()
                if (addresses := await asyncio.to_thread(self._network.addresses)) != known or self._zeroconf is None:
                    known = addresses if await self._bind(addresses) else []
                await asyncio.sleep(_CHECK_S * 2)
                if time.time() - before > _SLEPT_S:
                    known = []
                    await self._leave_interfaces()
        finally:
            await self._close()

    async def _leave_interfaces(self) -> None:
        """zeroconf would keep its sockets while the addresses are the same, though a sleep may have reset the card."""
        if self._zeroconf is not None:
            with contextlib.suppress(OSError, RuntimeError, ZeroconfError):
                await self._zeroconf.async_update_interfaces([])

    async def _bind(self, addresses: list[str]) -> bool:
        ipv4 = [host for host in addresses if ":" not in host]
        both = sys.platform != "darwin"  # zeroconf cannot serve both families there
        ipv6 = [host for host in addresses if host not in ipv4 and ((both and is_link_local(host)) or not ipv4)]
        version = IPVersion.All if ipv4 and ipv6 else IPVersion.V4Only if ipv4 else IPVersion.V6Only
        try:
            hosts: list[Any] = [*ipv4, *(link_number(host) if is_link_local(host) else host for host in ipv6)]
            if self._zeroconf is None:
                self._zeroconf = AsyncZeroconf(interfaces=hosts, ip_version=version)
                await self._zeroconf.zeroconf.async_wait_for_start()
                # Answers by unicast would reach only one of the programs that share this machine's port 5353.
                self._browser = AsyncServiceBrowser(
                    self._zeroconf.zeroconf, SERVICE, [self._on_change], question_type=DNSQuestionType.QM
                )
            else:
                await self._zeroconf.async_update_interfaces(hosts, version)
            await self._publish()
        except (OSError, RuntimeError, ZeroconfError) as error:
            self.fault = str(error) or type(error).__name__
            return False
        self.fault = None
        self.ask()
        self._changed()
        return True

    async def announce(self, node_id: str, name: str, port: int) -> None:
        self._offer = (node_id, name, port)
        await self._publish()

    async def withdraw(self) -> None:
        self._offer = None
        await self._publish()

    async def _publish(self) -> None:
        async with self._updating:
            if self._zeroconf is None:
                return
            if self._broadcast is not None:
                self._broadcast.cancel()  # a late repeat would undo what follows
            previous = self._service
            self._service = self._offer and _service_info(*self._offer, self._network.addresses())
            if previous and self._service and previous.name != self._service.name:
                await (await self._zeroconf.async_unregister_service(previous))
                previous = None
            if self._service is None:
                sending = previous and await self._zeroconf.async_unregister_service(previous)
            elif previous is None:
                # The name holds our id, so nobody else has it. Skipping the check saves a second.
                sending = await self._zeroconf.async_register_service(self._service, cooperating_responders=True)
            else:
                sending = await self._zeroconf.async_update_service(self._service)
            self._broadcast = asyncio.ensure_future(sending) if sending else None

    def ask(self) -> None:
        """Ask who is there, in case an announcement was lost. Those already heard are told not to answer."""
        if self._zeroconf is not None:
            query = _query(SERVICE, _PTR)
            for record in self._zeroconf.zeroconf.cache.get_all_by_details(SERVICE, _PTR, _INTERNET):
                if (instance := getattr(record, "alias", "")) in self.heard:
                    query.add_answer_at_time(record, current_time_millis())
                else:
                    self._resolve_soon(instance)
            self._zeroconf.zeroconf.async_send(query)

    async def still_announces(self, instance: str) -> bool:
        """Tell a lender behind a firewall, which answers mDNS, from one that has crashed."""
        if self._zeroconf is None:
            return False
        zeroconf, asked = self._zeroconf.zeroconf, current_time_millis()
        zeroconf.async_send(_query(instance, _SRV))
        await asyncio.sleep(_ANSWER_S)
        return any(record.created >= asked for record in zeroconf.cache.get_all_by_details(instance, _SRV, _INTERNET))

    def _on_change(self, name: str, state_change: ServiceStateChange, **_: object) -> None:
        if state_change is not ServiceStateChange.Removed:
            self._resolve_soon(name)
            return
        if resolving := self._resolving.pop(name, None):
            resolving.cancel()
        if self.heard.pop(name, None):
            self._changed()

    def _resolve_soon(self, instance: str) -> None:
        has_room = instance in self.heard or len(self.heard) + len(self._resolving) < MAX_ANNOUNCEMENTS
        if has_room and instance not in self._resolving:
            self._resolving[instance] = asyncio.create_task(self._resolve(instance))

    async def _resolve(self, instance: str) -> None:
        try:
            with contextlib.suppress(ZeroconfError):
                info = AsyncServiceInfo(SERVICE, instance)
                if self._zeroconf and await info.async_request(self._zeroconf.zeroconf, 3000, DNSQuestionType.QM):
                    announcement = _announcement(instance, info)
                    if announcement.addresses and announcement != self.heard.get(instance):
                        self.heard[instance] = announcement
                        self._changed()
        finally:
            self._resolving.pop(instance, None)

    async def _close(self) -> None:
        for task in list(self._resolving.values()):
            task.cancel()
        if self._browser is not None:
            await self._browser.async_cancel()
        if self._zeroconf is not None:
            await self._zeroconf.async_close()


def _query(name: str, kind: int) -> DNSOutgoing:
    query = DNSOutgoing(_QUERY)
    query.add_question(DNSQuestion(name, kind, _INTERNET))
    return query


def _service_info(node_id: str, name: str, port: int, hosts: list[str]) -> AsyncServiceInfo:
    label = name.replace(".", " ").encode()[:48].decode(errors="ignore")  # an instance name holds 63 bytes
    properties = {
        "protocol": str(VERSIONS.newest),
        "id": node_id,
        "name": name.encode()[:160].decode(errors="ignore"),
        "os": sys.platform,
        "run": secrets.token_hex(4),
    }
    return AsyncServiceInfo(
        SERVICE,
        f"{label} ({node_id[:8]}).{SERVICE}",
        port=port,
        properties=properties,
        server=f"neargpu-{node_id}.local.",
        parsed_addresses=[host.partition("%")[0] for host in hosts[:MAX_ADDRESSES]],
    )


def _announcement(instance: str, info: AsyncServiceInfo) -> Announcement:
    def field(key: bytes) -> str:
        return plain_text((info.properties.get(key) or b"").decode(errors="replace"))

    hosts = info.parsed_scoped_addresses() if info.port else []
    if is_loopback(confinement() or ""):  # the system may hand us multicast that another program asked for
        hosts = [host for host in hosts if is_loopback(host)]
    addresses = tuple(Address(host, info.port or 0) for host in hosts[:MAX_ADDRESSES])
    name = field(b"name") or plain_text(instance.partition(".")[0])
    return Announcement(instance, field(b"id"), name, field(b"os"), addresses, field(b"run"))
