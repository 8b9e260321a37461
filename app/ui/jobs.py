"""Runs a `neargpu` command for the window, in a process of its own so that its work never holds up a repaint."""

import asyncio
import contextlib
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from ..errors import SetupError
from ..system import start_apart, stop_group
from .output import Output

T = TypeVar("T")

_BREATHER_S = 0.01  # between reads, so that a flood of output leaves the interpreter to the window
_POLL_S = 0.05
_STEPS_S = 0.1  # between looks for new steps
_GENTLY_S = 3.0


class Job:
    """One with a `log` is a user's program, which also has input. Any other prints steps, a line for each."""

    def __init__(
        self,
        home: Path,
        arguments: list[str],
        folder: Path | None = None,
        variables: Mapping[str, str] | None = None,
        log: Callable[[bytes], None] | None = None,
        module: str = "neargpu",
    ) -> None:
        self.output = Output(whole_lines=log is None)
        self.code: int | None = None  # set once it has ended and its output has been read
        self.stopped = False
        self.takes_input = log is not None
        self.last_words = ""  # the latest line that `steps` could not decode
        self._log = log or (lambda chunk: None)
        self._typed = queue.SimpleQueue[bytes]()
        own = {"NEARGPU_HOME": str(home), "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", **(variables or {})}
        command = [sys.executable, "-P", "-m", module, *arguments]
        stdin = subprocess.PIPE if log else subprocess.DEVNULL
        try:
            self._process = start_apart(command, os.environ | own, stdin, subprocess.PIPE, folder)
        except OSError as error:
            raise SetupError(f"Cannot start {error.filename or 'the program'}: {error.strerror}.") from None
        self._reader = threading.Thread(target=self._read, name="neargpu-output", daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, name="neargpu-input", daemon=True).start()
        self.ending = asyncio.ensure_future(self._wait())

    def _read(self) -> None:
        if (output := self._process.stdout) is not None:
            with output:
                while chunk := os.read(output.fileno(), 65536):
                    self.output.add(chunk)
                    self._log(chunk)
                    time.sleep(_BREATHER_S)

    def _write(self) -> None:
        """A program that does not read must not hold the window up."""
        if (stdin := self._process.stdin) is not None:
            with contextlib.suppress(OSError), stdin:
                while line := self._typed.get():
                    stdin.write(line)
                    stdin.flush()

    def send_line(self, text: str) -> None:
        """Show it as a terminal would. The log leaves it out, since it may be a password."""
        self.output.add(line := f"{text}\n".encode(errors="replace"))
        self._log(b"\n")
        self._typed.put(line)

    def end_input(self) -> None:
        self.takes_input = False
        self._typed.put(b"")

    async def steps(self, kind: type[T], abandoned: Callable[[], bool]) -> AsyncIterator[T]:
        """Yield each line of JSON that a `--progress` command prints, until it ends or is abandoned."""
        position = 0
        while not abandoned():
            over = self.code is not None
            lines, _, position = self.output.read(position)
            for line in lines:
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
            self.end_input()

    async def aclose(self) -> None:
        """Kill it unless it has ended, and wait until it has gone."""
        self.kill()
        await asyncio.wait([self.ending])

    def kill(self) -> None:
        if self.code is None:
            stop_group(self._process, gently=False)

    async def stop(self) -> None:
        """Interrupt it, so that it can save its work. Kill it if it lingers, or is stopped a second time."""
        if self.code is not None:
            return
        gently, self.stopped = not self.stopped, True
        await asyncio.to_thread(stop_group, self._process, gently)  # which on Windows runs a program
        await asyncio.wait([self.ending], timeout=_GENTLY_S)
        self.kill()
        await asyncio.wait([self.ending])
