"""Files that the user names for something to be written to. What was there is never lost by accident."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import BadInput
from ..system import expanded, retry_on_windows

_LOOKED_AT = 4096  # bytes


def checked_output(path: Path, kind: str, *marks: str) -> Path:
    """Return where to write a `kind` of file. One that is there must be of that kind: its start has all the `marks`."""
    path = expanded(path).absolute()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BadInput(f"Cannot write {kind} to {path}. Choose a folder that exists, and is yours.")
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(_LOOKED_AT)
        if start.strip() and not all(mark.encode() in start for mark in marks):
            raise BadInput(f"{path} is there already, and is not {kind}. It was left alone. Give another name.")
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft of the same name, which takes the file's place only if all goes well."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir() or (target.exists() and not (target.is_file() and os.access(target, os.W_OK))):
        yield path  # a device or a pipe has nothing to lose, and otherwise the writer says what is wrong
        return
    beside = os.access(target.parent, os.W_OK)
    with tempfile.TemporaryDirectory(prefix=".neargpu-", dir=target.parent if beside else None) as folder:
        yield (draft := Path(folder, path.name))
        if target.exists() and (not beside or target.stat().st_nlink > 1):  # it must stay the same file
            shutil.copyfile(draft, target)
            return
        if target.exists():
            shutil.copymode(target, draft)
        retry_on_windows(lambda: draft.replace(target))
