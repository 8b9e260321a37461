"""Runs a `neargpu` command for the window, in a process of its own so that its work never holds up a repaint."""

import asyncio
import codecs
import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from ..errors import SetupError
from ..system import start_apart, stop_group

T = TypeVar("T")

KEPT_LINES = 5000

_LONGEST_LINE = 2000  # characters; a longer one is broken
_BREATHER_S = 0.01  # between reads, so that a flood of output leaves the interpreter to the window
_POLL_S = 0.05
_STEPS_S = 0.1  # between looks for new steps
_GENTLY_S = 3.0
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[@-_])|[\0-\x08\x0b-\x1f\x7f-\x9f]")


def _visible(line: str) -> str:
    """Return what a terminal would leave of a line: a progress bar's last state, with no colours."""
    return _ESCAPES.sub("", line.rstrip("\r").rpartition("\r")[2])


class Job:
    def __init__(self, home: Path, arguments: list[str], folder: Path | None = None, whole_lines: bool = False) -> None:
        self._longest = sys.maxsize if whole_lines else _LONGEST_LINE
        self.code: int | None = None  # set once it has ended and its output has been read
        self.stopped = False
        self.last_words = ""  # the latest line that `steps` could not decode
        self._lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._partial = ""
        self._lock = threading.Lock()
        variables = {**os.environ, "NEARGPU_HOME": str(home), "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
        command = [sys.executable, "-P", "-m", "neargpu", *arguments]
        try:
            self._process = start_apart(command, variables, output=subprocess.PIPE, folder=folder)
        except OSError as error:
            raise SetupError(f"Cannot start {error.filename or 'the program'}: {error.strerror}.") from None
        self._reader = threading.Thread(target=self._read, name="neargpu-output", daemon=True)
        self._reader.start()
        self._ending = asyncio.ensure_future(self._wait())

    def _read(self) -> None:
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        if (output := self._process.stdout) is None:
            return
        with output:
            while chunk := os.read(output.fileno(), 65536):
                *lines, partial = (self._partial + decode(chunk)).split("\n")
                partial = partial[partial.rstrip("\r").rfind("\r") + 1 :]
                if len(partial) > self._longest:
                    lines, partial = [*lines, partial], ""
                with self._lock:
                    self._lines.extend(lines)
                    self._partial = partial
                time.sleep(_BREATHER_S)

    def take(self, characters: int = sys.maxsize) -> tuple[list[str], str | None]:
        """Return about that much of the new lines, and the unfinished one after them: None while lines are left."""
        taken = []
        with self._lock:
            while self._lines and characters > 0:
                line = _visible(self._lines.popleft())
                if len(line) > self._longest:
                    self._lines.appendleft(line[self._longest :])
                taken.append(line[: self._longest])
                characters -= len(taken[-1]) + 80  # a line costs something, however short
            return taken, None if self._lines else _visible(self._partial)

    async def steps(self, kind: type[T], abandoned: Callable[[], bool]) -> AsyncIterator[T]:
        """Yield each line of JSON that a `--progress` command prints, until it ends or is abandoned."""
        while not abandoned():
            over = self.code is not None
            for line in self.take()[0]:
                try:
                    yield msgspec.json.decode(line, type=kind)
                except msgspec.MsgspecError:
                    self.last_words = line.removeprefix("neargpu: ")
            if over:
                return
            await asyncio.sleep(_STEPS_S)

    async def _wait(self) -> None:
        """Set `code` when the job ends. If this is cancelled, the job is killed."""
        try:
            while self._process.poll() is None:  # noqa: ASYNC110 (asyncio cannot watch a Popen)
                await asyncio.sleep(_POLL_S)
            await asyncio.to_thread(self._reader.join, 0.5)  # a child that it left behind may hold the pipe open
        finally:
            if self.stopped or self._process.poll() is None:
                stop_group(self._process, gently=False)
            self.code = self._process.wait()

    async def aclose(self) -> None:
        """Kill it unless it has ended, and wait until it has gone."""
        self.kill()
        await asyncio.wait([self._ending])

    def kill(self) -> None:
        if self.code is None:
            stop_group(self._process, gently=False)

    async def stop(self) -> None:
        """Interrupt it, so that it can save its work. Kill it if it lingers, or is stopped a second time."""
        if self.code is not None:
            return
        stop_group(self._process, gently=not self.stopped)
        self.stopped = True
        await asyncio.wait([self._ending], timeout=_GENTLY_S)
        self.kill()
        await asyncio.wait([self._ending])
