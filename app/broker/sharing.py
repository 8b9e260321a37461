"""The owner's side: which devices are shared, and with that whether this node is on the network at all."""

import asyncio
import contextlib
import copy
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import psutil

from ..api.actions import Share
from ..discovery.interfaces import Network
from ..discovery.mdns import Mdns
from ..errors import BadInput, Busy, Error, LenderLost, NeedsConsent, NotPaired, NotShared, SetupError, StoreError
from ..protocol.addresses import Address, peer_id
from ..protocol.devices import ARRAYS, TORCH, Device, find_device
from ..protocol.lease import Open
from ..protocol.limits import MAX_ADDRESSES
from ..protocol.probes import Offer
from ..protocol.terms import Sandbox, Terms
from ..protocol.version import PROBE_FEATURES
from ..protocol.worker_ipc import Start
from ..store.identity import Identity
from ..store.pairings import Borrower
from ..store.scratch import keep_only, make_scratch, remove_scratch
from ..store.settings import Settings
from ..text import quoted
from .caches import Caches
from .leases import Lease, Leases
from .listener import Listener, bind
from .monitor import WorkerMonitor
from .pairing import LenderPairing
from .relay import Relay
from .shares import Shares, asked_terms
from .twins import Twins
from .workers.engines import EngineManager
from .workers.interpreter import Interpreter
from .workers.process import WorkerConfig
from .workers.sandbox_probe import Outcome

_RETRY_S = 2.0

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _until_restart(done: str, again: str) -> Iterator[None]:
    """The owner gets the device back even if the disk is full."""
    try:
        yield
    except StoreError as error:
        raise StoreError(
            f"{done}, but only until NearGPU restarts. {error.what}. Free some space, and {again}."
        ) from None


def _on_offer(shared: list[Device]) -> list[Device]:
    return [device for device in shared if device.sandbox is None or device.sandbox.agreed]


