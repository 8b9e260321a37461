"""Operations that lay elements out anew: reshaping, joining, repeating."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....protocol.ops.arrays import as_shape
from ....protocol.ops.webgpu import check_shape
from .functions import promoted
from .fusion import Fusion
from .views import View, axes_of, packed, ramp


def reshape(fusion: Fusion, a: View, shape: Any, order: str = "C") -> View:
    lengths = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,)))
    if lengths.count(-1) == 1 and (known := -math.prod(lengths)):
        lengths = tuple(a.size // known if length == -1 else length for length in lengths)
    if math.prod(as_shape(lengths)) != a.size:
        raise ValueError(f"cannot reshape array of size {a.size} into shape {shape}")
    if order == "F":
        return reshape(fusion, a.reversed_axes(), lengths[::-1]).reversed_axes()
    return a.reshaped(lengths) or fusion.copy(a).laid_out(lengths, packed(lengths))


def contiguous(fusion: Fusion, a: View, dtype: str = "") -> View:
    a = a if a.contiguous and dtype in ("", a.kind) else fusion.copy(a, dtype)
    return a if a.ndim else a.with_axis(0)


def fortran(fusion: Fusion, a: View, dtype: str = "") -> View:
    return contiguous(fusion, a.reversed_axes(), dtype).reversed_axes()


def ravel(fusion: Fusion, a: View, order: str = "C") -> View:
    return contiguous(fusion, a.reversed_axes() if order == "F" else a).laid_out((a.size,), (1,))


def flatten(fusion: Fusion, a: View, order: str = "C") -> View:
    return fusion.copy(a.reversed_axes() if order == "F" else a).laid_out((a.size,), (1,))


def reinterpret(fusion: Fusion, a: View, dtype: np.dtype[Any]) -> View:
    if dtype.name not in (("bool",) if a.kind == "b" else ("float32", "int32")):
        raise TypeError("a view can only turn float32 into int32, or the other way")
    return a._replace(kind=dtype.kind)


def may_share_memory(fusion: Fusion, a: View, b: View) -> View:
    def end(view: View, pick: Any) -> int:
        return view.offset + sum(pick(0, (n - 1) * step) for n, step in zip(view.shape, view.strides, strict=True))

    overlap = end(a, min) <= end(b, max) and end(b, min) <= end(a, max)
    return fusion.copy(bool(a.storage is b.storage and a.size and b.size and overlap))


def concatenate(fusion: Fusion, arrays: Sequence[View], axis: int | None = 0, dtype: str = "") -> View:
    if axis is None:
        arrays, axis = [ravel(fusion, each) for each in arrays], 0
    (axis,) = axes_of(operator.index(axis), arrays[0].ndim)
    if len({(each.ndim, each.shape[:axis], each.shape[axis + 1 :]) for each in arrays}) != 1:
        raise ValueError(f"the arrays' shapes differ, other than along axis {axis}")
    shape = list(arrays[0].shape)
    shape[axis] = sum(each.shape[axis] for each in arrays)
    result, start = fusion.allocate(dtype or promoted("".join(each.kind for each in arrays)), tuple(shape)), 0
    for each in arrays:
        fusion.assign(result.part(axis, start, start := start + each.shape[axis]), each)
    return result


def stack(fusion: Fusion, arrays: Sequence[View], axis: int = 0, dtype: str = "") -> View:
    (axis,) = axes_of(operator.index(axis), arrays[0].ndim + 1)
    return concatenate(fusion, [each.with_axis(axis) for each in arrays], axis, dtype)


def vstack(fusion: Fusion, arrays: Sequence[View]) -> View:
    return concatenate(fusion, [each.by_numpy(np.atleast_2d) for each in arrays])


def hstack(fusion: Fusion, arrays: Sequence[View]) -> View:
    return concatenate(fusion, [each.by_numpy(np.atleast_1d) for each in arrays], int(arrays[0].ndim > 1))


def dstack(fusion: Fusion, arrays: Sequence[View]) -> View:
    return concatenate(fusion, [each.by_numpy(np.atleast_3d) for each in arrays], 2)


def column_stack(fusion: Fusion, arrays: Sequence[View]) -> View:
    columns = [each if each.ndim > 1 else each.by_numpy(np.atleast_2d).reversed_axes() for each in arrays]
    return concatenate(fusion, columns, 1)


def append(fusion: Fusion, arr: View, values: View, axis: int | None = None) -> View:
    return concatenate(fusion, [arr, values], axis)


def _repeated(fusion: Fusion, a: View, axis: int, count: int, inner: bool) -> View:
    """Repeat a whole axis, or with `inner` each of its elements."""
    shape, split = list(a.shape), list(a.shape)
    shape[axis] *= count
    split.insert(axis + inner, count)
    check_shape(tuple(shape), math.prod(shape))
    return fusion.copy(a.with_axis(axis + inner), shape=as_shape(split)).laid_out(tuple(shape), packed(tuple(shape)))


def repeat(fusion: Fusion, a: View, repeats: int, axis: int | None = None) -> View:
    if axis is None or not a.ndim:
        a, axis = ravel(fusion, a), axis or 0
    return _repeated(fusion, a, axes_of(axis, a.ndim)[0], operator.index(repeats), inner=True)


def tile(fusion: Fusion, a: View, reps: Any) -> View:
    counts = as_shape(reps)
    result = fusion.copy(a, shape=(1,) * (len(counts) - a.ndim) + a.shape)
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        result = result if count == 1 else _repeated(fusion, result, axis, count, inner=False)
    return result


def roll(fusion: Fusion, a: View, shift: Any, axis: Any = None) -> View:
    if axis is None:
        return reshape(fusion, roll(fusion, ravel(fusion, a), shift, 0), a.shape)
    result = None
    for places, each in np.broadcast(shift, axis):
        (at,), source = axes_of(int(each), a.ndim), result or a
        length = a.shape[at]
        cut = length - int(places) % (length or 1)
        result = concatenate(fusion, [source.part(at, cut, length), source.part(at, 0, cut)], at)
    return result or fusion.copy(a)


def diff(fusion: Fusion, a: View, n: int = 1, axis: int = -1) -> View:
    (axis,) = axes_of(axis, a.ndim)
    for _ in range(min(as_shape(n)[0], a.shape[axis])):
        length, ufunc = a.shape[axis], "not_equal" if a.kind == "b" else "subtract"
        a = fusion.apply(ufunc, a.part(axis, 1, length), a.part(axis, 0, length - 1))
    return a


def above_diagonal(rows: int, columns: int) -> View:
    """Return how far each element is above the main diagonal."""
    return ramp(as_shape((rows, columns)), (-1, 1))


def triangle(comparison: str, fusion: Fusion, m: View, k: int = 0) -> View:
    rows, columns = (m.shape * 2)[-2:] if m.ndim == 1 else m.shape[-2:]
    return fusion.where(fusion.apply(comparison, above_diagonal(rows, columns), k), m, False)


def diag(fusion: Fusion, v: View, k: int = 0) -> View:
    if v.ndim == 2:
        return v.by_numpy(np.diagonal, k)  # type: ignore[no-any-return]
    (length,) = v.shape
    result = fusion.copy(False, v.kind, (length + abs(k),) * 2)
    fusion.assign(result.by_numpy(np.diagonal, k), v)
    return result


def meshgrid(fusion: Fusion, *lines: View, indexing: str = "xy", sparse: bool = False) -> tuple[View, ...]:
    axes = [1, 0, *range(2, len(lines))] if indexing == "xy" and len(lines) > 1 else [*range(len(lines))]
    shape = tuple(lines[axis].size for axis in axes)
    thin = [
        reshape(fusion, line, [-1 if at == axis else 1 for at in range(len(lines))])
        for line, axis in zip(lines, axes, strict=True)
    ]
    return tuple(fusion.copy(each, shape=None if sparse else shape) for each in thin)
