"""Lends this machine's devices to its own programs, on a loopback port that serves leases and nothing else.

That is no share. Nothing is announced, no terms apply, and it counts as the owner's own use of the device.
"""

import functools
import hmac
import secrets
from pathlib import Path

import msgspec
from aiohttp import web

from ..errors import LenderLost, NotPaired, SetupError
from ..protocol.addresses import Address, peer_id
from ..protocol.devices import LLAMA, Device
from ..protocol.lease import PATH, Open
from ..protocol.terms import Terms
from ..protocol.worker_ipc import Start
from ..store.identity import Identity
from ..store.local import LOCAL, LocalPort
from ..store.pairings import Borrower, Lender
from ..store.scratch import make_scratch
from ..store.settings import Settings
from .catalog import Catalog
from .leases import Lease, Leases
from .listener import bearer_token, bind, serve_lease
from .models.opening import confined_server, open_model
from .models.shelf import OwnShelf
from .relay import Relay
from .workers.process import WorkerConfig

_LOOPBACK = "127.0.0.1"
_NO_TERMS = Terms(away_s=0)


class LocalLending:
    def __init__(self, home: Path, identity: Identity, catalog: Catalog) -> None:
        self.id = peer_id(identity.fingerprint)
        self.lender: Lender | None = None  # once the port is open
        self._home, self._identity, self._catalog = home, identity, catalog
        self._leases = Leases(Settings(name=LOCAL), home, lambda _: LOCAL, recorded=False)
        self._owner = Borrower(LOCAL, LOCAL, "", [], kernels=True)
        self._token = secrets.token_bytes(32)
        app = web.Application()
        app.add_routes([web.get(PATH, self._serve)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)

    async def open(self) -> None:
        if self.lender is None:
            bound = bind(_LOOPBACK, 0)
            address = Address(_LOOPBACK, bound.getsockname()[1])
            self.lender = Lender(self._identity.fingerprint, LOCAL, self._token, [address])
            await self._runner.setup()
            await web.SockSite(self._runner, bound, ssl_context=self._identity.tls).start()
        LocalPort(lender=self.lender).save(self._home)

    async def close(self) -> None:
        why = LenderLost("NearGPU on this machine was shut down", "Start the program again.")
        self._leases.end(lambda _: True, lambda _: why)
        await self._leases.ended()
        await self._runner.cleanup()

    async def devices(self, with_engines: bool = False) -> list[Device]:
        if with_engines:
            await self._catalog.engines.probed.wait()
        return [_without_terms(device) for device in await self._catalog.engines.inventory.devices()]

    async def usable(self, wanted: str | None) -> Device:
        device = await self._catalog.examined(wanted, wholly=False)
        if not device.engines:
            advice = " Click Install on its card, or run `neargpu install`." if device.installable else ""
            raise SetupError(f"This machine's {device.name} cannot be used: {device.problem}.{advice}")
        return device

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        return await serve_lease(request, LOCAL, functools.partial(self._lease, bearer_token(request)))

    async def _lease(self, token: bytes | None, request: Open) -> tuple[Lease, Relay]:
        if not hmac.compare_digest(token or b"", self._token):
            raise NotPaired("NearGPU on this machine has restarted. Start the program again.")
        if request.resume is not None:
            return self._leases.resume(self._owner, request.resume)
        device = await self.usable(request.device)
        gaps = device.sandbox.gaps if device.sandbox else None  # they need no consent, for the owner's own programs
        interpreter, (sandbox, failed) = await self._catalog.sandbox(device, gaps)
        config = WorkerConfig.of(interpreter, self._home, device, sandbox.gaps, make_scratch(self._home, LOCAL), 0)
        if LLAMA in request.engines:
            server = confined_server(self._leases, self._catalog, config, OwnShelf(self._home), _without_terms(device))
            return await open_model(self._leases, _without_terms(device), _NO_TERMS, self._owner, request, server)
        start = Start(LOCAL, _without_terms(device), request.engines, 0)
        start.failed = [*failed]
        return await self._leases.open(config, start, _NO_TERMS, self._owner, request)


def _without_terms(device: Device) -> Device:
    return msgspec.structs.replace(device.offered(paired=True), memory_limit=None, paused=False, models=[])
