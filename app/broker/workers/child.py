"""A process that the node starts for a borrower: keeping its last words, ending it, and saying how it ended."""

import asyncio
import contextlib
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import psutil

from ...system import hold_child, signal_name, start_apart
from ...system.priority import lower_priority
from ...text import plain_text

_POLL_S = 0.02
_OUTPUT_BYTES = 4096  # read in each _POLL_S, and kept
_PIPE_BYTES = 2**20  # read at once after its death, since the explanation waits for the last line


class Child:
    living: ClassVar[set["Child"]] = set()  # sandbox probes too, and those that are still dying

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], stdin: int, folder: Path) -> None:
        self._output = b""
        self._child = start_apart(command, variables, stdin, subprocess.PIPE, folder)
        try:
            self._let_go = hold_child(self._child.pid)
        except BaseException:
            self._child.kill()
            raise
        self.process = psutil.Process(self._child.pid)  # the one that computes
        lower_priority(self.process)  # before it has threads, or on Windows a child, which inherit it
        self.living.add(self)
        self._reading = threading.Thread(target=self._read_output, name="neargpu-worker-output", daemon=True)
        self._reading.start()

    def _read_output(self) -> None:
        """Keep the end of what it prints, which explains a crash. It never reaches the owner's terminal or log."""
        if (output := self._child.stdout) is not None:
            with output:
                while data := output.read1(_OUTPUT_BYTES if self._child.returncode is None else _PIPE_BYTES):  # type: ignore[attr-defined]
                    self._output = (self._output + data)[-_OUTPUT_BYTES:]
                    time.sleep(_POLL_S)

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def set_paused(self, paused: bool) -> None:
        with contextlib.suppress(psutil.Error):
            (self.process.suspend if paused else self.process.resume)()

    async def exit_code(self) -> int:
        while (code := self._child.poll()) is None:  # noqa: ASYNC110 (asyncio cannot watch a Popen)
            await asyncio.sleep(_POLL_S)
        return code

    async def last_lines(self) -> list[str]:
        """Wait for its end, and return the last that it printed."""
        await self.exit_code()
        await asyncio.to_thread(self._reading.join, 0.5)
        return [plain_text(line, 400) for line in self._output.decode(errors="replace").strip().split("\n")]

    def _explanation(self, lines: list[str]) -> str:
        return lines[-1]

    async def cause_of_death(self) -> str:
        """Say how it ended, to follow "The worker"."""
        try:
            async with asyncio.timeout(1.0):
                code = await self.exit_code()
        except TimeoutError:
            return "stopped answering"
        name, words = signal_name(code), self._explanation(await self.last_lines())
        how = "killed, as the system does when memory runs out" if name == "SIGKILL" else name or f"exit code {code}"
        return f"stopped ({how}{': ' * bool(words)}{words})"

    def kill(self) -> None:
        """End the process, even in mid-call."""
        self._child.kill()
        self._let_go()
        self._let_go = lambda: None

    async def gone(self) -> None:
        """Wait until it has been killed, and its memory is free."""
        await self.exit_code()
        self.living.discard(self)
        if self._child.stdin is not None:
            with contextlib.suppress(OSError):
                self._child.stdin.close()
