"""The node's one network port: probes, pairing and leases, all over TLS. It is open only while something is shared."""

import asyncio
import contextlib
import errno
import ipaddress
import socket
import ssl
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Protocol

from aiohttp import web

from ..discovery.contact import LINK_FAULTS, PAIR_PATH, PROBE_PATH, Conversation
from ..discovery.interfaces import Network, confinement
from ..protocol.codec import encode
from ..protocol.errors import Error, Failure, NotPaired, SetupError
from ..protocol.lease import HEADER, PATH, UPGRADE, Introduction, Open, Opened, from_header, to_header
from ..protocol.limits import MAX_MESSAGE, MAX_PROBES
from ..protocol.probes import Describe, Echo, Forget, Greeting, Offer, decode_question
from ..protocol.version import FEATURES, VERSIONS, agree
from ..store.pairings import Borrower
from .admission import Admission
from .leases import Lease
from .relay import Relay
from .streams import stop_accepting, take_over

_PROBE_SILENCE_S = 30.0


class Lender(Protocol):
    name: str
    admission: Admission

    async def offer(self, paired: bool) -> Offer: ...
    async def unpair(self, borrower: Borrower) -> None: ...
    async def lease(self, borrower: Borrower | None, request: Open) -> tuple[Lease, Relay]: ...


def bind(host: str | None, port: int) -> socket.socket:
    """With no host, listen on every address."""
    try:
        if host is None and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(
            (host or "", port), family=socket.AF_INET6 if ":" in (host or "") else socket.AF_INET
        )
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL and not confinement():
            raise SetupError(f"The address {host} is not ready yet. Wait a moment, and try again.") from None
        if error.errno == errno.EADDRNOTAVAIL:
            raise SetupError(f"NEARGPU_INTERFACE is {host}, which this machine does not have. Correct it.") from None
        why = "another program is using it" if error.errno == errno.EADDRINUSE else "the system does not allow it"
        other = port + 1 if 1024 <= port < 65535 else 24817
        advice = f"Choose another in Settings, or run `neargpu share --port {other}`."
        raise SetupError(f"Cannot use port {port}: {why}. {advice}") from None


class Listener:
    def __init__(self, lender: Lender, tls: ssl.SSLContext, port: int) -> None:
        self.port = port
        self._lender = lender
        self._tls = tls
        self._conversations: set[web.WebSocketResponse] = set()
        app = web.Application(client_max_size=MAX_MESSAGE)
        app.add_routes([web.get(PROBE_PATH, self._probe), web.get(PAIR_PATH, self._pair), web.get(PATH, self._lease)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, keepalive_timeout=10)
        self._sites: dict[str | None, tuple[socket.socket, web.SockSite]] = {}

    async def follow(self, network: Network) -> None:
        """Listen on the addresses that the network has now, and on no others. Raise if none will do."""
        if self._runner.server is None:
            await self._runner.setup()
        hosts: Sequence[str | None] = [None] if network.everywhere else await asyncio.to_thread(network.addresses)
        await self._leave(self._sites.keys() - set(hosts))
        failures = []
        for host in (host for host in hosts if host not in self._sites):
            try:
                bound = bind(host, self.port)
            except SetupError as error:
                failures.append(error)
                continue
            self.port = bound.getsockname()[1]
            self._sites[host] = bound, web.SockSite(self._runner, bound, ssl_context=self._tls)
            await self._sites[host][1].start()
        if not self._sites:
            raise failures[0]

    async def hang_up(self) -> None:
        """End probes and pairings. Neighbours that still can will probe afresh."""
        await asyncio.gather(*(each.close() for each in self._conversations), return_exceptions=True)

    async def stop(self) -> None:
        await self._leave(list(self._sites))
        await self.hang_up()
        await self._runner.cleanup()

    async def _leave(self, hosts: Iterable[str | None]) -> None:
        for bound, site in map(self._sites.pop, hosts):
            await stop_accepting(bound)
            await site.stop()
            bound.close()

    @contextlib.asynccontextmanager
    async def _converse(self, request: web.Request) -> AsyncIterator[tuple[Conversation, web.StreamResponse]]:
        if len(self._conversations) >= MAX_PROBES:
            raise web.HTTPServiceUnavailable
        if "Origin" in request.headers:  # a web page
            raise web.HTTPForbidden
        response = web.WebSocketResponse(max_msg_size=MAX_MESSAGE, compress=False, timeout=0.2)
        try:
            await response.prepare(request)
        except ConnectionError:  # it has hung up already, as when another of our addresses answered first
            raise web.HTTPBadRequest from None
        self._conversations.add(response)
        try:
            with contextlib.suppress(Error, *LINK_FAULTS):
                yield Conversation(response), response
        finally:
            self._conversations.discard(response)

    async def _probe(self, request: web.Request) -> web.StreamResponse:
        async with self._converse(request) as (conversation, response):
            await conversation.send(Greeting(VERSIONS, self._lender.name))
            while True:
                question = decode_question(await conversation.receive(_PROBE_SILENCE_S))
                await conversation.send(question if isinstance(question, Echo) else await self._offer(question))
        return response

    async def _offer(self, question: Describe | Forget) -> Offer:
        borrower = self._lender.admission.borrower(question.token)
        if borrower is not None and isinstance(question, Forget):
            await self._lender.unpair(borrower)
            borrower = None
        return await self._lender.offer(paired=borrower is not None)

    async def _pair(self, request: web.Request) -> web.StreamResponse:
        remote = ipaddress.ip_address(request.remote or "::")
        async with self._converse(request) as (conversation, response):
            await self._lender.admission.receive(conversation, str(getattr(remote, "ipv4_mapped", None) or remote))
        return response

    async def _lease(self, request: web.Request) -> web.StreamResponse:
        header = request.headers.get(HEADER, "")
        try:
            version = agree(VERSIONS, from_header(header, Introduction).versions, self._lender.name, "the borrower")
            asked = from_header(header, Open)
            lease, relay = await self._lender.lease(self._lender.admission.borrower(_token(request)), asked)
        except Error as error:
            status = web.HTTPUnauthorized if isinstance(error, NotPaired) else web.HTTPConflict
            return web.Response(status=status.status_code, body=encode(Failure.of(error)))
        features = [feature for feature in FEATURES if feature in asked.features]
        opened = Opened(version, features, lease.id, lease.secret, relay.received, lease.device.offered(paired=True))
        headers = {"Connection": "Upgrade", "Upgrade": UPGRADE, HEADER: to_header(opened)}
        with contextlib.suppress(ConnectionError):  # the relay ends a lease that nobody connects to
            borrower_has = asked.resume.received if asked.resume else 0
            await take_over(request, headers, lambda link: relay.connect(link, borrower_has))
        return web.Response()


def _token(request: web.Request) -> bytes | None:
    try:
        return bytes.fromhex(request.headers.get("Authorization", "").removeprefix("Bearer "))
    except ValueError:
        return None
