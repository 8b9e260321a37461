"""Picks out the calls that PyTorch may refuse although their results' layouts can be predicted.

Such a call is waited for. So the lender's own kernel decides, its error comes at its line, and nothing is poisoned.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ....errors import OperationFailed, blended
from ....protocol.ops.tensors import is_dense
from .. import internals
from .arguments import tensors_in
from .layout import on_meta
from .operators import Operator

Doubt = Callable[[Any, dict[str, Any], list[int]], bool]  # takes a call's arguments, keywords and handles
Named = dict[str, Any]

_OF_ONE_DTYPE = """
_index_put_impl addbmm addmm addmv baddbmm bmm dot index_add index_copy index_put index_reduce masked_scatter mm mv put
scatter scatter_add scatter_reduce vdot
""".split()
_OF_ANY_DTYPE = """
_index_put_impl _to_copy cat clone copy embedding fill gather index index_put index_select masked_fill zero
""".split()
_EVERY_KERNEL_TAKES: tuple[set[Any], ...] = ({torch.float32}, {torch.float64}, set())
_SELECTORS = {"index", "indices", "mask"}
# These numbers are converted to the tensor's dtype, which must hold them.
_CONVERTED = {"value", "fill_value", "s", "min", "max", "min_val", "max_val", "alpha", "exponent", "weight"}
_NEW_AXIS = ("stack", "diag_embed")


def always(*_: Any) -> bool:
    return True


def _values(operator: Operator, named: Named) -> list[Any]:
    return list(tensors_in(value for name, value in named.items() if name not in _SELECTORS | {*operator.outs}))


def _repeats_itself(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _overlap(first: Any, second: Any, whole_is_fine: bool) -> bool:
    """PyTorch looks only at tensors that have no gaps."""
    start, other = first.data_ptr(), second.data_ptr()
    if start >= other + second.nbytes or other >= start + first.nbytes:
        return False
    if whole_is_fine and (start, first.nbytes, first.stride()) == (other, second.nbytes, second.stride()):
        return False
    return is_dense(first.shape, first.stride()) and is_dense(second.shape, second.stride())


class _Overlapping:
    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._elementwise = operator.base == "copy_" or torch.Tag.pointwise in operator.overload.tags

    def __call__(self, args: Any, kwargs: Named, handles: list[int]) -> bool:
        operator = self._operator
        if len(handles) == len(set(handles)):
            return False
        count = len(args[0]) if operator.name.startswith("_foreach") and operator.in_place else 0
        if count and set(handles[:count]).isdisjoint(handles[count:]) and all(map(torch.Tensor.numel, args[0])):
            return False  # as when Adam passes its gradients twice
        named = operator.named(args, kwargs)
        written = list(tensors_in(named.pop(name, None) for name in operator.writes))
        if operator.takes_lists:
            lists = [each for each in named.values() if _is_list_of_tensors(each)]
            return any(_overlap(*pair, True) for each in lists for pair in zip(written, each, strict=False))
        return any(_overlap(each, read, self._elementwise) for each in written for read in tensors_in(named.values()))


def _is_list_of_tensors(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], torch.Tensor)


class _OutOfRange:
    def __init__(self, place: int, name: str, dtype: torch.dtype) -> None:
        whole = not (dtype.is_floating_point or dtype.is_complex)
        limits = torch.iinfo(dtype) if whole else torch.finfo(dtype)
        self.limits = whole, 0 if whole and name == "exponent" else limits.min, limits.max
        self._place, self._name = place, name

    def __call__(self, args: Any, kwargs: Named, handles: list[int]) -> bool:
        whole, lowest, highest = self.limits
        value = args[self._place] if self._place < len(args) else kwargs[self._name]
        return not lowest <= value <= highest and (whole or math.isfinite(value))


@functools.lru_cache(256, typed=True)
def _cannot_draw(overload: Any, dtype: torch.dtype, *parameters: Any) -> bool:
    try:
        with internals.without_autocast():
            overload(torch.empty(1, dtype=dtype, device="cpu"), *parameters, generator=internals.HostGenerator())
    except RuntimeError:
        return True
    return False


def _bad_parameters(operator: Operator) -> Doubt:
    """The CPU draws one number with them."""
    return lambda args, kwargs, handles: _cannot_draw(operator.overload, args[0].dtype, *args[1:])


class _AnyOf:
    def __init__(self, doubts: list[Doubt]) -> None:
        self.doubts = doubts

    def __call__(self, *call: Any) -> bool:
        for doubt in self.doubts:  # noqa: SIM110 (`any` would cost each call a generator)
            if doubt(*call):
                return True
        return False


def limits_of(doubt: Doubt | None) -> tuple[bool, float, float] | None:
    """Put a doubt in the core's terms: whether the dtype is whole, and the range of its numbers. None if it cannot be.

    The core itself leaves any call that reads a storage that it writes to Python.
    """
    if isinstance(doubt, _AnyOf):
        found = [*filter(None, map(limits_of, doubt.doubts))]
        whole, lowest, highest = zip(*found, strict=True) if len(found) == len(doubt.doubts) else ((), (), ())
        return (any(whole), max(lowest), min(highest)) if whole else None
    if isinstance(doubt, _OutOfRange):
        return doubt.limits
    return (False, -math.inf, math.inf) if doubt is None or isinstance(doubt, _Overlapping) else None


def _values_may_not_fit(target: torch.Tensor, indices: list[Any], values: Any) -> bool:
    """For a mask that depends on how many it selects, and CUDA waits too."""
    plain, masks = [], 0
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            plain.append(index if index is None else on_meta(index))
        elif index.shape != target.shape[len(plain) : len(plain) + index.dim()]:
            return True
        else:
            plain += [torch.empty(1, dtype=torch.long, device="meta")] * index.dim()
            masks += 1
    if masks and len([*tensors_in(indices)]) > 1:
        return True
    try:
        on_meta(values).expand(internals.overload("index.Tensor")(on_meta(target), plain).shape)
    except (RuntimeError, IndexError):
        return True
    return False


def _grows(target: torch.Tensor, other: Any) -> bool:
    sizes = zip(reversed(target.shape), reversed(other.shape), strict=False)
    return other.dim() > target.dim() or any(size not in (1, own) for own, size in sizes)


def check_resizable(operator: Operator, out: torch.Tensor, args: Any) -> None:
    """An elementwise operator resizes its out= tensor only if that is none of its inputs."""
    if torch.Tag.pointwise in operator.overload.tags:
        for tensor in tensors_in(args):
            if out.numel() and (tensor is out or _repeats_itself(out) or _overlap(out, tensor, whole_is_fine=True)):
                message = f"{operator.base} would resize its out= tensor, whose memory is shared. Leave out= out."
                raise blended(OperationFailed, "RuntimeError", message)


def _looks_wrong(operator: Operator, named: Named) -> bool:
    """Check what the meta kernels let pass."""
    base, values = operator.base.removesuffix("_"), _values(operator, named)
    if base in _OF_ONE_DTYPE and len({tensor.dtype for tensor in values}) > 1:
        return True
    if base not in ("fill", "zero") and any(map(_repeats_itself, tensors_in(map(named.get, operator.writes)))):
        return True
    if type(dim := named.get("dim")) is int and values and base not in _NEW_AXIS:
        dimensions = max(1, *(tensor.dim() for tensor in values))
        if not -dimensions <= dim < dimensions:
            return True
    if operator.in_place and isinstance(other := named.get("other", named.get("mask")), torch.Tensor):
        return not operator.takes_lists and _grows(named["self"], other)
    if operator.in_place and base in ("addmm", "baddbmm"):
        return bool(values[0].shape != (*values[1].shape[:-1], *values[2].shape[-1:]))
    if base in ("index_add", "index_copy", "index_reduce") and values[0].dim():
        shape = [*values[0].shape]
        shape[named["dim"]] = named["index"].numel()
        return bool([*named["source"].shape] != shape)
    if base in ("index_put", "_index_put_impl"):
        return _values_may_not_fit(named["self"], named["indices"], named["values"])
    return False


def doubt_of(operator: Operator, named: Named, result_dtype: Any) -> Doubt | None:
    """Return the test for each call of one signature, if any of them can be in doubt."""
    if operator.overload is None:
        return None
    if _looks_wrong(operator, named):
        return always
    written, tensors = list(tensors_in(map(named.get, operator.writes))), list(tensors_in(named.values()))
    may_overlap = written and len(tensors) > 1 and not operator.base.startswith("_fused")
    doubts: list[Doubt] = [_Overlapping(operator)] if may_overlap else []
    if "generator" in operator.names and operator.in_place and len(tensors) == 1:
        doubts.append(_bad_parameters(operator))
    dtype = written[0].dtype if written else result_dtype
    if dtype not in (None, torch.bool):
        numbers = [name for name in named if name in _CONVERTED and type(named[name]) in (int, float)]
        doubts += [_OutOfRange(operator.names.index(name), name, dtype) for name in numbers]
    return _AnyOf(doubts) if len(doubts) > 1 else next(iter(doubts), None)


def trial_of(operator: Operator, named: Named) -> tuple[Any, ...] | None:
    """Return the family of calls that the lender must have taken once, unless every device has a kernel for it.

    Only its kernels know which dtypes they take. Sizes are no part of a family, so that new lengths do not wait.
    """
    if operator.overload is None or operator.base.removesuffix("_") in _OF_ANY_DTYPE:
        return None
    tensors = [*_values(operator, named), *tensors_in(map(named.get, operator.outs))]
    if operator.takes_lists:
        shapes = {tuple(each.shape for each in value) for value in named.values() if _is_list_of_tensors(value)}
        if len(shapes) > 1 and operator.base.startswith("_foreach"):
            return operator, tuple((each.dtype, each.shape) for each in tensors)
    elif torch.Tag.pointwise in operator.overload.tags and not operator.outs:
        return None  # its prediction has run the CPU's kernel
    if {each.dtype for each in tensors} in _EVERY_KERNEL_TAKES and not operator.outs:
        return None
    kinds = [value if isinstance(value, torch.dtype) else type(value) for value in named.values()]
    return operator, tuple(kinds), tuple((each.dtype, bool(each.numel()), bool(each.dim())) for each in tensors)
