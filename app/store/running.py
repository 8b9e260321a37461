"""How a running node is found, and how a second one is kept from starting."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar, TextIO

from ..errors import AlreadyRunning
from ..protocol.limits import MAX_LOG_BYTES
from ..system import retry_on_windows, try_lock
from .files import StoredFile, writing

LOG_FILE = "node.log"


class BoundedLog(logging.StreamHandler[TextIO]):
    """Starts a background node's log afresh when it is full, since peers cause some of its lines."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            if self.stream.tell() > MAX_LOG_BYTES:
                self.stream.seek(0)
                self.stream.truncate()
        super().emit(record)


class RunningNode(StoredFile):
    FILE: ClassVar[str] = "node.json"
    IF_DELETED: ClassVar[str] = "and try again"

    port: int = 0  # of the control API, on loopback; 0 when no node runs
    token: str = ""
    pid: int = 0


@contextlib.contextmanager
def sole_node(folder: Path) -> Iterator[Callable[[], bool]]:
    """Yield a test of whether the folder is still this node's: it may be deleted, moved or replaced meanwhile."""
    path = folder / "node.lock"
    with writing(path):
        lock = path.open("ab")

    def is_ours() -> bool:
        try:
            return os.path.samestat(path.stat(), os.fstat(lock.fileno()))
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # a disk that does not answer just now
            return True

    with lock:
        if not try_lock(lock):
            raise AlreadyRunning(
                "A node is already running for this user. Use it as it is, or stop it: `neargpu quit`."
            )
        try:
            yield is_ours
        finally:
            if is_ours():
                retry_on_windows(lambda: (folder / RunningNode.FILE).unlink(missing_ok=True))
