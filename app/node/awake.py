"""Keeps this machine from going to sleep by itself while it lends or borrows. Its screen may still turn off."""

import asyncio
import logging
import threading
from collections.abc import Callable

from wakepy import keep

_LOOK_S = 1.0
QUIET_S = 60.0  # without work, until it may sleep again

log = logging.getLogger(__name__)


def _hold(done: threading.Event, said: threading.Event) -> None:
    """wakepy blocks, and must leave its mode on the thread that entered it."""
    with keep.running(on_fail="pass") as mode:
        if not (mode.active or said.is_set()):
            said.set()
            log.info("This system offers no way to keep it awake. If it sleeps by itself, work on it is lost.")
        done.wait()


async def keep_awake(has_work: Callable[[], bool]) -> None:
    done, said = threading.Event(), threading.Event()
    done.set()
    try:
        while True:
            if not has_work():
                done.set()
            elif done.is_set():
                done = threading.Event()
                threading.Thread(target=_hold, args=(done, said), name="neargpu-awake", daemon=True).start()
            await asyncio.sleep(_LOOK_S)
    finally:
        done.set()
