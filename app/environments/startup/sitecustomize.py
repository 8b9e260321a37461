"""Runs first in a process that NearGPU starts in another Python environment, and leaves that environment unchanged.

It makes `neargpu` importable if it is not installed there, adds libraries that the environment lacks, and under
`neargpu run` arranges the summary and activates when PyTorch or CuPy is imported. It imports nothing heavy, so a
script can still set up NumPy's environment.
"""

import atexit
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
import time

_HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120 (pathlib is slow to import)
_ACTIVATION = "neargpu.client.activation"


class _Fallback:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "importlib.machinery.ModuleSpec | None":
        if name != "neargpu":
            return None
        # A folder called neargpu without an __init__.py, such as a checkout, is not an installed package.
        for finder in sys.meta_path:
            usable = hasattr(finder, "find_spec") and not isinstance(finder, _Fallback)  # an old six's has none
            spec = finder.find_spec(name, None) if usable else None
            if spec is not None and spec.origin is not None:
                return spec
        package = os.path.dirname(os.path.dirname(_HERE))  # noqa: PTH120
        return importlib.util.spec_from_file_location(name, package + os.sep + "__init__.py")


def _add_libraries() -> None:
    # Child processes inherit the variable, and may be other Pythons.
    suffix, *folders = os.environ.get("NEARGPU_LIBRARIES", "").split(os.pathsep)
    if folders and suffix == sysconfig.get_config_var("EXT_SUFFIX"):
        sys.path[:0] = folders


def _arrange_summary() -> None:
    started, pid = time.perf_counter(), os.getpid()

    def finish() -> None:
        if os.getpid() == pid:
            wall_s = time.perf_counter() - started
            importlib.import_module("neargpu.client.program").finish(wall_s)

    atexit.register(finish)


def _activate() -> None:
    importlib.import_module(_ACTIVATION).activate_inherited()


def _run_shadowed() -> None:
    """Run the environment's own sitecustomize, which this one hides."""
    others = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(_HERE)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Fallback())
    _add_libraries()
    if os.environ.pop("NEARGPU_MAIN", None):
        _arrange_summary()
    if "NEARGPU_ACTIVE" in os.environ:
        imports = importlib.import_module("neargpu_imports")
        imports.after_import("torch", _activate)
        imports.stand_in(imports.CUPY, lambda name: importlib.import_module(_ACTIVATION).cupy_module(name))
    _run_shadowed()
