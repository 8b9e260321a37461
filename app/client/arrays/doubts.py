"""Picks out the calls that NumPy or CuPy may refuse although their results can be predicted.

Such a call is waited for. So the lender's own library decides, its error comes at its line, and nothing is poisoned.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...protocol.ops.arguments import ARRAY, COMPLEX, LONG, NUMBER, SCALAR
from ...protocol.ops.scipy_operations import PREFIX
from . import shapes
from .predict import quietly
from .signature import Signature

Reaches = dict[int, int]  # for an index that the program wrote out, by its place among the arrays: the length it needs

_POWERS = ("pow", "power")
_FILLING = ("full", "full_like")
_ALONG_AN_AXIS = ("take", "take_along_axis", "put_along_axis")


@dataclass(slots=True)
class Doubt:
    """What can go wrong with the calls of one signature."""

    always: bool  # it depends on the data, for which CuPy waits too
    untried: bool  # until the lender has taken one such call
    odd_numbers: Callable[[list[Any]], bool] | None
    lengths: dict[int, int]  # of the axis that each index array selects from

    def __call__(self, numbers: list[Any], reaches: Reaches) -> bool:
        if self.always or self.untried or (self.odd_numbers is not None and self.odd_numbers(numbers)):
            return True
        return bool(reaches) and any(reach > self.lengths.get(at, reach) for at, reach in reaches.items())


def _index_of(call: Signature) -> tuple[Any, ...]:
    return call.positional[1] if call.operation.marks.get("index") == "[" else ()


def _lengths(call: Signature) -> dict[int, int]:
    if call.name in _ALONG_AN_AXIS:
        shape, axis = call.arrays[0].shape, call.option("axis") if call.name == "take" else call.positional[-1]
        return {1: math.prod(shape) if axis is None or not shape else shape[shapes.axis_index(axis, len(shape))]}
    if call.name == "put" and call.option("mode", "raise") == "raise":
        return {1: call.positional[0].size}
    if not (index := _index_of(call)):
        return {}
    covered = enumerate(shapes.covered_by_arrays(call.arrays[0].shape, index), 1)
    return {at: lengths[0] for at, lengths in covered if call.arrays[at].dtype.kind != "b"}


def _depends_on_data(call: Signature) -> bool:
    if call.name == "place":
        return not call.positional[2].size
    if call.operation.family != "in_place" or not (index := _index_of(call)):
        return False
    # Whether the values fit a mask depends on how many it selects, unless they are the same for each.
    target, _, values = call.positional
    if shapes.indexed(target.shape, index) is not None or np.size(values) == 1:
        return False
    rest = target.shape[np.ndim(index[0]) :]
    return len(index) > 1 or np.ndim(values) > len(rest)


def _refused(call: Signature, numbers: list[Any] | None = None) -> bool:
    try:
        with quietly():
            call.in_miniature(numbers, 2)
    except Exception:
        return True
    return False


def _needs_a_trial(call: Signature) -> bool:
    """Whether the lender must try the first such call, since NumPy's trial in miniature can fail for size alone."""
    target, *others = call.positional or [None]
    if call.name in _FILLING:
        sets_the_dtype = (COMPLEX, LONG) if call.name == "full" and call.option("dtype") is None else ()
        return not (isinstance(value := call.args[-1], list) and value[0] in (ARRAY, NUMBER, SCALAR, *sets_the_dtype))
    if call.name in _ALONG_AN_AXIS and call.arrays[1].dtype.kind not in "iu":
        return True
    if not call.written or call.operation.family == "elementwise" or call.name.startswith(PREFIX):
        return False
    if call.name in ("putmask", "place") and others[0].size != target.size:
        return True
    if call.name == "fill_diagonal" and target.ndim > 2 and len(set(target.shape)) > 1:
        return True
    if call.name == "copyto" and np.shape(call.option("where")) not in ((), target.shape):
        return True
    if index := _index_of(call):
        if shapes.indexed(target.shape, index) is None and np.size(others[1]) != 1:
            return bool(np.shape(others[1]) != target.shape[np.ndim(index[0]) :])
        if call.name == "setitem" and isinstance(value := call.args[-1], list) and value[0] in (ARRAY, NUMBER, SCALAR):
            return False  # its rule has checked the shapes, and any dtype will do
    return _refused(call)


def _odd_numbers(call: Signature) -> Callable[[list[Any]], bool] | None:
    """Return a test for numbers that one of the call's integer dtypes cannot hold, if it may be given such."""
    elementwise = call.operation.family == "elementwise"
    if not (elementwise or call.operation.family == "in_place" or call.name in _FILLING):
        return None
    dtypes = [array.dtype for array in (call.arrays if elementwise else call.arrays[:1])]
    dtypes = [dtype for dtype in (*dtypes, np.dtype(call.option("dtype"))) if dtype.kind in "iub"]
    limits = [np.iinfo(np.int64 if dtype.kind == "b" else dtype) for dtype in dtypes]
    kinds = {*map(type, call.numbers)}
    if not limits or not kinds & ({int} if elementwise else {int, float}):
        return None
    lowest, highest = 0 if call.name in _POWERS else max(each.min for each in limits), min(each.max for each in limits)
    if kinds == {int} and (lowest, highest) == (-(2**63), 2**63 - 1):
        return None

    def odd(numbers: list[Any]) -> bool:
        fitting = all(lowest <= number <= highest for number in numbers)
        return not fitting and (not elementwise or _refused(call, numbers))  # `image / 256` is fine, and must not wait

    return odd


def doubt_of(call: Signature) -> Doubt | None:
    lengths = _lengths(call)
    nothing_to_select = any(not length and math.prod(call.arrays[at].shape) for at, length in lengths.items())
    doubt = Doubt(_depends_on_data(call), nothing_to_select or _needs_a_trial(call), _odd_numbers(call), lengths)
    return doubt if doubt.always or doubt.untried or doubt.odd_numbers or lengths else None
