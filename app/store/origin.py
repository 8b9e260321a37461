"""Tells a home that has been copied from the one that its identity was made in."""

from pathlib import Path
from typing import ClassVar

from .files import StoredFile
from .identity import FILE as IDENTITY


class Origin(StoredFile):
    """Records the identity file's inode, which a move on its disk keeps and a copy does not."""

    FILE: ClassVar[str] = "origin.json"
    IF_DELETED: ClassVar[str] = "and this home then counts as the original"

    identity: str = ""  # the fingerprint that the rest is about
    inode: str = ""
    original_seen: bool = False  # running, by this copy

    @classmethod
    def here(cls, home: Path, fingerprint: str) -> "Origin":
        return cls(identity=fingerprint, inode=str((home / IDENTITY).stat().st_ino))
