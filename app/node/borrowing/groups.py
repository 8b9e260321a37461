"""A member's side of its groups: creating, joining and leaving, passing lists on, and pairing with the others."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field

from ...api import records
from ...broker.pairing import check_minutes
from ...broker.sharing import Sharing
from ...discovery.contact import ask_member
from ...discovery.neighbourhood import Neighbour, Neighbourhood
from ...discovery.route import Route
from ...errors import BadInput, Error, NotShared, PairingFailed, StoreError, UnknownPeer
from ...protocol.addresses import Address, ambiguous, matching, on_link, peer_id, unreserved
from ...protocol.groups import Outcome
from ...protocol.invitation import Invitation, is_invitation, parse_invitation
from ...protocol.membership import Group
from ...protocol.pairing import secret_hash
from ...store.pairings import Lender
from ...text import folded, plain_text
from .pairing import BorrowerPairing, check_feature

_AGAIN_S, _REFUSED_S = 1.0, 30.0  # until a member is next asked

log = logging.getLogger(__name__)


@dataclass
class Listed:
    fingerprint: str
    name: str
    addresses: list[Address] = field(default_factory=list)

    @property
    def id(self) -> str:
        return peer_id(self.fingerprint)


class GroupMember:
    def __init__(self, sharing: Sharing, neighbourhood: Neighbourhood, pairing: BorrowerPairing) -> None:
        self._sharing, self._neighbourhood, self._pairing = sharing, neighbourhood, pairing
        self._groups, self._memberships = sharing.groups, sharing.groups.memberships
        self._asking: dict[str, asyncio.Task[None]] = {}  # these three by fingerprint
        self._not_before: dict[str, float] = {}
        self._proved: dict[str, bytes] = {}  # the token that each lender knows to be this member's
        neighbourhood.mentions_for, neighbourhood.on_answer = self._memberships.mentions, self._consider

    async def run(self) -> None:
        changed = self._groups.watch()
        try:
            while await changed.wait():
                changed.clear()
                self._not_before.clear()
                self._neighbourhood.hurry()
                with contextlib.suppress(StoreError):
                    await self._drop_strangers()
        finally:
            for task in self._asking.values():
                task.cancel()

    async def _drop_strangers(self) -> None:
        fellows = self._memberships.fellows()
        gone = [each for each in self._neighbourhood.lenders if each.by_group and each.fingerprint not in fellows]
        await asyncio.gather(*(self._pairing.unpair(each, tell_later=False) for each in gone))  # the list tells them

    # What a probe's answer leads to

    def _consider(self, route: Route) -> None:
        lender = route.fingerprint or ""
        if route.offer.groups and lender not in self._asking and time.monotonic() > self._not_before.get(lender, 0):
            common = self._memberships.in_common(lender, route.offer.groups)
            if any(
                self._swaps(*each) or self._tells(each[0], lender) or self._enrols(each[0], route) for each in common
            ):
                self._asking[lender] = asyncio.create_task(self._catch_up(route, lender, common))

    @staticmethod
    def _swaps(group: Group, serial: int) -> bool:
        return serial < group.roster.serial or (serial > group.roster.serial and not group.out)

    def _tells(self, group: Group, lender: str) -> bool:
        return group.out and group.admin == lender and self._memberships.me in group.members

    def _enrols(self, group: Group, route: Route) -> bool:
        lender = route.fingerprint or ""
        token = self._neighbourhood.token_for(lender)
        settled = (
            token is not None
            and (token != route.token_sent or route.offer.paired)
            and self._proved.get(lender) == token
        )
        return not (group.out or settled or lender in self._groups.stored.avoided) and lender in group.members

    async def _catch_up(self, route: Route, lender: str, common: list[tuple[Group, int]]) -> None:
        """Every list is brought up to date first, so that one group's fault holds back no other's removal."""

        async def succeeds(step: Awaitable[None]) -> bool:
            try:
                await step
            except Error as error:
                log.debug("Catching up with %s failed. %s", route.name, error)
                return False
            return True

        pause_s = _AGAIN_S
        try:
            outcomes = []
            for group, serial in common:
                if self._tells(group, lender):
                    outcomes.append(await succeeds(self._tell_admin(group, route.address)))
                elif self._swaps(group, serial):
                    outcomes.append(await succeeds(self._swap(group, lender, route.address)))
            for group, _ in common:
                if self._enrols(group, route):
                    outcomes.append(await succeeds(self._enrol(group, lender, route.address)))
                    if outcomes[-1]:
                        break
            pause_s = _AGAIN_S if all(outcomes) else _REFUSED_S
        finally:
            del self._asking[lender]
            self._not_before[lender] = time.monotonic() + pause_s
            if pause_s == _AGAIN_S:
                asyncio.get_running_loop().call_later(_AGAIN_S, route.poke)

    async def _swap(self, group: Group, lender: str, address: Address) -> None:
        self._take(group, await ask_member(address, lender, lambda _: self._memberships.swap(group, lender)))

    def _take(self, group: Group, outcome: Outcome) -> None:
        with self._groups.hearing() as memberships:
            memberships.take(group, outcome.signed or group.signed)

    async def _enrol(self, group: Group, lender: str, address: Address) -> None:
        token = self._neighbourhood.token_for(lender)
        outcome = await ask_member(address, lender, functools.partial(self._memberships.enrol, group, lender, token))
        name = self._memberships.fellows().get(lender)
        if outcome.token and name and self._neighbourhood.token_for(lender) == token:  # or it has been paired meanwhile
            await self._pairing.store(Lender(lender, unreserved(name, lender), outcome.token, [address], by_group=True))
        self._proved[lender] = outcome.token or token or b""

    async def _tell_admin(self, group: Group, address: Address) -> None:
        self._take(group, await ask_member(address, group.admin, functools.partial(self._memberships.farewell, group)))

    # What the user asks

    def listed(self) -> list[records.Group]:
        return [*map(self._shown, self._memberships.groups)]

    def _shown(self, group: Group) -> records.Group:
        me, now, members = self._memberships.me, time.time(), group.members
        online = {me, *(each.fingerprint for each in self._neighbourhood.neighbours() if each.route)}
        listed = [
            records.Member(peer_id(key), name, key == group.admin, key in online) for key, name in members.items()
        ]
        invitations = [each for each in group.invitations if each.expires > now and each.uses != 0]
        shown = records.Group(
            group.name,
            "admin" if group.admin == me else "member",
            listed,
            [records.GroupInvitation(each.id, each.expires, each.uses) for each in invitations],
        )
        if group.out:
            shown.state, shown.members = "leaving" if me in members else "out" if members else "ended", []
        return shown

    async def create(self, name: str) -> records.Group:
        with self._groups.changing() as memberships:
            group = memberships.create(name, self._sharing.name)
        await self._sharing.follow_network()
        return self._shown(group)

    async def invite(self, name: str | None, minutes: int, uses: int | None) -> str:
        check_minutes(minutes)
        if uses is not None and uses < 1:
            raise BadInput(f"An invitation for {uses} people is of no use. Give 1 or more, or leave it out.")
        self._memberships.named(name, as_admin=True)
        await self._sharing.follow_network()
        if not (addresses := self._sharing.advertising.addresses):
            raise NotShared(self._sharing.advertising.problem or "This machine is on no network. Connect it to one.")
        group, secret = self._groups.invite(name, 60 * minutes, uses)
        return str(
            Invitation(bytes.fromhex(group.admin), secret, [on_link(each, "") for each in addresses], group.name)
        )

    def withdraw(self, name: str | None, invitation: str | None) -> int:
        """Return how many were open."""
        start = folded(invitation or "")
        if is_invitation(start):
            parsed = parse_invitation(start)
            name, start = name or parsed.group, secret_hash(parsed.secret)
        with self._groups.changing(undone=False) as memberships:
            group = memberships.named(name, as_admin=True)
            chosen = [each for each in group.invitations if invitation is None or start in (each.id, each.secret_hash)]
            if invitation is not None and not chosen:
                raise BadInput(f"{group.name} has no such invitation. `neargpu group` lists those that are open.")
            group.invitations = [each for each in group.invitations if each not in chosen]
        return sum(each.expires > time.time() and each.uses != 0 for each in chosen)

    async def join(self, text: str, name: str | None) -> records.Exchange:
        if not is_invitation(text):
            return await self._pairing.start_joining(text, plain_text(name or ""), self._join)
        invitation = parse_invitation(text)
        if not invitation.group:
            raise BadInput("This invitation is for a plain pairing, and not to a group. Give it to `neargpu pair`.")
        self._memberships.check_room(plain_text(invitation.group), invitation.fingerprint.hex())
        admin = await self._pairing.invited(invitation)
        check_feature(admin)
        try:
            group = await self._join(admin, invitation.secret)
        finally:
            self._pairing.stop_visiting(invitation)
        return records.Exchange("", admin.name, str(admin.addresses[0]), "paired", peer_id=admin.id, group=group)

    async def _join(self, admin: Neighbour, secret: bytes) -> str:
        """Return the group's name. The admin is paired with at once, so that its address is known without mDNS."""
        fingerprint, address = admin.fingerprint or "", admin.addresses[0]
        question = functools.partial(self._memberships.join, fingerprint, secret, self._sharing.name)
        if (signed := (await ask_member(address, fingerprint, question)).signed) is None:
            raise PairingFailed(f"{admin.name} sent no list of members. Join again.")
        with self._groups.changing() as memberships:
            group = memberships.joined(fingerprint, signed)
        if fingerprint not in self._asking and fingerprint not in self._groups.stored.avoided:
            self._asking[fingerprint] = enrolling = asyncio.create_task(self._enrol(group, fingerprint, address))
            await asyncio.gather(enrolling, return_exceptions=True)  # the next probe tries again
            del self._asking[fingerprint]
        return group.name

    async def remove(self, text: str, name: str | None) -> str:
        """Return the member's name."""
        try:
            with self._groups.changing(undone=False) as memberships:
                group = memberships.named(name, as_admin=True)
                found = matching([Listed(*each) for each in group.members.items()], text)
                if not found:
                    names = ", ".join(group.members.values())
                    raise UnknownPeer(f"{plain_text(text)!r} is not in {group.name}. Its members are: {names}.")
                if len(found) > 1:
                    raise ambiguous(text, (f"{each.name} ({each.id})" for each in found))
                if found[0].fingerprint == memberships.me:
                    raise BadInput(
                        "That is this machine, the admin. To end the group, run `neargpu group leave --end`."
                    )
                memberships.remove(group, found[0].fingerprint)
        finally:
            await self._sharing.keep_to_groups()
        return found[0].name

    async def leave(self, name: str | None, end: bool) -> records.Group:
        group = self._memberships.named(name)
        if group.admin == self._memberships.me and len(group.members) > 1 and not end:
            raise BadInput(
                f"This machine is the admin of {group.name}, so its leaving ends the group for everyone",
                "To do that, run `neargpu group leave --end`.",
            )
        routes = {each.fingerprint: each.route for each in self._neighbourhood.neighbours()}
        try:
            with self._groups.changing(undone=False) as memberships:
                memberships.leave(group)
                if not memberships.active:
                    self._groups.stored.kept_out, self._groups.stored.avoided = [], []
        finally:
            await self._sharing.keep_to_groups()
        if route := routes.get(group.admin):
            with contextlib.suppress(Error):  # it is told when it is next seen
                await self._tell_admin(group, route.address)
        await self._drop_strangers()
        return self._shown(group)

    def fellow(self, text: str) -> Listed | None:
        found = matching([Listed(*each) for each in self._memberships.fellows().items()], text)
        if len(found) > 1:
            raise ambiguous(text, (f"{each.name} ({each.id})" for each in found))
        return next(iter(found), None)

    def keep_apart(self, fingerprint: str | None) -> None:
        """Keep a group from pairing this machine, either way, with one that the user has unpaired."""
        if fingerprint in self._memberships.fellows() and fingerprint:
            with self._groups.changing(undone=False):
                for listed in (self._groups.stored.kept_out, self._groups.stored.avoided):
                    listed[:] = dict.fromkeys([*listed, fingerprint])
