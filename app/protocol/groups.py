"""A group's signed list of members, and what members say about it on a probe connection."""

from typing import Annotated

import msgspec

from ..errors import Failure
from .codec import Decoder
from .devices import Count
from .limits import MAX_GROUPS, MAX_MEMBERS
from .pairing import Bytes32, Name, Proof


class Member(msgspec.Struct, frozen=True, array_like=True):
    fingerprint: Bytes32
    name: Name


class Roster(msgspec.Struct, frozen=True):
    group: Bytes32  # random, and told only to members
    name: Name
    serial: Count  # one more with each change
    members: Annotated[tuple[Member, ...], msgspec.Meta(max_length=MAX_MEMBERS)]  # none once the group has ended


class Signed(msgspec.Struct, frozen=True):
    roster: bytes  # encoded
    proof: Proof  # the admin's


class Mention(msgspec.Struct, frozen=True, array_like=True):
    """Says which list one holds, in a way that only another holder recognises."""

    tag: Bytes32
    serial: Count


Mentions = Annotated[list[Mention], msgspec.Meta(max_length=MAX_GROUPS)]


class Swap(msgspec.Struct, tag=True):
    """Brings a list, and is answered with the newer of the two."""

    group: Bytes32  # as in a Mention, here and below
    signed: Signed


class Enrol(msgspec.Struct, tag=True):
    """A member asks for a pairing."""

    group: Bytes32
    proof: Proof
    token: bytes | None  # of the pairing that it has


class Join(msgspec.Struct, tag=True):
    secret: Annotated[bytes, msgspec.Meta(max_length=32)]
    name: Name
    proof: Proof


class Leave(msgspec.Struct, tag=True):
    group: Bytes32
    proof: Proof


class Outcome(msgspec.Struct):
    signed: Signed | None = None
    token: Bytes32 | None = None  # of a new pairing
    failure: Failure | None = None


GroupQuestion = Swap | Enrol | Join | Leave
decode_roster: Decoder[Roster] = Decoder(Roster)
decode_outcome: Decoder[Outcome] = Decoder(Outcome)