class Sharing:
    def __init__(self, home: Path, settings: Settings, identity: Identity, network: Network, mdns: Mdns) -> None:
        self.name = settings.shown_name
        self.pairing = LenderPairing(home, self.name, identity.fingerprint)
        self.leases = Leases(self.name, home, self.pairing.name_in_commands)
        self.engine_manager = EngineManager(home, settings)
        self.problem: str | None = None
        self._home = home
        self._settings = settings
        self._identity = identity
        self._network = network
        self._mdns = mdns
        self._shares = Shares(home)
        self.caches = Caches(home, settings, self.pairing)
        self.twins = Twins(home, identity.fingerprint, mdns)
        self._monitor = WorkerMonitor(home, self.leases, self._shares, self.engine_manager.inventory, self.caches)
        self._last_borrowed: dict[str, tuple[Borrower, list[str]]] = {}  # by UUID: by whom, with which engines
        self._withdrawn_at: dict[str | None, float] = {}  # by UUID; None for all devices
        self._listener: Listener | None = None
        self._changing = asyncio.Lock()

    @property
    def port(self) -> int | None:
        return self._listener.port if self._listener else None

    @property
    def addresses(self) -> list[Address]:
        port = self.port
        return [Address(host, port) for host in self._network.recent_addresses()[:MAX_ADDRESSES]] if port else []

    async def run(self) -> None:
        try:
            await asyncio.to_thread(keep_only, self._home, self.pairing.borrower_ids)
            await self.caches.trim()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.twins.watch(lambda: self.addresses, self._stand_down))
                await self.engine_manager.probe()
                tasks.create_task(self._monitor.run())
                tasks.create_task(self._keep_offering())
                tasks.create_task(self.caches.keep_trimming())
        finally:
            await self._take_back(None, "shut NearGPU down")
            await self._stop_listening()
            await self.engine_manager.installer.cancel()

    async def _keep_offering(self) -> None:
        """Put stored shares back on offer, and keep trying if their port or address is not there yet."""
        tried_with = None
        while True:
            await self._unshare_abandoned()
            await self.engine_manager.follow_driver()
            async with self._changing:
                try:
                    if self._listener is not None:
                        await self._listener.follow(self._network)
                        self.problem = None
                    elif self._shares.terms:
                        await self._listen(self._settings.port)
                except Error as error:
                    if self.problem != str(error):
                        log.warning("%s", error)
                    self.problem = str(error)
            if (interpreter := self.engine_manager.interpreter) and interpreter is not tried_with:
                tried_with = interpreter  # now, so that the owner hears of a new gap before a borrower does
                for device in await self.shared():
                    if device.engines:
                        self.engine_manager.sandbox_probes.start(interpreter, self._as_found(device))
            self._keep_spares()
            await asyncio.sleep(_RETRY_S)

    def _keep_spares(self) -> None:
        borrowers, interpreter = self.pairing.borrowers, self.engine_manager.interpreter
        wanted = {}
        for device in map(self._as_lent, self.engine_manager.inventory.latest if borrowers and interpreter else ()):
            usual = borrowers[-1], [TORCH if TORCH in device.engines and device.kind != "cpu" else ARRAYS]
            borrower, engines = self._last_borrowed.get(uuid := device.uuid or "", usual)
            if interpreter and device.terms and device.sandbox and device.sandbox.agreed:
                with contextlib.suppress(SetupError):
                    known = borrower if borrower.id in self.pairing.borrower_ids else borrowers[-1]
                    wanted[uuid] = self._config(interpreter, device, device.sandbox, known), engines
        self.leases.spares.keep(wanted)

    def _config(self, interpreter: Interpreter, device: Device, sandbox: Sandbox, borrower: Borrower) -> WorkerConfig:
        try:
            scratch = make_scratch(self._home, borrower.id)
            return WorkerConfig.of(interpreter, self._home, device, sandbox.gaps, scratch, self._settings.cache_size)
        except (StoreError, OSError):
            raise SetupError(f"{self.name} cannot write to its disk, which may be full. Tell its owner.") from None

    async def _unshare_abandoned(self) -> None:
        for uuid in self._shares.abandoned():
            log.info("The window that shared a device has gone, so the device is no longer shared.")
            try:
                await self.unshare(uuid)
            except Error as error:
                log.warning("%s", error)

    async def devices(self, with_engines: bool = False) -> list[Device]:
        """List this machine's devices. Their engines are known a moment after the node starts."""
        if with_engines:
            await self.engine_manager.probed.wait()
        return [self._as_lent(device) for device in await self.engine_manager.inventory.devices()]

    def _as_lent(self, device: Device) -> Device:
        uuid, tried = (
            device.uuid or "",
            self.engine_manager.sandbox_probes.result(self.engine_manager.interpreter, device),
        )
        terms, failed = self._shares.terms.get(uuid), tried.failed if isinstance(tried, Outcome) else {}
        problems = [str(tried).rstrip(".")] if terms and isinstance(tried, Error) else [device.problem]
        problems += [f"{device.libraries([name])[0]} does not compute on it. {why}" for name, why in failed.items()]
        return msgspec.structs.replace(
            device,
            engines=[engine for engine in device.engines if engine not in failed],
            terms=terms,
            memory_limit=terms.memory_limit if terms else None,
            paused=uuid in self._monitor.paused,
            sandbox=self._shares.judged(uuid, tried.sandbox) if isinstance(tried, Outcome) else None,
            problem=". ".join(filter(None, problems)) or None,
        )

    def _as_found(self, device: Device) -> Device:
        """Return a device as it was before `_as_lent`, with its terms, and the engines that have failed their probe."""
        found = next((each for each in self.engine_manager.inventory.latest if each.uuid == device.uuid), device)
        return msgspec.structs.replace(found, terms=device.terms)

    async def shared(self) -> list[Device]:
        return [device for device in await self.devices() if device.terms] if self._shares.terms else []

    async def missing(self) -> list[str]:
        listed = {device.uuid for device in await self.shared()}
        return [uuid for uuid in self._shares.terms if uuid not in listed]

    async def examined(self, wanted: str | None, wholly: bool = True) -> Device:
        """Find a device, and look again for engines if it lacks any (`wholly`) or all. That can take seconds."""
        device = self._pick(await self.devices(with_engines=True), wanted)
        if not device.engines or (wholly and device.installable):
            await self.engine_manager.probe()
            device = self._pick(await self.devices(), wanted)
        return device

    async def _sandbox(
        self, device: Device, agreeing: list[str] | None, anew: bool = False
    ) -> tuple[Interpreter, Outcome]:
        """Try a device unless that has been done. What kept it from being lent may have passed, and is tried again.

        With `anew`, so is an engine that failed beside others that did not.
        """
        device = self._as_found(device)
        interpreter, sandbox_probes, uuid = (
            self.engine_manager.interpreter,
            self.engine_manager.sandbox_probes,
            device.uuid or "",
        )
        if interpreter is None or not device.engines:
            raise SetupError(f"{self.name} has no engine for its {device.name}. Its owner should run `neargpu gpus`.")
        earlier = sandbox_probes.result(interpreter, device)
        stands = isinstance(earlier, Outcome) and not (anew and earlier.failed)
        if isinstance(earlier, Outcome) and not self._shares.judged(uuid, earlier.sandbox, agreeing).agreed:
            stands = False
        tried = await asyncio.shield(sandbox_probes.start(interpreter, device, again=not stands))
        if isinstance(tried, Error):
            raise copy.copy(tried)
        return interpreter, tried._replace(sandbox=self._shares.judged(uuid, tried.sandbox, agreeing))

    async def share(self, asked: Share) -> Device:
        port, began = asked.port, time.monotonic()
        try:
            tie = None if asked.tied_to is None else psutil.Process(asked.tied_to)
        except (psutil.Error, ValueError):
            raise BadInput(f"There is no process {asked.tied_to} to tie the share to. Use `neargpu share`.") from None
        device = await self.examined(asked.device, wholly=False)
        if not device.engines:
            advice = " Click Install on its card, or run `neargpu install`." if device.installable else ""
            raise SetupError(f"{device.name} on {self.name} cannot be shared: {device.problem}.{advice}")
        uuid, terms = device.uuid or device.id, asked_terms(asked, device)
        if port is not None and not 0 <= port <= 65535:
            raise BadInput(f"{port} is not a port. Give a number from 1 to 65535.")
        if (
            asked.pause_for_owner
            and await asyncio.to_thread(self.engine_manager.inventory.owner_uses, uuid, []) is None
        ):
            raise BadInput(f"The driver of {device.name} does not say who is using it. Share it without pausing.")
        _, (sandbox, _) = await self._sandbox(device, asked.agree, anew=True)
        if not sandbox.agreed:
            raise NeedsConsent(f"{sandbox} To share it all the same, run `neargpu share {device.id} --agree`.")
        async with self._changing:
            if any(self._withdrawn_at.get(key, began) > began for key in (None, uuid)):
                raise NotShared(f"Sharing was stopped while {device.name} was being tried. Share it again.")
            if self._listener is None or port not in (None, self.port):
                await self._listen(self._settings.port if port is None else port)
            try:
                if port is not None:
                    with Settings.edit(self._home) as settings:
                        settings.port = self._settings.port = port
                self._shares.add(uuid, terms, sandbox.gaps, tie)
            finally:
                if not self._shares.terms:
                    await self._stop_listening()
        self.leases.set_terms(device, terms)
        self._monitor.wake()
        log.info("Sharing %s on port %s.", device.name, self.port)
        return self._as_lent(self._as_found(device))

    async def unshare(self, wanted: str | None) -> list[str]:
        """Stop sharing one device or all. Return the names of those that were shared."""
        exact = wanted is None or wanted in self._shares.terms
        uuid = wanted if exact else self._pick(await self.devices(), wanted).uuid
        self._withdrawn_at[uuid] = time.monotonic()
        async with self._changing:
            before = set(self._shares.terms)
            self._shares.remove(uuid)
            await self._take_back(uuid, "stopped sharing its {device}")  # first, since a disk can be slow
            if not self._shares.terms:
                await self._stop_listening()
            with _until_restart("Sharing has stopped", "stop sharing again"):
                self._shares.save()
        return [device.name for device in await self.devices() if device.uuid in before - set(self._shares.terms)]

    async def reconfigure(self, new: Settings, store: Callable[[], None]) -> None:
        """Take up new settings, once `store` has saved them. A new port, or fewer interfaces, ends the leases."""
        async with self._changing:
            moves = new.port != self._settings.port and new.port != self.port
            if moves:
                bind(None if self._network.everywhere else self._network.addresses()[0], new.port).close()
            store()
            narrows = bool(new.interfaces) and not set(new.interfaces) >= set(self._network.chosen or [""])
            changed = (new.shown_name, new.interfaces) != (self.name, self._network.chosen)
            self.name = self.pairing.name = self.leases.lender = new.shown_name
            self._network.chosen = new.interfaces
            await asyncio.to_thread(self._network.addresses)
            if self._listener is not None and moves:
                await self._listen(new.port)
            elif self._listener is not None and changed:
                await self._listener.follow(self._network)
                await self._listener.hang_up()
                if narrows:
                    await self._take_back(None, "changed the networks that it lends on")
                await self._announce(self._listener)

    def permit_kernels(self, peer: str, allowed: bool) -> Borrower:
        borrower = self.pairing.find(peer)
        refusal = _until_restart(f"{borrower.name} may no longer send kernels", "deny them again")
        try:
            with contextlib.nullcontext() if allowed else refusal:
                self.pairing.permit_kernels(borrower, allowed)
        finally:
            self.leases.pass_on_grants()
            log.info("%s (%s) may %s kernels.", borrower.name, borrower.id, "send" if borrower.kernels else "not send")
        return borrower

    def _pick(self, devices: list[Device], wanted: str | None) -> Device:
        if device := find_device(devices, wanted):
            return device
        raise BadInput(f"{self.name} has no device {wanted!r}. It has: {', '.join(each.id for each in devices)}.")

    async def _take_back(self, uuid: str | None, what: str) -> None:
        self.leases.spares.keep_only(set() if uuid is None else set(self._shares.terms) - {uuid})
        self.leases.end(
            lambda lease: uuid in (None, lease.device.uuid),
            lambda lease: LenderLost(
                f"{self.name} {what.format(device=lease.device.name)}", "Attach another GPU with `neargpu attach`."
            ),
        )
        await self.leases.ended()

    async def _listen(self, port: int) -> None:
        await self.twins.check_may_lend()
        listener = Listener(self, self._identity.tls, port)
        await listener.follow(self._network)
        previous, self._listener, self.problem = self._listener, listener, None
        await self._announce(listener)
        if previous is not None:
            await self._take_back(None, "moved to another port")
            await previous.stop()

    async def _stand_down(self) -> None:
        async with self._changing:
            await self._take_back(None, "has found that its home is a copy of another machine's")
            await self._stop_listening()

    async def _announce(self, listener: Listener) -> None:
        await self._mdns.announce(peer_id(self._identity.fingerprint), self.name, listener.port)

    async def _stop_listening(self) -> None:
        listener, self._listener, self.problem = self._listener, None, None
        if listener is not None:
            await self._mdns.withdraw()
            await listener.stop()

    # What the listener asks of its lender

    async def offer(self, paired: bool) -> Offer:
        addresses = self.addresses if paired else []
        return Offer(_on_offer(await self.shared()), paired, addresses, [*PROBE_FEATURES], self.twins.mark)

    async def unpair(self, borrower: Borrower) -> None:
        self.leases.spares.keep_only(set(self._shares.terms), without=borrower.id)
        self.leases.end(
            lambda lease: lease.borrower.id == borrower.id,
            lambda _: LenderLost(
                f"This machine and {self.name} are no longer paired", "Pair again with `neargpu pair`."
            ),
        )
        try:
            with _until_restart(f"{borrower.name} is shut out", "unpair again"):
                self.pairing.forget(borrower)
        finally:
            await self.leases.ended()
            await asyncio.to_thread(remove_scratch, self._home, borrower.id)

    async def lease(self, borrower: Borrower | None, request: Open) -> tuple[Lease, Relay]:
        if request.resume is not None:
            return self.leases.resume(borrower, request.resume)
        # Not read afresh where that will do: a reading can take longer than all the rest of opening a lease.
        shared = [device for device in map(self._as_lent, self.engine_manager.inventory.latest) if device.terms]
        if borrower and (len(shared) < len(self._shares.terms) or not self.engine_manager.inventory.current):
            shared = await self.shared()
        borrower, device, _ = self._permitted(borrower, shared, request.device)
        interpreter, (sandbox, failed) = await self._sandbox(device, device.sandbox.gaps if device.sandbox else None)
        # Looked at again, since the owner may have acted meanwhile.
        borrower, device, terms = self._permitted(borrower, shared, request.device)
        if not self._shares.judged(device.uuid or "", sandbox).agreed:
            raise NotShared(f"The sandbox on {self.name} has a new gap. Its owner must agree to it, by sharing again.")
        if device.uuid in self._monitor.paused:
            raise Busy(f"{self.name} is busy: its owner is using its {device.name}. Try again later.")
        config = self._config(interpreter, device, sandbox, borrower)
        if engines := [engine for engine in device.engines if engine in request.engines]:
            self._last_borrowed[device.uuid or ""] = borrower, engines
        start = Start(self.name, device.offered(paired=True), request.engines, self._settings.cache_size)
        start.failed = [*failed]
        return await self.leases.open(config, start, terms, borrower, request.grace_s)

    def _permitted(
        self, borrower: Borrower | None, shared: list[Device], wanted: str | None
    ) -> tuple[Borrower, Device, Terms]:
        if borrower is None or borrower.id not in self.pairing.borrower_ids:
            name = quoted(self.name, peer_id(self._identity.fingerprint))
            raise NotPaired(f"{self.name} is no longer paired with this machine. Run `neargpu pair {name}`.")
        device = find_device(_on_offer(shared), wanted) or find_device(shared, wanted)
        if device is None or (terms := self._shares.terms.get(device.uuid or "")) is None:
            offered = ", ".join(each.id for each in shared) or "nothing"
            raise NotShared(
                f"{self.name} is not sharing that device. It shares: {offered}. "
                "Ask its owner, or attach another GPU with `neargpu attach`."
            )
        return borrower, device, terms
