"""The node's one network port: probes, pairing and leases, all over TLS. It is open only while something is shared."""

import asyncio
import contextlib
import errno
import functools
import ipaddress
import logging
import secrets
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ..discovery.contact import LINK_FAULTS, PAIR_PATH, PROBE_PATH, Conversation
from ..discovery.interfaces import Network, confinement
from ..errors import Error, Failure, NotPaired, SetupError
from ..protocol.codec import encode
from ..protocol.groups import Enrol, Join, Leave, Mention, Outcome, Swap
from ..protocol.lease import (
    HEADER,
    OFFER_PATH,
    PATH,
    QUEUE_PATH,
    UPGRADE,
    Introduction,
    Open,
    Opened,
    from_header,
    to_header,
)
from ..protocol.limits import HEARTBEAT_S, MAX_MESSAGE, MAX_PER_ADDRESS, MAX_PROBES
from ..protocol.probes import AskCache, Cached, Describe, Echo, Forget, Greeting, Offer, Question, decode_question
from ..protocol.version import FEATURES, VERSIONS, agree
from ..store.pairings import Borrower
from ..system import notice_dead_peer
from .accept import Acceptor
from .admission import Admission
from .caches import Caches
from .groups import Groups
from .leases import Lease
from .pairing import LenderPairing
from .relay import Relay
from .streams import drop, take_over

_PROBE_SILENCE_S = 30.0
_HANG_UP_S = 0.3

log = logging.getLogger(__name__)

# aiohttp logs a traceback for each malformed request, with which a stranger could fill the disk.
_MALFORMED = HttpProcessingError, UnicodeError
_http_log = logging.getLogger(f"{__name__}.http")
_http_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], _MALFORMED)))
_http_log.setLevel(logging.ERROR)


class Lender(Protocol):
    admission: Admission
    pairing: LenderPairing
    caches: Caches
    groups: Groups

    @property
    def name(self) -> str: ...
    async def offer(self, borrower: Borrower | None, groups: list[Mention]) -> Offer: ...
    async def unpair(self, borrower: Borrower) -> None: ...


def bind(host: str | None, port: int) -> socket.socket:
    """With no host, listen on every address."""
    try:
        if host is None and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        if ":" not in (host or ""):
            return socket.create_server((host or "", port))
        where = socket.getaddrinfo(host, port, socket.AF_INET6, socket.SOCK_STREAM)[0][4]  # with its link's number
        return socket.create_server(where, family=socket.AF_INET6)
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
        self._conversations: dict[web.WebSocketResponse, str | None] = {}  # with each one's address
        app = web.Application(client_max_size=MAX_MESSAGE)
        app.add_routes([web.get(PROBE_PATH, self._probe), web.get(PAIR_PATH, self._pair), web.get(PATH, self._lease)])
        app.add_routes([web.get(QUEUE_PATH, self._queue), web.get(OFFER_PATH, self._offer)])
        self._runner = web.AppRunner(app, access_log=None, logger=_http_log, shutdown_timeout=0.1, max_headers=32)
        self._acceptor: Acceptor
        self._sites: dict[str | None, tuple[socket.socket, asyncio.Task[None]]] = {}

    async def follow(self, network: Network) -> None:
        """Listen on the addresses that the network has now, and on no others. Raise if none will do."""
        if self._runner.server is None:
            await self._runner.setup()
            self._acceptor = Acceptor(self._tls, cast(web.Server, self._runner.server))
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
            self._sites[host] = bound, asyncio.create_task(self._acceptor.serve(bound))
        if not self._sites:
            raise failures[0]

    async def hang_up(self) -> None:
        """End probes and pairings. Neighbours that still can will probe afresh."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HANG_UP_S):  # one that does not read would hold its goodbye up for ever
                await asyncio.gather(*(each.close() for each in self._conversations), return_exceptions=True)

    async def stop(self) -> None:
        await self._leave(list(self._sites))
        self._acceptor.close()
        await self.hang_up()
        await self._runner.cleanup()

    async def _leave(self, hosts: Iterable[str | None]) -> None:
        for bound, accepting in map(self._sites.pop, hosts):
            accepting.cancel()
            await asyncio.wait([accepting])
            bound.close()

    @contextlib.asynccontextmanager
    async def _converse(self, request: web.Request) -> AsyncIterator[tuple[Conversation, web.StreamResponse]]:
        addresses = list(self._conversations.values())
        if len(addresses) >= MAX_PROBES or addresses.count(request.remote) >= MAX_PER_ADDRESS:
            raise web.HTTPServiceUnavailable(text=f"{self._lender.name} has too many connections. Try again later.")
        if "Origin" in request.headers:  # a web page
            raise web.HTTPForbidden
        response = web.WebSocketResponse(max_msg_size=MAX_MESSAGE, compress=False, timeout=0.2)
        try:
            await response.prepare(request)
        except (ConnectionError, ValueError):  # it has hung up already, or its headers are not text
            raise web.HTTPBadRequest from None
        self._conversations[response] = request.remote
        try:
            with self._admitted(request), contextlib.suppress(Error, *LINK_FAULTS):
                yield Conversation(response), response
        finally:
            del self._conversations[response]

    @contextlib.contextmanager
    def _admitted(self, request: web.Request) -> Iterator[None]:
        """Free a connection from the gate's deadline, and see to it that it ends soon after its handler."""
        transport = request.transport
        self._acceptor.admit(transport)
        try:
            yield
        finally:
            if transport is not None:
                asyncio.get_running_loop().call_later(_HANG_UP_S + HEARTBEAT_S, drop, transport)

    async def _probe(self, request: web.Request) -> web.StreamResponse:
        async with self._converse(request) as (conversation, response):
            await conversation.send(Greeting(VERSIONS, self._lender.name, challenge := secrets.token_bytes(32)))
            while True:
                async with asyncio.timeout(_PROBE_SILENCE_S):
                    question = decode_question(await conversation.receive(None))
                    await conversation.send(await self._answer(question, challenge, _host_of(request)))
        return response

    async def _answer(self, question: Question, challenge: bytes, host: str) -> Echo | Offer | Cached | Outcome:
        if isinstance(question, Echo):
            return question
        if isinstance(question, Swap | Enrol | Join | Leave):
            try:
                if isinstance(question, Enrol):
                    return self._lender.pairing.enrol(question, challenge, host)
                return self._lender.groups.answer(question, challenge)
            except Error as error:
                return Outcome(failure=Failure.of(error))
        borrower = self._lender.pairing.borrower(question.token)
        if isinstance(question, AskCache):
            return Cached(0, 0) if borrower is None else await self._lender.caches.own(borrower, question.clear)
        if borrower is not None and isinstance(question, Forget):
            await self._lender.unpair(borrower)
            borrower = None
        return await self._lender.offer(borrower, question.groups if isinstance(question, Describe) else [])

    async def _pair(self, request: web.Request) -> web.StreamResponse:
        async with self._converse(request) as (conversation, response):
            await self._lender.pairing.receive(conversation, _host_of(request))
        return response

    async def _lease(self, request: web.Request) -> web.StreamResponse:
        borrower = self._lender.pairing.borrower(bearer_token(request))
        with self._admitted(request) if borrower else contextlib.nullcontext():
            admit = functools.partial(self._lender.admission.lease, borrower, _host_of(request))
            return await serve_lease(request, self._lender.name, admit)

    async def _offer(self, request: web.Request) -> web.StreamResponse:
        borrower = self._lender.pairing.borrower(bearer_token(request))
        return web.Response(body=encode(await self._lender.offer(borrower, [])))

    async def _queue(self, request: web.Request) -> web.StreamResponse:
        borrower, transport = self._lender.pairing.borrower(bearer_token(request)), request.transport
        if transport is None:
            raise web.HTTPBadRequest
        try:
            asked = _asked(request, self._lender.name)[1]
            standing = await self._lender.admission.wait(borrower, _host_of(request), asked, transport)
        except Error as error:
            asyncio.get_running_loop().call_later(_HANG_UP_S, drop, transport)
            return _refusal(request, error)
        self._acceptor.admit(transport)  # the queue's own limits hold from here
        if not transport.is_closing():
            notice_dead_peer(transport.get_extra_info("socket"))
        return web.Response(body=encode(standing))


