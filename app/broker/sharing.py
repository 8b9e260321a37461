"""What an owner does: share, take back, unpair and change settings. It puts the broker's parts together."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from ..api.actions import Share, Unshare
from ..discovery.interfaces import Network
from ..discovery.mdns import Mdns
from ..errors import BadInput, EndedByOwner, Error, LenderLost, NeedsConsent, NotShared, SetupError, StoreError
from ..protocol.addresses import on_link
from ..protocol.devices import Device
from ..protocol.groups import Mention
from ..protocol.probes import Offer
from ..protocol.terms import Sandbox, Terms
from ..protocol.version import PROBE_FEATURES
from ..store.identity import Identity
from ..store.local import LOCAL
from ..store.model_files import keep_models_of
from ..store.pairings import Borrower
from ..store.scratch import keep_only, remove_scratch
from ..store.settings import Settings
from .admission import Admission, on_offer, open_to
from .advertising import Advertising
from .caches import Caches
from .catalog import Catalog
from .groups import Groups
from .leases import Leases
from .listener import bind
from .models.own_server import with_own_server
from .monitor import WorkerMonitor
from .notices import Notices
from .pairing import LenderPairing
from .rooms import Rooms
from .shares import Shares, asked_terms
from .twins import Twins
from .workers.engines import EngineManager

_RETRY_S = 2.0
_DEAL_S, _REVIEW_S = 0.2, 1.0  # between rounds while someone waits, and while there are leases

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


class Sharing:
    def __init__(self, home: Path, settings: Settings, identity: Identity, network: Network, mdns: Mdns) -> None:
        self._home, self._settings, self._network = home, settings, network
        self._shares = Shares(home)
        self.groups = Groups(home, identity.signer)
        self.pairing = LenderPairing(home, settings, identity.fingerprint, self.groups)
        self.leases = Leases(settings, home, self.pairing.name_in_commands)
        self.engine_manager = EngineManager(home, settings)
        self.caches = Caches(home, settings, self.pairing)
        self.twins = Twins(home, identity.fingerprint, mdns)
        self.advertising = Advertising(self, identity, network, mdns)
        self._monitor = WorkerMonitor(home, self.leases, self._shares, self.engine_manager.inventory, self.caches)
        self.catalog = Catalog(settings, self.engine_manager, self._shares, self._monitor)
        self._rooms = Rooms(self.leases, self._shares)
        self._notices = Notices(self.leases, self._shares, self._rooms)
        self.admission = Admission(home, settings, self.catalog, self.pairing, self.leases, self.caches, self._rooms)
        self._withdrawn_at: dict[str | None, float] = {}  # by UUID; None for all devices
        self._changing = asyncio.Lock()

    @property
    def name(self) -> str:
        return self._settings.shown_name

    @property
    def _listens(self) -> bool:
        """A group's admin must be there for those who join or leave."""
        return bool(self._shares.terms) or self.groups.is_admin

    @property
    def closing(self) -> dict[str, float | None]:
        now = time.monotonic()
        return {uuid: None if at == math.inf else max(0.0, at - now) for uuid, at in self._shares.closing.items()}

    async def shared(self) -> list[Device]:
        return self._rooms.shown(await self.catalog.shared())

    async def run(self) -> None:
        try:
            await self.keep_to_groups()
            await asyncio.to_thread(keep_only, self._home, {LOCAL, *self.pairing.borrower_ids})
            await asyncio.to_thread(keep_models_of, self._home, self.pairing.borrower_ids)
            await self.caches.trim()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.twins.watch(lambda: self.advertising.addresses, self._stand_down))
                await self.engine_manager.probe()
                tasks.create_task(self._monitor.run())
                tasks.create_task(self._keep_offering())
                tasks.create_task(self._keep_dealing())
                tasks.create_task(self._follow_groups())
                tasks.create_task(self.caches.keep_trimming())
        finally:
            await self._take_back(None, "shut NearGPU down")
            await self.advertising.stop()
            await self.engine_manager.installer.cancel()

    async def _keep_offering(self) -> None:
        """Put stored shares back on offer, and keep trying if their port or address is not there yet."""
        tried_with = None
        while True:
            await self._unshare_abandoned()
            await self.engine_manager.follow_driver()
            await self.follow_network()
            if (interpreter := self.engine_manager.interpreter) and interpreter is not tried_with:
                tried_with = interpreter  # now, so that the owner hears of a new gap before a borrower does
                for device in await self.catalog.shared():
                    if device.engines:
                        self.engine_manager.sandbox_probes.start(interpreter, self.catalog.as_found(device))
            self.admission.keep_spares()
            await asyncio.sleep(_RETRY_S)

    async def follow_network(self) -> None:
        async with self._changing:
            try:
                await self.advertising.follow()
                if self._listens != bool(self.advertising.port):
                    await (self._listen(self._settings.port) if self._listens else self.advertising.stop())
            except Error as error:
                if self.advertising.problem != str(error):
                    log.warning("%s", error)
                self.advertising.problem = str(error)

    async def _keep_dealing(self) -> None:
        """Give out free places, give notice, and take back the shares that have drained."""
        leases, rooms, noted_at = self.leases, self._rooms, 0.0
        while True:
            leases.changed.clear()
            wanted = bool(rooms.queue.tickets) or any(lease.away for lease in leases.running)
            if time.monotonic() - noted_at >= _REVIEW_S:
                noted_at = time.monotonic()
                for relay in filter(None, (lease.relay for lease in leases.running)):
                    relay.note_work()
                    if wanted:  # a worker with no limit says what it holds only when it is asked
                        relay.ask_memory()
            if wanted:
                await self.catalog.shared()  # their free memory counts
            devices = self.catalog.shared_lately()
            rooms.deal(offered := [each for each in on_offer(devices) if each.uuid not in self._shares.closing])
            for device in devices:
                if self._notices.review(device, device.terms or Terms()):
                    rooms.deal(offered)  # or the next device would make way for the same program
                rooms.watch_memory(device)
            for uuid in self._shares.closing.keys() - {lease.device.uuid for lease in leases.running}:
                if uuid in self._shares.closing:
                    with contextlib.suppress(StoreError):  # which its owner has been told of
                        await self.unshare(uuid)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DEAL_S if rooms.queue.tickets else _REVIEW_S if leases.running else None):
                    await leases.changed.wait()

    async def _follow_groups(self) -> None:
        changed = self.groups.watch()
        while await changed.wait():
            changed.clear()
            await self.keep_to_groups()

    async def keep_to_groups(self) -> None:
        """Unpair those who were paired by a group, and are no longer in one with this machine."""
        why = f"This machine and {self.name} are no longer in a group together", "Ask its admin, or pair with it."
        fellows = self.groups.memberships.fellows()
        gone = [each for each in self.pairing.borrowers if each.by_group and each.fingerprint not in fellows]
        for outcome in await asyncio.gather(*(self.unpair(each, why) for each in gone), return_exceptions=True):
            if outcome is not None:
                log.warning("%s", outcome)

    async def _unshare_abandoned(self) -> None:
        for uuid in self._shares.abandoned():
            log.info("The window that shared a device has gone, so the device is no longer shared.")
            try:
                await self.unshare(uuid)
            except Error as error:
                log.warning("%s", error)

    async def share(self, asked: Share) -> Device:
        port, began = asked.port, time.monotonic()
        try:
            tie = None if asked.tied_to is None else psutil.Process(asked.tied_to)
        except (psutil.Error, ValueError):
            raise BadInput(f"There is no process {asked.tied_to} to tie the share to. Use `neargpu share`.") from None
        device = await self.catalog.examined(asked.device, wholly=False)
        uuid, terms = device.uuid or device.id, await with_own_server(asked, asked_terms(asked, device))
        if not (device.engines or terms.server):
            advice = " Click Install on its card, or run `neargpu install`." if device.installable else ""
            raise SetupError(f"{device.name} on {self.name} cannot be shared: {device.problem}.{advice}")
        if port is not None and not 0 <= port <= 65535:
            raise BadInput(f"{port} is not a port. Give a number from 1 to 65535.")
        if (
            asked.pause_for_owner
            and await asyncio.to_thread(self.engine_manager.inventory.owner_uses, uuid, []) is None
        ):
            raise BadInput(f"The driver of {device.name} does not say who is using it. Share it without pausing.")
        sandbox = (
            (await self.catalog.sandbox(device, asked.agree, anew=True))[1].sandbox if device.engines else Sandbox()
        )
        if not sandbox.agreed:
            raise NeedsConsent(f"{sandbox} To share it all the same, run `neargpu share {device.id} --agree`.")
        async with self._changing:
            if any(self._withdrawn_at.get(key, began) > began for key in (None, uuid)):
                raise NotShared(f"Sharing was stopped while {device.name} was being tried. Share it again.")
            if not self.advertising.port or port not in (None, self.advertising.port):
                await self._listen(self._settings.port if port is None else port)
            try:
                if port is not None:
                    with Settings.edit(self._home) as settings:
                        settings.port = self._settings.port = port
                self._shares.add(uuid, terms, sandbox.gaps, tie)
            finally:
                if not self._listens:
                    await self.advertising.stop()
        self.leases.set_terms(device, terms)
        self.leases.changed.set()
        if device.terms and device.terms.hours != terms.hours:
            self._notices.forget(uuid)
        if not terms.group:
            kept = LenderLost(f"{self.name} no longer lends its {device.name} to the group", "Ask its owner.")
            self.leases.end(lambda lease: lease.device.uuid == uuid and lease.borrower.by_group, lambda _: kept)
        if device.terms and device.terms.server != terms.server:
            why = LenderLost(f"{self.name} no longer lends that server", "`neargpu models` lists what there is.")
            self.leases.end(lambda lease: lease.device.uuid == uuid and lease.on_own_server, lambda _: why)
            await self.admission.used_models.unload(uuid)
        self._monitor.wake()
        log.info("Sharing %s on port %s.", device.name, self.advertising.port)
        return self.catalog.as_lent(self.catalog.as_found(device))

    async def wind_down(self, asked: Unshare) -> list[str]:
        """Admit nobody new to one share or all, and return their names."""
        wanted = asked.device and self.catalog.pick(await self.catalog.devices(), asked.device).uuid
        at = math.inf if asked.after_s is None else time.monotonic() + asked.after_s
        chosen = [uuid for uuid in self._shares.terms if wanted in (None, uuid)]
        names = [device.name for device in await self.catalog.shared() if device.uuid in chosen]
        self._shares.closing |= {uuid: at for uuid in chosen if uuid in self._shares.terms}
        self.leases.changed.set()
        with _until_restart("Sharing is winding down", "stop sharing again"):
            self._shares.save()
        return names

    async def unshare(self, wanted: str | None) -> list[str]:
        """Stop sharing one device or all. Return the names of those that were shared."""
        exact = wanted is None or wanted in self._shares.terms
        uuid = wanted if exact else self.catalog.pick(await self.catalog.devices(), wanted).uuid
        self._withdrawn_at[uuid] = time.monotonic()
        async with self._changing:
            before = set(self._shares.terms)
            self._shares.remove(uuid)
            await self._take_back(uuid, "stopped sharing its {device}")  # first, since a disk can be slow
            self.leases.changed.set()
            if not self._listens:
                await self.advertising.stop()
            with _until_restart("Sharing has stopped", "stop sharing again"):
                self._shares.save()
        return [
            device.name for device in await self.catalog.devices() if device.uuid in before - set(self._shares.terms)
        ]

    async def reconfigure(self, new: Settings, store: Callable[[], None]) -> None:
        """Take up new settings, once `store` has saved them. A new port, or fewer interfaces, ends the leases."""
        async with self._changing:
            moves = new.port != self._settings.port and new.port != self.advertising.port
            if moves:
                bind(None if self._network.everywhere else self._network.addresses()[0], new.port).close()
            narrows = bool(new.interfaces) and not set(new.interfaces) >= set(self._network.chosen or [""])
            changed = (new.shown_name, new.interfaces) != (self.name, self._network.chosen)
            store()
            self._network.chosen = new.interfaces
            await asyncio.to_thread(self._network.addresses)
            if self.advertising.port and moves:
                await self._listen(new.port)
            elif self.advertising.port and changed:
                await self.advertising.follow(hang_up=True)
                if narrows:
                    await self._take_back(None, "changed the networks that it lends on")
                await self.advertising.announce()

    async def end_lease(self, lease_id: str) -> None:
        why = EndedByOwner(f"The owner of {self.name} ended this lease", "Ask them before you borrow again.")
        if not self.leases.end(lambda lease: lease.id == lease_id.strip().lower(), lambda _: why):
            raise BadInput(f"There is no lease {lease_id!r}. `neargpu status` lists them.")
        await self.leases.ended()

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

    async def _take_back(self, uuid: str | None, what: str) -> None:
        self.leases.spares.keep_only(set() if uuid is None else set(self._shares.terms) - {uuid})
        self.leases.end(
            lambda lease: uuid in (None, lease.device.uuid),
            lambda lease: LenderLost(
                f"{self.name} {what.format(device=lease.device.name)}", "Attach another GPU with `neargpu attach`."
            ),
        )
        await self.leases.ended()
        await self.admission.used_models.unload(uuid)

    async def _listen(self, port: int) -> None:
        await self.twins.check_may_lend()
        await self.advertising.listen(port, lambda: self._take_back(None, "moved to another port"))

    async def _stand_down(self) -> None:
        async with self._changing:
            await self._take_back(None, "has found that its home is a copy of another machine's")
            await self.advertising.stop()

    # What the listener asks of its lender

    async def offer(self, borrower: Borrower | None, groups: list[Mention]) -> Offer:
        devices = self._rooms.shown(open_to(borrower, on_offer(await self.catalog.shared())))
        for device in devices if borrower is None else ():  # a CPU has a limit even if its owner has set none
            device.memory_limit = device.memory_limit or (None if device.is_gpu else self._rooms.most_memory(device))
        offer = Offer(devices, borrower is not None, [], [*PROBE_FEATURES], self.twins.mark)
        offer.groups = self.groups.memberships.recognise(groups)
        if borrower is not None:
            offer.addresses = [on_link(address, "") for address in self.advertising.addresses]
            offer.hardware = self._network.hardware
        return offer

    async def unpair(self, borrower: Borrower, why: tuple[str, str] | None = None) -> None:
        why = why or (f"This machine and {self.name} are no longer paired", "Pair again with `neargpu pair`.")
        for waiter in [each for each in self._rooms.queue.tickets if each.borrower.id == borrower.id]:
            self._rooms.dismiss(waiter)
        self.leases.spares.keep_only(set(self._shares.terms), without=borrower.id)
        self.leases.end(lambda lease: lease.borrower.id == borrower.id, lambda _: LenderLost(*why))
        try:
            with _until_restart(f"{borrower.name} is shut out", "unpair again"):
                self.pairing.forget(borrower)
        finally:
            await self.leases.ended()
            await asyncio.to_thread(remove_scratch, self._home, borrower.id)
            await asyncio.to_thread(keep_models_of, self._home, self.pairing.borrower_ids)
