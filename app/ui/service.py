"""Keeps a node running for the window, and stops one that the window started."""

import asyncio
import contextlib
import subprocess
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import psutil

from ..client.control import Control

_RESTARTS, _RESTARTS_S = 3, 60.0  # more than that, and restarting does not help
_STOP_S = 5.0


class Service:
    def __init__(self, control: Control) -> None:
        self.control = control
        self._starts: list[Future[subprocess.Popen[bytes] | None]] = []
        self._process: psutil.Process | None = None  # the node that last answered
        self._restarts: deque[float] = deque(maxlen=_RESTARTS)

    @property
    def own(self) -> subprocess.Popen[bytes] | None:
        """The running node, if this window started it."""
        started = (start.result() for start in self._starts if start.done() and not start.exception())
        return next((process for process in started if process is not None and process.poll() is None), None)

    def begin(self) -> Future[subprocess.Popen[bytes] | None]:
        """Start a node unless one runs. This needs no event loop, so it can overlap the loading of Qt."""
        if not self._starts or self._starts[-1].done():
            thread = ThreadPoolExecutor(1)
            self._starts.append(thread.submit(self.control.start, tied=True))
            thread.shutdown(wait=False)
        return self._starts[-1]

    async def start(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self.begin()))

    def note_answer(self, pid: int) -> None:
        if self._process is None or self._process.pid != pid:
            with contextlib.suppress(psutil.Error):
                self._process = psutil.Process(pid)

    def _alive(self) -> bool:
        with contextlib.suppress(psutil.Error):
            process = self._process
            return process is not None and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    def deserves_restart(self) -> bool:
        """Whether the node has crashed, and not too often. One that was told to quit stays stopped."""
        if self._process is None or self._alive() or not self.control.crashed():
            return False
        self._process = None
        if len(self._restarts) == _RESTARTS and time.monotonic() - self._restarts[0] < _RESTARTS_S:
            return False
        self._restarts.append(time.monotonic())
        return True

    async def restart(self) -> None:
        """Start a node, first ending one that no longer answers."""
        if self._process is not None and self._alive():
            with contextlib.suppress(psutil.Error):
                self._process.kill()
            while self._alive():  # noqa: ASYNC110 (it need not be our child)
                await asyncio.sleep(0.02)
        self._process = None
        await self.start()

    def close(self) -> None:
        """Block until a node that this window started has gone, even if it is still starting."""
        for start in self._starts:
            if not start.exception() and (process := start.result()):
                try:
                    process.communicate(timeout=_STOP_S)  # closes its input, which is what ties it to us
                except subprocess.TimeoutExpired:
                    process.kill()
