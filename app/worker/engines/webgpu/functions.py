"""NumPy's elementwise functions in WGSL, and the dtypes that they compute in. Their helpers are in library.wgsl."""

import functools
import operator
import struct
from typing import Any, NamedTuple

import numpy as np

from ....protocol.ops.arrays import DTYPES as WIRE_DTYPES
from ....protocol.ops.webgpu import DTYPES, INT32
from .views import Number

_KINDS = {bool: "b", int: "i", float: "f"} | {
    dtype.type: dtype.kind.replace("u", "i") for dtype in WIRE_DTYPES.values() if dtype.kind != "c"
}


def _comparison(symbol: str) -> dict[str, str]:
    plain = f"({{0}} {symbol} {{1}})"
    return {"f": f"(ordered({{0}}, {{1}}) & {plain})", "i": plain, "b": f"(i32({{0}}) {symbol} i32({{1}}))"}


# By NumPy's name, and then by the kinds of operand. Of floats alone where there is one expression.
_CODE: dict[str, str | dict[str, str]] = {
    "add": {"fi": "{0} + {1}", "b": "{0} | {1}"},
    "subtract": {"f": "{0} - keep({1})", "i": "{0} - {1}"},  # or x - x would be 0 even of NaN
    "multiply": {"fi": "{0} * {1}", "b": "{0} & {1}"},
    "divide": "{0} / keep({1})",
    "floor_divide": {"f": "float_quotient({0}, {1})", "i": "int_quotient({0}, {1})"},
    "remainder": {"f": "float_remainder({0}, {1})", "i": "int_remainder({0}, {1})"},
    "fmod": {"f": "float_fmod({0}, {1})", "i": "int_fmod({0}, {1})"},
    "power": {"f": "power({0}, {1})", "i": "int_power({0}, {1})"},
    "square": {"fi": "{0} * {0}"},
    "negative": {"f": "negated({0}, true)", "i": "-{0}"},
    "positive": {"fi": "{0}"},
    "conjugate": {"fi": "{0}"},
    "absolute": {"f": "absolute({0})", "i": "abs({0})", "b": "{0}"},
    "fabs": "absolute({0})",
    "sign": {"f": "sign_of({0})", "i": "sign({0})"},
    "signbit": "sign_bit({0})",
    "copysign": "copy_sign({0}, {1})",
    "maximum": {"f": "greatest({0}, {1})", "i": "max({0}, {1})", "b": "{0} | {1}"},
    "minimum": {"f": "least({0}, {1})", "i": "min({0}, {1})", "b": "{0} & {1}"},
    "fmax": {"f": "greatest(number_or({0}, {1}), number_or({1}, {0}))", "i": "max({0}, {1})", "b": "{0} | {1}"},
    "fmin": {"f": "least(number_or({0}, {1}), number_or({1}, {0}))", "i": "min({0}, {1})", "b": "{0} & {1}"},
    **{name: {"f": name + "({0})", "ib": "{0}"} for name in ("floor", "ceil", "trunc")},
    "rint": "round({0})",
    "sqrt": "root({0})",
    "hypot": "hypotenuse({0}, {1})",
    "exp": "shifted_exp({0}, 0)",
    "exp2": "exp_2({0})",
    "expm1": "exp_m1({0})",
    "log": "ln({0})",
    "log2": "logarithm({0}, 1.0, LOG2E)",
    "log10": "logarithm({0}, 0.301029995663981, 0.434294481903252)",
    "log1p": "log_1p({0})",
    "logaddexp": "log_add_exp({0}, {1})",
    "sin": "sine_cosine({0}).x",
    "cos": "sine_cosine({0}).y",
    "tan": "tangent({0})",
    "arcsin": "angle({0}, other_side({0}))",
    "arccos": "angle(other_side({0}), {0})",
    "arctan": "angle({0}, 1.0)",
    "arctan2": "angle({0}, {1})",
    "sinh": "sin_h({0})",
    "cosh": "cos_h({0})",
    "tanh": "tan_h({0})",
    "arcsinh": "arc_sinh({0})",
    "arccosh": "arc_cosh({0})",
    "arctanh": "arc_tanh({0})",
    **dict.fromkeys(("deg2rad", "radians"), "{0} * (PI / 180.0)"),
    **dict.fromkeys(("rad2deg", "degrees"), "{0} * (180.0 / PI)"),
    "isnan": {"f": "is_nan({0})", "ib": "false"},
    "isinf": {"f": "is_inf({0})", "ib": "false"},
    "isfinite": {"f": "is_finite({0})", "ib": "true"},
    "equal": _comparison("=="),
    "not_equal": {"f": "!(ordered({0}, {1}) & ({0} == {1}))", "ib": "{0} != {1}"},
    "less": _comparison("<"),
    "less_equal": _comparison("<="),
    "greater": _comparison(">"),
    "greater_equal": _comparison(">="),
    "logical_and": {"b": "{0} & {1}"},
    "logical_or": {"b": "{0} | {1}"},
    "logical_xor": {"b": "{0} != {1}"},
    "logical_not": {"b": "!{0}"},
    "bitwise_and": {"ib": "{0} & {1}"},
    "bitwise_or": {"ib": "{0} | {1}"},
    "bitwise_xor": {"i": "{0} ^ {1}", "b": "{0} != {1}"},
    "invert": {"i": "~{0}", "b": "!{0}"},
    "left_shift": {"i": "select({0} << u32({1}), 0, u32({1}) > 31u)"},
    "right_shift": {"i": "{0} >> min(u32({1}), 31u)"},
}
LOOPING = ("float_quotient", "float_remainder", "float_fmod", "int_power")

