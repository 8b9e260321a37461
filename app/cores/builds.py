"""Finds the build of a core for one PyTorch, or has it made in the background."""

import contextlib
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from ..environments.variables import CORES
from ..protocol.ops.tensors import is_untested
from ..system import expanded, start_apart
from . import compiling

BORROWER, WORKER = "borrower", "worker"

_SOURCES = Path(__file__).parent
PACKAGED = _SOURCES / "built"
_APPLE_TOOLS = ("/Library/Developer/CommandLineTools", "/Applications/Xcode.app")


def compiler() -> str | None:
    if sys.platform == "darwin" and not any(map(os.path.exists, _APPLE_TOOLS)):
        return None  # its `c++` would only offer to install them, in a window
    return next(filter(None, map(shutil.which, [os.environ.get("CXX") or "c++", "g++", "clang++"])), None)


@functools.cache
def _digest(name: str) -> str:
    files = [*sorted((_SOURCES / name).iterdir()), _SOURCES / "compiling.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


@dataclass(frozen=True)
class Core:
    name: str
    torch: str  # its version
    torch_folder: str
    home: Path

    @property
    def file_name(self) -> str:
        """A release's patches and its CPU and CUDA wheels share a build. Any other version has its own."""
        release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+\w+)?", self.torch)
        version = release[1] if release else re.sub(r"[^\w.]", "_", self.torch)
        return f"{self.name}-torch{version}-{sys.platform}-{platform.machine()}-{_digest(self.name)}.so"

    @property
    def _target(self) -> Path:
        return (
            expanded(chosen).absolute() if (chosen := os.environ.get(CORES)) else self.home / "cores"
        ) / self.file_name

    def _ruled_out(self) -> str | None:
        if os.environ.get(CORES, "").strip().lower() in ("off", "0", "no", "false"):
            return f"{CORES} turns it off. Unset that"
        if sys.platform == "win32":
            return "there is none for Windows"
        return f"it has not been tested with PyTorch {self.torch}" if is_untested(self.torch) else None

    def built(self) -> Path | None:
        places = () if self._ruled_out() else (PACKAGED / self.file_name, self._target)
        return next(filter(os.path.exists, places), None)

    def obstacle(self) -> str | None:
        """Say why it is not built, and will not be."""
        if (why := self._ruled_out()) or self.built():
            return why
        if os.path.exists(failed := self._target.with_suffix(".failed")):  # noqa: PTH110 (which never raises)
            return f"its build failed. {failed} says why: delete that to try again"
        return None if compiler() else "there is no C++ compiler. Install one, and it is built by itself"

    def find_or_start(self) -> Path | None:
        """Return the build. If there is none yet, a later program will have it."""
        if (found := self.built()) is None and self.obstacle() is None:
            _start(self)
        return found

    def build(self, target: Path | None = None, *options: str) -> bool:
        source = _SOURCES / self.name / "core.cpp"
        return compiling.build(compiler() or "c++", source, Path(self.torch_folder), target or self._target, *options)

    def command(self) -> list[str]:
        paths = _SOURCES / self.name / "core.cpp", self.torch_folder, self._target
        return [sys.executable, "-I", "-S", compiling.__file__, compiler() or "c++", *map(str, paths)]


@functools.cache
def _start(core: Core) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        threading.Thread(target=start_apart(core.command(), output=subprocess.DEVNULL).wait, daemon=True).start()
