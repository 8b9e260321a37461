"""Each pairing's scratch folder, where its workers keep compiled kernels and uploads. Nothing in it is trusted."""

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Collection
from pathlib import Path

from ..protocol.limits import CACHED_DAYS, MAX_CACHED, MAX_SCRATCH_BYTES, MAX_SCRATCH_FILES
from ..protocol.worker_ipc import UPLOADS
from ..system import make_private_folder
from .files import writing

_FOLDER = "scratch"


def make_scratch(home: Path, name: str) -> Path:
    folder = home / _FOLDER / name
    with writing(folder):
        make_private_folder(folder)
    return folder


def _uploads(home: Path, name: str) -> list[tuple[float, int, str]]:
    """List the upload cache's files with their times and sizes, the least recently used first."""
    found: list[tuple[float, int, str]] = []
    folder = Path(os.path.realpath(home / _FOLDER / name)) / UPLOADS
    if Path(os.path.realpath(folder)) != folder:  # a link, to files that are not ours to delete
        return found
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in itertools.islice(entries, 2 * MAX_CACHED):
            with contextlib.suppress(OSError):
                if entry.is_file(follow_symlinks=False):
                    found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    return sorted(found)


def trim_uploads(home: Path, name: str, limit: int | None) -> tuple[int, int]:
    """With a `limit`, cut the upload cache down to it and drop what is stale. Return its earlier bytes and files."""
    files = _uploads(home, name)
    total = left = sum(size for _, size, _ in files)
    for at, (used, size, path) in enumerate(files):
        stale = time.time() - used > CACHED_DAYS * 86400
        if limit is None or (limit and left <= limit and len(files) - at <= MAX_CACHED and not stale):
            break
        with contextlib.suppress(OSError):
            Path(path).unlink()
            left -= size
    return total, len(files)


def overflows(home: Path, name: str, share: float = 1.0) -> bool:
    """Whether it holds more than that share of its limits, besides the files that `trim_uploads` sees to."""
    pending, size, count = [str(home / _FOLDER / name)], 0, 0
    uploads = str(home / _FOLDER / name / UPLOADS)
    while pending:
        try:
            with os.scandir(folder := pending.pop()) as entries:
                for at, entry in enumerate(entries):
                    if folder == uploads and at < 2 * MAX_CACHED and entry.is_file(follow_symlinks=False):
                        continue
                    with contextlib.suppress(FileNotFoundError):
                        size, count = size + entry.stat(follow_symlinks=False).st_size, count + 1
                    if size > share * MAX_SCRATCH_BYTES or count > share * MAX_SCRATCH_FILES:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except FileNotFoundError:
            continue
        except OSError:  # such as a path too long to follow
            return True
    return False


def remove_scratch(home: Path, name: str) -> None:
    with contextlib.suppress(RecursionError):
        shutil.rmtree(home / _FOLDER / name, ignore_errors=True)


def keep_only(home: Path, names: Collection[str]) -> None:
    for folder in (home / _FOLDER).glob("*"):
        if folder.name not in names:
            remove_scratch(home, folder.name)
