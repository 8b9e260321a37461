"""Finds the Python environments that a script is likely to want."""

import contextlib
import sys
from pathlib import Path

from ..environments.interpreters import activated_python
from ..system import python_in

_BESIDE = (".venv", "venv", "env", ".conda")
_LEVELS_UP = 3


def beside(script: Path) -> str | None:
    """Return the environment of the project that a script is in."""
    with contextlib.suppress(OSError):
        for folder in script.parents[:_LEVELS_UP]:
            for name in _BESIDE:
                if python_in(folder / name):
                    return str(folder / name)
    return None


def known() -> list[str]:
    """List the activated environment, NearGPU's own, and conda's."""
    found = [activated_python(), sys.executable]
    with contextlib.suppress(OSError):
        listed = (Path.home() / ".conda" / "environments.txt").read_text("utf-8", "replace").splitlines()
        found += [line for line in listed if line.strip() and python_in(Path(line))]
    return list(dict.fromkeys(filter(None, found)))
