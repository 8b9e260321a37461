"""Opens the desktop's terminal on a command."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from ..errors import SetupError
from .shells import write_command

# Each with the words that come before its command.
_TERMINALS = {
    "xdg-terminal-exec": [],
    "x-terminal-emulator": ["-e"],
    "ptyxis": ["--"],
    "gnome-terminal": ["--"],
    "konsole": ["-e"],
    "xfce4-terminal": ["-x"],
    "kitty": [],
    "alacritty": ["-e"],
    "foot": [],
    "xterm": ["-e"],
}


def open_terminal(home: Path, arguments: list[str]) -> subprocess.Popen[bytes]:
    """Run `neargpu` with these arguments in a terminal of its own, which starts in the user's folder."""
    variables, command = {**os.environ, "NEARGPU_HOME": str(home)}, ["-P", "-m", "neargpu", *arguments]
    try:
        if sys.platform == "win32":  # the window's own interpreter has no console
            command = [str(Path(sys.executable).with_name("python.exe")), *command]
            return subprocess.Popen(
                command, env=variables, cwd=Path.home(), creationflags=subprocess.CREATE_NEW_CONSOLE
            )
        script = home / "commands" / "neargpu-terminal.command"  # Apple's Terminal takes a file, and no variables
        write_command(script.parent, script.name, ["env", f"NEARGPU_HOME={home}", sys.executable, *command])
        opening = [*_opener(), str(script)]
        return subprocess.Popen(
            opening, stdin=subprocess.DEVNULL, env=variables, cwd=Path.home(), start_new_session=True
        )
    except OSError as error:
        raise SetupError(f"Cannot open a terminal: {error.strerror}", "Open one, and run `neargpu shell`.") from None


def _opener() -> list[str]:
    openers = {"open": ["-a", "Terminal"]} if sys.platform == "darwin" else _TERMINALS
    for name, words in openers.items():
        if program := shutil.which(name):
            return [program, *words]
    raise SetupError("No terminal program was found", "Open yours, and run `neargpu shell` in it.")
