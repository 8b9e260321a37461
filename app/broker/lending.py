"""The owner's side: which devices are shared, and with that whether this node is on the network at all."""

import asyncio
import logging
from pathlib import Path

import msgspec

from ..devices.inventory import Inventory
from ..discovery.interfaces import own_addresses
from ..discovery.mdns import Mdns
from ..protocol.addresses import Address, peer_id
from ..protocol.devices import Device, find_device
from ..protocol.errors import BadInput, Error, NotPaired, NotShared, SetupError
from ..protocol.lease import Engines, Open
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
from .listener import Listener
from .relay import Relay
from .workers import Interpreter

_RETRY_S = 2.0

log = logging.getLogger(__name__)


class Lending:
    def __init__(self, home: Path, settings: Settings, identity: Identity, mdns: Mdns) -> None:
        self.name = settings.shown_name
        self.admission = Admission(home, self.name, identity.fingerprint)
        self.leases = Leases(self.name)
        self.problem: str | None = None
        self._home = home
        self._settings = settings
        self._identity = identity
        self._mdns = mdns
        self._inventory = Inventory()
        self._shares = Choices.load(home).shares
        self._interpreter: Interpreter | None = None
        self._probed = asyncio.Event()
        self._listener: Listener | None = None
        self._changing = asyncio.Lock()

    @property
    def port(self) -> int | None:
        return self._listener.port if self._listener else None

    @property
    def addresses(self) -> list[Address]:
        port = self.port
        return [Address(host, port) for host in own_addresses()[:MAX_ADDRESSES]] if port else []

    async def run(self) -> None:
        """Put stored shares back on offer, and keep trying if their port or address is not there yet."""
        try:
            await self._probe_engines()
            while True:
                async with self._changing:
                    try:
                        if self._shares and self._listener is None:
                            await self._listen(self._settings.port)
                    except Error as error:
                        if self.problem != str(error):
                            log.warning("%s", error)
                        self.problem = str(error)
                await asyncio.sleep(_RETRY_S)
        finally:
            await self._take_back(None, "shut NearGPU down")
            await self._stop_listening()

    async def _probe_engines(self) -> None:
        try:
            interpreter = await asyncio.to_thread(Interpreter.prepare, self._settings.worker_python, self._home)
            kinds = {device.kind for device in await self._inventory.devices()}
            self._inventory.set_engines(await asyncio.to_thread(interpreter.probe_engines, kinds), interpreter.python)
            self._interpreter = interpreter
        except Error as error:
            self._inventory.set_engines(Engines({}, dict.fromkeys(("cpu", "cuda"), str(error).rstrip("."))), "")
        self._probed.set()

    async def devices(self, with_engines: bool = False) -> list[Device]:
        """List this machine's devices. Their engines are known a moment after the node starts."""
        if with_engines:
            await self._probed.wait()
        limits = {share.uuid: share.memory_limit for share in self._shares}
        return [
            msgspec.structs.replace(device, memory_limit=limits.get(device.uuid or ""))
            for device in await self._inventory.devices()
        ]

    async def shared(self) -> list[Device]:
        if not self._shares:
            return []
        return [device for device in await self.devices() if any(share.uuid == device.uuid for share in self._shares)]

    async def share(self, wanted: str | None, memory: str | None, port: int | None) -> Device:
        device = self._pick(await self.devices(with_engines=True), wanted)
        if not device.engines:
            await self._probe_engines()  # the owner may have installed what was missing
            device = self._pick(await self.devices(), wanted)
        if not device.engines:
            raise SetupError(f"{device.name} on {self.name} cannot be shared: {device.problem}.")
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
            finally:
                if not self._shares:
                    await self._stop_listening()
        log.info("Sharing %s on port %s.", device.name, self.port)
        return device

    async def unshare(self, wanted: str | None) -> list[str]:
        """Stop sharing one device or all. Return the names of those that were shared."""
        async with self._changing:
            shared = await self.shared()
            uuid = None if wanted is None else self._pick(await self.devices(), wanted).uuid
            kept = [share for share in self._shares if uuid not in (None, share.uuid)]
            try:
                self._store(kept)
            finally:  # the owner gets the device back even if the disk is full
                self._shares = kept
                await self._take_back(uuid, "stopped sharing its {device}")
                if not kept:
                    await self._stop_listening()
        return [device.name for device in shared if uuid in (None, device.uuid)]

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
        listener = Listener(self, port)
        await listener.start(self._identity.tls)
        previous, self._listener, self.problem = self._listener, listener, None
        await self._mdns.announce(peer_id(self._identity.fingerprint), self.name, listener.port)
        if previous is not None:
            await self._take_back(None, "moved to another port")
            await previous.stop()

    async def _stop_listening(self) -> None:
        listener, self._listener, self.problem = self._listener, None, None
        if listener is not None:
            await self._mdns.withdraw()
            await listener.stop()

    # What the listener asks of its lender

    async def offer(self, paired: bool) -> Offer:
        devices = [device.offered(paired) for device in await self.shared()]
        return Offer(devices, paired, await asyncio.to_thread(lambda: self.addresses) if paired else [])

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
            raise NotPaired(
                f"{self.name} is no longer paired with this machine. Run `neargpu pair {quoted(self.name)}`."
            )
        device = find_device(shared, request.device)
        if device is None or all(share.uuid != device.uuid for share in self._shares):
            offered = ", ".join(each.id for each in shared) or "nothing"
            raise NotShared(
                f"{self.name} is not sharing that device. It shares: {offered}. "
                "Ask its owner, or attach another GPU with `neargpu attach`."
            )
        if self._interpreter is None or not device.engines:
            raise SetupError(f"{self.name} has no engine for its {device.name}. Its owner should run `neargpu gpus`.")
        return await self.leases.open(self._interpreter, borrower, device, request)
