"""Confines the worker, with no need for root, before it loads an engine or reads a byte from a borrower.

Landlock decides which files it can open, and seccomp which system calls it can make. A layer that the broker has not
waived is applied, or the worker does not start.
"""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ...errors import LayerMissing
from ...protocol.terms import CALLS, FILES
from ...protocol.worker_ipc import Confinement, Program
from ...system.restraints import give_up_privileges
from .access import Access
from .calls import restrict_calls
from .files import restrict_files

_LAYERS: dict[str, tuple[str, str, Callable[[ModuleType, Confinement, Access], None]]] = {
    FILES: ("Landlock", "py_landlock", restrict_files),
    CALLS: ("seccomp", "pyseccomp", restrict_calls),
}


def _library(name: str, folders: list[str]) -> ModuleType:
    own = sys.path.copy()
    sys.path += folders
    try:
        return import_module(name)
    finally:
        sys.path[:] = own


def _cuda_headers() -> str:
    """Find CUDA's headers now, so that CuPy remembers them: it looks by starting a program, which is refused later."""
    try:
        return import_module("cuda.pathfinder").find_nvidia_header_directory("cudart") or ""
    except Exception:  # there is no CuPy, or it will say what is wrong when it compiles
        return ""


def confine(confinement: Confinement, gpu: bool, vulkan: bool = False, program: Program | None = None) -> None:
    layers = [layer for gap, layer in _LAYERS.items() if gap not in confinement.gaps]
    title = "The sandbox"
    try:
        give_up_privileges(confinement.largest_file)
        # Loaded first, since they run ldconfig to find their own libraries.
        libraries = {}
        for title, name, _ in layers:
            libraries[title] = _library(name, confinement.libraries)
        access = Access(gpu, vulkan, _cuda_headers() if layers and gpu and not program else "", program)
        if layers and len(list(Path("/proc/self/task").iterdir())) > 1:
            raise RuntimeError("something in the worker's Python environment starts a thread before it")
        for title, _, restrict in layers:
            restrict(libraries[title], confinement, access)
    except Exception as error:
        why = str(error).rpartition(" (")[2].removesuffix(")")
        raise LayerMissing(f"{title} is not available ({why})") from None
    # Only now, since an earlier worker has had the run of that folder. Kernel caches follow these.
    os.environ.update(dict.fromkeys(("HOME", "USERPROFILE", "TMPDIR", "TEMP", "TMP"), confinement.scratch))
    os.environ["USER"] = "neargpu"  # for libraries that would ask the password file
    if vulkan:  # Mesa looks past HOME, and its own limit would allow more files than the folder may hold
        os.environ.update(XDG_CACHE_HOME=str(Path(confinement.scratch, ".cache")), MESA_SHADER_CACHE_MAX_SIZE="128M")
