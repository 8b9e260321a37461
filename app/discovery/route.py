"""Probes one address on a connection of its own, so that latency stays readable while a lease fills the link."""

import asyncio
import contextlib
import socket
import statistics
import time
from collections import deque
from http import HTTPStatus
from typing import Literal, Protocol

from ..errors import Error, ProtocolError, VersionMismatch
from ..protocol.addresses import Address, is_link_local, on_link
from ..protocol.groups import Mention
from ..protocol.limits import CONNECT_S
from ..protocol.probes import Describe, Echo, Offer, decode_greeting, decode_offer
from ..protocol.version import VERSIONS, agree
from ..system import may_be_denied
from ..text import plain_text
from .contact import LINK_FAULTS, PROBE_PATH, Conversation, contact
from .interfaces import interfaces

Fault = Literal["refused", "silent", "no such host", "not neargpu", "busy"]

_ECHOES = 5  # in a row, each round that someone looks at
_LATENCY_WINDOW_S = 10.0
_PADDING = bytes(48 * 1024)
_RETRY_S = (0.1, 0.3, 0.6, 1.0, 2.0)


class Owner(Protocol):
    @property
    def interval_s(self) -> float: ...
    @property
    def watched(self) -> bool: ...
    async def turn(self) -> None: ...
    def mentions_for(self, fingerprint: str) -> list[Mention]: ...
    def token_for(self, fingerprint: str) -> bytes | None: ...
    def has_rival(self, route: "Route") -> bool: ...
    def on_probe(self, route: "Route") -> None: ...


class Route:
    def __init__(self, address: Address, owner: Owner) -> None:
        self.address = address
        self.online = False
        self.fault: Fault | None = None
        self.maybe_denied = False  # the fault may be this machine's own refusal
        self.fingerprint: str | None = None  # of whoever answered last
        self.name = ""
        self.interface: str | None = None
        self.offer = Offer([], False, [])
        self.token_sent: bytes | None = None  # what `offer.paired` is the verdict on
        self.mismatch: VersionMismatch | None = None
        self.probed_at = 0.0  # when the latest finished probe began
        self._owner = owner
        self._echoes: deque[tuple[float, float]] = deque()
        self._padded_trips: deque[float] = deque(maxlen=3)
        self._poked = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def poke(self) -> None:
        """Probe now."""
        self._poked.set()

    def stop(self) -> asyncio.Task[None]:
        self._task.cancel()
        return self._task

    def latency_ms(self) -> tuple[float, float] | None:
        """Return the median and the 99th percentile of recent round trips."""
        trips = sorted(trip for _, trip in self._echoes)
        if not trips or not self.online:
            return None
        return round(statistics.median(trips) * 1000, 3), round(trips[int(0.99 * len(trips))] * 1000, 3)

    @property
    def cost_s(self) -> float:
        """The time for a padded echo, which tells a cable from Wi-Fi better than latency alone."""
        return min(self._padded_trips, default=float("inf"))

    async def _run(self) -> None:
        failures = 0
        while True:
            await self._owner.turn()
            started = time.monotonic()
            self._poked.clear()
            try:
                async with contact(self.address, PROBE_PATH) as conversation:
                    await self._probe(conversation, started)
            except (*LINK_FAULTS, Error) as error:
                failures = 0 if self.online else failures + 1
                self.online, self.fault = False, _classify(error)
                self.maybe_denied = may_be_denied(error)
                self._echoes.clear()
                self._padded_trips.clear()
                self._finish(started)
            await self._pause(_RETRY_S[failures] if failures < len(_RETRY_S) else 2 * self._owner.interval_s)

    async def _probe(self, conversation: Conversation, started: float) -> None:
        fingerprint = conversation.fingerprint
        greeting = decode_greeting(await conversation.receive(CONNECT_S))
        self.fingerprint, self.name = fingerprint, plain_text(greeting.name) or str(self.address)
        ours = (conversation.socket.get_extra_info("sockname") or [""])[0].partition("%")[0]
        self.interface = next((name for host, name in interfaces().items() if host.partition("%")[0] == ours), None)
        try:
            agree(VERSIONS, greeting.versions, "this machine", self.name)
            self.mismatch = None
        except VersionMismatch as mismatch:
            self.mismatch = mismatch
            raise
        while True:
            token = self._owner.token_for(fingerprint)
            await conversation.send(Describe(token, self._owner.mentions_for(fingerprint)))
            self.offer, self.token_sent = decode_offer(await conversation.receive(CONNECT_S)), token
            if link := self.address.host.partition("%")[2]:  # it is the only one that we know them to be on
                self.offer.addresses = [on_link(each, link) for each in self.offer.addresses]
            self.offer.addresses = [each for each in self.offer.addresses if not _lacks_link(each)]
            for _ in range(_ECHOES if self._owner.watched else 1):
                self._echoes.append((started, await _echo(conversation, b"")))
            while self._echoes[0][0] < started - _LATENCY_WINDOW_S:
                self._echoes.popleft()
            if not self._padded_trips or self._owner.has_rival(self):
                self._padded_trips.append(await _echo(conversation, _PADDING))
            self.online, self.fault, self.maybe_denied = True, None, False
            self._finish(started)
            await self._rest(conversation)
            await self._owner.turn()
            started = time.monotonic()

    async def _rest(self, conversation: Conversation) -> None:
        """Wait for the next round, yet notice at once if the lender hangs up."""
        listening = asyncio.ensure_future(conversation.receive(None))
        try:
            listening.add_done_callback(lambda task: None if task.cancelled() else self.poke())
            await self._pause(self._owner.interval_s)
            if listening.done():
                listening.result()
                raise ProtocolError("The lender spoke out of turn.")
        finally:
            listening.cancel()
            await asyncio.gather(listening, return_exceptions=True)

    async def _pause(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._poked.wait()
        self._poked.clear()

    def _finish(self, started: float) -> None:
        self.probed_at = started
        self._owner.on_probe(self)


def _lacks_link(address: Address) -> bool:
    return is_link_local(address.host) and "%" not in address.host


async def _echo(conversation: Conversation, padding: bytes) -> float:
    started = time.perf_counter()
    await conversation.send(Echo(padding))
    await conversation.receive(CONNECT_S)
    return time.perf_counter() - started


def _classify(error: BaseException) -> Fault:
    cause = getattr(error, "os_error", error)
    if getattr(error, "status", None) == HTTPStatus.SERVICE_UNAVAILABLE:
        return "busy"
    if isinstance(cause, socket.gaierror | UnicodeError):
        return "no such host"
    if isinstance(cause, ConnectionError):
        return "refused"
    if isinstance(error, Error) or not isinstance(cause, OSError) or "SSL" in type(cause).__name__:
        return "not neargpu"
    return "silent"
