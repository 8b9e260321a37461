"""The operations of protocol/ops/exact.py. Their shaders see only integers, which every GPU computes alike."""

from collections.abc import Callable
from functools import partial

from ....errors import Unsupported, blended
from ....protocol.ops.exact import PREFIX
from . import exact_totals
from .exact_shaders import ARITHMETIC, ExactShader
from .fusion import Fusion
from .reductions import reduce
from .views import View, common_shape

_WORK = {"add": 1, "subtract": 1, "multiply": 1, "divide": 3, "sqrt": 4, "exp": 24, "tanh": 32}  # for an element

# Between a float's word and an integer in the floats' order, with -0 below +0 and every NaN on top.
_UNRANK = "{0} ^ (({0} >> 31u) & 0x7fffffff)"
_RANK = f"select({_UNRANK}, 0x7fc00000, ({{0}} & 0x7fffffff) > 0x7f800000)"


def _each_element(name: str, fusion: Fusion, *operands: View) -> View:
    shape = common_shape([each.shape for each in operands])
    for each in operands:
        fusion.computed(each)
    result = fusion.allocate("f", shape)
    shader = ExactShader(shape, result, ARITHMETIC)
    values = ", ".join(f"{shader.words(each)}[{shader.address(each)}]" for each in operands)
    shader.run_tasks(
        fusion.queue, result.size, _WORK[name], shader.locate("task"), f"b0[task] = exact_{name}({values});"
    )
    return result


def _ranks(fusion: Fusion, x: View) -> View:
    return fusion.step(_RANK, "i", x._replace(kind="i"))


def _ranked(fusion: Fusion, ranks: View) -> View:
    return fusion.step(_UNRANK, "i", ranks)._replace(kind="f")


def _maximum(fusion: Fusion, x1: View, x2: View) -> View:
    return _ranked(fusion, fusion.apply("maximum", _ranks(fusion, x1), _ranks(fusion, x2)))


def _with_an_axis(x: View) -> View:
    if not x.ndim:
        raise ValueError("an array with no dimensions has no last axis. Reshape it first")
    return x


def _max(fusion: Fusion, x: View) -> View:
    if not _with_an_axis(x).shape[-1]:
        raise ValueError("an empty axis has no maximum")
    return _ranked(fusion, reduce("maximum", fusion, _ranks(fusion, x), -1))


def _matmul(fusion: Fusion, a: View, b: View) -> View:
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"shapes {a.shape} and {b.shape} are not matrices that can be multiplied")
    return exact_totals.product(fusion, a, b)


def _on_floats(function: Callable[..., View], fusion: Fusion, *operands: object) -> View:
    if not all(isinstance(each, View) and each.kind == "f" for each in operands):
        raise blended(Unsupported, "TypeError", "Exact arithmetic is on float32 arrays. Convert them first.")
    return function(fusion, *operands)


_BY_NAME: dict[str, Callable[..., View]] = {
    **{name: partial(_each_element, name) for name in _WORK},
    "maximum": _maximum,
    "max": _max,
    "sum": lambda fusion, x: exact_totals.total(fusion, _with_an_axis(x)),
    "matmul": _matmul,
}
FUNCTIONS = {PREFIX + name: partial(_on_floats, function) for name, function in _BY_NAME.items()}
