"""This machine's groups, and the members that it has unpaired from all the same."""

from typing import ClassVar

import msgspec

from ..errors import ProtocolError
from ..protocol.groups import decode_roster
from ..protocol.membership import Group
from .files import StoredFile


class StoredGroups(StoredFile):
    FILE: ClassVar[str] = "groups.json"
    IF_DELETED: ClassVar[str] = "and join again; on an admin, create the group again"

    groups: list[Group] = msgspec.field(default_factory=list)
    kept_out: list[str] = msgspec.field(default_factory=list)  # by fingerprint: those that may not borrow here
    avoided: list[str] = msgspec.field(default_factory=list)  # and those that this machine does not borrow from

    def __post_init__(self) -> None:
        try:
            for group in self.groups:
                decode_roster(group.signed.roster)
        except ProtocolError:
            raise ValueError("a group's list cannot be read") from None
