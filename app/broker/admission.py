"""Decides whether a borrower gets a lease, is refused, or finds the device busy."""

import asyncio
import contextlib
from pathlib import Path

from ..errors import Busy, Error, NotPaired, NotShared, SetupError, StoreError
from ..protocol.addresses import peer_id
from ..protocol.devices import ARRAYS, LLAMA, SERVER, TORCH, Device, find_device
from ..protocol.lease import ANY_DEVICE, Open, Standing
from ..protocol.terms import Sandbox, Terms
from ..protocol.worker_ipc import UNLIMITED, Start
from ..sizes import format_size
from ..store.pairings import Borrower
from ..store.scratch import make_scratch
from ..store.settings import Settings
from ..text import quoted
from .caches import Caches
from .catalog import Catalog
from .leases import Lease, Leases
from .models.opening import confined_server, open_model, own_server
from .models.own_server import UsedModels
from .models.shelf import UploadShelf
from .pairing import LenderPairing
from .relay import Relay
from .rooms import Rooms
from .workers.interpreter import Interpreter
from .workers.process import WorkerConfig


def on_offer(shared: list[Device]) -> list[Device]:
    return [device for device in shared if device.sandbox is None or device.sandbox.agreed]


def open_to(borrower: Borrower | None, shared: list[Device]) -> list[Device]:
    """Leave out, for one who is paired only by a group, the shares that are kept from groups."""
    return [each for each in shared if not (borrower and borrower.by_group and each.terms and not each.terms.group)]


