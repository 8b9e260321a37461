"""One machine's side of its groups: the lists that it holds, and its questions and answers about them.

A group has one admin, who signs each version of its list. Anyone may pass a list on. A holder takes one only if that
admin has signed it and its serial is higher, so the order in which lists arrive does not matter. A member shows that it
is the one on the list by signing the other side's fingerprint and a fresh challenge with its certificate's key.
"""

import functools
import hmac
import secrets
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from ..errors import BadInput, NotPaired, PairingFailed, ProtocolError
from ..text import folded, plain_text
from .codec import encode
from .groups import Enrol, Join, Leave, Member, Mention, Roster, Signed, Swap, decode_roster
from .limits import MAX_GROUPS, MAX_INVITATIONS, MAX_MEMBERS
from .pairing import digest, secret_hash
from .signing import Signer, signer_of

_decoded = functools.lru_cache(2 * MAX_GROUPS)(decode_roster)


class OpenInvitation(msgspec.Struct):
    secret_hash: str
    expires: float  # seconds since 1970
    uses: int | None = None  # that are left; None for any number

    @property
    def id(self) -> str:
        return self.secret_hash[:6]


class Group(msgspec.Struct):
    admin: str  # its fingerprint
    signed: Signed
    out: bool = False  # this machine has left or been removed. No list undoes that, only its own joining
    invitations: list[OpenInvitation] = []  # on the admin

    @property
    def roster(self) -> Roster:
        return _decoded(self.signed.roster)

    @property
    def name(self) -> str:
        return plain_text(self.roster.name)

    @property
    def members(self) -> dict[str, str]:
        """Their names, by fingerprint."""
        return {each.fingerprint.hex(): plain_text(each.name) for each in self.roster.members}

    def tag(self, role: str, lender: str) -> bytes:
        """It differs for each lender, and between asking and answering, so a stranger can neither reuse nor echo it."""
        return digest(role, self.roster.group, lender)


def _checked(signed: Signed, admin: str) -> Roster:
    if signer_of(signed.proof, "list", signed.roster) != admin:
        raise ProtocolError("A group's list is not signed by its admin.")
    return decode_roster(signed.roster)


