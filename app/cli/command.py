"""Works out what the words after `neargpu run` mean: a program for Python, or any other command."""

import os
import re
import shutil
from pathlib import Path

from ..environments.variables import NOTEBOOK
from ..errors import BadInput
from ..system.shells import is_executable, script_runner
from .output import note

_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz", ".zip")
_PYTHON = re.compile(r"python3?(\.exe)?", re.IGNORECASE)
_LOOKED_AT = 512  # bytes


def find_command(arguments: list[str], path: str, python: str | None) -> list[str] | None:
    """Return the command to start, or None if the arguments are Python's own. `python` is what --python chose."""
    if not arguments or arguments == ["-m"] or not arguments[0]:
        raise BadInput("Name a script or a command: `neargpu run train.py`, or `neargpu run pytest`.")
    word, *rest = arguments
    if word.startswith("--"):
        raise BadInput(f"`neargpu run` has no option {word}. See `neargpu run --help`.")
    if word.startswith("-"):
        return None
    if python and _PYTHON.fullmatch(word):
        return [python, *rest]
    file, here = Path(word), os.path.exists(word)  # noqa: PTH110 (it never raises, whatever was typed)
    if here and file.suffix.lower() == ".ipynb":
        raise BadInput(NOTEBOOK)
    if here and _is_python(file, python) and not _PYTHON.fullmatch(word):
        return None
    if (not here or file.name == word) and (found := shutil.which(word, path=path)):
        if here and file.is_file() and not file.samefile(found):
            note(f"Running {found}. For the file in this folder, write .{os.sep}{word}.")
        return [found, *rest]
    if not here:
        raise _missing(word)
    if file.is_dir():
        raise BadInput(f"{word} is a folder with no __main__.py. Name a script in it, or a command.")
    start = _start_of(file)
    if is_executable(file, start):
        return [str(file.absolute()), *rest]
    if b"\0" in start:
        raise BadInput(f"{word} is not a script, and is not executable. If it is a program, run `chmod +x` on it.")
    runner = script_runner(file, _shebang(start))
    return runner and [*runner, *arguments]


def _is_python(file: Path, python: str | None) -> bool:
    """Whether to run a file with the chosen Python. An installed tool, such as ENV/bin/yolo, names its own."""
    if file.is_dir():
        return (file / "__main__.py").is_file()
    if file.suffix.lower() in _PYTHON_SUFFIXES:
        return True
    start = _start_of(file)
    names = [Path(word).name for word in _shebang(start)]
    if not any(name.startswith("python") for name in names):
        return False
    return bool(python) or names[0] == "env" or not is_executable(file, start)


def _start_of(file: Path) -> bytes:
    if not file.is_file():  # a pipe can be read only once
        return b""
    try:
        with file.open("rb") as opened:
            return opened.read(_LOOKED_AT)
    except OSError as error:
        raise BadInput(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None


def _shebang(start: bytes) -> list[str]:
    return os.fsdecode(start[2:].partition(b"\n")[0]).split() if start.startswith(b"#!") else []


def _missing(word: str) -> BadInput:
    if _PYTHON.fullmatch(word):
        return BadInput(f"There is no {word} on the PATH. Activate an environment, or choose one with --python.")
    if " " in word:
        return BadInput(f"There is no file or command {word!r}. Check the path, or write the command without quotes.")
    if Path(word).suffix or Path(word).name != word:
        return BadInput(f"There is no file {word}. Check the path, or use -m for a module.")
    return BadInput(f"There is no file or command {word}. Activate its environment, or choose that with --python.")
