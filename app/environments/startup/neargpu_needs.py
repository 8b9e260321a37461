"""Sees that a Python has what the client needs, when it first imports PyTorch, CuPy or NearGPU.

Python 3.6 must be able to run it, to be told that it is too old.
"""

import os
import sys

OLDEST_PYTHON = (3, 11)
OLDEST_NUMPY = (1, 26)  # for PyTorch. Arrays need NumPy 2, and say so
OLDEST_MSGSPEC = (0, 19)

_met = False


def release(version: "str | None") -> "tuple[int, ...]":
    import re

    return tuple(map(int, re.findall(r"\d+", version or "0")[:2]))


def too_old(python: str, version: "tuple[int, ...]") -> str:
    return f"{python} is Python {version[0]}.{version[1]}. Use an environment with Python 3.11 or later."


def meet() -> None:
    """Put msgspec on the path if it is missing, or raise an ImportError that says what to do."""
    global _met
    version = sys.version_info[:2]
    if version < OLDEST_PYTHON:
        raise _refusal(too_old(sys.executable, version))
    supplier = os.environ.get("NEARGPU_PYTHON")
    if not _met and supplier and supplier != sys.executable:
        if _installed("numpy") < OLDEST_NUMPY:
            sys.path[:0] = _ask(supplier)
        elif _installed("msgspec") < OLDEST_MSGSPEC:
            sys.path[:0] = _supplied_before() or _ask(supplier)
    _met = True


def _installed(name: str) -> "tuple[int, ...]":
    import importlib.metadata

    try:
        return release(importlib.metadata.version(name))
    except ImportError:
        return ()


def _supplied_before() -> "list[str]":
    import sysconfig
    from pathlib import Path

    build = sysconfig.get_config_var("EXT_SUFFIX").rpartition(".")[0]
    folders = Path(os.environ.get("NEARGPU_HOME", ""), "libraries").glob(f"msgspec-*{build}")
    return sorted(map(str, folders))[-1:]


def _ask(supplier: str) -> "list[str]":
    """Have NearGPU's own Python look this one over, and return the folders that it supplies."""
    import json
    import subprocess

    command = [supplier, "-P", "-m", "neargpu.environments.supply", sys.executable]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
    try:
        answer = json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL, env=variables).splitlines()[-1])
    except (OSError, subprocess.CalledProcessError, IndexError, ValueError):
        advice = f"Run `neargpu env` again, or install NumPy and msgspec for {sys.executable}."
        raise _refusal(f"NearGPU's own Python, {supplier}, does not run. {advice}") from None
    if answer["problem"]:
        raise _refusal(answer["problem"])
    return list(answer["folders"])


def _refusal(text: str) -> ImportError:
    """Make an error that is shown as one line, if it ends the program."""
    refusal, previous = ImportError(f"neargpu: {text}"), sys.excepthook
    sys.excepthook = lambda *raised: print(refusal, file=sys.stderr) if raised[1] is refusal else previous(*raised)
    return refusal
