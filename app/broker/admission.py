"""Decides whether a borrower gets a lease, is refused, or finds the device busy."""

import contextlib
from pathlib import Path

from ..errors import Busy, NotPaired, NotShared, SetupError, StoreError
from ..protocol.addresses import peer_id
from ..protocol.devices import ARRAYS, LLAMA, SERVER, TORCH, Device, find_device
from ..protocol.lease import Open
from ..protocol.limits import MAX_LEASES
from ..protocol.terms import Sandbox, Terms
from ..protocol.worker_ipc import Start
from ..store.pairings import Borrower
from ..store.scratch import make_scratch
from ..store.settings import Settings
from ..text import counted, quoted
from .caches import Caches
from .catalog import Catalog
from .leases import Lease, Leases
from .models.opening import open_model, open_own_server
from .models.own_server import UsedModels
from .models.shelf import UploadShelf
from .pairing import LenderPairing
from .relay import Relay
from .workers.interpreter import Interpreter
from .workers.process import WorkerConfig


def on_offer(shared: list[Device]) -> list[Device]:
    return [device for device in shared if device.sandbox is None or device.sandbox.agreed]


class Admission:
    def __init__(
        self, home: Path, settings: Settings, catalog: Catalog, pairing: LenderPairing, leases: Leases, caches: Caches
    ) -> None:
        self._home, self._settings, self._catalog = home, settings, catalog
        self._pairing, self._leases, self._caches = pairing, leases, caches
        self.used_models = UsedModels()
        self._last_borrowed: dict[str, tuple[Borrower, list[str]]] = {}  # by UUID: by whom, with which engines

    async def lease(self, borrower: Borrower | None, request: Open) -> tuple[Lease, Relay]:
        if request.resume is not None:
            return self._leases.resume(borrower, request.resume)
        # Not read afresh where that will do: a reading can take longer than all the rest of opening a lease.
        shared = [
            device for device in map(self._catalog.as_lent, self._catalog.engines.inventory.latest) if device.terms
        ]
        if borrower and (len(shared) < len(self._catalog.shares.terms) or not self._catalog.engines.inventory.current):
            shared = await self._catalog.shared()
        borrower, device, terms = self._permitted(borrower, shared, request.device)
        if SERVER in request.engines:
            self._check_room(device, terms)
            return await open_own_server(self._leases, self.used_models, device, terms, borrower, request)
        interpreter, (sandbox, failed) = await self._catalog.sandbox(
            device, device.sandbox.gaps if device.sandbox else None
        )
        # Looked at again, since the owner may have acted meanwhile.
        borrower, device, terms = self._permitted(borrower, shared, request.device)
        if not self._catalog.shares.judged(device.uuid or "", sandbox).agreed:
            raise NotShared(
                f"The sandbox on {self._leases.lender} has a new gap. Its owner must agree to it, by sharing again."
            )
        self._check_room(device, terms)
        config = self._config(interpreter, device, sandbox, borrower)
        if LLAMA in request.engines:
            shelf = UploadShelf(self._home, self._settings, self._caches, borrower.id)
            return await open_model(self._leases, self._catalog, config, shelf, device, terms, borrower, request)
        if engines := [engine for engine in device.engines if engine in request.engines]:
            self._last_borrowed[device.uuid or ""] = borrower, engines
        start = Start(self._leases.lender, device.offered(paired=True), request.engines, self._settings.cache_size)
        start.failed = [*failed]
        return await self._leases.open(config, start, terms, borrower, request.grace_s)

    def _permitted(
        self, borrower: Borrower | None, shared: list[Device], wanted: str | None
    ) -> tuple[Borrower, Device, Terms]:
        if borrower is None or borrower.id not in self._pairing.borrower_ids:
            name = quoted(self._leases.lender, peer_id(self._pairing.fingerprint))
            raise NotPaired(f"{self._leases.lender} is no longer paired with this machine. Run `neargpu pair {name}`.")
        device = find_device(on_offer(shared), wanted) or find_device(shared, wanted)
        if device is None or (terms := self._catalog.shares.terms.get(device.uuid or "")) is None:
            offered = ", ".join(each.id for each in shared) or "nothing"
            raise NotShared(
                f"{self._leases.lender} is not sharing that device. It shares: {offered}. "
                "Ask its owner, or attach another GPU with `neargpu attach`."
            )
        return borrower, device, terms

    def _check_room(self, device: Device, terms: Terms) -> None:
        """Raise `Busy` unless the device can take one more lease now."""
        if sum(lease.device.uuid == device.uuid for lease in self._leases.running) >= terms.leases:
            self._leases.unload_idle(self._leases.set_terms(device, terms), 1)
        running, later = self._leases.running, "Try again when one has finished."
        if self._catalog.as_lent(device).paused:
            why = f"its owner is using its {device.name}. Try again later."
        elif (count := sum(lease.device.uuid == device.uuid for lease in running)) >= terms.leases:
            allowed = f"its owner allows {terms.leases} at a time"
            why = f"its {device.name} has {counted(count, 'program')}, and {allowed}. {later}"
        elif len(running) >= MAX_LEASES:
            why = f"it is already serving {MAX_LEASES} programs. {later}"
        else:
            return
        raise Busy(f"{self._leases.lender} is busy: {why}")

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
