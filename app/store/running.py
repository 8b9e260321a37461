"""How a running node is found, and how a second one is kept from starting."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from ..protocol.errors import SetupError
from ..system import patiently, try_lock
from .files import StoredFile, writing

LOG_FILE = "node.log"


class RunningNode(StoredFile):
    FILE: ClassVar[str] = "node.json"
    IF_DELETED: ClassVar[str] = "and try again"

    port: int = 0  # of the control API, on loopback; 0 when no node runs
    token: str = ""
    pid: int = 0


@contextlib.contextmanager
def sole_node(folder: Path) -> Iterator[None]:
    path = folder / "node.lock"
    with writing(path):
        lock = path.open("ab")
    with lock:
        if not try_lock(lock):
            raise SetupError("A node is already running for this user. Use it as it is, or stop it: `neargpu quit`.")
        try:
            yield
        finally:
            patiently(lambda: (folder / RunningNode.FILE).unlink(missing_ok=True))
