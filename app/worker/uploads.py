"""The upload cache: a pairing's weights, kept on disk by their content so that they cross the link once.

Several workers may share the folder, and any may be killed at any moment. A disk that fails only makes it a miss.
"""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from ..protocol.limits import CHUNK_BYTES, DISK_RESERVE_BYTES, MAX_CACHED
from ..protocol.uploads import HINT_BYTES

_PART = ".part"
_HINT = re.compile("[0-9a-f]{2}" * HINT_BYTES)  # with which an entry's name starts
_ABANDONED_S = 600
_LOOK_AGAIN_S = 1.0  # at what other workers have put there


class _Entry(NamedTuple):
    used: float
    size: int
    name: str


class Keeping:
    """An entry that is being written. It gets its name only when it is whole."""

    def __init__(self, folder: Path, hint: bytes) -> None:
        self._folder, self._hint = folder, hint
        self._path = folder / f"{secrets.token_hex(8)}{_PART}"
        self._hash = hashlib.sha256()
        self._file: IO[bytes] | None = self._path.open("xb")

    def add(self, data: bytes | memoryview) -> None:
        if self._file is not None:
            self._hash.update(data)
            try:
                self._file.write(data)
            except OSError:
                self.abandon()

    def finish(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
                self._path.replace(self._folder / (self._hint + self._hash.digest()).hex())
            self.abandon()

    def abandon(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            for step in (file.close, self._path.unlink):
                with contextlib.suppress(OSError):
                    step()


class UploadCache:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._opened = time.time() - 0.1  # a file's time comes from a coarser clock
        self._entries: list[_Entry] = []  # the least recently used first
        self._size = 0
        self._looked = 0.0

    def hints(self) -> bytes | None:
        if not self._limit:
            return None
        self._look()
        found = (_HINT.match(entry.name) for entry in self._entries[-MAX_CACHED:] if _PART not in entry.name)
        return b"".join({bytes.fromhex(hint[0]) for hint in found if hint})

    def recall(self, name: bytes, size: int, write: Callable[[int, memoryview], None]) -> bool:
        """Pass an entry's bytes to `write`, and return whether they were whole and right."""
        path, digest, offset = self._folder / name.hex(), hashlib.sha256(), 0
        buffer = memoryview(bytearray(4 * CHUNK_BYTES))
        with contextlib.suppress(OSError):
            with path.open("r+b", buffering=0) as file:
                while offset < size and (count := file.readinto(buffer[: size - offset])):
                    digest.update(buffer[:count])
                    write(offset, buffer[:count])
                    offset += count
                if offset == size and digest.digest() == name[HINT_BYTES:]:
                    file.truncate(size)  # marks it as used, which the sandbox allows in no other way
                    if sys.platform != "linux":  # where a size that stays the same may change no time
                        os.utime(path)
                    self._looked = 0.0
                    return True
            path.unlink()
        return False

    def keep(self, hint: bytes, size: int) -> Keeping | None:
        """Make room by dropping what was used longest ago, but nothing used since this lease began.

        So a model that is larger than the cache keeps its first part there, and does not chase its own tail.
        """
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)  # within the pairing's, which is private
            if time.monotonic() - self._looked > _LOOK_AGAIN_S:
                self._look()
            room = min(self._limit - self._size, shutil.disk_usage(self._folder).free - DISK_RESERVE_BYTES)
            dropped = 0
            while room < size or len(self._entries) - dropped >= MAX_CACHED:
                if dropped == len(self._entries) or self._entries[dropped].used >= self._opened:
                    return None
                room += self._entries[dropped].size
                dropped += 1
            for entry in self._entries[:dropped]:
                (self._folder / entry.name).unlink(missing_ok=True)
                self._size -= entry.size
            self._entries[:dropped] = []
            self._entries.append(_Entry(time.time(), size, _PART))
            self._size += size
            return Keeping(self._folder, hint)
        return None

    def _look(self) -> None:
        entries = []
        with contextlib.suppress(OSError), os.scandir(self._folder) as listing:
            for file in listing:
                with contextlib.suppress(OSError):
                    facts = file.stat()
                    if _PART in file.name and time.time() - facts.st_mtime > _ABANDONED_S:
                        Path(file.path).unlink()
                    else:
                        entries.append(_Entry(facts.st_mtime, facts.st_size, file.name))
        self._entries, self._size, self._looked = sorted(entries), sum(each.size for each in entries), time.monotonic()
