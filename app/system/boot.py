"""Starts this user's node at boot, with nobody logged in, from a systemd user unit."""

import getpass
import subprocess
import sys
from pathlib import Path

from ..errors import SetupError
from .launchers import neargpu_command, xdg_folder
from .login import kept_variables

UNIT = "neargpu.service"

_TEXT = """\
# Written by `neargpu autostart --boot`. Keep changes of your own in `systemctl --user edit neargpu`.
# It does not wait for the network, which a user's unit cannot do: the node follows the interfaces as they come up.
[Unit]
Description=NearGPU node
ConditionPathExists={python}
StartLimitIntervalSec=300
StartLimitBurst=10

[Service]
{variables}ExecStart={command}
Restart=on-failure
RestartSec=5
# The node tells its borrowers why, and ends its workers itself.
KillMode=mixed
# A worker that runs out of memory ends only its own lease.
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def unit_text() -> str:
    command = neargpu_command("serve")
    if set(command[0]) & set("\"'\\"):  # systemd takes these in an argument, but not in the program's own path
        command.insert(0, "/usr/bin/env")
    command[0] = f":{command[0]}"  # so that a $ is only a character
    return _TEXT.format(
        python=sys.executable.replace("%", "%%"),
        variables="".join(f"Environment={_quoted(f'{name}={value}')}\n" for name, value in kept_variables().items()),
        command=" ".join(map(_quoted, command)),
    )


def _paths() -> tuple[Path, Path]:
    """Return the unit, and the link that enables it."""
    folder = xdg_folder("XDG_CONFIG_HOME", ".config") / "systemd" / "user"
    return folder / UNIT, folder / "default.target.wants" / UNIT


def _ask(*command: str) -> str | None:
    """Return what a command printed, or None if it failed."""
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if result.returncode else result.stdout.decode(errors="replace").strip()


def starts_at_boot() -> bool:
    return _paths()[1].exists()


def unit_runs() -> bool:
    return _paths()[0].exists() and _ask("systemctl", "--user", "is-active", UNIT) is not None


def start_unit() -> bool:
    return _ask("systemctl", "--user", "start", UNIT) is not None


def lingers() -> bool:
    """Whether this user's units run while that user is not logged in."""
    return _ask("loginctl", "show-user", getpass.getuser(), "--property=Linger") == "Linger=yes"


def start_at_boot(wanted: bool) -> None:
    """Write and enable the unit, or remove it. No running node is touched.

    The link is made here, since `systemctl --user` finds no manager under su or sudo.
    """
    if wanted and (sys.platform != "linux" or _ask("systemctl", "--version") is None):
        raise SetupError("Starting at boot needs systemd. Use --login, or have this system's init run `neargpu serve`.")
    unit, link = _paths()
    if not (wanted or unit.exists() or link.is_symlink()):
        return
    try:
        link.unlink(missing_ok=True)
        if wanted:
            link.parent.mkdir(parents=True, exist_ok=True)
            unit.write_text(unit_text(), "utf-8")
            link.symlink_to(unit)
        else:
            unit.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot change start at boot: {error.strerror}. Check {unit.parent}.") from None
    if wanted and not lingers():
        _ask("loginctl", "--no-ask-password", "enable-linger", getpass.getuser())
    _ask("systemctl", "--user", "daemon-reload")
