"""What the window remembers between runs, and how a second launch finds the first."""

import contextlib
import time
from pathlib import Path
from typing import IO, ClassVar, Literal

import msgspec

from ..errors import SetupError, StoreError
from ..protocol.terms import Terms
from ..system import try_lock, yield_the_foreground
from .files import StoredFile, writing

_KNOCK = "window.knock"
_ANSWER_S = 10.0


class Remembered(StoredFile):
    FILE: ClassVar[str] = "window.json"
    IF_DELETED: ClassVar[str] = "to start with a fresh layout"

    theme: Literal["system", "light", "dark"] = "system"
    layout: dict[str, bytes] = msgspec.field(default_factory=dict)  # Qt's own records, by widget
    terms: dict[str, Terms] = msgspec.field(default_factory=dict)  # by UUID, for the next click on Share
    page: str = ""
    script: str = ""
    arguments: str = ""
    python: str = ""
    deterministic: bool = False


def claim_window(folder: Path) -> IO[bytes] | None:
    """Return the lock that makes this the one window. If another has it, have that one raised, and return None."""
    path, knock = folder / "window.lock", folder / _KNOCK
    with writing(path):
        lock = path.open("ab")
        if not try_lock(lock):
            yield_the_foreground()
            knock.touch()
            deadline = time.monotonic() + _ANSWER_S
            while not try_lock(lock):  # it may be closing
                if not knock.exists() or time.monotonic() > deadline:
                    lock.close()
                    if knock.exists():
                        raise SetupError("NearGPU's window is open, but does not answer. End its process, and retry.")
                    return None
                time.sleep(0.02)
    return lock


def window_is_open(folder: Path) -> bool:
    with contextlib.suppress(OSError), (folder / "window.lock").open("r+b") as lock:
        return not try_lock(lock)
    return False


def answer_knock(folder: Path) -> bool:
    """Return whether a second launch has asked for the window."""
    with contextlib.suppress(OSError):
        (folder / _KNOCK).unlink()
        return True
    return False


class Memory:
    """Keeps `remembered` in its file. One that cannot be read is reported, and left as it is."""

    def __init__(self, folder: Path) -> None:
        self.problem: str | None = None
        self._folder = folder
        try:
            self.remembered = Remembered.load(folder)
        except StoreError as error:
            self.remembered, self.problem = Remembered(), str(error)

    def save(self) -> None:
        if self.problem is None:
            self.remembered.save(self._folder)
