"""Keeps a probe on every address worth trying, and sorts the answers into neighbours by certificate."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..api.records import HISTORY_S, Sample
from ..errors import StoreError
from ..protocol.addresses import Address, peer_id
from ..protocol.groups import Mention
from ..protocol.limits import MAX_ADDRESSES
from ..store.choices import Choices
from ..store.pairings import Lender, Pairings
from .interfaces import Network
from .mdns import Announcement, Mdns
from .route import Route

_WATCHED_S = 5.0  # after a view last asked
_WATCHED_INTERVAL_S = 1.0
_IDLE_INTERVAL_S, _SLOWEST_S = 5.0, 20.0  # a lender hangs up after 30 s of silence
_IDLE_RATE = 2.5  # probes a second, in a full room
_TURN_S = 0.008  # a TLS handshake or a round of echoes fits
_ASK_EVERY_ROUNDS = 3
_CLEARLY_FASTER = 0.7  # so that two equal paths do not take turns
_FIRST_ANSWERS_S = 1.3  # for mDNS answers to reach a node that has just started

log = logging.getLogger(__name__)

_Round = tuple[float, float, float, dict[str, tuple[float | None, int | None]]]
"""When, the median and the p99, and each device's load and memory in use."""


def _are_twins(one: Route, other: Route) -> bool:
    """Whether two live routes reach different nodes with one certificate. A restart ends a node's old routes."""
    same = one.online and other.online and one.fingerprint == other.fingerprint
    return same and one.offer.mark != other.offer.mark


@dataclass
class Neighbour:
    """Everything known about one other machine. Only `fingerprint` says who it is."""

    fingerprint: str | None = None
    lender: Lender | None = None  # our pairing with it
    announcement: Announcement | None = None
    routes: list[Route] = field(default_factory=list)  # the one in use first

    @property
    def route(self) -> Route | None:
        """The path in use, if it is online."""
        return next((route for route in self.routes if route.online and route.fingerprint == self.fingerprint), None)

    @property
    def twin(self) -> Route | None:
        """A path to another node with the same certificate: one of the two homes is a copy."""
        return next((each for each in self.routes if self.route and _are_twins(self.route, each)), None)

    @property
    def id(self) -> str:
        return peer_id(self.fingerprint) if self.fingerprint else self.announcement.id if self.announcement else ""

    @property
    def name(self) -> str:
        if self.lender:
            return self.lender.name
        if self.announcement:
            return self.announcement.name
        return self.routes[0].name or str(self.routes[0].address)

    @property
    def addresses(self) -> list[Address]:
        """Where it was last seen, less any address that another machine has since taken."""
        return [route.address for route in self.routes if not route.online or route.fingerprint == self.fingerprint]

    @property
    def asleep(self) -> bool:
        """Whether it could be woken. From outside, a machine that is off or has left looks the same."""
        silent = all(
            route.fault == "silent" or route.fingerprint not in (None, self.fingerprint) for route in self.routes
        )
        return bool(self.lender and self.lender.hardware and silent and not (self.route or self.announcement))

    @property
    def paired(self) -> bool:
        """Whether we hold a pairing, and the lender has not said that it no longer knows it."""
        route = self.route
        if self.lender is None:
            return False
        return route is None or route.offer.paired or route.token_sent != self.lender.token


