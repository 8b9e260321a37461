"""A lender and a borrower on this one machine, in homes that are thrown away. Nothing of them reaches the network."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ..api.actions import Attach, GetPairing, Invite, StartPairing
from ..api.records import Attached
from ..store.files import home
from ..store.settings import Settings
from .client import Control

_LOOPBACK = "127.0.0.1"
_POLL_S = 0.05


@contextlib.contextmanager
def two_nodes(purpose: str) -> Iterator[tuple[Control, Control]]:
    """Run a lender and a borrower on loopback. The lender has the engines that this user's own node has."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="neargpu-", ignore_cleanup_errors=True)))
        lender, borrower = Control(folder / f"{purpose}-lender"), Control(folder / f"{purpose}-borrower")
        Settings(worker_python=Settings.load(home()).worker_python).save(lender.home)
        if (libraries := home() / "libraries").is_dir():  # what that Python lacks, and could only fetch again
            shutil.copytree(libraries, lender.home / "libraries")
        for node in (lender, borrower):
            if process := node.start("--name", node.home.name, "--port", "0", tied=True, NEARGPU_INTERFACE=_LOOPBACK):
                stack.callback(process.wait)
                stack.callback(process.terminate)
                stack.callback(node.stop)
        yield lender, borrower


def attach(borrower: Control, lender: Control) -> Attached:
    """Pair them, and attach the one device that the lender shares."""
    exchange = borrower(StartPairing(lender(Invite())))
    while not exchange.over:
        time.sleep(_POLL_S)
        exchange = borrower(GetPairing(exchange.id))
    if exchange.failure is not None:
        raise exchange.failure.error()
    return borrower(Attach(exchange.peer_id or exchange.peer))
