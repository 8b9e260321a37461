"""What a firewall blocks, and the commands that open it. NearGPU shows them, and never runs them."""

import contextlib
import ntpath
import os
import shlex
import shutil
import sys

import psutil

MDNS_PORT = 5353

_LINUX = {
    "ufw": "sudo ufw allow {port}",
    "firewall-cmd": "sudo firewall-cmd --add-port={port} && sudo firewall-cmd --permanent --add-port={port}",
}


def firewall_command(platform: str, port: int, protocol: str = "tcp", python: str = "PATH-OF-PYTHON") -> str:
    """Return the command for a machine that runs `platform`."""
    if platform == "win32":
        rule = f"name=NearGPU dir=in action=allow protocol={protocol.upper()} localport={port}"
        return f"netsh advfirewall firewall add rule {rule}"
    if platform == "darwin":
        return f"sudo /usr/libexec/ApplicationFirewall/socketfilterfw --add {python} --unblockapp {python}"
    return "{} || ({})".format(*_LINUX.values()).format(port=f"{port}/{protocol}")


def _installed() -> list[str]:
    places = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
    return [program for program in _LINUX if shutil.which(program, path=places)]


def has_firewall() -> bool:
    """Whether there is one that NearGPU has commands for, and that will not ask the user by itself as macOS does."""
    return sys.platform == "win32" or bool(_installed())


def own_firewall_command(port: int, protocol: str) -> str:
    """Return the command for this machine. With two firewalls installed, either may be the one in force."""
    if sys.platform == "linux" and (programs := _installed()):
        return "; ".join(_LINUX[program].format(port=f"{port}/{protocol}") for program in programs)
    return firewall_command(sys.platform, port, protocol, shlex.quote(_program()))


def _program() -> str:
    """Return the file that a firewall sees. A Windows environment's Python, and a macOS framework's, start another."""
    return psutil.Process().exe()


if sys.platform == "win32":
    import winreg

    def _windows_rules() -> list[str]:
        """Read them from the registry, where they are quick to get and in no one language, as netsh's are."""
        path = r"SYSTEM\CurrentControlSet\Services\SharedAccess\Parameters\FirewallPolicy\FirewallRules"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            return [str(winreg.EnumValue(key, at)[1]) for at in range(winreg.QueryInfoKey(key)[1])]

else:

    def _windows_rules() -> list[str]:
        return []


def unblocking_command() -> str | None:
    """Return what removes the rules that Windows makes when its question about Python is declined, if there are any.

    A rule that blocks beats any that allows.
    """
    with contextlib.suppress(OSError):
        for rule in _windows_rules():
            fields = dict(field.partition("=")[::2] for field in rule.split("|"))
            blocks = (fields.get("Action"), fields.get("Dir"), fields.get("Active")) == ("Block", "In", "TRUE")
            if blocks and ntpath.expandvars(fields.get("App", "")).lower() == _program().lower():
                return f'netsh advfirewall firewall delete rule name=all dir=in program="{_program()}"'
    return None
