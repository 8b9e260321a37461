"""The borrower's choices: typed addresses, which devices are attached, and which warnings to dismiss."""

import asyncio
import contextlib
import copy
import logging
from pathlib import Path

from ...api.records import Attached, Checked, Peer
from ...broker.local import LocalLending
from ...discovery.neighbourhood import Neighbour, Neighbourhood
from ...errors import BadInput, Error, NotAttached, NotPaired, NotShared, StoreError
from ...protocol.addresses import Address, ambiguous, matching, parse_address, split_target
from ...protocol.devices import Device, find_device
from ...protocol.limits import CONNECT_S, MAX_ANNOUNCEMENTS
from ...protocol.version import MODELS
from ...store.checks import Checks
from ...store.choices import Attachment, Choices
from ...store.local import LOCAL
from ...store.pairings import Lender
from ...store.targets import alias, resolve_target
from ...text import folded, quoted
from ..models.library import Place
from .peers import describe, find
from .waking import wake

log = logging.getLogger(__name__)


class Attachments:
    def __init__(self, home: Path, neighbourhood: Neighbourhood, local: LocalLending) -> None:
        self._home = home
        self._neighbourhood = neighbourhood
        self._local = local

    async def restore(self) -> None:
        """Open the port to this machine's own devices, if one is attached."""
        if self._local_uuids():
            try:
                await self._local.open()
            except Error as error:
                log.warning("This machine's own devices are out of reach. %s", error)

    def _local_uuids(self) -> list[str]:
        return [each.uuid for each in Choices.load(self._home).attachments if each.fingerprint == LOCAL]

    async def peers(self) -> list[Peer]:
        """List the neighbours, and this machine too while one of its own devices is attached."""
        try:
            checks, damage = Checks.load(self._home).lenders, None
        except StoreError as error:  # the list is still of use, and says that it may lack a warning
            checks, damage = {}, str(error)
        peers = []
        for neighbour in self._neighbourhood.neighbours():
            peers.append(peer := describe(neighbour, self._neighbourhood.remembered))
            if neighbour.lender:
                peer.checks, peer.problem = checks.get(neighbour.lender.fingerprint, []), peer.problem or damage
        if (own := self._local.lender) and (uuids := self._local_uuids()):
            devices = [device for device in await self._local.devices() if device.uuid in uuids]
            peers.append(Peer(id=own.id, name=LOCAL, address=None, online=True, paired=True, devices=devices))
        return peers

    def dismiss(self, target: str) -> list[Checked]:
        """Drop the warnings about a lender, or about one of its devices. It need not be online."""
        lender, wanted = resolve_target(self._home, target)
        every_device = matching([lender], target)
        dismissed = []
        with Checks.edit(self._home) as checks:
            for each in checks.lenders.get(lender.fingerprint, []):
                if (each.failure or each.doubt) and (every_device or _fits(wanted, each.device, each.uuid)):
                    dismissed.append(copy.copy(each))
                    each.failure = each.failed = each.doubt = None
        return dismissed

    async def add_address(self, text: str) -> Peer:
        """Remember an address even if nothing answers there yet. The peer's `problem` says so."""
        address = parse_address(text)
        (route,) = await self._neighbourhood.visit([address], CONNECT_S + 0.5)
        try:
            if self._neighbourhood.is_own(route):
                raise BadInput(f"{address} is this machine. Give the address that the other machine's window shows.")
            self._remember(address)
        finally:
            self._neighbourhood.leave([address])
        found = [each for each in self._neighbourhood.neighbours() if address in each.addresses]
        return describe(found[0] if found else Neighbour(routes=[route]), self._neighbourhood.remembered)

    def forget_address(self, text: str) -> None:
        address = parse_address(text)
        with Choices.edit(self._home) as choices:
            if address not in choices.addresses:
                known = ", ".join(map(str, choices.addresses)) or "none"
                raise BadInput(f"{address} is not a remembered address. Remembered: {known}.")
            choices.addresses.remove(address)
        self._neighbourhood.reload()

    def _remember(self, address: Address) -> None:
        with Choices.edit(self._home) as choices:
            choices.addresses = list(dict.fromkeys([*choices.addresses, address]))[-MAX_ANNOUNCEMENTS:]
        self._neighbourhood.reload()

    async def locate(self, text: str) -> Neighbour:
        """Find an online peer, and remember its address if that is how it was found."""
        neighbour, typed_address = await find(self._neighbourhood, text)
        if typed_address is not None:
            self._remember(typed_address)
            self._neighbourhood.leave([typed_address])
        return neighbour

    async def attach(self, target: str) -> Attached:
        peer, wanted = self._split(target)
        own = folded(peer) in (LOCAL, self._local.id) and not matching(self._neighbourhood.neighbours(), peer)
        attachment = await (self._own_device(wanted) if own else self._lent_device(peer, wanted))
        with Choices.edit(self._home) as choices:
            if not any(_same(attachment, each) for each in choices.attachments):
                choices.attachments.append(attachment)
        return next(shown for stored, _, shown in self._attachments() if _same(stored, attachment))

    async def _own_device(self, wanted: str | None) -> Attachment:
        device = await self._local.usable(wanted)
        await self._local.open()
        return Attachment(LOCAL, device.uuid or device.id, device.id, device.name)

    async def _lent_device(self, peer: str, wanted: str | None) -> Attachment:
        neighbour = await self.locate(peer)
        if not neighbour.paired or neighbour.route is None:
            name = quoted(peer, neighbour.id)
            raise NotPaired(f"This machine is not paired with {neighbour.name}. Run `neargpu pair {name}`.")
        devices = neighbour.route.offer.devices
        device = find_device(devices, wanted)
        if device is None or device.uuid is None:
            offered = ", ".join(each.id for each in devices) or "nothing"
            raise NotShared(f"{neighbour.name} does not share {wanted or 'a device'}. It shares: {offered}.")
        return Attachment(neighbour.fingerprint or "", device.uuid, device.id, device.name)

    def detach(self, target: str | None) -> list[Attached]:
        attachments = self._attachments()
        chosen = [entry for entry in attachments if target is None or folded(target) == entry[2].alias]
        if target is not None and not chosen:
            peer, wanted = self._split(target)
            peers = matching({id(neighbour): neighbour for _, neighbour, _ in attachments}.values(), peer)
            if len(peers) > 1:
                raise ambiguous(peer, (f"{each.name} ({each.id})" for each in peers))
            chosen = [
                (stored, neighbour, shown)
                for stored, neighbour, shown in attachments
                if neighbour in peers and _fits(wanted, shown.device, stored.uuid)
            ]
            if not chosen:
                listed = ", ".join(f"{shown.peer}/{shown.device}" for _, _, shown in attachments) or "nothing"
                raise NotAttached(f"{target!r} is not attached. Attached: {listed}.")
        with Choices.edit(self._home) as choices:
            choices.attachments = [each for each in choices.attachments if all(each != entry[0] for entry in chosen)]
        return [shown for _, _, shown in chosen]

    def attached(self) -> list[Attached]:
        return [shown for _, _, shown in self._attachments()]

    async def places(self, patience_s: float) -> list[Place]:
        """List the attached devices as their lenders offer them, after waiting up to that long for fresh offers."""
        if patience_s and self.attached():
            await self._neighbourhood.settle(patience_s)
        own, places = await self._local.devices(with_engines=True) if self._local_uuids() else [], []
        for stored, peer, shown in self._attachments():
            if isinstance(peer, Lender):
                lender, devices, features = peer, own, [MODELS]
            elif peer.lender:
                offer = peer.route.offer if peer.route and peer.paired else None
                lender, devices, features = peer.lender, offer.devices if offer else [], offer.features if offer else []
            device, label = find_device(devices, stored.uuid), f"{shown.name} on {shown.peer}"
            places.append(Place(shown.alias, (lender, stored.uuid), label, device, MODELS in features))
        return places

    async def wake(self, target: str | None) -> Peer:
        lender = resolve_target(self._home, target)[0]
        if lender.id == self._local.id:
            raise BadInput("That is this machine. Name the lender to wake.")
        return describe(await wake(self._neighbourhood, lender), self._neighbourhood.remembered)

    async def wake_sleepers(self) -> None:
        """Wake the attached lenders that are asleep, and return when one answers, or none will."""
        asleep = {
            peer.id: peer.lender for _, peer, _ in self._attachments() if isinstance(peer, Neighbour) and peer.asleep
        }
        waking = [asyncio.create_task(wake(self._neighbourhood, lender)) for lender in asleep.values() if lender]
        try:
            for each in asyncio.as_completed(waking):
                with contextlib.suppress(Error):
                    await each
                    return
        finally:
            for task in waking:
                task.cancel()
            await asyncio.gather(*waking, return_exceptions=True)

    def _split(self, target: str) -> tuple[str, str | None]:
        """Split a target into a peer and a device, unless the slash is part of a peer's name."""
        return (target, None) if matching(self._neighbourhood.neighbours(), target) else split_target(target)

    def _attachments(self) -> list[tuple[Attachment, Neighbour | Lender, Attached]]:
        lenders = {each.fingerprint: each for each in self._neighbourhood.neighbours() if each.lender}
        entries: list[tuple[Attachment, Neighbour | Lender, Attached]] = []
        for stored in Choices.load(self._home).attachments:
            if stored.fingerprint == LOCAL and (own := self._local.lender):
                shown = Attached(alias(len(entries)), LOCAL, own.id, stored.device, stored.name, True)
                entries.append((stored, own, shown))
            elif neighbour := lenders.get(stored.fingerprint):
                live = find_device(neighbour.route.offer.devices, stored.uuid) if neighbour.route else None
                device_id, name = (live.id, live.name) if live else (stored.device, stored.name)
                online = live is not None and neighbour.paired
                shown = Attached(alias(len(entries)), neighbour.name, neighbour.id, device_id, name, online)
                entries.append((stored, neighbour, shown))
        return entries


def _same(one: Attachment, other: Attachment) -> bool:
    return (one.fingerprint, one.uuid) == (other.fingerprint, other.uuid)


def _fits(wanted: str | None, device_id: str, uuid: str) -> bool:
    """Whether a word means a device of which only the id and the UUID are stored."""
    device = Device(id=device_id, name="", kind=device_id.partition(":")[0], uuid=uuid)
    return find_device([device], wanted) is not None
