"""Whom this machine trusts: lenders by certificate, borrowers by token, and invitations still out."""

from typing import Annotated, ClassVar

import msgspec

from ..errors import IdentityChanged
from ..protocol.addresses import Address, peer_id
from ..protocol.limits import MAX_UNTOLD
from ..protocol.probes import Hardware
from ..text import quoted
from .files import StoredFile

Digest = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]


class Lender(msgspec.Struct):
    fingerprint: Digest
    name: str
    token: bytes
    addresses: list[Address]  # where it has answered with this certificate, the fastest first
    hardware: list[Hardware] = []  # to wake it by
    by_group: bool = False  # it lasts only while both are in a group

    @property
    def id(self) -> str:
        return peer_id(self.fingerprint)


class Borrower(msgspec.Struct):
    id: str  # random, so that a new pairing inherits nothing from a namesake
    name: str
    token_hash: Digest
    addresses: list[Address]  # where it paired from; only a way for the owner to name it
    kernels: bool = False  # whether the owner lets it send kernels of its own
    fingerprint: Digest | None = None  # where it has proved that, as a member or in a mutual pairing
    by_group: bool = False

    @property
    def person(self) -> str:
        """Whose turn it takes."""
        return self.fingerprint or self.id


class IssuedInvitation(msgspec.Struct):
    secret_hash: Digest
    expires: float  # seconds since 1970
    used: bool = False
    mutual: bool = False  # whoever uses it may also become a lender to this machine


class Pairings(StoredFile):
    FILE: ClassVar[str] = "pairings.json"
    IF_DELETED: ClassVar[str] = "and pair again"

    lenders: list[Lender] = msgspec.field(default_factory=list)
    borrowers: list[Borrower] = msgspec.field(default_factory=list)
    invitations: list[IssuedInvitation] = msgspec.field(default_factory=list)
    untold: list[Lender] = msgspec.field(default_factory=list)  # given up here, and still held by their lenders

    def give_up(self, lender: Lender, tell_later: bool = True) -> None:
        self.lenders = [known for known in self.lenders if known.fingerprint != lender.fingerprint]
        self.untold = [*self.untold, *[lender] * tell_later][-MAX_UNTOLD:]

    def add_lender(self, lender: Lender) -> Lender | None:
        """Return the pairing that it replaces, which is given up."""
        if replaced := self.lender(lender.fingerprint):
            self.give_up(replaced)
        self.lenders.append(lender)
        return replaced

    def lender(self, fingerprint: str | None) -> Lender | None:
        return next((lender for lender in self.lenders if lender.fingerprint == fingerprint), None)


def identity_changed(lender: Lender, address: object) -> IdentityChanged:
    return IdentityChanged(
        f"The machine at {address} is not the {lender.name} that you paired with: its certificate has changed. "
        "If its owner confirms a reinstall, click Unpair in Settings or run "
        f"`neargpu unpair {quoted(lender.name, lender.id)}`, and pair again."
    )
