"""The Python that workers run in, and what it can do."""

import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ...cores.builds import Core
from ...environments.interpreters import environment_for, find_python
from ...errors import SetupError
from ...protocol.limits import WORKER_START_S
from ...protocol.worker_ipc import Engines
from .llama import Llama


@dataclass(frozen=True)
class Interpreter:
    python: str
    variables: dict[str, str]
    core: Core | None = None  # for its PyTorch
    llama: Llama | None = None  # which it confines and starts

    @classmethod
    def prepare(cls, setting: str | None, home: Path) -> "Interpreter":
        python = find_python(setting) if setting else sys.executable
        return cls(python, environment_for(python, home))

    @property
    def command(self) -> list[str]:
        return [self.python, "-P", "-m", "neargpu.worker"]

    def probe_engines(self, kinds: set[str], crashing: Iterable[str] = ()) -> Engines:
        """The node itself never imports CuPy or torch, which would hold memory and could take it down."""
        try:
            result = subprocess.run(
                [self.python, "-P", "-m", "neargpu.worker.probe", " ".join(kinds), *crashing],
                env=self.variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=WORKER_START_S,
            )
            return msgspec.json.decode(result.stdout.splitlines()[-1], type=Engines)
        except (OSError, subprocess.TimeoutExpired, IndexError, msgspec.MsgspecError):
            raise SetupError(f"{self.python} cannot run a worker. Check worker_python in the settings.") from None
