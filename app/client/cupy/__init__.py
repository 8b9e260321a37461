"""Stands in for `cupy` and `cupyx`: a thin layer over the arrays of `gpu.xp`, on the devices that "cuda" stands for."""

import functools
from types import ModuleType

import numpy as np

from ...errors import SetupError, Unsupported
from ..arrays.array import ON_THE_HOST
from ..arrays.place import Place
from ..namespace import Namespace, add_members, build_namespace
from ..registry import Registry
from .cuda import cuda_members
from .devices import Devices
from .extensions import cupyx_members
from .host import host_members
from .memory import Pools

VERSION = "14.0.0"  # of the interface that it follows

_ALIASES = {
    "row_stack": "vstack",
    "trapz": "trapezoid",
    "round_": "round",
    "product": "prod",
    "cumproduct": "cumprod",
    "alltrue": "all",
    "sometrue": "any",
    "float_": "float64",
    "complex_": "complex128",
    "cfloat": "complex128",
    "fromDlpack": "from_dlpack",
    "Inf": "inf",
    "NaN": "nan",
}


class Missing(Unsupported, ModuleNotFoundError):
    pass


def _listed(module: ModuleType, name: str) -> dict[str, ModuleType]:
    """Name a namespace and all those within it. One that has two names is listed under both."""
    vars(module).setdefault("__path__", [])
    inner = {key: each for key, each in vars(module).items() if isinstance(each, Namespace) and key[0] != "_"}
    return {name: module} | {
        path: found for key, each in inner.items() for path, found in _listed(each, f"{name}.{key}").items()
    }


@functools.cache
def _modules(registry: Registry) -> dict[str, ModuleType]:
    if np.__version__.startswith("1."):
        raise SetupError(f"This program has NumPy {np.__version__}, and NearGPU's CuPy needs NumPy 2. Upgrade it.")
    devices = Devices(registry)
    place = Place(devices.current_dispatcher, roams=True, confined=lambda: devices.current.confined)
    cupy = devices.xp = build_namespace(place, "cupy", "cupyx.scipy")
    pools = Pools(devices)
    add_members(
        cupy,
        {
            "__version__": VERSION,
            "get_default_memory_pool": lambda: pools.default,
            "get_default_pinned_memory_pool": lambda: pools.pinned,
            "is_available": lambda: True,
            "cuda.compiler.CompileException": cupy.CompileException,
            "show_config": devices.show,
            **{alias: getattr(cupy, name) for alias, name in _ALIASES.items()},
            **host_members(cupy),
            **{f"cuda.{name}": each for name, each in cuda_members(devices, pools).items()},
        },
    )
    cupyx = add_members(Namespace("cupyx"), cupyx_members(cupy))
    return _listed(cupy, "cupy") | _listed(cupyx, "cupyx")


def module(registry: Registry, name: str) -> ModuleType:
    if (found := _modules(registry).get(name)) is None:
        raise Missing(f"{name} is not among the parts of CuPy that NearGPU forwards. {ON_THE_HOST}")
    return found
