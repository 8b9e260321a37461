"""Builds NearGPU's setup program for Windows: `python -m installer.windows [FOLDER]`, where NearGPU is installed.

It runs on Debian or Ubuntu, whose `nsis` package can make 64-bit programs. The program holds conda-forge's Python and
NearGPU's source. pip fetches the libraries on the user's machine, as with any other installation.
"""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
from pathlib import Path

import rattler
from rattler.exceptions import GatewayError, InstallerError, SolverError

from .install import SCRIPTS, Failure, copy_sources, run, say

_CHECKOUT = Path(__file__).resolve().parents[1]
_PYTHON = "python 3.14.* *_cp314"
_ICON_AND_VERSION = """
import pathlib, sys, neargpu.system.launchers
pathlib.Path(sys.argv[1]).write_bytes(neargpu.system.launchers.windows_icon())
print(neargpu.__version__)
"""


async def _fetch_python(prefix: Path, cache: Path) -> None:
    """rattler holds each package to the index's SHA-256."""
    channel, windows = os.environ.get("NEARGPU_CONDA_CHANNEL") or "conda-forge", rattler.Subdir("win-64")
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName("__win"), rattler.Version("10"), rattler.BuildString("0"))
    ]
    gateway = rattler.Gateway(cache / "index")
    records = await rattler.solve([channel], [_PYTHON], gateway, [windows, "noarch"], virtual_packages=system)
    await rattler.install(records, prefix, cache / "packages", platform=windows, execute_link_scripts=False)


def _trim(prefix: Path, cache: Path) -> None:
    """Add each package's licences, and drop what only debuggers and linkers need."""
    for licences in cache.glob("packages/*/info/licenses"):
        shutil.copytree(licences, prefix / "licences" / licences.parents[1].name)
    for unused in [*prefix.rglob("*.pdb"), *prefix.glob("Library/lib/*.lib")]:
        unused.unlink()


def build(folder: Path) -> Path:
    if shutil.which("makensis") is None:
        raise Failure("This needs makensis. On Debian or Ubuntu, run `sudo apt install nsis`.")
    with tempfile.TemporaryDirectory(prefix="neargpu-") as scratch:
        stage = Path(scratch)
        say("Fetching Python for Windows.")
        try:
            asyncio.run(_fetch_python(stage / "python", stage / "cache"))
        except (GatewayError, InstallerError, SolverError) as error:
            raise Failure(f"Fetching Python failed: {error}. Check the internet connection.") from None
        _trim(stage / "python", stage / "cache")
        copy_sources(_CHECKOUT, stage / "source")
        (stage / "source" / "installer").mkdir()
        for name in SCRIPTS:
            shutil.copyfile(_CHECKOUT / "installer" / name, stage / "source" / "installer" / name)
        icon = stage / "neargpu.ico"
        version = run("Making the icon", sys.executable, "-P", "-c", _ICON_AND_VERSION, icon).strip()

        say("Packing.")
        folder.mkdir(parents=True, exist_ok=True)
        program = folder.absolute() / f"NearGPU-{version}-setup.exe"
        names = {"VERSION": version, "STAGE": stage, "ICON": icon, "OUTPUT": program}
        definitions = [f"-D{name}={value}" for name, value in names.items()]
        run("Packing", "makensis", "-V2", "-WX", *definitions, _CHECKOUT / "installer" / "setup.nsi", LC_ALL="C.UTF-8")
    return program


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=_CHECKOUT / "dist")
    try:
        say(f"Built {build(parser.parse_args().folder)}.")
    except (Failure, OSError) as failure:
        sys.exit(str(failure))
