"""Reductions and scans. A reduction computes the elementwise chain before it in line."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ....protocol.ops.webgpu import INT32, lacking
from . import shaders
from .functions import loop_of, number
from .fusion import Fusion
from .views import Shape, View, axes_of, packed, ramp

# What leaves another operand as it is, by ufunc: for floats, integers and booleans.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add": (0, 0, False),
    "multiply": (1, 1, True),
    "maximum": (-np.inf, INT32[0], False),
    "minimum": (np.inf, INT32[-1], True),
}


def _axes(a: View, axis: Any) -> Shape:
    return () if not a.ndim and axis in (0, -1) else axes_of(axis, a.ndim)


def _count(a: View, axis: Any) -> int:
    return math.prod(a.shape[at] for at in _axes(a, axis))


def _reduced_shape(a: View, axis: Any, keepdims: bool) -> Shape:
    axes = _axes(a, axis)
    return tuple(1 if at in axes else n for at, n in enumerate(a.shape) if keepdims or at not in axes)


def reduce(ufunc: str, fusion: Fusion, a: View, axis: Any = None, keepdims: bool = False) -> View:
    axes, shape, kind = sorted(_axes(a, axis)), _reduced_shape(a, axis, keepdims), a.kind
    neutral, code = number(_NEUTRAL[ufunc]["fib".index(kind)], kind), loop_of(ufunc, 2 * kind, None).code
    outputs, length = math.prod(shape), _count(a, axis)
    if not length and ufunc in ("maximum", "minimum"):
        raise ValueError(f"zero-size array to reduction operation {ufunc} which has no identity")
    if not a.size:
        return fusion.copy(neutral, shape=shape)
    if a.storage and a.storage.recipe and a.storage.recipe.loops:  # loops within loops would meet lavapipe's limit
        fusion.computed(a)
    while True:
        kept = [at for at in range(a.ndim) if at not in axes]
        innermost = min(range(a.ndim), key=lambda at: (a.shape[at] == 1, abs(a.strides[at])), default=0) in axes
        _, parts = shaders.lanes_and_parts(length, innermost)
        partial = fusion.allocate(kind, (outputs, parts) if innermost else (parts, outputs))
        assert partial.storage is not None
        fusion.fused(a, a.shape)
        shaders.reduce(fusion.queue, partial.storage, a, (*kept, *axes), len(kept), innermost, code, neutral)
        if parts == 1:
            return partial.laid_out(shape, packed(shape))
        a, axes, length = partial, [int(innermost)], parts


def total(ufunc: str, fusion: Fusion, a: View, axis: Any = None, dtype: str = "", keepdims: bool = False) -> View:
    return reduce(ufunc, fusion, fusion.cast(a, dtype or a.kind.replace("b", "i")), axis, keepdims)


def unwrapped(function: Callable[..., View], fusion: Fusion, a: View, **options: Any) -> View:
    """Refuse a total of integers that has wrapped, which shows as a gap of 2**32 from the same total in float32."""
    result = function(fusion, a, **options)
    if a.kind == "i" and "dtype" not in options and result.size:
        floats = fusion.cast(a, "f")
        rounding = fusion.apply("multiply", function(fusion, fusion.apply("absolute", floats), **options), 2.0**-16)
        gap = fusion.apply("absolute", fusion.apply("subtract", function(fusion, floats, **options), result))
        near = fusion.apply("less", fusion.apply("add", gap, rounding), 2.0**31)
        if not fusion.download(verdict("multiply", fusion, near)):
            raise OverflowError("The total does not fit int32, the WebGPU engine's only integer. Give dtype=float32.")
    return result


def verdict(ufunc: str, fusion: Fusion, a: View, axis: Any = None, keepdims: bool = False) -> View:
    return reduce(ufunc, fusion, fusion.cast(a, "b"), axis, keepdims)


def count_nonzero(fusion: Fusion, a: View, axis: Any = None) -> View:
    return total("add", fusion, fusion.cast(a, "b"), axis)


def ptp(fusion: Fusion, a: View, axis: Any = None, keepdims: bool = False) -> View:
    return fusion.apply("subtract", *(reduce(ufunc, fusion, a, axis, keepdims) for ufunc in ("maximum", "minimum")))


def mean(fusion: Fusion, a: View, axis: Any = None, dtype: str = "", keepdims: bool = False) -> View:
    return fusion.apply("divide", total("add", fusion, a, axis, dtype or "f", keepdims), float(_count(a, axis)))


def var(fusion: Fusion, a: View, axis: Any = None, dtype: str = "", ddof: float = 0, keepdims: bool = False) -> View:
    squares = fusion.apply("square", fusion.apply("subtract", a, mean(fusion, a, axis, dtype, keepdims=True)))
    return fusion.apply("divide", reduce("add", fusion, squares, axis, keepdims), float(max(_count(a, axis) - ddof, 0)))


def std(fusion: Fusion, a: View, **options: Any) -> View:
    return fusion.apply("sqrt", var(fusion, a, **options))


def nansum(fusion: Fusion, a: View, **options: Any) -> View:
    return total("add", fusion, fusion.where(fusion.apply("isnan", a), False, a), **options)


def nanmean(fusion: Fusion, a: View, axis: Any = None, dtype: str = "", keepdims: bool = False) -> View:
    counts = total("add", fusion, fusion.apply("equal", a, a), axis, keepdims=keepdims)
    return fusion.apply("divide", nansum(fusion, a, axis=axis, dtype=dtype or "f", keepdims=keepdims), counts)


def position(ufunc: str, fusion: Fusion, a: View, axis: int | None = None, keepdims: bool = False) -> View:
    """Find the extreme, and then the first element that has it. A NaN is the extreme wherever there is one."""
    axes = _axes(a, axis if axis is None else operator.index(axis))
    best = reduce(ufunc, fusion, a, axes, keepdims=True)
    steps = packed(a.shape) if axis is None else tuple(int(at in axes) for at in range(a.ndim))
    found = fusion.apply("logical_or", fusion.apply("equal", a, best), fusion.apply("isnan", a))
    return reduce("minimum", fusion, fusion.where(found, ramp(a.shape, steps), INT32[-1]), axes, keepdims)


def norm(fusion: Fusion, x: View, ord: Any = None, axis: Any = None, keepdims: bool = False) -> View:
    x, of_vectors = fusion.cast(x, "f"), len(_axes(x, axis)) == 1
    if ord is None or ord == (2 if of_vectors else "fro"):
        return fusion.apply("sqrt", reduce("add", fusion, fusion.apply("square", x), axis, keepdims))
    if not of_vectors:
        raise lacking(f"linalg.norm of a matrix with ord={ord}")
    return reduce("add" if ord == 1 else "maximum", fusion, fusion.apply("absolute", x), axis, keepdims)


def trace(fusion: Fusion, a: View, dtype: str = "", **options: Any) -> View:
    return total("add", fusion, a.by_numpy(np.diagonal, **options), -1, dtype)


def scan(ufunc: str, fusion: Fusion, a: View, axis: int | None = None, dtype: str = "") -> View:
    """Accumulate along an axis, in passes that each double how far back an element has looked."""
    result = fusion.copy(a, dtype or a.kind.replace("b", "i"))
    if axis is None or not a.ndim:
        result, axis = result.laid_out((a.size,), (1,)), axis or 0
    (axis,) = axes_of(operator.index(axis), result.ndim)
    length, reach = result.shape[axis], 1
    while reach < length and a.size:
        later, earlier = result.part(axis, reach, length), result.part(axis, 0, length - reach)
        fusion.assign(later, fusion.apply(ufunc, earlier, later))
        reach *= 2
    return result