def _host_of(request: web.Request) -> str:
    """Return the caller's address, as this machine would dial it."""
    # The protocol keeps it from the start. A TLS transport that has closed can raise when it is asked.
    name, *numbers = cast(tuple[Any, ...] | None, request.protocol.peername) or ["::"]
    host, link = ipaddress.ip_address(name.partition("%")[0]), numbers[2] if numbers[2:] else 0
    return f"{host}%{link}" if link else str(getattr(host, "ipv4_mapped", None) or host)


def _asked(request: web.Request, lender: str) -> tuple[int, Open]:
    """Return the version to speak, and what is asked for."""
    header = request.headers.get(HEADER, "")
    version = agree(VERSIONS, from_header(header, Introduction).versions, lender, "the borrower")
    return version, from_header(header, Open)


def _refusal(request: web.Request, error: Error) -> web.Response:
    log.debug("%s was refused. %s", request.remote, error)
    status = web.HTTPUnauthorized if isinstance(error, NotPaired) else web.HTTPConflict
    return web.Response(status=status.status_code, body=encode(Failure.of(error)))


async def serve_lease(
    request: web.Request, lender: str, admit: Callable[[Open], Awaitable[tuple[Lease, Relay]]]
) -> web.StreamResponse:
    """Answer a lease's handshake, and relay the connection until it closes."""
    try:
        version, asked = _asked(request, lender)
        lease, relay = await admit(asked)
    except Error as error:
        return _refusal(request, error)
    features = [feature for feature in FEATURES if feature in asked.features]
    opened = Opened(version, features, lease.id, lease.secret, relay.received, lease.device.offered(paired=True))
    headers = {"Connection": "Upgrade", "Upgrade": UPGRADE, HEADER: to_header(opened)}
    with contextlib.suppress(ConnectionError):  # the relay ends a lease that nobody connects to
        borrower_has = asked.resume.received if asked.resume else 0
        await take_over(request, headers, lambda link: relay.connect(link, borrower_has))
    return web.Response()


def bearer_token(request: web.Request) -> bytes | None:
    try:
        return bytes.fromhex(request.headers.get("Authorization", "").removeprefix("Bearer "))
    except ValueError:
        return None