class Neighbourhood:
    def __init__(self, home: Path, own_fingerprint: str, network: Network) -> None:
        self.mdns = Mdns(network, self._on_announcements)
        self.remembered: list[Address] = []
        self.mentions_for: Callable[[str], list[Mention]] = lambda fingerprint: []
        self.on_answer: Callable[[Route], None] = lambda route: None
        self._home = home
        self._own_fingerprint = own_fingerprint
        self._lenders: dict[str, Lender] = {}
        self._routes: dict[Address, Route] = {}
        self._visiting: list[Address] = []
        self._in_use: dict[str, Route] = {}
        self._blocked: set[str] = set()  # announcements that answer mDNS but not our probes
        self._history: dict[str, deque[_Round]] = {}
        self._started = time.monotonic()
        self._watched_until = self._last_turn = 0.0
        self._news = asyncio.Event()

    async def run(self) -> None:
        self.reload()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.mdns.run())
                tasks.create_task(self._check_announcements())
        finally:
            await asyncio.gather(*(route.stop() for route in self._routes.values()), return_exceptions=True)

    @property
    def lenders(self) -> list[Lender]:
        return [*self._lenders.values()]

    def reload(self) -> None:
        """Take in a change to the stored pairings or addresses."""
        self._lenders = {lender.fingerprint: lender for lender in Pairings.load(self._home).lenders}
        self.remembered = Choices.load(self._home).addresses
        self._reconcile()

    def watch(self) -> None:
        """Probe briskly for a while, because someone is looking."""
        if time.monotonic() > self._watched_until:
            self.mdns.ask()
            self.hurry()
        self._watched_until = time.monotonic() + _WATCHED_S

    def hurry(self) -> None:
        for route in self._routes.values():
            route.poke()

    async def settle(self, patience_s: float = 0.5) -> None:
        """Wait until what `neighbours` says is fresh, though not for addresses that stay silent."""
        self.watch()
        await asyncio.sleep(self._started + _FIRST_ANSWERS_S - time.monotonic())
        await self._probe_now(list(self._routes.values()), patience_s)

    async def visit(self, addresses: list[Address], patience_s: float) -> list[Route]:
        """Probe addresses now, whether or not they are known."""
        self._visiting = [*addresses, *self._visiting][: 2 * MAX_ADDRESSES]
        self._reconcile()
        routes = [self._routes[address] for address in addresses]
        await self._probe_now(routes, patience_s)
        return routes

    def leave(self, addresses: list[Address]) -> None:
        self._visiting = [address for address in self._visiting if address not in addresses]
        self._reconcile()

    async def news(self, timeout: float) -> None:
        """Wait for the next probe to end."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._news.wait()

    async def _probe_now(self, routes: list[Route], patience_s: float) -> None:
        asked = time.monotonic()
        for route in routes:
            route.poke()
        while any(route.probed_at < asked for route in routes) and (left := asked + patience_s - time.monotonic()) > 0:
            await self.news(left)

    def neighbours(self) -> list[Neighbour]:
        """List those that answer, those the user paired with or typed in, and those that a firewall hides."""
        by_identity = {key: Neighbour(key, lender) for key, lender in self._lenders.items()}
        for route in self._routes.values():
            if route.fingerprint and (route.online or route.mismatch or route.address in self.remembered):
                by_identity.setdefault(route.fingerprint, Neighbour(route.fingerprint)).routes.append(route)
        by_identity.pop(self._own_fingerprint, None)
        by_id = {neighbour.id: neighbour for neighbour in by_identity.values()}
        for instance, announcement in self._announcements().items():
            if instance in self._blocked:
                neighbour = by_id.setdefault(announcement.id, Neighbour())
                if neighbour.route is None:
                    neighbour.announcement = announcement
                    neighbour.routes = [self._routes[address] for address in announcement.addresses]
        found = list(by_id.values())
        for neighbour in found:
            if neighbour.lender and not neighbour.routes:
                neighbour.routes = [self._routes[address] for address in neighbour.lender.addresses]
            in_use = self._in_use.get(neighbour.fingerprint or "")
            neighbour.routes.sort(key=lambda route: (route is not in_use, not route.online))
        listed = {address for neighbour in found for address in neighbour.addresses}
        strays = (self._routes[address] for address in self.remembered if address not in listed)
        found += [Neighbour(routes=[route]) for route in strays if route.fingerprint is None]
        return sorted(found, key=lambda neighbour: (neighbour.name.casefold(), neighbour.id))

    def is_own(self, route: Route) -> bool:
        return route.fingerprint == self._own_fingerprint

    def samples(self) -> dict[str, list[Sample]]:
        """Return the recent probes of each neighbour's devices, by PEER ID/DEVICE."""
        now, found = time.monotonic(), defaultdict[str, list[Sample]](list)
        for fingerprint, history in self._history.items():
            prefix = f"{peer_id(fingerprint)}/"
            for at, median, p99, devices in history:
                if now - at <= HISTORY_S:
                    for device, usage in devices.items():
                        found[prefix + device].append(Sample(now - at, median, p99, *usage))
        return found

    # What routes ask of their owner

    @property
    def watched(self) -> bool:
        return time.monotonic() < self._watched_until

    @property
    def interval_s(self) -> float:
        idle_s = min(max(_IDLE_INTERVAL_S, len(self._routes) / _IDLE_RATE), _SLOWEST_S)
        return _WATCHED_INTERVAL_S if self.watched else idle_s

    async def turn(self) -> None:
        """Space the probes out. In step they would queue behind each other here, and measure that."""
        now = time.monotonic()
        self._last_turn = max(now, self._last_turn + _TURN_S)
        await asyncio.sleep(self._last_turn - now)

    def token_for(self, fingerprint: str) -> bytes | None:
        lender = self._lenders.get(fingerprint)
        return lender.token if lender else None

    def has_rival(self, route: Route) -> bool:
        return route.fingerprint in self._lenders and len(self._online(route.fingerprint)) > 1

    def on_probe(self, route: Route) -> None:
        if fingerprint := route.fingerprint:
            online = self._choose_path(fingerprint)
            if online and online[0] is route and (latency := route.latency_ms()):
                history = self._history.setdefault(fingerprint, deque(maxlen=4 * HISTORY_S))
                usage = {device.id: (device.utilization, device.memory_used) for device in route.offer.devices}
                history.append((time.monotonic(), *latency, usage))
            if online and fingerprint in self._lenders:
                twins = [each.address for each in self._online(fingerprint) if each not in online]
                self._store_addresses(self._lenders[fingerprint], online, twins)
                if any(address not in self._routes for address in route.offer.addresses):
                    self._reconcile()
            if online and online[0] is route and not self.is_own(route):
                self.on_answer(route)
        self._news.set()
        self._news = asyncio.Event()

    def _online(self, fingerprint: str | None) -> list[Route]:
        return [route for route in self._routes.values() if route.online and route.fingerprint == fingerprint]

    def _choose_path(self, fingerprint: str) -> list[Route]:
        """Return the working paths to a neighbour, the one to use first."""
        in_use = self._in_use.pop(fingerprint, None)
        online = self._online(fingerprint)
        if len({route.offer.mark for route in online}) > 1:  # work stays with the machine that has had it
            known = self._lenders[fingerprint].addresses if fingerprint in self._lenders else []
            usual = min(online, key=lambda route: [*known, route.address].index(route.address))
            online = [route for route in online if not _are_twins(usual, route)]
        online.sort(key=lambda route: route.cost_s * (_CLEARLY_FASTER if route is in_use else 1))
        if online:
            self._in_use[fingerprint] = online[0]
        return online

    def _store_addresses(self, lender: Lender, online: list[Route], wrong: list[Address]) -> None:
        """Store the addresses that have just shown the pinned certificate, so that programs need no node."""
        working, offer = [route.address for route in online], online[0].offer
        hardware = offer.hardware if offer.paired else lender.hardware
        addresses = [each for each in dict.fromkeys([*working, *lender.addresses]) if each not in wrong][:MAX_ADDRESSES]
        if (addresses[:1], {*addresses}, hardware) == (lender.addresses[:1], {*lender.addresses}, lender.hardware):
            return
        lender.addresses, lender.hardware = addresses, hardware
        try:
            with Pairings.edit(self._home) as pairings:
                if stored := pairings.lender(lender.fingerprint):
                    stored.addresses, stored.hardware = addresses, hardware
        except StoreError as error:
            log.warning("%s", error)

    def _announcements(self) -> dict[str, Announcement]:
        own_id = peer_id(self._own_fingerprint)
        return {instance: heard for instance, heard in self.mdns.heard.items() if heard.id != own_id}

    def _on_announcements(self) -> None:
        self._reconcile()
        for route in self._routes.values():
            if not route.online:
                route.poke()

    def _reconcile(self) -> None:
        wanted = {*self.remembered, *self._visiting}
        for announcement in self._announcements().values():
            wanted.update(announcement.addresses)
        for fingerprint, lender in self._lenders.items():
            wanted.update(lender.addresses)
            for route in self._online(fingerprint):
                wanted.update([route.address, *route.offer.addresses])
        for address in self._routes.keys() - wanted:
            self._routes.pop(address).stop()
        for address in wanted - self._routes.keys():
            self._routes[address] = Route(address, self)
        known = {route.fingerprint for route in self._routes.values()}
        for table in (self._history, self._in_use):
            for fingerprint in table.keys() - known:
                del table[fingerprint]

    async def _check_announcements(self) -> None:
        for rounds in itertools.count(1):
            await asyncio.sleep(self.interval_s)
            if rounds % _ASK_EVERY_ROUNDS == 0:
                self.mdns.ask()
            suspects = [instance for instance in self._announcements() if self._unanswered(instance)]
            alive = await asyncio.gather(*map(self.mdns.still_announces, suspects))
            self._blocked = {name for name, up in zip(suspects, alive, strict=True) if up and self._unanswered(name)}

    def _unanswered(self, instance: str) -> bool:
        announcement = self.mdns.heard.get(instance)
        routes = [self._routes[address] for address in announcement.addresses] if announcement else []
        theirs = [route for route in routes if not self.is_own(route)]
        return bool(theirs) and all(route.fault and not route.mismatch for route in theirs)
