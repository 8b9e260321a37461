"""Whom this machine trusts: lenders by certificate, borrowers by token, and invitations still out."""

from typing import Annotated, ClassVar

import msgspec

from ..errors import IdentityChanged
from ..protocol.addresses import Address, peer_id
from ..protocol.limits import MAX_UNTOLD
from ..text import quoted
from .files import StoredFile

Digest = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]


class Lender(msgspec.Struct):
    fingerprint: Digest
    name: str
    token: bytes
    addresses: list[Address]  # where it has answered with this certificate, the fastest first

    @property
    def id(self) -> str:
        return peer_id(self.fingerprint)


class Borrower(msgspec.Struct):
    id: str  # random, so that a new pairing inherits nothing from a namesake
    name: str
    token_hash: Digest
    addresses: list[Address]  # where it paired from; only a way for the owner to name it
    kernels: bool = False  # whether the owner lets it send kernels of its own


class IssuedInvitation(msgspec.Struct):
    secret_hash: Digest
    expires: float  # seconds since 1970
    used: bool = False


class Pairings(StoredFile):
    FILE: ClassVar[str] = "pairings.json"
    IF_DELETED: ClassVar[str] = "and pair again"

    lenders: list[Lender] = msgspec.field(default_factory=list)
    borrowers: list[Borrower] = msgspec.field(default_factory=list)
    invitations: list[IssuedInvitation] = msgspec.field(default_factory=list)
    untold: list[Lender] = msgspec.field(default_factory=list)  # given up here, and still held by their lenders

    def give_up(self, lender: Lender) -> None:
        self.lenders = [known for known in self.lenders if known.fingerprint != lender.fingerprint]
        self.untold = [*self.untold, lender][-MAX_UNTOLD:]

    def lender(self, fingerprint: str | None) -> Lender | None:
        return next((lender for lender in self.lenders if lender.fingerprint == fingerprint), None)


def identity_changed(lender: Lender, address: object) -> IdentityChanged:
    return IdentityChanged(
        f"The machine at {address} is not the {lender.name} that you paired with: its certificate has changed. "
        "If its owner confirms a reinstall, click Unpair in Settings or run "
        f"`neargpu unpair {quoted(lender.name, lender.id)}`, and pair again."
    )
