"""Indexing and assignment. Index arrays become an array of addresses. Out of range they wrap, as in CuPy."""

import operator
from typing import Any

import numpy as np

from ....protocol.ops.webgpu import lacking
from . import shaders
from .arranging import reshape
from .functions import word
from .fusion import Fusion, Operand
from .views import View, axes_of, common_shape, ramp

Index = tuple[Any, ...]


def nonzero(fusion: Fusion, a: View) -> tuple[View, ...]:
    """Find the nonzero elements on the worker's own CPU, since the result's size must be known here."""
    host = fusion.download(a)
    count = int(np.count_nonzero(host))
    results = [fusion.allocate("i", (count,)) for _ in a.shape]
    return tuple(map(fusion.fill, results, np.nonzero(host)))


def flatnonzero(fusion: Fusion, a: View) -> View:
    return nonzero(fusion, reshape(fusion, a, a.size))[0]


def _is_mask(part: Any) -> bool:
    return isinstance(part, View) and part.kind == "b"


def _axes_taken(part: Any) -> int:
    return part.ndim if _is_mask(part) else int(part is not None and part is not ...)


def _select(fusion: Fusion, a: View, index: Index) -> tuple[View, View | None]:
    """Return the view that an index selects. If it has arrays, return the addresses of what it selects as well."""
    if any(type(part) is bool or (_is_mask(part) and not part.ndim) for part in index):
        raise lacking("indexing by a single bool")
    ellipsis = () if any(part is ... for part in index) else (...,)
    if not any(isinstance(part, View) for part in index):
        return a.by_numpy(operator.getitem, (*index, *ellipsis)), None
    basic: list[Any] = []
    picks: dict[int, Any] = {}  # by axis of the view that the rest of the index selects
    positions, axis = [], 0
    spanned = a.ndim - sum(map(_axes_taken, index))
    for at, part in enumerate(index):
        if part is None or part is ... or isinstance(part, slice):
            basic.append(part)
            axis += spanned if part is ... else 1
        else:
            picks[axis] = part
            positions.append(at)
            basic += [slice(None)] * _axes_taken(part)
            axis += _axes_taken(part)
    view: View = a.by_numpy(operator.getitem, (*basic, *ellipsis))
    for axis, mask in [(axis, part) for axis, part in picks.items() if _is_mask(part)]:
        if mask.shape != view.shape[axis : axis + mask.ndim]:
            raise IndexError(f"a mask of shape {mask.shape} does not match an array of shape {a.shape}")
        picks |= dict(enumerate(nonzero(fusion, mask), axis))
    together = positions[-1] - positions[0] == len(positions) - 1
    return view, _addresses(fusion, view, picks, min(picks) if together else 0)


def _addresses(fusion: Fusion, view: View, picks: dict[int, Any], position: int) -> View:
    """Return the addresses of what is picked. The index arrays' shape replaces the picked axes, at `position`."""
    try:
        picked = common_shape([part.shape for part in picks.values() if isinstance(part, View)])
    except ValueError as error:
        raise IndexError(f"indexing arrays do not fit each other: {error}") from None
    rest = [axis for axis in range(view.ndim) if axis not in picks]
    lengths, strides = [view.shape[axis] for axis in rest], [view.strides[axis] for axis in rest]
    lengths[position:position], strides[position:position] = picked, [0] * len(picked)
    offset, terms = view.offset, []
    for axis, part in picks.items():
        length, stride = view.shape[axis], view.strides[axis]
        if not isinstance(part, View):
            if not -length <= operator.index(part) < length:
                raise IndexError(f"index {part} is out of bounds for an axis with size {length}")
            offset += part % length * stride
        elif part.kind != "i":
            raise IndexError("arrays used as indices must be of integer (or boolean) type")
        elif not length and all(picked):
            raise IndexError("cannot take elements from an axis with size 0")
        else:
            trailing = len(rest) - position
            column = part.laid_out(part.shape + (1,) * trailing, part.strides + (0,) * trailing)
            terms.append((column, word(length), word(stride)))
    addresses = ramp(tuple(lengths), tuple(strides), offset)
    for term in terms:
        addresses = fusion.step("{0} + int_remainder({1}, {2}) * {3}", "i", addresses, *term)
    return addresses


def _gather(fusion: Fusion, view: View, addresses: View) -> View:
    assert view.storage is not None
    return fusion.step(shaders.DECODE[view.kind].format("{0}[{1}]"), view.kind, view.storage, addresses)


def getitem(fusion: Fusion, a: View, index: Index) -> View:
    view, addresses = _select(fusion, a, index)
    return view if addresses is None else _gather(fusion, view, addresses)


def setitem(fusion: Fusion, a: View, index: Index, value: Operand) -> None:
    mask = index[0] if len(index) == 1 and _is_mask(index[0]) else None
    if mask is not None and mask.shape == a.shape[: mask.ndim] and (not isinstance(value, View) or value.size == 1):
        # One value for all needs no count.
        trailing = a.ndim - mask.ndim
        where = mask.laid_out(mask.shape + (1,) * trailing, mask.strides + (0,) * trailing)
        copyto(fusion, a, value, where=where)
    else:
        view, addresses = _select(fusion, a, index)
        fusion.assign(view, value, addresses)


def copyto(fusion: Fusion, dst: View, src: Operand, casting: str = "", where: View | None = None) -> None:
    source = fusion.cast(src.spread(dst.shape) if isinstance(src, View) else src, dst.kind)
    fusion.assign(dst, source if where is None else fusion.where(where, source, dst))


def _along(fusion: Fusion, a: View, axis: int | None) -> tuple[View, int]:
    if axis is None or not a.ndim:
        a, axis = reshape(fusion, a, -1), axis or 0
    return a, axes_of(operator.index(axis), a.ndim)[0]


def take(fusion: Fusion, a: View, indices: View, axis: int | None = None) -> View:
    a, axis = _along(fusion, a, axis)
    indices = fusion.cast(indices, "i") if indices.kind == "b" else indices
    return _gather(fusion, a, _addresses(fusion, a, {axis: indices}, axis))


def take_along_axis(fusion: Fusion, arr: View, indices: View, axis: int | None) -> View:
    a, axis = _along(fusion, arr, axis)
    if a.ndim != indices.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    places = [ramp(tuple(n if other == at else 1 for other in range(a.ndim))) for at, n in enumerate(a.shape)]
    return _gather(fusion, a, _addresses(fusion, a, dict(enumerate(places)) | {axis: indices}, 0))