class Admission:
    def __init__(
        self,
        home: Path,
        settings: Settings,
        catalog: Catalog,
        pairing: LenderPairing,
        leases: Leases,
        caches: Caches,
        rooms: Rooms,
    ) -> None:
        self._home, self._settings, self._catalog = home, settings, catalog
        self._pairing, self._leases, self._caches, self._rooms = pairing, leases, caches, rooms
        self.used_models = UsedModels()
        self._last_borrowed: dict[str, tuple[Borrower, list[str]]] = {}  # by UUID: by whom, with which engines

    async def lease(self, borrower: Borrower | None, host: str, request: Open) -> tuple[Lease, Relay]:
        if request.resume is not None:
            return self._leases.resume(borrower, request.resume)
        # Not read afresh where that will do: a reading can take longer than all the rest of opening a lease.
        shared = self._catalog.shared_lately()
        stale = len(shared) < len(self._catalog.shares.terms) or not self._catalog.engines.inventory.current
        if borrower and (stale or request.memory):
            shared = await self._catalog.shared()
        try:
            return await self._open(borrower, shared, request)
        except (Busy, NotPaired, NotShared) as refusal:
            if not (request.waits and isinstance(refusal, Busy)):
                self._turn_away(borrower, host, find_device(shared, request.device), request, refusal)
            raise

    def _turn_away(self, by: Borrower | None, host: str, device: Device | None, request: Open, why: Error) -> None:
        self._leases.turn_away(*((by.name, by.id) if by else (host, "")), device, request.program, why)

    async def wait(
        self, borrower: Borrower | None, host: str, request: Open, connection: asyncio.BaseTransport
    ) -> Standing:
        """Queue for the device that is named, or for any that has the engines and the memory."""
        shared, anywhere = await self._catalog.shared() if borrower else [], request.device == ANY_DEVICE
        try:
            borrower, named, _ = self._permitted(borrower, shared, None if anywhere else request.device)
            devices = open_to(borrower, shared) if anywhere else [named]
            devices = [each for each in on_offer(devices) if each.uuid not in self._catalog.shares.closing]
            if not (devices := [each for each in devices if not anywhere or all(map(each.runs, request.engines))]):
                raise NotShared(f"{self._leases.lender} offers no such device any longer", "Choose another.")
            standing = await self._rooms.wait(borrower, request, connection, self._large_enough(devices, request))
        except (Busy, NotPaired, NotShared) as refusal:
            if not (anywhere and isinstance(refusal, NotShared)):  # it asks every lender, whatever that has
                self._turn_away(borrower, host, find_device(shared, request.device), request, refusal)
            raise
        if not (standing.ticket or request.waits):
            self._turn_away(borrower, host, named, request, self._rooms.busy(named, request.memory))
        return standing

    def _large_enough(self, devices: list[Device], request: Open) -> list[Device]:
        """Return those that could ever have the memory that is asked for."""
        sizes = [UNLIMITED if most is None else most for most in map(self._rooms.most_memory, devices)]
        if request.memory > max(sizes):
            what = f"{self._leases.lender} lends at most {format_size(max(sizes))}, not {format_size(request.memory)}"
            raise NotShared(what, "Ask for less, or elsewhere.")
        return [device for device, size in zip(devices, sizes, strict=True) if request.memory <= size]

    async def _open(self, borrower: Borrower | None, shared: list[Device], request: Open) -> tuple[Lease, Relay]:
        borrower, device, terms = self._permitted(borrower, shared, request.device)
        if SERVER in request.engines:
            server = own_server(self._leases, self.used_models, terms)
            self._rooms.admit(borrower, device, request)
            return await open_model(self._leases, device, terms, borrower, request, server)
        interpreter, (sandbox, failed) = await self._catalog.sandbox(
            device, device.sandbox.gaps if device.sandbox else None
        )
        # Looked at again, since the owner may have acted meanwhile.
        borrower, device, terms = self._permitted(borrower, shared, request.device)
        if not self._catalog.shares.judged(device.uuid or "", sandbox).agreed:
            raise NotShared(
                f"The sandbox on {self._leases.lender} has a new gap. Its owner must agree to it, by sharing again."
            )
        config = self._config(interpreter, device, sandbox, borrower)
        self._large_enough([device], request)
        if LLAMA in request.engines:
            shelf = UploadShelf(self._home, self._settings, self._caches, borrower.id)
            server = confined_server(self._leases, self._catalog, config, shelf, device)
            self._rooms.admit(borrower, device, request)  # last, since it may end other leases
            return await open_model(self._leases, device, terms, borrower, request, server)
        self._rooms.admit(borrower, device, request)
        if engines := [engine for engine in device.engines if engine in request.engines]:
            self._last_borrowed[device.uuid or ""] = borrower, engines
        start = Start(self._leases.lender, device.offered(paired=True), request.engines, self._settings.cache_size)
        start.failed = [*failed]
        return await self._leases.open(config, start, terms, borrower, request)

    def _permitted(
        self, borrower: Borrower | None, shared: list[Device], wanted: str | None
    ) -> tuple[Borrower, Device, Terms]:
        if borrower is None or borrower.id not in self._pairing.borrower_ids:
            name = quoted(self._leases.lender, peer_id(self._pairing.fingerprint))
            raise NotPaired(
                f"{self._leases.lender} is no longer paired with this machine", f"Run `neargpu pair {name}`."
            )
        allowed = open_to(borrower, [*map(self._catalog.as_lent, shared)])
        device = find_device(on_offer(allowed), wanted) or find_device(allowed, wanted)
        if device is None or device.terms is None:
            offered = ", ".join(each.id for each in allowed if each.terms) or "nothing"
            raise NotShared(
                f"{self._leases.lender} is not sharing that device",
                f"It shares: {offered}. Ask its owner, or attach another GPU with `neargpu attach`.",
            )
        return borrower, device, device.terms

    def _config(self, interpreter: Interpreter, device: Device, sandbox: Sandbox, borrower: Borrower) -> WorkerConfig:
        try:
            scratch = make_scratch(self._home, borrower.id)
            return WorkerConfig.of(interpreter, self._home, device, sandbox.gaps, scratch, self._settings.cache_size)
        except (StoreError, OSError):
            raise SetupError(
                f"{self._leases.lender} cannot write to its disk, which may be full. Tell its owner."
            ) from None

    def keep_spares(self) -> None:
        borrowers, interpreter = self._pairing.borrowers, self._catalog.engines.interpreter
        wanted = {}
        for device in map(
            self._catalog.as_lent, self._catalog.engines.inventory.latest if borrowers and interpreter else ()
        ):
            usual = borrowers[-1], [TORCH if TORCH in device.engines and device.kind != "cpu" else ARRAYS]
            borrower, engines = self._last_borrowed.get(uuid := device.uuid or "", usual)
            if interpreter and device.terms and device.sandbox and device.sandbox.agreed and device.engines != [LLAMA]:
                with contextlib.suppress(SetupError):
                    known = borrower if borrower.id in self._pairing.borrower_ids else borrowers[-1]
                    wanted[uuid] = self._config(interpreter, device, device.sandbox, known), engines
        self._leases.spares.keep(wanted)
