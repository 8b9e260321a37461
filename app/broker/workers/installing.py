"""Installs a GPU's missing engines, with progress.

They go into a new environment in the home, layered over the worker's present one. So nobody's own environment
changes, pip still sees what is there already, and a failure leaves everything as it was. One engine that cannot be
installed does not hold back another.
"""

import asyncio
import json
import os
import re
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from ...api.records import Installation
from ...errors import Busy, Error, SetupError
from ...protocol.devices import Device
from ...store.files import writing
from ...system import APART, python_in, stop_group
from ...text import plain_text

_SITES = (
    "import json, site, sysconfig; print(json.dumps([sysconfig.get_path('purelib'), "
    "[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()]))"
)
_PIP = ("install", "--progress-bar=raw", "--only-binary=:all:", "--no-input", "--disable-pip-version-check")
_DOWNLOADING = re.compile(r"\s*Downloading (?:\S*/)?([^\s/-]+)-\S+\.whl( \(.*\))?")
_PROGRESS = re.compile(r"Progress (\d+) of ([1-9]\d*)")
_LONGEST_LINE = 2**24

Packages = dict[str, list[str]]  # pip's arguments for each engine, in order


class _Failed(SetupError):
    """A command ran, and failed."""


class Installer:
    """`adopt` is given the new interpreter, and raises if it is no better than the old."""

    def __init__(self, home: Path, adopt: Callable[[str, Device], Awaitable[None]]) -> None:
        self.latest: Installation | None = None
        self._folder = home / "engines"
        self._adopt = adopt
        self._task: asyncio.Task[None] | None = None

    def start(self, device: Device, packages: Packages, python: str) -> Installation:
        if self.latest is not None and self.latest.state == "running":
            if self.latest.device != device.id:
                raise Busy(f"The engines for {self.latest.device} are being installed. Wait for that to end.")
            return self.latest
        self.latest = Installation(device.id, "running", "Preparing")
        self._task = asyncio.create_task(self._run(self.latest, device, packages, python))
        return self.latest

    def made(self, python: str) -> bool:
        return Path(python).is_relative_to(self._folder)

    async def cancel(self) -> None:
        if self._task is not None and self.latest is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
            if self.latest.state == "running":
                self.latest.state, self.latest.step = "cancelled", "Cancelled. Nothing was changed."

    async def _run(self, progress: Installation, device: Device, packages: Packages, base: str) -> None:
        folder, failures = None, list[_Failed]()
        try:
            with writing(self._folder / "new"):
                folder = Path(tempfile.mkdtemp(dir=self._folder, prefix=""))
            python = await _layer(base, folder)
            for engine, arguments in packages.items():
                try:
                    await _install(python, arguments, device.libraries([engine])[0], folder, progress)
                except _Failed as failure:  # such as CuPy, on a Python for which it has no build yet
                    failures.append(failure)
            if len(failures) == len(packages):
                raise failures[0]
            progress.step, progress.share = "Trying it on the GPU", None
            await self._adopt(python, device)
            outcome = f"{failures[0]} The rest is installed." if failures else "Installed."
            progress.state, progress.step, folder = "done", outcome, None
        except Error as error:
            cause = failures[0] if failures else error
            advice = " Nothing was changed. Check the internet connection and the free disk space, and try again."
            progress.state, progress.step, progress.share = (
                "failed",
                f"{cause}{advice * isinstance(cause, _Failed)}",
                None,
            )
        finally:
            if folder is not None:
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


async def _layer(base: str, folder: Path) -> str:
    """Make an environment that sees the packages of `base`, behind its own."""
    said: list[str] = []
    await _call([base, "-P", "-m", "venv", "--without-pip", str(folder)], "Making an environment")
    python = str(python_in(folder))
    for interpreter in (base, python):
        await _call([interpreter, "-P", "-c", _SITES], "Making an environment", said.append)
    (_, inherited), (own, _) = (json.loads(line) for line in said if line.startswith('["'))
    link = Path(own) / "neargpu-base.pth"
    with writing(link):
        link.write_text("".join(f"import site; site.addsitedir({site!a})\n" for site in inherited), "ascii")
    return python


async def _install(python: str, arguments: list[str], library: str, folder: Path, progress: Installation) -> None:
    def follow(line: str) -> None:
        if (download := _DOWNLOADING.match(line)) and ".metadata" not in line:
            progress.step, progress.share = plain_text(f"Downloading {download[1]}{download[2] or ''}"), 0.0
        elif (counts := _PROGRESS.match(line)) and progress.share is not None:
            progress.share = min(1.0, int(counts[1]) / int(counts[2]))
        elif line.startswith("Installing collected"):
            progress.step, progress.share = f"Unpacking {library}", None

    progress.step, progress.share = f"Looking for {library}", None
    command = [sys.executable, "-P", "-m", "pip", "--python", python, *_PIP, *arguments]
    # The system's temporary folder may be in memory, and too small for gigabytes of wheels.
    await _call(command, f"Installing {library}", follow, TMPDIR=str(folder))


async def _call(command: list[str], what: str, follow: Callable[[str], None] | None = None, **variables: str) -> None:
    last: deque[str] = deque(maxlen=20)
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
    try:
        process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, limit=_LONGEST_LINE, **APART
        )
    except OSError as error:
        raise SetupError(f"{what} failed: {command[0]} does not start ({error.strerror}).") from None
    try:
        while process.stdout and (line := await process.stdout.readline()):
            last.append(text := line.decode(errors="replace").rstrip())
            if follow is not None:
                follow(text)
    except BaseException:
        stop_group(process, gently=False)
        raise
    finally:
        code = await process.wait()
    if code:
        cause = next((line for line in reversed(last) if line.startswith("ERROR")), last[-1] if last else "")
        raise _Failed(f"{what} failed: {plain_text(cause.removeprefix('ERROR:'), 300).rstrip('.')}.")
