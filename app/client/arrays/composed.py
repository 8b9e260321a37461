"""NumPy's functions that take a callback, or that are only a few calls of others."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import BadInput
from . import shapes
from .array import Array
from .creation import Functions


class Composed(Functions):
    def delete(self, arr: Any, indices: Any, axis: int | None = None) -> Any:
        array = self._place.array(arr)
        array, axis = (array.ravel(), 0) if axis is None else (array, axis)
        kept = self._call("ones", array.shape[shapes.axis_index(axis, array.ndim)], bool, device=array.device)
        kept[list(indices) if isinstance(indices, tuple) else indices] = False
        return self._call("compress", kept, array, axis)

    def select(self, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
        if len(condlist) != len(choicelist) or not len(condlist):
            raise BadInput("select takes as many choices as conditions, and at least one.")
        chosen = self._place.array(default, self._xp.result_type(*choicelist, default))
        for condition, choice in reversed([*zip(condlist, choicelist, strict=True)]):
            chosen = self._call("where", condition, choice, chosen)
        return chosen

    def piecewise(self, x: Array, condlist: Any, funclist: Any) -> Any:
        conditions = [condlist] if isinstance(condlist, Array) and condlist.ndim == x.ndim else [*condlist]
        if len(funclist) == len(conditions) + 1:
            conditions.append(~self._xp.stack(conditions).any(0))
        result = self._call("zeros_like", x, device=x.device)
        for condition, piece in zip(conditions, funclist, strict=True):
            result[condition] = piece(x[condition]) if callable(piece) else piece
        return result

    def apply_along_axis(self, func1d: Callable[..., Any], axis: int, arr: Array, *args: Any, **kwargs: Any) -> Any:
        axis, lines = shapes.axis_index(axis, arr.ndim), self._call("moveaxis", arr, axis, -1)
        results = self._xp.stack([func1d(lines[at], *args, **kwargs) for at in np.ndindex(lines.shape[:-1])])
        made = range(arr.ndim - 1, arr.ndim + results.ndim - 2)
        results = results.reshape(lines.shape[:-1] + results.shape[1:])
        return self._call("moveaxis", results, made, range(axis, axis + len(made)))

    def apply_over_axes(self, func: Callable[..., Any], a: Array, axes: Any) -> Any:
        for axis in np.ravel(axes).tolist():
            result = func(a, axis := shapes.axis_index(axis, a.ndim))
            a = result if result.ndim == a.ndim else self._call("expand_dims", result, axis)
        return a

    def gradient(self, f: Any, *spacing: Any, axis: Any = None, edge_order: int = 1) -> Any:
        f = self._place.array(f)
        axes = range(f.ndim) if axis is None else np.ravel(axis).tolist()
        steps = spacing * len(axes) if len(spacing) == 1 else spacing or (1.0,) * len(axes)
        if len(steps) != len(axes):
            raise BadInput("gradient takes one spacing, or one for each axis.")
        pairs = zip(steps, axes, strict=True)
        parts = tuple(self._call("gradient", f, step, axis=at, edge_order=edge_order) for step, at in pairs)
        return parts[0] if len(parts) == 1 else parts

    def diag_indices_from(self, arr: Array) -> Any:
        return self._call("diag_indices", arr.shape[0], arr.ndim)

    def tril_indices_from(self, arr: Array, k: int = 0) -> Any:
        return self._call("tril_indices", arr.shape[-2], k, arr.shape[-1])

    def triu_indices_from(self, arr: Array, k: int = 0) -> Any:
        return self._call("triu_indices", arr.shape[-2], k, arr.shape[-1])

    def mask_indices(self, n: int, mask_func: Callable[..., Any], k: int = 0) -> Any:
        return self._call("nonzero", mask_func(self._call("ones", (n, n), bool), k))

    def nan_to_num(self, x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
        cleaned = self._call("nan_to_num", x, nan=nan, posinf=posinf, neginf=neginf)
        if copy:
            return cleaned
        x[...] = cleaned
        return x

    def isfortran(self, a: Array) -> bool:
        return a.flags.fnc

    def array2string(self, a: Array, *args: Any, **options: Any) -> str:
        return np.array2string(a.get(), *args, **options)

    def array_str(self, a: Array, *args: Any, **options: Any) -> str:
        return np.array_str(a.get(), *args, **options)

    def array_repr(self, a: Array, *args: Any, **options: Any) -> str:
        return np.array_repr(a.get(), *args, **options)
