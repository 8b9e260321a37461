"""Builds NearGPU's Debian package: `python3 -m installer.package [FOLDER]`, with the Python that it is to depend on.

The package holds a whole environment in /opt/neargpu, pip included. Engines are layered on it in each user's home, as
with any other installation, so adding them needs no root.
"""

import argparse
import os
import shutil
import sys
import tempfile
from importlib.metadata import Distribution, distributions
from pathlib import Path

from .install import Environment, Failure, build_wheel, remove, run, say

PREFIX = Path("/opt/neargpu")

_CHECKOUT = Path(__file__).resolve().parents[1]
_PYTHON = "python{}.{}".format(*sys.version_info)
_DESKTOP_FILES = """
import sys
from pathlib import Path
from neargpu.system import launchers, libraries
launchers.write_desktop_files(Path(sys.argv[1]), ["/usr/bin/neargpu"])
print(", ".join(libraries.QT_LIBRARIES.values()))
"""
_SUPPORTED = """
from neargpu.protocol.ops.tensors import NEWEST, OLDEST
print(*(f"{OLDEST[0]}.{minor}" for minor in range(OLDEST[1], NEWEST[1] + 1)))
"""
_CORES = """
import sys
from pathlib import Path
from neargpu.cores.builds import BORROWER, PACKAGED, WORKER, Core
for name in (BORROWER, WORKER):
    core = Core(name, f"{sys.argv[1]}.0", sys.argv[2], Path())
    if not core.build(target := PACKAGED / core.file_name):
        sys.exit(target.with_suffix(".failed").read_text())
    target.with_suffix(".lock").unlink()
"""
_CONTROL = """\
Package: neargpu
Version: {version}
Architecture: {architecture}
Maintainer: The NearGPU project
Section: science
Priority: optional
Installed-Size: {size}
Depends: {python}, libc6 (>= {libc}), libstdc++6, libseccomp2, ca-certificates, {qt}
Recommends: fonts-dejavu-core, libvulkan1, libwayland-client0, libwayland-cursor0
Description: lend and borrow GPUs on a local network
 One person shares a GPU and a neighbour attaches it. An unchanged PyTorch or
 CuPy program on the neighbour's machine then computes on that GPU.
"""
# Opening a port and starting at boot are left to the user, so these two only see to the bytecode.
_SCRIPTS = {
    "postinst": f'[ "$1" != configure ] || {PREFIX}/bin/python -I -m compileall -q -j0 {PREFIX}/lib >/dev/null || true',
    "prerm": f"find {PREFIX} -name __pycache__ -prune -exec rm -r {{}} +",
}


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    path.chmod(mode)


def _licence(library: Distribution) -> str:
    facts = library.metadata
    stated = [*facts.get_all("License-Expression", []), *facts.get_all("License", [])]
    classes = [each.rpartition(":: ")[2] for each in facts.get_all("Classifier", []) if each.startswith("License")]
    return next((each for each in [*stated, *classes] if each and "\n" not in each), "see its .dist-info folder")


def _copyright(libraries: list[Distribution]) -> str:
    rows = sorted((f"  {each.name} {each.version}: {_licence(each)}\n" for each in libraries), key=str.lower)
    return "".join([(_CHECKOUT / "NOTICE").read_text("utf-8"), "\nThis package holds:\n\n", *rows])


def _settle_in(environment: Path) -> None:
    """Take away all that names the folder that it was built in, or that this build's Python wrote there."""
    for script in (environment / "bin").iterdir():
        remove(script)
    (environment / "bin" / "python").symlink_to(f"/usr/bin/{_PYTHON}")
    _write(environment / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
    for leftover in [*environment.rglob("__pycache__"), *environment.glob("lib/*/*/*.dist-info/direct_url.json")]:
        remove(leftover)


def _add_cores(environment: Environment, releases: list[str] | None, scratch: Path) -> None:
    """Each needs its PyTorch's headers and libraries, and none of that one's dependencies."""
    for release in releases or run("Asking for the versions", environment.python, "-P", "-c", _SUPPORTED).split():
        say(f"Building the cores for PyTorch {release}.")
        wanted = "--no-deps", "--no-compile", "--target", scratch / "torch", f"torch=={release}.*"
        environment.pip("Fetching PyTorch", "install", *wanted)
        run("Building the cores", environment.python, "-P", "-c", _CORES, release, scratch / "torch" / "torch")
        remove(scratch / "torch")


def build(folder: Path, releases: list[str] | None = None) -> Path:
    if not all(map(shutil.which, ("dpkg-deb", "g++", f"/usr/bin/{_PYTHON}"))):
        raise Failure(f"This needs dpkg-deb, g++ and /usr/bin/{_PYTHON}. Run it on Debian or Ubuntu, with its Python.")
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="neargpu-") as scratch:
        tree = Path(scratch, "tree")
        environment = Environment(tree / PREFIX.relative_to("/"))
        say("Installing NearGPU and its libraries.")
        environment.create()
        wheel = build_wheel(environment, _CHECKOUT, Path(scratch))
        environment.pip("Installing NearGPU", "install", "--no-compile", "--only-binary=:all:", wheel)
        version = environment.ask("Trying NearGPU", "setup", "check")["version"]
        qt = run("Adding the launcher", environment.python, "-P", "-c", _DESKTOP_FILES, tree / "usr/share").strip()
        _add_cores(environment, releases, Path(scratch))
        _settle_in(environment.folder)

        libraries = [*distributions(path=[str(environment.folder / "lib" / _PYTHON / "site-packages")])]
        _write(tree / "usr/share/doc/neargpu/copyright", _copyright(libraries))
        _write(tree / "usr/bin/neargpu", f'#!/bin/sh\nexec {PREFIX}/bin/python -P -m neargpu "$@"\n', 0o755)
        architecture = run("Asking dpkg", "dpkg", "--print-architecture").strip()
        control = _CONTROL.format(
            version=version,
            architecture=architecture,
            size=sum(path.lstat().st_size for path in tree.rglob("*")) // 1024,
            python=_PYTHON,
            libc=run("Asking for the C library", "getconf", "GNU_LIBC_VERSION").split()[1],  # pip chose wheels by it
            qt=qt,
        )
        _write(tree / "DEBIAN/control", control)
        for name, line in _SCRIPTS.items():
            _write(tree / "DEBIAN" / name, f"#!/bin/sh\nset -e\n{line}\n", 0o755)

        say("Packing.")
        folder.mkdir(parents=True, exist_ok=True)
        package = folder / f"neargpu_{version}_{_PYTHON}_{architecture}.deb"
        run("Packing", "dpkg-deb", "--root-owner-group", "-Zzstd", "--build", tree, package)
    return package


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=_CHECKOUT / "dist")
    parser.add_argument("--torch", action="append", metavar="2.N", help="build cores for these; default: all supported")
    options = parser.parse_args()
    try:
        say(f"Built {build(options.folder, options.torch)}.")
    except (Failure, OSError) as failure:
        sys.exit(str(failure))
