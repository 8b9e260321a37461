"""The function behind each operation that the engine runs. It takes the fusion, and then NumPy's own arguments.

A dtype arrives as its kind, and the engine sees to `out`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ....protocol.ops.webgpu import TOTALS, UFUNCS
from . import arranging, creation, elementwise, exact, indexing, products, reductions
from .fusion import Fusion
from .views import View

Function = Callable[..., Any]

_VIEWS = """array_split broadcast_to diagonal dsplit expand_dims flip fliplr flipud hsplit matrix_transpose moveaxis
    permute_dims real rollaxis rot90 split squeeze swapaxes transpose vsplit"""


def _view(function: Function, fusion: Fusion, a: View, *args: Any, **options: Any) -> Any:
    return a.by_numpy(function, *args, **options)


def _at_least(function: Function, fusion: Fusion, *arrays: View) -> Any:
    results = tuple(each.by_numpy(function) for each in arrays)
    return results[0] if len(results) == 1 else results


def _broadcast_arrays(fusion: Fusion, *arrays: View) -> tuple[View, ...]:
    shape = np.broadcast_shapes(*(each.shape for each in arrays))
    return tuple(each.spread(shape) for each in arrays)


def _copy(fusion: Fusion, a: View, dtype: str = "", order: str = "") -> View:
    return fusion.copy(a.reversed_axes(), dtype).reversed_axes() if order == "F" else fusion.copy(a, dtype)


def _flip(fusion: Fusion, a: View, axis: Any = None) -> Any:
    return a.by_numpy(np.flip, axis) if a.ndim else a


def _of(module: Any, names: str) -> dict[str, Function]:
    return {name: getattr(module, name.rpartition(".")[2]) for name in names.split()}


_BY_NAMES: dict[str, Function] = {
    **{name: partial(elementwise.ufunc, name) for name in UFUNCS},
    **_of(elementwise, "allclose array_equal clip isclose nan_to_num reciprocal"),
    "divmod": elementwise.divmod_,
    "around round": elementwise.round_,
    "where": Fusion.where,
    **_of(reductions, "count_nonzero linalg.norm mean nanmean nansum ptp std trace var"),
    "sum": partial(reductions.total, "add"),
    "prod": partial(reductions.total, "multiply"),
    "amax max": partial(reductions.reduce, "maximum"),
    "amin min": partial(reductions.reduce, "minimum"),
    "any": partial(reductions.verdict, "add"),
    "all": partial(reductions.verdict, "multiply"),
    "argmax": partial(reductions.position, "maximum"),
    "argmin": partial(reductions.position, "minimum"),
    "cumsum": partial(reductions.scan, "add"),
    "cumprod": partial(reductions.scan, "multiply"),
    **_of(creation, "arange eye full full_like linspace"),
    "identity": creation.eye,
    "empty zeros": partial(creation.filled, 0),
    "ones": partial(creation.filled, 1),
    "empty_like zeros_like": partial(creation.filled_like, 0),
    "ones_like": partial(creation.filled_like, 1),
    **_of(creation, "random.choice random.exponential random.normal random.permutation random.randint random.state"),
    "random.uniform": creation.uniform,
    "random.random_sample": partial(creation.standard, creation.UNIT),
    "random.standard_normal": partial(creation.standard, creation.GAUSSIAN),
    "random.standard_exponential": partial(creation.standard, creation.EXPONENTIAL),
    **{name: partial(_view, getattr(np, name)) for name in _VIEWS.split()},
    **{f"atleast_{count}d": partial(_at_least, getattr(np, f"atleast_{count}d")) for count in (1, 2, 3)},
    "flip": _flip,
    "broadcast_arrays": _broadcast_arrays,
    "astype copy": _copy,
    **_of(arranging, "append column_stack diag diff dstack flatten hstack meshgrid ravel repeat reshape roll stack"),
    **_of(arranging, "may_share_memory tile vstack"),
    "concat concatenate": arranging.concatenate,
    "ascontiguousarray": arranging.contiguous,
    "asfortranarray": arranging.fortran,
    "view": arranging.reinterpret,
    "tril": partial(arranging.triangle, "less_equal"),
    "triu": partial(arranging.triangle, "greater_equal"),
    **_of(indexing, "copyto flatnonzero getitem nonzero setitem take take_along_axis"),
    **_of(products, "dot inner matmul outer tensordot vdot"),
    **exact.FUNCTIONS,
}
FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
FUNCTIONS |= {name: partial(reductions.unwrapped, FUNCTIONS[name]) for name in TOTALS}
