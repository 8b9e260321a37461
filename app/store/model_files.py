"""The models that borrowers have uploaded: a folder each, within their pairing's. Only the node writes here."""

import contextlib
import errno
import hashlib
import os
import shutil
import time
from collections.abc import Collection, Container
from pathlib import Path

from ..protocol.limits import CACHED_DAYS, DISK_RESERVE_BYTES
from ..protocol.models import Load, ModelFile
from .files import writing

_FOLDER = "models"
_PART = ".part"


def paths_of(home: Path, pairing: str, load: Load) -> list[Path]:
    """Return where a model's files belong. llama.cpp finds the later parts by these names."""
    folder, count = home / _FOLDER / pairing / load.key, len(load.files)
    return [folder / f"model-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def arrived(path: Path, file: ModelFile) -> int:
    """Return how much of a file is here. One that was never checked lacks its last byte, so that it will be."""
    for candidate, whole in ((path, True), (path.with_suffix(_PART), False)):
        with contextlib.suppress(OSError):
            size = candidate.stat().st_size
            if not whole or size == file.size:
                return min(size, file.size - (not whole))
    return 0


class Arriving:
    """A file that is being uploaded. It gets its name only once its hash is right."""

    def __init__(self, path: Path, offset: int) -> None:
        self._path, self._part = path, path.with_suffix(_PART)
        with writing(path.parent), writing(path), self._part.open("a+b") as file:
            file.truncate(offset)
            file.seek(0)
            self._hash = hashlib.file_digest(file, "sha256")

    def add(self, data: bytes) -> None:
        self._hash.update(data)
        with writing(self._path), self._part.open("r+b") as file:  # which fails if the owner has cleared it
            if shutil.disk_usage(self._part.parent).free < DISK_RESERVE_BYTES:  # other uploads may have taken the room
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            file.seek(0, os.SEEK_END)
            file.write(data)

    def finish(self, sha256: str) -> bool:
        with writing(self._path):
            if self._hash.hexdigest() != sha256:
                self._part.unlink()
                return False
            with self._part.open("r+b") as file:
                os.fsync(file.fileno())
            self._part.replace(self._path)
        return True


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path.parent)


def trim_models(home: Path, pairing: str, limit: int | None, keep: Container[str] = ()) -> tuple[list[int], int]:
    """With a `limit`, drop what is stale and then the least recently used, until the others than `keep` are within it.

    Return the sizes that there were, and the bytes that are left.
    """
    found = []
    for folder in (home / _FOLDER / pairing).glob("*"):
        with contextlib.suppress(OSError):
            found.append((folder.stat().st_mtime, sum(file.stat().st_size for file in folder.iterdir()), folder))
    kept = sum(size for _, size, folder in found if folder.name in keep)
    others = sum(size for _, size, _ in found) - kept
    for used, size, folder in sorted(found):
        stale = time.time() - used > CACHED_DAYS * 86400
        if limit is not None and folder.name not in keep and (others > limit or stale or not size):
            shutil.rmtree(folder, ignore_errors=True)
            others -= size
    return [size for _, size, _ in found], kept + others


def keep_models_of(home: Path, pairings: Collection[str]) -> None:
    for folder in (home / _FOLDER).glob("*"):
        if folder.name not in pairings:
            shutil.rmtree(folder, ignore_errors=True)
