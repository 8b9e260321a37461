"""Linux under Windows, where the GPU's driver and the network are really Windows'."""

import contextlib
import platform
import subprocess
import sys


def under_wsl() -> bool:
    return sys.platform == "linux" and "microsoft" in platform.release().lower()


def behind_wsl_nat() -> bool:
    """Whether this is WSL 2 on a network of its own, as it is by default."""
    if not (under_wsl() and "standard" in platform.release()):  # WSL 1 has Windows' own network
        return False
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(["wslinfo", "--networking-mode"], timeout=3).strip() == b"nat"
    return True  # a WSL without that program is from before mirrored networking
