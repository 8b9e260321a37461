"""Each pairing's scratch folder, where its workers keep compiled kernels. Nothing in it is trusted."""

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from ..protocol.limits import MAX_SCRATCH_BYTES, MAX_SCRATCH_FILES
from .files import writing

_FOLDER = "scratch"


def make_scratch(home: Path, name: str) -> Path:
    folder = home / _FOLDER / name
    with writing(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def overflows(home: Path, name: str, share: float = 1.0) -> bool:
    """Whether it holds more than that share of its limits."""
    pending, size, count = [str(home / _FOLDER / name)], 0, 0
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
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
