"""New arrays, random ones among them. Each is a recipe, so it takes no memory if it only feeds a chain."""

import math
import operator
from typing import Any

import numpy as np

from ....protocol.ops.arrays import as_shape
from ....protocol.ops.webgpu import INT32, lacking
from .arranging import above_diagonal
from .functions import number, promoted, word
from .fusion import Fusion, Operand, kind_of, shape_of
from .pool import WORD
from .views import Number, Shape, View, common_shape, ramp

State = np.random.Generator  # gives each draw its key


def full(fusion: Fusion, shape: Any, fill_value: Operand, dtype: str = "", order: str = "") -> View:
    if order == "F":
        value = fill_value.spread(as_shape(shape)).reversed_axes() if isinstance(fill_value, View) else fill_value
        return fusion.copy(value, dtype, as_shape(shape)[::-1]).reversed_axes()
    return fusion.copy(fill_value, dtype, as_shape(shape))


def filled(value: float, fusion: Fusion, shape: Any, dtype: str = "f", order: str = "") -> View:
    return full(fusion, shape, value, dtype, order)


def full_like(
    fusion: Fusion, a: View, fill_value: Operand, dtype: str = "", order: str = "", shape: Any = None
) -> View:
    return full(fusion, a.shape if shape is None else shape, fill_value, dtype or a.kind, order)


def filled_like(value: float, fusion: Fusion, a: View, **options: Any) -> View:
    return full_like(fusion, a, value, **options)


def eye(fusion: Fusion, rows: int, M: int | None = None, k: int = 0, dtype: str = "f") -> View:
    return fusion.copy(fusion.apply("equal", above_diagonal(rows, rows if M is None else M), k), dtype)


def _line(fusion: Fusion, start: float, step: float, count: int) -> View:
    """Count from the point nearest to zero, so that no digit of float32 is lost to cancellation."""
    start, step, shape = float(start), float(step), as_shape(count)
    nearest = round(min(-start / step, count - 1)) if start * step < 0 and count and math.isfinite(start) else 0
    origin = start + nearest * step if nearest else start
    line = fusion.apply("add", fusion.apply("multiply", ramp(shape, offset=-nearest), step), origin)
    return fusion.where(ramp(shape), line, start) if nearest else line  # the first is exact


def arange(fusion: Fusion, start: float, stop: float, step: float, dtype: str = "") -> View:
    count = max(0, math.ceil((stop - start) / step))
    if (dtype or promoted("i" + "".join(map(kind_of, (start, stop, step))))) == "f":
        return _line(fusion, start, step, count)
    first, stride = int(start), int(start + step) - int(start)
    for end in (first, first + stride * (count - 1)) if count else ():
        number(end, "i")  # which refuses what does not fit
    return fusion.copy(ramp((count,), (stride,), first), dtype)


def linspace(fusion: Fusion, start: float, stop: float, num: int = 50, endpoint: bool = True, dtype: str = "f") -> View:
    if dtype != "f":
        raise lacking("linspace of integers")
    line = _line(fusion, start, (stop - start) / max(1, num - bool(endpoint)), num)
    return (
        fusion.where(fusion.apply("equal", ramp((num,)), num - 1), float(stop), line) if endpoint and num > 1 else line
    )


def state(fusion: Fusion, seed: int) -> State:
    return np.random.default_rng(operator.index(seed))


def _draw(fusion: Fusion, source: State, code: str, kind: str, shape: Shape, *more: Number) -> View:
    key = map(word, source.integers(2**32, size=2).tolist())
    return fusion.step(code.replace("drawn", "threefry({0}, {1}, {2})"), kind, *key, ramp(shape), *more)


def standard(code: str, fusion: Fusion, source: State, *parameters: Operand, size: Any = None) -> View:
    shape = common_shape([(), *map(shape_of, parameters)]) if size is None else as_shape(size)
    return _draw(fusion, source, code, "f", shape)


UNIT, GAUSSIAN, EXPONENTIAL = "unit(drawn.x)", "gaussian(drawn)", "exponential(drawn.x)"


def _stretched(fusion: Fusion, code: str, source: State, start: Operand, scale: Operand, size: Any) -> View:
    drawn = standard(code, fusion, source, start, scale, size=size)
    return fusion.apply("add", fusion.apply("multiply", drawn, scale), start)


def _checked_scale(scale: Operand) -> Operand:
    if not isinstance(scale, View) and scale < 0:
        raise ValueError("scale < 0")
    return scale


def normal(fusion: Fusion, source: State, loc: Operand = 0.0, scale: Operand = 1.0, size: Any = None) -> View:
    return _stretched(fusion, GAUSSIAN, source, loc, _checked_scale(scale), size)


def exponential(fusion: Fusion, source: State, scale: Operand = 1.0, size: Any = None) -> View:
    return _stretched(fusion, EXPONENTIAL, source, 0.0, _checked_scale(scale), size)


def uniform(fusion: Fusion, source: State, low: Operand = 0.0, high: Operand = 1.0, size: Any = None) -> View:
    plain = not (isinstance(low, View) or isinstance(high, View))
    return _stretched(fusion, UNIT, source, low, high - low if plain else fusion.apply("subtract", high, low), size)


def randint(fusion: Fusion, source: State, low: int, high: int, size: Any = (), dtype: str = "i") -> View:
    if low >= high:
        raise ValueError("low >= high")
    if low not in INT32 or high - 1 not in INT32:
        raise OverflowError("its bounds are beyond int32, the WebGPU engine's only integer")
    return _draw(fusion, source, "{3} + under_span(drawn, {4})", "i", as_shape(size), word(low), word(high - low))


def permutation(fusion: Fusion, source: State, n: int) -> View:
    """Shuffle a range on the worker's own CPU, since the engine has no sort."""
    result = fusion.allocate("i", (max(0, operator.index(n)),))
    return fusion.fill(result, source.permutation(np.arange(n, dtype=np.int32)))


def choice(fusion: Fusion, source: State, count: int, size: Any = (), replace: bool = True) -> View:
    if replace:
        return randint(fusion, source, 0, count, size)
    fusion.pool.check_size(WORD * operator.index(count))
    result = fusion.allocate("i", as_shape(size))
    return fusion.fill(result, np.asarray(source.choice(count, result.shape, replace=False)))
