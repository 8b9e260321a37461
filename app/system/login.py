"""Opens the window, in the tray, when this user logs in. The system's own entry is the only record of the setting."""

import contextlib
import os
import plistlib
import re
import sys
from pathlib import Path

from ..errors import SetupError
from .launchers import BUNDLE_ID, bundle_path, desktop_entry, neargpu_command, xdg_folder

_SWITCHED_OFF = re.compile(rb"^(Hidden\s*=\s*true|X-GNOME-Autostart-enabled\s*=\s*false)", re.MULTILINE)


def kept_variables() -> dict[str, str]:
    """Return the variables that make a later start the same node, on the same network."""
    kept = {name: value for name in ("NEARGPU_HOME", "NEARGPU_INTERFACE") if (value := os.environ.get(name))}
    if "NEARGPU_HOME" in kept:
        kept["NEARGPU_HOME"] = os.path.abspath(os.path.expanduser(kept["NEARGPU_HOME"]))  # noqa: PTH100, PTH111
    return kept


def _assignments() -> list[str]:
    return [f"{name}={value}" for name, value in kept_variables().items()]


def autostart_entry() -> bytes:
    variables = ["env", *_assignments()] if _assignments() else []
    return desktop_entry([*variables, *neargpu_command("--tray")]).encode()


def launch_agent() -> bytes:
    """Return the launch agent. It goes through the bundle if there is one, since that may use the local network."""
    command = neargpu_command("--tray")
    if bundle_path().is_dir():
        variables = [word for each in _assignments() for word in ("--env", each)]
        command = ["/usr/bin/open", "-g", *variables, "-a", str(bundle_path()), "--args", "--tray"]
    agent = {"Label": BUNDLE_ID, "ProgramArguments": command, "EnvironmentVariables": kept_variables()}
    return plistlib.dumps(agent | {"RunAtLoad": True, "LimitLoadToSessionType": "Aqua"})


if sys.platform == "win32":
    import subprocess
    import winreg

    _RUN = r"Software\Microsoft\Windows\CurrentVersion\Run"

    def starts_at_login() -> bool:
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_CURRENT_USER, _RUN) as key:
            return bool(winreg.QueryValueEx(key, "NearGPU")[0])
        return False

    def _set(wanted: bool) -> None:
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, _RUN) as key:
            if wanted:
                command = subprocess.list2cmdline(neargpu_command("--tray", console=False))
                winreg.SetValueEx(key, "NearGPU", 0, winreg.REG_SZ, command)
            elif starts_at_login():
                winreg.DeleteValue(key, "NearGPU")

else:

    def _path() -> Path:
        if sys.platform == "darwin":
            return Path.home() / "Library" / "LaunchAgents" / f"{BUNDLE_ID}.plist"
        return xdg_folder("XDG_CONFIG_HOME", ".config") / "autostart" / "neargpu.desktop"

    def starts_at_login() -> bool:
        with contextlib.suppress(OSError):
            return not _SWITCHED_OFF.search(_path().read_bytes())  # as a desktop's own settings do it
        return False

    def _set(wanted: bool) -> None:
        if wanted:
            _path().parent.mkdir(parents=True, exist_ok=True)
            _path().write_bytes(launch_agent() if sys.platform == "darwin" else autostart_entry())
        else:
            _path().unlink(missing_ok=True)


def start_at_login(wanted: bool) -> None:
    try:
        _set(wanted)
    except OSError as error:
        where = error.filename or "the registry"
        raise SetupError(f"Cannot change start at login: {error.strerror}. Check the permissions of {where}.") from None
