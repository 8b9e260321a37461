"""Keeps a node running for the window, and stops one that the window started."""

import asyncio
import contextlib
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import psutil

from ..api.actions import Action, Quit
from ..control.client import Control
from ..errors import Error

T = TypeVar("T")

_RESTARTS, _RESTARTS_S = 3, 60.0  # more than that, and restarting does not help
_STOP_S = 3.0


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Run `work` in a daemon thread. A pool would hold up the exit for as long as a frozen node keeps it waiting."""
    outcome = Future[T]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="neargpu-control", daemon=True).start()
    return outcome


class Service:
    def __init__(self, control: Control) -> None:
        self.control = control
        self._starts: list[Future[subprocess.Popen[bytes] | None]] = []
        self._restarts: deque[float] = deque(maxlen=_RESTARTS)
        self._mourned = 0  # the pid of the latest crash

    @property
    def own(self) -> subprocess.Popen[bytes] | None:
        """The running node, if this window started it."""
        started = (start.result() for start in self._starts if start.done() and not start.exception())
        return next((process for process in started if process is not None and process.poll() is None), None)

    @property
    def alive(self) -> bool:
        return self._process() is not None

    async def ask(self, action: Action[T], *timeout: float) -> T:
        return await asyncio.wrap_future(in_thread(lambda: self.control(action, *timeout)))

    def begin(self) -> Future[subprocess.Popen[bytes] | None]:
        """Start a node unless one runs. This needs no event loop, so it can overlap the loading of Qt."""
        if not self._starts or self._starts[-1].done():
            self._starts.append(in_thread(lambda: self.control.start(tied=True)))
        return self._starts[-1]

    async def start(self) -> None:
        await asyncio.wrap_future(self.begin())

    def _process(self) -> psutil.Process | None:
        """Return the node's process while it lives. Its pid may have passed to another program, or another home."""
        node = self.control.last_node()
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(node.pid) if node.pid else None
            written = (self.control.home / node.FILE).stat().st_mtime
            if process and "serve" in process.cmdline() and process.create_time() < written + 2:
                return process
        return None

    def deserves_restart(self) -> bool:
        """Whether the node has just crashed, and not too often. One that was told to quit stays stopped."""
        if self.alive or (pid := self.control.last_node().pid) in (0, self._mourned):
            return False
        self._mourned = pid
        if len(self._restarts) == _RESTARTS and time.monotonic() - self._restarts[0] < _RESTARTS_S:
            return False
        self._restarts.append(time.monotonic())
        return True

    async def end(self) -> None:
        """End the node, whoever started it: by asking, or else by force."""
        if process := self._process():
            self._mourned, deadline = process.pid, time.monotonic() + _STOP_S
            with contextlib.suppress(Error):
                await self.ask(Quit(), _STOP_S)
            with contextlib.suppress(psutil.Error):
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    if time.monotonic() > deadline:
                        process.kill()
                    await asyncio.sleep(0.02)

    def close(self) -> None:
        """Block until a node that this window started has gone. One that is still starting ends by itself."""
        for start in self._starts:
            with contextlib.suppress(TimeoutError, Error):
                if process := start.result(_STOP_S):
                    try:
                        process.communicate(timeout=_STOP_S)  # closes its input, which is what ties it to us
                    except subprocess.TimeoutExpired:
                        process.kill()
