"""What the user has chosen and expects to find after a restart: shares, attachments and typed addresses."""

from typing import ClassVar

import msgspec

from ..protocol.addresses import Address
from ..protocol.terms import Terms
from .files import StoredFile


class StoredShare(msgspec.Struct):
    uuid: str
    terms: Terms = msgspec.field(default_factory=Terms)


class Attachment(msgspec.Struct):
    fingerprint: str
    uuid: str
    device: str  # its id and name when attached, to show while the lender is away
    name: str


class Choices(StoredFile):
    FILE: ClassVar[str] = "choices.json"
    IF_DELETED: ClassVar[str] = "and share and attach again; pairings are kept in another file"

    shares: list[StoredShare] = msgspec.field(default_factory=list)
    attachments: list[Attachment] = msgspec.field(default_factory=list)
    addresses: list[Address] = msgspec.field(default_factory=list)
    agreed_gaps: dict[str, list[str]] = msgspec.field(default_factory=dict)  # in each device's sandbox, by UUID
