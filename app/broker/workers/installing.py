"""Installs a GPU's missing engines, with progress.

Python's go into a new environment in the home, layered over the worker's present one. So nobody's own environment
changes, pip still sees what is there already, and a failure leaves everything as it was. llama.cpp gets a folder of its
own. One engine that cannot be installed does not hold back another.
"""

import asyncio
import json
import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from ...api.records import Installation
from ...errors import Busy, Error, SetupError
from ...protocol.devices import LLAMA, Device
from ...sizes import format_size
from ...store.files import new_folder, writing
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

Packages = dict[str, list[str]]  # pip's arguments, or conda's specs, for each engine in order


class _Failed(SetupError):
    """A command ran, and failed."""


class Installer:
    """`adopt` is given a setting and its new value, and raises if that is no better than the old."""

    def __init__(self, home: Path, adopt: Callable[[str, str, Device], Awaitable[None]]) -> None:
        self.latest: Installation | None = None
        self._folder = home / "engines"
        self._adopt, self._adopted = adopt, False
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
                self.latest.state, self.latest.step = "cancelled", f"Cancelled. {self._changed}"

    @property
    def _changed(self) -> str:
        return "The rest is installed." if self._adopted else "Nothing was changed."

    async def _run(self, progress: Installation, device: Device, packages: Packages, base: str) -> None:
        failures, self._adopted = list[Error](), False
        for_python = {engine: arguments for engine, arguments in packages.items() if engine != LLAMA}

        async def python_engines(folder: Path) -> str:
            python, before = await _layer(base, folder), len(failures)
            for engine, arguments in for_python.items():
                try:
                    await _install(python, arguments, device.libraries([engine])[0], folder, progress)
                except _Failed as failure:  # such as CuPy, on a Python for which it has no build yet
                    failures.append(failure)
            if len(failures) - before == len(for_python):
                raise failures[before]
            return python

        parts: dict[str, Callable[[Path], Awaitable[str]]] = {"worker_python": python_engines} if for_python else {}
        if LLAMA in packages:
            parts["llama_server"] = lambda folder: _install_llama(packages[LLAMA], folder, progress)
        for setting, install in parts.items():
            try:
                await self._add(setting, install, device, progress)
            except Error as error:
                failures.append(error)
        outcome = f"{failures[0]} {self._changed}" if failures else "Installed."
        if not self._adopted and isinstance(failures[0], _Failed):
            outcome += " Check the internet connection and the free disk space, and try again."
        progress.state, progress.step, progress.share = "done" if self._adopted else "failed", outcome, None

    async def _add(
        self, setting: str, install: Callable[[Path], Awaitable[str]], device: Device, progress: Installation
    ) -> None:
        """Install into a new folder, which stays only if the device gains by it."""
        with writing(self._folder / "new"):
            folder = new_folder(self._folder)
        try:
            value = await install(folder)
            progress.step, progress.share = f"Trying it on the {'GPU' if device.is_gpu else 'CPU'}", None
            await self._adopt(setting, value, device)
        except BaseException:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
            raise
        self._adopted = True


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


async def _install_llama(specs: list[str], prefix: Path, progress: Installation) -> str:
    def follow(line: str) -> None:
        if counts := _PROGRESS.match(line):
            progress.step = f"Downloading llama.cpp ({format_size(int(counts[2]))})"
            progress.share = min(1.0, int(counts[1]) / int(counts[2]))

    progress.step, progress.share = "Looking for llama.cpp", None
    command = [sys.executable, "-P", "-m", f"{__package__}.llama_download", str(prefix), *specs]
    await _call(command, "Installing llama.cpp", follow)
    return str(prefix)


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
