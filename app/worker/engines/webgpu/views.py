"""Arrays as the engine sees them: a strided view of a storage, which is a buffer or the recipe for one."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....errors import Failure
from .pool import Pool

Shape = tuple[int, ...]

_serials = itertools.count()
_NOTHING = np.empty(1, np.dtype([]))  # its elements take no bytes, so NumPy reads none whatever the strides


class Number(NamedTuple):
    kind: str  # NumPy's: f, i or b
    bits: int


class Recipe(NamedTuple):
    """One elementwise step. An operand that has a recipe of its own has this one's shape, and is computed in line."""

    code: str  # WGSL, with {0}, {1}… for the operands
    operands: tuple["View | Number | Storage", ...]  # a storage is one that the code indexes for itself
    kind: str
    shape: Shape
    reads: set[int]  # the serials of all that it rests on
    buffers: set[int]  # of those, the ones that were computed already
    loops: bool  # whether any of its steps has one


class Storage:
    __slots__ = ("buffer", "failure", "holders", "inlined", "nbytes", "pool", "recipe", "serial")

    def __init__(self, pool: Pool, nbytes: int, buffer: Any = None, recipe: Recipe | None = None) -> None:
        self.buffer = buffer
        self.pool = pool
        self.nbytes = nbytes
        self.recipe = recipe
        self.serial = next(_serials)
        self.holders = 0  # handles
        self.inlined = False  # some shader has computed it without keeping it
        self.failure: Failure | None = None  # why it could not be computed

    def __del__(self) -> None:
        if self.buffer is not None:
            self.pool.give_back(self.buffer, self.nbytes)


class View(NamedTuple):
    """An array, with strides and offset in elements. With no storage it is a ramp: each element is its own address."""

    storage: Storage | None
    kind: str
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, packed(self.shape), strict=True)
        return not self.size or all(length == 1 or stride == wanted for length, stride, wanted in pairs)

    def laid_out(self, shape: Shape, strides: Shape, offset: int | None = None) -> "View":
        return View(self.storage, self.kind, shape, strides, self.offset if offset is None else offset)

    def permuted(self, axes: Sequence[int]) -> "View":
        return self.laid_out(tuple(self.shape[axis] for axis in axes), tuple(self.strides[axis] for axis in axes))

    def reversed_axes(self) -> "View":
        return self.laid_out(self.shape[::-1], self.strides[::-1])

    def part(self, axis: int, start: int, stop: int) -> "View":
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return self.laid_out(shape, self.strides, self.offset + start * self.strides[axis])

    def with_axis(self, axis: int) -> "View":
        return self.laid_out(
            (*self.shape[:axis], 1, *self.shape[axis:]), (*self.strides[:axis], 0, *self.strides[axis:])
        )

    def spread(self, shape: Shape) -> "View":
        """Broadcast it. Leading ones may be dropped, as in an assignment."""
        if shape == self.shape:
            return self
        extra = max(0, self.ndim - len(shape))
        pairs = list(zip(self.shape[::-1], (*shape[::-1], *(1,) * extra), self.strides[::-1], strict=False))
        if any(own not in (1, wanted) for own, wanted, _ in pairs):
            raise ValueError(f"could not broadcast an array from shape {self.shape} into shape {shape}")
        strides = [0 if own == 1 else stride for own, _, stride in pairs[: len(shape)]]
        return self.laid_out(shape, (0,) * (len(shape) - len(strides)) + tuple(strides[::-1]))

    def reshaped(self, shape: Shape) -> "View | None":
        """Return a view of another shape, or None where that takes a copy."""
        if self.contiguous:
            return self.laid_out(shape, packed(shape))
        lengths, (steps,) = collapsed(self.shape, (self.strides,))
        runs, strides, left, step = list(zip(lengths, steps, strict=True)), [], 1, 0
        for length in reversed(shape):
            if left == 1 and length > 1:
                left, step = runs.pop()
            if left % length:
                return None
            strides.append(step)
            left, step = left // length, step * length
        return self.laid_out(shape, tuple(strides[::-1]))

    def by_numpy(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Have NumPy check the arguments of a function that only makes views, and lay those views out."""
        phantom = np.lib.stride_tricks.as_strided(_NOTHING, self.shape, self.strides, writeable=False)
        results, origin = function(phantom, *args, **options), phantom.ctypes.data - self.offset

        def view(result: Any) -> View:
            return self.laid_out(result.shape, result.strides, result.ctypes.data - origin if result.size else 0)

        return tuple(map(view, results)) if isinstance(results, list | tuple) else view(results)


@functools.lru_cache(4096)
def packed(shape: Shape) -> Shape:
    """Return the strides of C order."""
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[::-1] if shape else ()


def ramp(shape: Shape, strides: Shape | None = None, offset: int = 0) -> View:
    return View(None, "i", shape, packed(shape) if strides is None else strides, offset)


@functools.lru_cache(4096)
def collapsed(shape: Shape, layouts: tuple[Shape, ...]) -> tuple[Shape, tuple[Shape, ...]]:
    """Merge the axes that every layout steps through evenly. Each axis that is left costs a shader a division."""
    lengths: list[int] = []
    columns: list[Shape] = []
    for length, *steps in zip(shape, *layouts, strict=True):
        if length == 1:
            continue
        if lengths and all(outer == step * length for outer, step in zip(columns[-1], steps, strict=True)):
            length *= lengths.pop()
            columns.pop()
        lengths.append(length)
        columns.append(tuple(steps))
    if not lengths:
        return (1,), ((0,),) * len(layouts)
    return tuple(lengths), tuple(zip(*columns, strict=True))


def axes_of(axis: Any, ndim: int) -> Shape:
    """Return the axes that an argument names, from 0. None is all of them."""
    return tuple(range(ndim)) if axis is None else tuple(np.lib.array_utils.normalize_axis_tuple(axis, ndim))


def common_shape(shapes: Sequence[Shape]) -> Shape:
    return shapes[0] if len(set(shapes)) == 1 else tuple(np.broadcast_shapes(*shapes))
