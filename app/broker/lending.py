"""The owner's side: which devices are shared, and with that whether this node is on the network at all."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

import msgspec
import psutil

from ..discovery.interfaces import Network
from ..discovery.mdns import Mdns
from ..protocol.addresses import Address, peer_id
from ..protocol.devices import Device, find_device
from ..protocol.errors import BadInput, Error, NotPaired, NotShared, SetupError
from ..protocol.lease import Open
from ..protocol.limits import MAX_ADDRESSES
from ..protocol.probes import Offer
from ..protocol.sizes import parse_size
from ..protocol.text import folded, quoted
from ..store.choices import Choices, StoredShare
from ..store.identity import Identity
from ..store.pairings import Borrower
from ..store.settings import Settings
from .admission import Admission
from .leases import Lease, Leases
from .listener import Listener, bind
from .relay import Relay
from .workshop import Workshop

_RETRY_S = 2.0

log = logging.getLogger(__name__)


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Lending:
    def __init__(self, home: Path, settings: Settings, identity: Identity, network: Network, mdns: Mdns) -> None:
        self.name = settings.shown_name
        self.admission = Admission(home, self.name, identity.fingerprint)
        self.leases = Leases(self.name)
        self.workshop = Workshop(home, settings)
        self.problem: str | None = None
        self._home = home
        self._settings = settings
        self._identity = identity
        self._network = network
        self._mdns = mdns
        self._shares = Choices.load(home).shares
        self._ties: dict[str, psutil.Process] = {}  # by UUID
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
        """Put stored shares back on offer, and keep trying if their port or address is not there yet."""
        try:
            await self.workshop.probe()
            while True:
                await self._unshare_abandoned()
                async with self._changing:
                    try:
                        if self._listener is not None:
                            await self._listener.follow(self._network)
                            self.problem = None
                        elif self._shares:
                            await self._listen(self._settings.port)
                    except Error as error:
                        if self.problem != str(error):
                            log.warning("%s", error)
                        self.problem = str(error)
                await asyncio.sleep(_RETRY_S)
        finally:
            await self._take_back(None, "shut NearGPU down")
            await self._stop_listening()
            await self.workshop.installer.cancel()

    async def _unshare_abandoned(self) -> None:
        for uuid in [uuid for uuid, process in self._ties.items() if not _lives(process)]:
            log.info("The window that shared a device has gone, so the device is no longer shared.")
            try:
                await self.unshare(uuid)
            except Error as error:
                log.warning("%s", error)

    async def devices(self, with_engines: bool = False) -> list[Device]:
        """List this machine's devices. Their engines are known a moment after the node starts."""
        if with_engines:
            await self.workshop.probed.wait()
        limits = {share.uuid: share.memory_limit for share in self._shares}
        return [
            msgspec.structs.replace(device, memory_limit=limits.get(device.uuid or ""))
            for device in await self.workshop.inventory.devices()
        ]

    async def shared(self) -> list[Device]:
        if not self._shares:
            return []
        return [device for device in await self.devices() if any(share.uuid == device.uuid for share in self._shares)]

    async def missing(self) -> list[str]:
        listed = {device.uuid for device in await self.shared()}
        return [share.uuid for share in self._shares if share.uuid not in listed]

    async def examined(self, wanted: str | None, wholly: bool = True) -> Device:
        """Find a device, and look again for engines if it lacks any (`wholly`) or all. That can take seconds."""
        device = self._pick(await self.devices(with_engines=True), wanted)
        if not device.engines or (wholly and device.installable):
            await self.workshop.probe()
            device = self._pick(await self.devices(), wanted)
        return device

    async def share(
        self, wanted: str | None, memory: str | None, port: int | None, tied_to: int | None = None
    ) -> Device:
        try:
            tie = None if tied_to is None else psutil.Process(tied_to)
        except (psutil.Error, ValueError):
            raise BadInput(f"There is no process {tied_to} to tie the share to. Use `neargpu share`.") from None
        device = await self.examined(wanted, wholly=False)
        if not device.engines:
            advice = " Run `neargpu install`." if device.installable else ""
            raise SetupError(f"{device.name} on {self.name} cannot be shared: {device.problem}.{advice}")
        if memory is not None:
            device.memory_limit = None if folded(memory) == "none" else parse_size(memory, device.memory_total)
        if port is not None and not 0 <= port <= 65535:
            raise BadInput(f"{port} is not a port. Give a number from 1 to 65535.")
        async with self._changing:
            if self._listener is None or port not in (None, self.port):
                await self._listen(self._settings.port if port is None else port)
            try:
                if port is not None:
                    with Settings.edit(self._home) as settings:
                        settings.port = self._settings.port = port
                others = [share for share in self._shares if share.uuid != device.uuid]
                self._store([*others, StoredShare(device.uuid or device.id, device.memory_limit)])
                if tie is not None:
                    self._ties[device.uuid or device.id] = tie
            finally:
                if not self._shares:
                    await self._stop_listening()
        log.info("Sharing %s on port %s.", device.name, self.port)
        return device

    async def unshare(self, wanted: str | None) -> list[str]:
        """Stop sharing one device or all. Return the names of those that were shared."""
        async with self._changing:
            shared = await self.shared()
            exact = wanted is None or any(share.uuid == wanted for share in self._shares)
            uuid = wanted if exact else self._pick(await self.devices(), wanted).uuid
            kept = [share for share in self._shares if uuid not in (None, share.uuid)]
            try:
                self._store(kept)
            finally:  # the owner gets the device back even if the disk is full
                self._shares = kept
                self._ties = {key: tie for key, tie in self._ties.items() if uuid not in (None, key)}
                await self._take_back(uuid, "stopped sharing its {device}")
                if not kept:
                    await self._stop_listening()
        return [device.name for device in shared if uuid in (None, device.uuid)]

    async def reconfigure(self, new: Settings, store: Callable[[], None]) -> None:
        """Take up new settings, once `store` has saved them. A new port, or fewer interfaces, ends the leases."""
        async with self._changing:
            moves = new.port != self._settings.port and new.port != self.port
            if moves:
                bind(None if self._network.everywhere else self._network.addresses()[0], new.port).close()
            store()
            narrows = bool(new.interfaces) and not set(new.interfaces) >= set(self._network.chosen or [""])
            changed = (new.shown_name, new.interfaces) != (self.name, self._network.chosen)
            self.name = self.admission.name = self.leases.lender = new.shown_name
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

    def _pick(self, devices: list[Device], wanted: str | None) -> Device:
        if device := find_device(devices, wanted):
            return device
        raise BadInput(f"{self.name} has no device {wanted!r}. It has: {', '.join(each.id for each in devices)}.")

    def _store(self, shares: list[StoredShare]) -> None:
        with Choices.edit(self._home) as choices:
            choices.shares = shares
        self._shares = shares

    async def _take_back(self, uuid: str | None, what: str) -> None:
        await self.leases.end(
            lambda lease: uuid in (None, lease.device.uuid),
            lambda lease: (
                f"{self.name} {what.format(device=lease.device.name)}. Attach another GPU with `neargpu attach`."
            ),
        )

    async def _listen(self, port: int) -> None:
        listener = Listener(self, self._identity.tls, port)
        await listener.follow(self._network)
        previous, self._listener, self.problem = self._listener, listener, None
        await self._announce(listener)
        if previous is not None:
            await self._take_back(None, "moved to another port")
            await previous.stop()

    async def _announce(self, listener: Listener) -> None:
        await self._mdns.announce(peer_id(self._identity.fingerprint), self.name, listener.port)

    async def _stop_listening(self) -> None:
        listener, self._listener, self.problem = self._listener, None, None
        if listener is not None:
            await self._mdns.withdraw()
            await listener.stop()

    # What the listener asks of its lender

    async def offer(self, paired: bool) -> Offer:
        devices = [device.offered(paired) for device in await self.shared()]
        return Offer(devices, paired, self.addresses if paired else [])

    async def unpair(self, borrower: Borrower) -> None:
        self.admission.forget(borrower)
        await self.leases.end(
            lambda lease: lease.borrower.id == borrower.id,
            lambda _: f"This machine and {self.name} are no longer paired. Pair again with `neargpu pair`.",
        )

    async def lease(self, borrower: Borrower | None, request: Open) -> tuple[Lease, Relay]:
        if request.resume is not None:
            return self.leases.resume(borrower, request.resume)
        shared = await self.shared() if borrower else []
        # Looked at again, since the owner may have acted while the devices were being read.
        if borrower is None or not self.admission.knows(borrower):
            name = quoted(self.name, peer_id(self._identity.fingerprint))
            raise NotPaired(f"{self.name} is no longer paired with this machine. Run `neargpu pair {name}`.")
        device = find_device(shared, request.device)
        if device is None or all(share.uuid != device.uuid for share in self._shares):
            offered = ", ".join(each.id for each in shared) or "nothing"
            raise NotShared(
                f"{self.name} is not sharing that device. It shares: {offered}. "
                "Ask its owner, or attach another GPU with `neargpu attach`."
            )
        interpreter = self.workshop.interpreter
        if interpreter is None or not device.engines:
            raise SetupError(f"{self.name} has no engine for its {device.name}. Its owner should run `neargpu gpus`.")
        return await self.leases.open(interpreter, borrower, device, request)
