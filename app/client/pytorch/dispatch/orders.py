"""Learns from the lender in which order the dimensions of a call's results lie in memory.

Shapes and dtypes are the same on every device. The order is not: it follows the kernel that the lender picks, by its
GPU, its PyTorch and the program's settings, and `.view` works or fails by it. So the first call of each *family* waits
and is described, and later ones are predicted to be like it. A family leaves sizes out, so a new length asks nothing.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ....protocol.ops.torch_operations import FOURIER
from .arguments import tensors_in
from .layout import Layout, contiguous_strides, layout_of
from .operators import RECURRENT, Backward, Operator

Order = tuple[int, ...]
"""Dimensions, from the outermost."""

_ATTENTION = "scaled_dot_product_attention"
_SAME_EVERYWHERE = {"_to_copy", "clone", "cat"}
_FOLLOW_THE_FIRST = {"add", "sub", "mul", "div"}  # in their meta kernels too
_LARGEST_CHOICE = 5  # an integer up to this may name a dimension or a mode. A larger one is taken for a size


def order_of(shape: Sequence[int], strides: Sequence[int]) -> Order:
    return tuple(sorted(range(len(shape)), key=lambda at: (-strides[at], shape[at] == 1)))


def in_order(layout: Layout, order: Order) -> Layout:
    strides, step = [0] * len(order), 1
    for at in reversed(order):
        strides[at] = step
        step *= layout.shape[at] or 1
    return layout_of(layout.dtype, layout.shape, strides)


def _outline(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        sizes = tuple((min(size, 2), not stride) for size, stride in zip(value.shape, value.stride(), strict=True))
        return value.dtype, sizes, order_of(value.shape, value.stride()), value.is_contiguous()
    if isinstance(value, list | tuple):
        return len(value) if value and type(value[0]) is int else tuple(map(_outline, value))
    if type(value) is int:
        return min(value, _LARGEST_CHOICE + 1)
    if type(value) in (float, complex):
        return bool(value)
    return value if isinstance(value, bool | str | torch.dtype | torch.memory_format) else None


def _depends_on_the_kernel(operator: Operator, args: Any) -> bool:
    if isinstance(operator, Backward):
        return operator.family is not None
    if operator.base == _ATTENTION or "flash_attention" in operator.base or operator.name in (*RECURRENT, *FOURIER):
        return True
    if operator.overload is None or operator.in_place:
        return False
    pointwise = torch.Tag.pointwise in operator.overload.tags
    if operator.outs:  # which are empty, and take whatever order the kernel likes
        return not (pointwise and all(tensor.is_contiguous() for tensor in tensors_in(args)))
    if pointwise:  # if its inputs disagree, a meta kernel may follow another of them than the real one does
        whole = [tensor for tensor in tensors_in(args) if tensor.dim() > 1 and min(*tensor.shape, *tensor.stride()) > 0]
        mixed = len({tensor.is_contiguous() for tensor in whole}) > 1
        return mixed and operator.base not in _FOLLOW_THE_FIRST
    if operator.base in _SAME_EVERYWHERE or operator.tuned == "matmul":
        return False
    return any(tensor.dim() > 2 and tensor.stride() != contiguous_strides(tensor.shape) for tensor in tensors_in(args))


def family_of(operator: Operator, args: Any, kwargs: dict[str, Any], *context: Hashable) -> Hashable | None:
    """Return what a call has in common with all whose results lie as its own do, or None if they are predictable."""
    if not _depends_on_the_kernel(operator, args):
        return None
    choice: Hashable = operator.family if isinstance(operator, Backward) else operator.name
    if operator.base == _ATTENTION and min(each.dim() for each in args[:3]) > 1:
        query, key, value = (each.shape for each in args[:3])
        equal = tuple(ours == theirs for ours, theirs in zip(query, key, strict=False))
        choice = query[-1], value[-1], equal
    return choice, _outline(args), tuple(kwargs), _outline([*kwargs.values()]), *context
