"""The elementwise operations that are more than one ufunc."""

import operator

import numpy as np

from ....protocol.ops.webgpu import INT32
from .fusion import Fusion, Operand, kind_of
from .reductions import reduce
from .views import View

_LARGEST = float(np.finfo(np.float32).max)
_SHORTCUTS = {2: "square", 0.5: "sqrt"}  # as NumPy takes them


def ufunc(name: str, fusion: Fusion, *operands: Operand, dtype: str | None = None, casting: str = "") -> View:
    if name in ("pow", "power") and not isinstance(exponent := operands[1], View):
        base, whole = operands[0], "f" not in (dtype or map(kind_of, operands))
        if whole and exponent < 0:
            raise ValueError("Integers to negative integer powers are not allowed.")
        if exponent == 2 or (exponent in _SHORTCUTS and not whole):
            return fusion.apply(_SHORTCUTS[exponent], fusion.cast(base, "i" if whole else "f"))
    return fusion.apply(name, *operands, kind=dtype)


def reciprocal(fusion: Fusion, x: Operand, dtype: str | None = None, casting: str = "") -> View:
    return fusion.apply("divide", 1.0, x) if (dtype or kind_of(x)) == "f" else fusion.apply("power", x, -1, kind="i")


def divmod_(fusion: Fusion, x: Operand, y: Operand) -> tuple[View, View]:
    return fusion.apply("floor_divide", x, y), fusion.apply("remainder", x, y)


def clip(fusion: Fusion, a: View, low: Operand, high: Operand) -> View:
    result = fusion.copy(a) if low is None and high is None else a
    for name, bound in (("maximum", low), ("minimum", high)):
        if type(bound) is int and result.kind != "f":  # one past the dtype's range bounds nothing
            bound = max(bound, INT32[0]) if name == "maximum" else min(bound, INT32[-1])
        result = result if bound is None else fusion.apply(name, result, bound)
    return result


def round_(fusion: Fusion, a: View, decimals: int = 0) -> View:
    if a.kind != "f" and decimals >= 0:
        return fusion.copy(a)
    scale = 10.0 ** min(abs(operator.index(decimals)), 300)
    if a.kind != "f":
        return _round_integers(fusion, a, int(scale))
    there, back = ("multiply", "divide") if decimals >= 0 else ("divide", "multiply")
    return fusion.apply(back, fusion.apply("rint", fusion.apply(there, a, scale)), scale)


def _round_integers(fusion: Fusion, a: View, unit: int) -> View:
    """Round to a multiple of `unit`, halves to the even one, with no digit lost to float32."""
    units, left = divmod_(fusion, a, unit)
    up = fusion.apply("greater", fusion.apply("add", left, fusion.apply("bitwise_and", units, 1)), unit // 2)
    return fusion.apply("multiply", fusion.apply("add", units, up), unit)


def nan_to_num(fusion: Fusion, x: View, nan: float = 0.0, posinf: Operand = None, neginf: Operand = None) -> View:
    if x.kind != "f":
        return fusion.copy(x)
    ends = _LARGEST if posinf is None else posinf, -_LARGEST if neginf is None else neginf
    bounded = fusion.where(fusion.apply("isinf", x), fusion.where(fusion.apply("greater", x, 0), *map(float, ends)), x)
    return fusion.where(fusion.apply("isnan", x), nan, bounded)


def _same(fusion: Fusion, a: Operand, b: Operand, equal_nan: bool) -> View:
    equal = fusion.apply("equal", a, b)
    if not equal_nan:
        return equal
    return fusion.apply("logical_or", equal, fusion.apply("logical_and", *(fusion.apply("isnan", x) for x in (a, b))))


def isclose(
    fusion: Fusion, a: View, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> View:
    gap = fusion.apply("absolute", fusion.apply("subtract", a, b, kind="f"))
    allowed = fusion.apply("add", fusion.apply("multiply", fusion.apply("fabs", b), float(rtol)), float(atol))
    near = fusion.apply("logical_and", fusion.apply("less_equal", gap, allowed), fusion.apply("isfinite", b))
    return fusion.apply("logical_or", near, _same(fusion, a, b, equal_nan))


def allclose(fusion: Fusion, a: View, b: Operand, **options: Operand) -> View:
    return reduce("multiply", fusion, isclose(fusion, a, b, **options))


def array_equal(fusion: Fusion, a: View, b: View, equal_nan: bool = False) -> View:
    return reduce("multiply", fusion, _same(fusion, a, b, equal_nan)) if a.shape == b.shape else fusion.copy(False)
