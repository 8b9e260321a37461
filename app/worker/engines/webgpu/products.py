"""Matrix products. One with a vector is a fused reduction, since it would fill only a line of each tile."""

import math
from typing import Any

import numpy as np

from ....protocol.ops.webgpu import MAX_ELEMENTS
from . import shaders
from .arranging import ravel, reshape
from .functions import promoted
from .fusion import Fusion
from .queue import MAX_LOAD
from .reductions import reduce
from .views import View, axes_of, common_shape, packed

_THIN = 4  # rows or columns, up to which a tile is not worth loading


def _matrices(fusion: Fusion, a: View, b: View) -> View:
    batch = common_shape([a.shape[:-2], b.shape[:-2]])
    (rows, depth), columns, kind = a.shape[-2:], b.shape[-1], promoted(a.kind + b.kind)
    if depth != b.shape[-2]:
        raise ValueError(f"shapes {a.shape} and {b.shape} are not aligned")
    shape = (*batch, rows, columns)
    if not (terms := math.prod(shape) * depth):
        return fusion.copy(0, kind, shape)
    a, b = fusion.cast(a, kind), fusion.cast(b, kind)
    if min(rows, columns) <= _THIN and terms <= MAX_ELEMENTS:
        left, right = a.with_axis(a.ndim), b.with_axis(b.ndim - 2)
        return reduce("add", fusion, fusion.apply("multiply", left, right), -2)
    counting = kind.replace("b", "i")
    a, b = (fusion.computed(fusion.cast(each, counting)).spread(batch + each.shape[-2:]) for each in (a, b))
    result = fusion.allocate(counting, shape)
    assert result.storage is not None
    tiles = math.prod(batch) * -(-rows // shaders.TILE) * -(-columns // shaders.TILE)
    most = min(shaders.MOST_DEPTH, max(1, MAX_LOAD // tiles // shaders.DEPTH) * shaders.DEPTH)
    for start in range(0, depth, most):
        stop = min(depth, start + most)
        parts = a.part(a.ndim - 1, start, stop), b.part(b.ndim - 2, start, stop)
        shaders.multiply(fusion.queue, result.storage, *parts, adding=start > 0)
    return fusion.cast(result, kind)  # type: ignore[no-any-return]


def matmul(fusion: Fusion, a: View, b: View) -> View:
    if not (a.ndim and b.ndim):
        raise ValueError("an operand has no dimensions; multiply by a scalar with *")
    result = _matrices(fusion, a if a.ndim > 1 else a.with_axis(0), b if b.ndim > 1 else b.with_axis(1))
    shape = (*result.shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    return result.laid_out(shape, packed(shape))


def tensordot(fusion: Fusion, a: View, b: View, axes: Any = 2) -> View:
    sides = (range(-axes, 0), range(axes)) if isinstance(axes, int) else [np.ravel(side).tolist() for side in axes]
    summed_a, summed_b = (axes_of(tuple(side), each.ndim) for side, each in zip(sides, (a, b), strict=True))
    if (inner := [a.shape[axis] for axis in summed_a]) != [b.shape[axis] for axis in summed_b]:
        raise ValueError(f"shapes {a.shape} and {b.shape} are not aligned")
    a = a.permuted([*(axis for axis in range(a.ndim) if axis not in summed_a), *summed_a])
    b = b.permuted([*summed_b, *(axis for axis in range(b.ndim) if axis not in summed_b)])
    rows, depth, columns = a.shape[: a.ndim - len(inner)], math.prod(inner), b.shape[len(inner) :]
    flat = reshape(fusion, a, (math.prod(rows), depth)), reshape(fusion, b, (depth, math.prod(columns)))
    return _matrices(fusion, *flat).laid_out(rows + columns, packed(rows + columns))


def dot(fusion: Fusion, a: View, b: View) -> View:
    return tensordot(fusion, a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else fusion.apply("multiply", a, b)


def inner(fusion: Fusion, a: View, b: View) -> View:
    return tensordot(fusion, a, b, (-1, -1)) if a.ndim and b.ndim else fusion.apply("multiply", a, b)


def vdot(fusion: Fusion, a: View, b: View) -> View:
    return matmul(fusion, ravel(fusion, a), ravel(fusion, b))


def outer(fusion: Fusion, a: View, b: View) -> View:
    return fusion.apply("multiply", ravel(fusion, a).with_axis(1), ravel(fusion, b))
