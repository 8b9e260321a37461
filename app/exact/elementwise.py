"""The exact operations on single elements. Each takes flat float32 arrays of one length.

float64 has more than twice float32's digits, so rounding its sum, product, quotient or root again gives IEEE's result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..protocol.ops import exact as recipe
from .floats import MAGNITUDE, NAN_BITS, SIGN, narrow, power_of_two, widen

_INFINITY_BITS = 0x7F800000
F = np.float32


def _through_float64(name: str) -> Callable[..., Any]:
    return lambda xp, *operands: narrow(xp, getattr(xp, name)(*(widen(xp, each) for each in operands)))


def ranks(xp: Any, x: Any) -> Any:
    """Return integers in the order of the floats, with -0 below +0 and every NaN on top."""
    bits = x.view(np.int32)
    return xp.where((bits & MAGNITUDE) > _INFINITY_BITS, np.int32(NAN_BITS), xp.where(bits < 0, bits ^ MAGNITUDE, bits))


def ranked(xp: Any, ranks: Any) -> Any:
    return xp.where(ranks < 0, ranks ^ MAGNITUDE, ranks).view(np.float32)


def _maximum(xp: Any, a: Any, b: Any) -> Any:
    return ranked(xp, xp.maximum(ranks(xp, a), ranks(xp, b)))


def _reduced(x: Any) -> tuple[Any, Any]:
    """Return k and m, with e**x near 2**k * (1 + m). Each line is a float32 operation that no subnormal enters."""
    k = (x * F(recipe.LOG2_E) + F(recipe.ROUNDER)) - F(recipe.ROUNDER)
    r = (x - k * F(recipe.LN2_HIGH)) - k * F(recipe.LN2_LOW)
    q = F(recipe.SERIES[0])
    for coefficient in recipe.SERIES[1:]:
        q = r * q + F(coefficient)
    return k, r + (r * r) * q


def _exp(xp: Any, x: Any) -> Any:
    k, m = _reduced(xp.where(xp.abs(x) >= F(recipe.EXP_TINY), x.clip(*map(F, recipe.EXP_RANGE)), F(0)))
    return narrow(xp, xp.where(xp.isnan(x), np.nan, (m + F(1)).astype(np.float64) * power_of_two(k)))


def _tanh(xp: Any, x: Any) -> Any:
    bits, ordinary = x.view(np.int32), xp.abs(x) >= F(recipe.TANH_TINY)
    k, m = _reduced(xp.where(ordinary, xp.minimum(xp.abs(x), F(recipe.TANH_LARGEST)), F(1)) * F(2))
    scale = power_of_two(k).astype(np.float32)
    grown = scale * m + (scale - F(1))
    result = (grown / (grown + F(2))).view(np.int32) | (bits & SIGN)
    return xp.where(ordinary, result, xp.where(xp.isnan(x), np.int32(NAN_BITS), bits)).view(np.float32)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: _through_float64(name) for name in ("add", "subtract", "multiply", "divide", "sqrt")},
    "maximum": _maximum,
    "exp": _exp,
    "tanh": _tanh,
}