# By the kinds from and to.
CASTS = {
    "fi": "i32({0})",
    "fb": "!is_zero({0})",
    "if": "f32({0})",
    "ib": "{0} != 0",
    "bf": "f32({0})",
    "bi": "i32({0})",
}


class Loop(NamedTuple):
    code: str
    takes: str
    gives: str


@functools.cache
def loop_of(name: str, kinds: str, wanted: str | None) -> Loop:
    """Choose as NumPy does for operands of these kinds, and then narrow to 32 bits."""
    ufunc = getattr(np, name)
    if name.startswith("logical_"):
        takes = gives = "b"
    else:
        dtypes = (*(np.dtype(DTYPES[kind]) for kind in kinds), None)
        options = {"signature": (None,) * len(kinds) + (np.dtype(DTYPES[wanted]),)} if wanted else {}
        takes, *_, gives = (dtype.kind for dtype in ufunc.resolve_dtypes(dtypes, casting="unsafe", **options))
    entry = _CODE[ufunc.__name__]
    for served, code in ({"f": entry} if isinstance(entry, str) else entry).items():
        if takes in served:
            return Loop(code, takes, gives)
    raise TypeError(f"{name} does not take {DTYPES[takes]}")


def kind_of_number(value: Any) -> str:
    if kind := _KINDS.get(type(value)):
        return kind
    raise TypeError(f"it takes arrays on the device and real numbers, not a {type(value).__name__}")


def promoted(kinds: str) -> str:
    return max(kinds, key="bif".index)


def number(value: Any, kind: str) -> Number:
    kind_of_number(value)
    if kind == "f":
        try:
            return Number(kind, int.from_bytes(struct.pack("<f", float(value)), "little"))
        except OverflowError:
            return number(np.inf if value > 0 else -np.inf, kind)
    whole = int(bool(value)) if kind == "b" else int(value)
    if whole not in INT32:
        raise OverflowError(f"{whole} is out of bounds for int32, the WebGPU engine's only integer")
    return Number(kind, whole & 0xFFFFFFFF)


def word(value: int) -> Number:
    """Take any 32 bits for an integer."""
    return Number("i", operator.index(value) & 0xFFFFFFFF)
