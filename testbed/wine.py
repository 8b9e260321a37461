"""Builds the Windows setup program and uses it under Wine: `python -m testbed.wine [--torch] [--setup FILE]`.

It needs Debian's nsis, xvfb and wine (version 10, as Debian 13 has), and the package index at first. Wine itself
runs in a network that has only loopback, for a user called José. Wine is not Windows: it has no firewall, no Store, no
rights on files and no GPU, and lacks the ICU library that Qt needs for the window.
"""

import argparse
import contextlib
import email
import json
import os
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement

from neargpu.protocol.ops import webgpu

from .environments import ROOT
from .machine import until
from .namespaces import leave_the_network

_WINDOWS = {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt", "extra": ""}
_RULES = r"HKLM\SYSTEM\CurrentControlSet\Services\SharedAccess\Parameters\FirewallPolicy\FirewallRules"
_ENTRY = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Uninstall\NearGPU"
_ARRAYS = "import cupy; print(cupy.arange(5).sum())"
_TENSORS = "import torch; print(torch.arange(5, device='cuda').sum().item())"


def _download(folder: Path, *wanted: str) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", str(folder)]
    subprocess.run([*command, "--platform=win_amd64", "--python-version=3.14", *wanted], check=True)


def _on_windows(requirements: Iterable[str]) -> list[str]:
    """pip would go by this machine's system."""
    parsed = map(Requirement, requirements)
    return [f"{each.name}{each.specifier}" for each in parsed if not each.marker or each.marker.evaluate(_WINDOWS)]


def _fetch_wheels(folder: Path, with_torch: bool) -> None:
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    if with_torch:
        _download(folder, "--no-deps", "torch")
        with zipfile.ZipFile(next(folder.glob("torch-*.whl"))) as wheel:
            (metadata,) = (name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
            wanted += [webgpu.REQUIREMENT, *email.message_from_bytes(wheel.read(metadata)).get_all("Requires-Dist", [])]
    _download(folder, *_on_windows(wanted), "setuptools", "colorama")  # which others need only on Windows


def _expect(holds: object, what: str) -> None:
    if not holds:
        sys.exit(f"It is not so that {what}.")
    print(f"  {what}", flush=True)


class Wine:
    def __init__(self, folder: Path) -> None:
        self.folder, profile = folder, folder / "wine/drive_c/users/José"
        self.root = profile / "AppData/Local/Programs/NearGPU"
        self.shortcut = profile / "AppData/Roaming/Microsoft/Windows/Start Menu/Programs/NearGPU.lnk"
        self.variables = {"PATH": os.environ["PATH"], "HOME": str(folder), "USER": "José", "LC_ALL": "C.UTF-8"}
        self.variables |= {"WINEPREFIX": str(folder / "wine"), "WINEDEBUG": "-all"}
        # Nothing may ask a question. NumPy needs more than Wine's own C library has, and the Python brings Microsoft's.
        self.variables["WINEDLLOVERRIDES"] = "mscoree,mshtml,winedbg.exe=;ucrtbase=n,b"
        self.variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"Z:{folder / 'wheels'}"}
        self.variables |= {"NEARGPU_INTERFACE": "127.0.0.1", "PYTHONIOENCODING": "utf-8"}
        self._screen = subprocess.Popen(["Xvfb", "-displayfd", "1", "-nolisten", "tcp"], stdout=subprocess.PIPE)
        assert self._screen.stdout is not None
        self.variables["DISPLAY"] = f":{int(self._screen.stdout.readline())}"

    def attempt(self, *command: str | Path, **variables: str) -> tuple[int, str]:
        with tempfile.TemporaryFile() as out:  # not a pipe, which Wine's services would hold open
            how = {"env": self.variables | variables, "cwd": self.folder, "stdin": subprocess.DEVNULL, "stdout": out}
            code = subprocess.run(["wine", *command], timeout=1800, **how).returncode
            out.seek(0)
            return code, out.read().decode(errors="replace").strip()

    def neargpu(self, *arguments: str, **variables: str) -> str:
        code, said = self.attempt(self.root / "bin/neargpu.exe", *arguments, **variables)
        if code:
            sys.exit(f"neargpu {' '.join(arguments)} gave {code}:\n{said}")
        return said

    def close(self) -> None:
        subprocess.run(["wineserver", "--kill"], env=self.variables)
        self._screen.terminate()
        self._screen.communicate()


def _check(wine: Wine, setup: Path, with_torch: bool) -> None:
    _expect(wine.attempt(setup, "/S", "/NOENGINES")[0] == 0, "the setup program installs, with no Python there")
    _expect(wine.shortcut.exists() and wine.attempt("reg", "query", _ENTRY)[0] == 0, "it is in the Start menu and Apps")
    _expect(not any(wine.root.glob("env/Lib/site-packages/torch*")), "for chat alone it has no PyTorch")
    _expect("Solved" in wine.neargpu("demo", "--headless"), "the demo runs")

    laptop = {"NEARGPU_HOME": r"C:\laptop"}
    wine.neargpu("share", "cpu", "--agree")
    wine.neargpu("attach", wine.neargpu("invite"), **laptop)
    _expect(wine.neargpu("run", "-c", _ARRAYS, **laptop) == "10", "a second node pairs, and computes with CuPy")

    python = wine.attempt(wine.root / "python/python.exe", "-c", "import sys; print(sys.executable)")[1]
    wine.attempt(
        "reg", "add", _RULES, "/f", "/v", "declined", "/d", f"v2.33|Action=Block|Active=TRUE|Dir=In|App={python}|"
    )
    found = json.loads(wine.attempt(wine.root / "bin/neargpu.exe", "doctor", "--json")[1])
    _expect(any(each["code"] == "program-blocked" for each in found), "the doctor finds a rule that blocks its Python")

    wine.neargpu("quit", **laptop)
    if with_torch:
        wine.attempt("reg", "delete", _ENTRY, "/f", "/v", "Engines")  # as a tick in the box does
        # Wine lacks a call with which PyTorch's OpenMP would place its threads. A worker inherits no such variable.
        (wine.root / "env/Lib/site-packages/wine.pth").write_text("import os; os.environ['KMP_AFFINITY'] = 'disabled'")
    _expect(wine.attempt(setup, "/S")[0] == 0, "it installs over a running node")
    _expect(wine.neargpu("run", "-c", _ARRAYS, **laptop) == "10", "the share and the pairing are still there")
    if with_torch:
        _expect(wine.neargpu("run", "-c", _TENSORS, **laptop) == "10", "it adds PyTorch, which computes on the lender")

    wine.neargpu("quit", **laptop)
    wine.attempt(wine.root / "uninstall.exe", "/S")
    until(lambda: wine.attempt("reg", "query", _ENTRY)[0] and not wine.root.exists(), 300)  # a copy of it does that
    _expect(not wine.shortcut.exists(), "the uninstaller removes it")
    _expect(any(wine.root.parents[1].glob("neargpu/pairings.json")), "the pairings stay")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", action="store_true", help="also have it add PyTorch")
    parser.add_argument("--setup", type=Path, metavar="FILE", help="a setup program that is built already")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="neargpu-") as scratch:
        folder = Path(scratch)
        if options.setup is None:
            subprocess.run([sys.executable, "-m", "installer.windows", folder], cwd=ROOT, check=True)
        _fetch_wheels(folder / "wheels", options.torch)
        leave_the_network()
        with contextlib.closing(Wine(folder)) as wine:
            _check(wine, (options.setup or next(folder.glob("*.exe"))).absolute(), options.torch)


if __name__ == "__main__":
    main()
