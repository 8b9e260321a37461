"""Lets another Python environment run the client or the worker, without installing anything into it."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from ..errors import Error, SetupError
from ..protocol.ops.tensors import REQUIREMENT, failed_self_check
from ..store.files import temporary_folder, writing
from ..system import expanded, pip_command, python_in
from .startup.neargpu_needs import OLDEST_MSGSPEC, OLDEST_NUMPY, OLDEST_PYTHON, release, too_old
from .variables import ACTIVE, LIBRARIES

_FETCH_S = 180

# Runs on any Python, however old, so that the error can name its version.
_SURVEY = """
import json, sys, sysconfig
def version(name):
    try:
        import importlib.metadata, importlib.util
        return importlib.util.find_spec(name) and importlib.metadata.version(name)
    except ImportError:
        return "0" if sys.version_info < (3, 8) else __import__(name).__version__
sys.path = [entry for entry in sys.path if entry]
print(json.dumps([sys.version_info[:2], sysconfig.get_config_var("EXT_SUFFIX"), version("numpy"), version("msgspec")]))
"""


def find_python(chosen: str) -> str:
    """Accept an interpreter, a command on the PATH, or an environment's folder."""
    path = expanded(chosen.strip().strip("\"'"))
    found = python_in(path) if path.is_dir() else shutil.which(str(path.absolute() if os.sep in chosen else path))
    if found is None:
        raise SetupError(f"There is no Python at {chosen}. Give the path of an interpreter or of its environment.")
    return str(Path(found).absolute())  # not resolved: a virtual environment's interpreter is a link


def activated_python() -> str | None:
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if (folder := os.environ.get(variable)) and (python := python_in(Path(folder))):
            return str(python)
    return None


def startup_path() -> str:
    """Return a PYTHONPATH on which startup/sitecustomize.py comes first."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(dict.fromkeys(filter(None, [str(Path(__file__).parent / "startup"), *inherited])))


def environment_for(python: str, home: Path) -> dict[str, str]:
    """Return the variables under which `python` can import neargpu."""
    variables = {
        **os.environ,
        "NEARGPU_HOME": str(home),
        "PYTHONPATH": startup_path(),
    }
    variables.pop(ACTIVE, None)  # a node that a borrowing program started still lends this machine's own devices
    if python == sys.executable:
        return variables
    version, suffix, numpy, msgspec = _survey(python)
    if version < OLDEST_PYTHON:
        raise SetupError(too_old(python, version))
    if release(numpy) < OLDEST_NUMPY:
        has = f"NumPy {numpy}" if numpy else "no NumPy"
        raise SetupError(
            f"{python} has {has}, and NearGPU needs 1.26 or later. Run `{python} -m pip install -U numpy`."
        )
    if release(msgspec) < OLDEST_MSGSPEC:
        variables[LIBRARIES] = os.pathsep.join([suffix, str(_supply_msgspec(python, suffix, home))])
    return variables


def has_module(python: str, name: str) -> bool:
    look = f"import importlib.util; raise SystemExit(not importlib.util.find_spec({name!r}))"
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return not subprocess.run(
            [python, "-c", look], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        ).returncode
    return False


def untested_refusal(version: str, cause: object) -> Error:
    advice = f"Update NearGPU, or run: {pip_command(REQUIREMENT)}"
    return SetupError(f"This program's {failed_self_check(version, cause)}. {advice}")


def _survey(python: str) -> tuple[tuple[int, ...], str, str | None, str | None]:
    try:
        result = subprocess.run([python, "-c", _SURVEY], stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        version, suffix, numpy, msgspec = json.loads(result.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, IndexError, ValueError):
        raise SetupError(f"{python} does not run as a Python interpreter. Choose another one.") from None
    return tuple(version), suffix, numpy, msgspec


def _supply_msgspec(python: str, suffix: str, home: Path) -> Path:
    """Return a folder with msgspec as compiled for that Python. Our build is copied; another is fetched once."""
    version = importlib.metadata.version("msgspec")
    folder = home / "libraries" / f"msgspec-{version}{suffix.rpartition('.')[0]}"
    if folder.is_dir():
        return folder
    with writing(folder), temporary_folder(folder.parent) as scratch:
        staged = scratch / "library"
        spec = importlib.util.find_spec("msgspec")
        if suffix == sysconfig.get_config_var("EXT_SUFFIX") and spec and spec.origin:
            shutil.copytree(Path(spec.origin).parent, staged / "msgspec")
        else:
            _fetch(python, f"msgspec=={version}", staged)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another run was quicker
                raise
    return folder


def _fetch(python: str, requirement: str, target: Path) -> None:
    print(f"neargpu: Fetching {requirement} for {python}, once.", file=sys.stderr)
    command = [sys.executable, "-P", "-m", "pip", "--python", python, "install", "--quiet", "--retries=1", "--no-deps"]
    command += ["--only-binary=:all:", "--target", str(target), requirement]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_FETCH_S)
        reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2] if result.returncode else None
    except subprocess.TimeoutExpired:
        reason = "it took too long"
    if reason is not None:
        raise SetupError(
            f"Could not fetch {requirement} ({reason}). Connect to the internet for this one run, or install "
            f"msgspec in the environment of {python}."
        )
