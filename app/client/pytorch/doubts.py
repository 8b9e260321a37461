"""Picks out the calls that PyTorch may refuse although their results' layouts can be predicted.

Such a call is waited for. So the lender's own kernel decides, its error comes at its line, and nothing is poisoned.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ...protocol.tensors import is_dense
from .arguments import tensors_in
from .operators import Operator

Doubt = Callable[[Any, dict[str, Any], list[int]], bool]  # takes a call's arguments, keywords and handles

_OF_ONE_DTYPE = """
_index_put_impl addbmm addmm addmv baddbmm bmm dot index_add index_copy index_put index_reduce masked_scatter mm mv put
scatter scatter_add scatter_reduce vdot
""".split()
_SELECTORS = {"index", "indices", "mask"}
_CONVERTED = {"value", "fill_value", "min", "max", "min_val", "max_val"}  # to the tensor's dtype, which must hold them


def _always(*_: Any) -> bool:
    return True


def _repeats_itself(tensor: Any) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _overlap(first: Any, second: Any, whole_is_fine: bool) -> bool:
    """PyTorch looks only at tensors that have no gaps."""
    start, other = first.data_ptr(), second.data_ptr()
    if start >= other + second.nbytes or other >= start + first.nbytes:
        return False
    if whole_is_fine and (start, first.nbytes, first.stride()) == (other, second.nbytes, second.stride()):
        return False
    return is_dense(first.shape, first.stride()) and is_dense(second.shape, second.stride())


def _overlapping(operator: Operator) -> Doubt:
    elementwise = operator.base == "copy_" or torch.Tag.pointwise in operator.overload.tags

    def doubt(args: Any, kwargs: dict[str, Any], handles: list[int]) -> bool:
        if len(handles) == len(set(handles)):
            return False
        named = operator.named(args, kwargs)
        written = list(tensors_in(named.pop(name, None) for name in operator.writes))
        return any(_overlap(each, read, elementwise) for each in written for read in tensors_in(named.values()))

    return doubt


def _out_of_range(place: int, name: str, dtype: Any) -> Doubt:
    whole = not (dtype.is_floating_point or dtype.is_complex)
    limits = torch.iinfo(dtype) if whole else torch.finfo(dtype)
    lowest, highest = limits.min, limits.max

    def doubt(args: Any, kwargs: dict[str, Any], handles: list[int]) -> bool:
        value = args[place] if place < len(args) else kwargs[name]
        return not lowest <= value <= highest and (whole or math.isfinite(value))

    return doubt


def _either(first: Doubt, second: Doubt) -> Doubt:
    return lambda *call: first(*call) or second(*call)


def doubt_of(operator: Operator, named: dict[str, Any], result_dtype: Any) -> Doubt | None:
    """Return the test for each call of one signature, if any of them can be in doubt."""
    if operator.overload is None or operator.takes_lists:
        return None
    values = list(tensors_in(value for name, value in named.items() if name not in _SELECTORS | {*operator.outs}))
    written = list(tensors_in(named.get(name) for name in operator.writes))
    if operator.base.removesuffix("_") in _OF_ONE_DTYPE and len({tensor.dtype for tensor in values}) > 1:
        return _always
    if operator.base not in ("fill_", "zero_") and any(map(_repeats_itself, written)):
        return _always
    doubts = [_overlapping(operator)] if written and len([*tensors_in(named.values())]) > 1 else []
    dtype = written[0].dtype if written else result_dtype
    if dtype not in (None, torch.bool) and not operator.base.startswith("addc"):  # whose value is a factor
        numbers = [name for name in named if name in _CONVERTED and type(named[name]) in (int, float)]
        doubts += [_out_of_range(operator.names.index(name), name, dtype) for name in numbers]
    return functools.reduce(_either, doubts) if doubts else None
