"""Builds `gpu.xp` from the allowlist, from the functions that are made of those, and from what needs no lender."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from ..errors import unknown_operation
from ..protocol.ops.arrays import DTYPES
from ..protocol.ops.operations import OPERATIONS
from .arrays.array import ON_THE_HOST, Array
from .arrays.composed import Composed
from .arrays.creation import Creation, Grid, Joiner
from .arrays.dispatch import Dispatcher
from .arrays.filtering import Filtering
from .arrays.interop import API_VERSIONS
from .arrays.place import Place
from .arrays.random import random_members
from .arrays.scientific import scipy_members
from .arrays.signature import phantom
from .arrays.standard import Linalg, Standard
from .arrays.ufuncs import Ufunc, forwarded
from .kernels import kernel_classes

_FROM_NUMPY = """base_repr binary_repr bool_ broadcast_shapes byte cdouble complexfloating csingle double dtype e
    errstate euler_gamma exceptions floating generic get_printoptions half index_exp inexact inf int_ intc integer intp
    isdtype issubdtype iterable long longlong mintypecode nan ndindex newaxis number pi printoptions promote_types s_
    set_printoptions short signedinteger single typename ubyte uint uintc uintp ulong ulonglong unsignedinteger
    ushort"""
_ABOUT_TYPES = "can_cast common_type iscomplexobj isrealobj isscalar ndim result_type shape size"
_ONLY_METHODS = ("getitem", "setitem", "view", "flatten")


class Namespace(ModuleType):
    def __getattr__(self, member: str) -> Any:
        raise unknown_operation(f"{self.__name__}.{member}", "NearGPU", ON_THE_HOST)

    def __repr__(self) -> str:
        return f"<{self.__name__}, computed on a lender>"


def members_of(owner: object) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in dir(owner) if not name.startswith("_")}


def _on_types(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def on_phantoms(*args: Any, **kwargs: Any) -> Any:
        return function(*(phantom(arg.shape, arg.dtype) if isinstance(arg, Array) else arg for arg in args), **kwargs)

    return on_phantoms


def add_members(namespace: Namespace, members: dict[str, Any]) -> Namespace:
    """Add members to a namespace. The dots in their names lead to namespaces within."""
    for path, member in members.items():
        owner, (*groups, name) = namespace, path.split(".")
        for group in groups:
            owner = vars(owner).get(group) or vars(owner).setdefault(group, Namespace(f"{owner.__name__}.{group}"))
        vars(owner)[name] = member
    return namespace


def build_namespace(place: Place, name: str, scipy: str) -> Namespace:
    """Build the array namespace `name`. Its `_scipy` is what CuPy calls `cupyx.scipy`, under the name `scipy`."""
    xp = Namespace(name)
    functions = {path: forwarded(place, operation) for path, operation in OPERATIONS.items()}
    plain = {
        path: function
        for path, function in functions.items()
        if path.rpartition(".")[0] in ("", "fft", "linalg") and path not in _ONLY_METHODS
    }
    standard = Standard(place, xp)
    members = {
        **plain,
        **{path: getattr(np, path) for path in _FROM_NUMPY.split()},
        **{path: _on_types(getattr(np, path)) for path in _ABOUT_TYPES.split()},
        **{path: dtype.type for path, dtype in DTYPES.items()},
        **members_of(Creation(place, xp)),
        **members_of(Composed(place, xp)),
        **members_of(standard),
        **{f"linalg.{path}": member for path, member in members_of(Linalg(place, xp)).items()},
        **{f"random.{path}": member for path, member in random_members(place, xp).items()},
        **kernel_classes(place.current),
        "mgrid": Grid(xp, dense=True),
        "ogrid": Grid(xp, dense=False),
        "r_": Joiner(xp, in_columns=False),
        "c_": Joiner(xp, in_columns=True),
        "ndarray": Array,
        "ufunc": Ufunc,
        "__array_api_version__": API_VERSIONS[-1],
        "__array_namespace_info__": standard._info,
        "_scipy": add_members(Namespace(scipy), scipy_members(functions, members_of(Filtering(place, xp)))),
    }
    return add_members(xp, members)


def make_namespace(dispatcher: Dispatcher) -> Namespace:
    dispatcher.xp = namespace = build_namespace(Place(lambda: dispatcher), "xp", "scipy")
    return namespace