class Memberships:
    """`groups` is changed in place. Those that this machine is out of stay, so that it can pass the news on."""

    def __init__(self, signer: Signer, groups: list[Group]) -> None:
        self.groups, self.me, self._signer = groups, signer.fingerprint, signer

    @property
    def active(self) -> list[Group]:
        return [group for group in self.groups if not group.out]

    def fellows(self) -> dict[str, str]:
        """Return the names of all others who are in a group with this machine, by fingerprint."""
        return {key: name for group in self.active for key, name in group.members.items() if key != self.me}

    def named(self, name: str | None, as_admin: bool = False) -> Group:
        """With no name, it is the only one."""
        groups = [group for group in self.active if group.admin == self.me or not as_admin]
        found = [group for group in groups if not name or folded(group.name) == folded(name)]
        if len(found) == 1:
            return found[0]
        names, role = ", ".join(group.name for group in groups), "the admin of" if as_admin else "in"
        if found:
            raise BadInput(f"It is {role} several groups: {names}. Choose one with --group.")
        which = f"a group called {plain_text(name)!r}" if name else "any group"
        raise BadInput(f"It is not {role} {which}. `neargpu group` lists a machine's groups, with their admins.")

    def take(self, group: Group, signed: Signed) -> None:
        """Keep the newer of two lists."""
        roster = _checked(signed, group.admin)
        if roster.group != group.roster.group:
            raise ProtocolError("That is another group's list.")
        if roster.serial > group.roster.serial:
            group.signed = signed
            group.out = group.out or self.me not in group.members

    def check_room(self, name: str, admin: str) -> None:
        others = [each for each in self.active if (each.admin, each.name) != (admin, name) or admin == self.me]
        if any(folded(group.name) == folded(name) for group in others):
            raise BadInput(f"This machine is already in a group called {name}. Leave that one first.")
        if len(others) >= MAX_GROUPS:
            raise BadInput(f"This machine is in {MAX_GROUPS} groups, which is the most. Leave one first.")

    def _add(self, group: Group) -> Group:
        self.groups[:] = [each for each in self.groups if each.roster.group != group.roster.group]
        if len(self.groups) >= MAX_GROUPS:
            self.groups.remove(next(each for each in self.groups if each.out))
        self.groups.append(group)
        return group

    # The admin

    def _sign(self, roster: Roster) -> Signed:
        return Signed(encoded := encode(roster), self._signer.prove("list", encoded))

    def _change(self, group: Group, members: dict[str, str]) -> None:
        listed = tuple(Member(bytes.fromhex(key), name) for key, name in members.items())
        group.signed = self._sign(replace(group.roster, serial=group.roster.serial + 1, members=listed))

    def create(self, name: str, own_name: str) -> Group:
        if not (name := plain_text(name)):
            raise BadInput("A group's name needs a visible character. Try `neargpu group create lab`.")
        self.check_room(name, self.me)
        roster = Roster(secrets.token_bytes(32), name, 1, (Member(bytes.fromhex(self.me), own_name),))
        return self._add(Group(self.me, self._sign(roster)))

    def invite(self, group: Group, secret: bytes, now: float, seconds: float, uses: int | None) -> None:
        kept = [each for each in group.invitations if each.expires > now][1 - MAX_INVITATIONS :]
        group.invitations = [*kept, OpenInvitation(secret_hash(secret), now + seconds, uses)]

    def remove(self, group: Group, fingerprint: str) -> None:
        """Every invitation is withdrawn too, since it may know them, and could come back with a new certificate."""
        self._change(group, {key: name for key, name in group.members.items() if key != fingerprint})
        group.invitations = []

    def answer_join(self, asked: Join, challenge: bytes, now: float) -> Group:
        wanted = secret_hash(asked.secret)
        for group in self.active:
            for invitation in group.invitations:
                if hmac.compare_digest(invitation.secret_hash, wanted) and invitation.expires > now:
                    return self._let_in(group, invitation, signer_of(asked.proof, "join", self.me, challenge), asked)
        raise PairingFailed("This invitation has expired or been withdrawn. Ask the group's admin for a new one.")

    def _let_in(self, group: Group, invitation: OpenInvitation, joiner: str, asked: Join) -> Group:
        if joiner not in (members := group.members):  # or only the answer was lost
            if invitation.uses == 0:
                raise PairingFailed("This invitation has been used up. Ask the group's admin for a new one.")
            if len(members) >= MAX_MEMBERS:
                raise PairingFailed(f"{group.name} has {MAX_MEMBERS} members, which is the most. Tell its admin.")
            invitation.uses = invitation.uses and invitation.uses - 1
            self._change(group, members | {joiner: plain_text(asked.name) or joiner[:16]})
        return group

    def answer_leave(self, asked: Leave, challenge: bytes) -> Group:
        group = self._meant(asked.group)
        leaver = signer_of(asked.proof, "leave", self.me, challenge, group.roster.group)
        if group.admin == self.me != leaver and leaver in group.members:
            self._change(group, {key: name for key, name in group.members.items() if key != leaver})
        return group

    # Any member, as it is asked

    def _meant(self, tag: bytes) -> Group:
        for group in self.groups:
            if hmac.compare_digest(group.tag("ask", self.me), tag):
                return group
        raise NotPaired("It is not in that group.")

    def recognise(self, mentions: Iterable[Mention]) -> list[Mention]:
        tags = {each.tag for each in mentions}
        known = [group for group in self.groups if tags and group.tag("ask", self.me) in tags]
        return [Mention(group.tag("answer", self.me), group.roster.serial) for group in known]

    def answer_swap(self, asked: Swap) -> Group:
        self.take(group := self._meant(asked.group), asked.signed)
        return group

    def answer_enrol(self, asked: Enrol, challenge: bytes) -> str:
        """Return the fingerprint of the member that asks."""
        group = self._meant(asked.group)
        member = signer_of(asked.proof, "enrol", self.me, challenge, group.roster.group)
        if group.out or member == self.me or member not in group.members:
            raise NotPaired(f"These two machines are not both in {group.name}.")
        return member

    # Any member, as it asks

    def mentions(self, lender: str) -> list[Mention]:
        return [Mention(group.tag("ask", lender), group.roster.serial) for group in self.groups]

    def in_common(self, lender: str, answers: Iterable[Mention]) -> list[tuple[Group, int]]:
        """Return the groups that a lender has recognised, each with the serial of its list."""
        serials = {each.tag: each.serial for each in answers}
        return [(each, serials[tag]) for each in self.groups if (tag := each.tag("answer", lender)) in serials]

    def swap(self, group: Group, lender: str) -> Swap:
        return Swap(group.tag("ask", lender), group.signed)

    def enrol(self, group: Group, lender: str, token: bytes | None, challenge: bytes) -> Enrol:
        proof = self._signer.prove("enrol", lender, challenge, group.roster.group)
        return Enrol(group.tag("ask", lender), proof, token)

    def join(self, admin: str, secret: bytes, name: str, challenge: bytes) -> Join:
        return Join(secret, name, self._signer.prove("join", admin, challenge))

    def joined(self, admin: str, signed: Signed) -> Group:
        """Take the admin's answer to this machine's own Join."""
        roster, group = _checked(signed, admin), Group(admin, signed)
        earlier = next((each for each in self.groups if each.roster.group == roster.group), None)
        if self.me not in group.members or (earlier and earlier.admin != admin):
            raise ProtocolError("The admin's list does not fit. Join again.")
        self.check_room(group.name, admin)
        if earlier:
            self.take(group, earlier.signed)
        return self._add(group)

    def leave(self, group: Group) -> None:
        """It holds here at once. An admin's leaving ends the group, and anyone else's is told to the admin."""
        group.out, group.invitations = True, []
        if group.admin == self.me:
            self._change(group, {})

    def farewell(self, group: Group, challenge: bytes) -> Leave:
        proof = self._signer.prove("leave", group.admin, challenge, group.roster.group)
        return Leave(group.tag("ask", group.admin), proof)
