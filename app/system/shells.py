"""The user's shell, what runs a script, and how each shell sets a variable."""

import enum
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

_POWERSHELL = "powershell" if sys.platform == "win32" else "pwsh"
_RUNNERS = {".sh": ["sh"], ".bash": ["bash"], ".zsh": ["zsh"], ".fish": ["fish"], ".ps1": [_POWERSHELL, "-File"]}


class Syntax(enum.StrEnum):
    SH = "sh"
    FISH = "fish"
    POWERSHELL = "powershell"
    DOTENV = "dotenv"


def user_shell() -> str:
    if sys.platform == "win32":
        return shutil.which("pwsh") or shutil.which("powershell") or os.environ.get("COMSPEC", "cmd.exe")
    return os.environ.get("SHELL") or "/bin/sh"


def user_syntax() -> Syntax:
    if sys.platform == "win32":
        return Syntax.POWERSHELL
    return {"fish": Syntax.FISH, "pwsh": Syntax.POWERSHELL}.get(Path(user_shell()).name, Syntax.SH)


def assignment(syntax: Syntax, name: str, value: str) -> str:
    """Return the line that sets a variable to just that text."""
    if syntax is Syntax.SH:
        return f"export {name}={shlex.quote(value)}"
    if syntax is Syntax.FISH:
        return "set -gx {} '{}';".format(name, re.sub(r"['\\]", r"\\\g<0>", value))
    if syntax is Syntax.POWERSHELL:  # which takes curly quotes for straight ones
        return "$env:{} = '{}'".format(name, re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", value))
    if re.fullmatch(r"[\w@%+:;,./\\-]*", value):  # readers of these files disagree about quotes, so use few
        return f"{name}={value}"
    return '{}="{}"'.format(name, re.sub(r'["\\]', r"\\\g<0>", value)) if "'" in value else f"{name}='{value}'"


def is_executable(file: Path, start: bytes) -> bool:
    """Whether the system can start a file that begins with `start`."""
    if sys.platform == "win32":
        return file.suffix.lower() in (".exe", ".com", ".bat", ".cmd")
    return os.access(file, os.X_OK) and (start.startswith(b"#!") or b"\0" in start)


def script_runner(file: Path, shebang: list[str]) -> list[str] | None:
    """Return the command for a script that cannot be started itself, if its first line or its suffix tells."""
    if shebang and sys.platform == "win32":  # which has no such paths
        shebang = [name for word in shebang if (name := Path(word).name) not in ("env", "-S")]
    return shebang or _RUNNERS.get(file.suffix.lower())


def write_command(folder: Path, name: str, command: list[str]) -> None:
    """Make a command that passes its arguments on to another."""
    if sys.platform == "win32":
        path, text = folder / f"{name}.cmd", f"@{subprocess.list2cmdline(command)} %*\r\n"
    else:
        path, text = folder / name, f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'
    if not path.is_file() or path.read_bytes() != os.fsencode(text):
        folder.mkdir(exist_ok=True)
        draft = folder / f".{name}.{os.getpid()}"
        draft.write_bytes(os.fsencode(text))
        draft.chmod(0o700)
        draft.replace(path)


def command_folders(python: Path) -> list[Path]:
    """Return where an interpreter and its environment's commands are."""
    scripts = python.parent / "Scripts"  # conda's, on Windows
    return [python.parent, scripts] if scripts.is_dir() else [python.parent]
