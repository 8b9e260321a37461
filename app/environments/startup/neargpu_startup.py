"""Prepares a Python that NearGPU starts, or that runs beneath one, and leaves its environment unchanged.

It makes `neargpu` importable if it is not installed there, adds libraries that the environment lacks, and under
`neargpu run` arranges the summary and activates when PyTorch or CuPy is imported. Until then it imports next to
nothing, so a script can still set up NumPy's environment. Python 3.6 must be able to run it.
"""

import importlib.machinery
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120 (pathlib is slow to import)
_ACTIVATION = "neargpu.client.activation"
_NVML = "neargpu.client.nvml.library"


class _Fallback:
    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if name != "neargpu":
            return None
        from importlib.util import spec_from_file_location

        # A folder called neargpu without an __init__.py, such as a checkout, is not an installed package.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None  # an old six's has none
            if spec is not None and spec.origin is not None:
                return spec
        package = os.path.dirname(os.path.dirname(_HERE))  # noqa: PTH120
        return spec_from_file_location(name, package + os.sep + "__init__.py")


def _add_libraries() -> None:
    # Child processes inherit the variable, and may be other Pythons.
    suffix, *folders = os.environ.get("NEARGPU_LIBRARIES", "").split(os.pathsep)
    if folders and suffix == importlib.import_module("sysconfig").get_config_var("EXT_SUFFIX"):
        sys.path[:0] = folders


def _arrange_summary() -> None:
    import atexit
    import time

    started, pid = time.perf_counter(), os.getpid()

    def finish() -> None:
        if os.getpid() == pid:
            wall_s = time.perf_counter() - started
            importlib.import_module("neargpu.client.program").finish(wall_s)

    atexit.register(finish)


def _arrange_activation() -> None:
    # Loaded now, since a program may take this folder off its path.
    imports, needs = importlib.import_module("neargpu_imports"), importlib.import_module("neargpu_needs")
    imports.before_import("neargpu", needs.meet)
    imports.before_import("torch", needs.meet)
    imports.after_import("torch", lambda: importlib.import_module(_ACTIVATION).activate_inherited())
    imports.stand_in(imports.CUPY, lambda name: importlib.import_module(_ACTIVATION).cupy_module(name))
    if "NEARGPU_PYTHON" in os.environ and sys.version_info >= needs.OLDEST_PYTHON:  # not for a mere activate()
        # A node lists this machine's own GPUs, wherever it was started.
        imports.stand_in(("pynvml",), lambda name: importlib.import_module(_NVML).module(name), "neargpu.devices")


def _run_shadowed() -> None:
    """Run the environment's own sitecustomize, which ours hides."""
    # By content, since another copy of NearGPU may have put its own folder on the path.
    others = [entry for entry in sys.path if not os.path.exists(entry + os.sep + "neargpu_imports.py")]  # noqa: PTH110
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


def start() -> None:
    sys.meta_path.insert(0, _Fallback())
    _add_libraries()
    if os.environ.pop("NEARGPU_MAIN", None):
        _arrange_summary()
    if "NEARGPU_ACTIVE" in os.environ:
        _arrange_activation()
    _run_shadowed()
