"""How a tensor lies in its storage, and the made-up data pointers that stand for the lender's storages."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ....protocol.lease import Spec
from ....protocol.ops.tensors import DTYPES, is_dense, span
from ....protocol.ops.torch_operations import refusal
from .library import library

# A pointer is a slot and a byte offset. PyTorch does the arithmetic for views, so one call to `data_ptr` gives both.
OFFSET_BITS = 40
OFFSET_MASK = (1 << OFFSET_BITS) - 1
_FIRST_SLOT = 1 << 17  # puts every pointer above the addresses that a process can have
LOWEST_POINTER = _FIRST_SLOT << OFFSET_BITS

handles: Any = {} if library is None else (ctypes.c_int64 * (1 << 23)).in_dll(library, "neargpu_handles")  # by slot
GONE = 0  # the handle of each storage whose lease has ended
free_slots: list[int] = []
new_slot = itertools.count(_FIRST_SLOT).__next__

DTYPES_BY_NAME = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}
_NAMES = {dtype: name for name, dtype in DTYPES_BY_NAME.items()}


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _NAMES:
        raise refusal(f"A borrowed GPU cannot hold {dtype}. Keep this tensor on the CPU, or convert it.")
    return _NAMES[dtype]


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def strides_for(shape: Sequence[int], memory_format: Any) -> tuple[int, ...]:
    if memory_format in (None, torch.contiguous_format):
        return contiguous_strides(shape)
    return tuple(torch.empty(shape, device="meta", memory_format=memory_format).stride())


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int
    contiguous: bool

    @property
    def spec(self) -> Spec:
        return Spec(dtype_name(self.dtype), self.shape, self.strides)


def layout_of(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None = None) -> Layout:
    """Describe a result, which always fills its storage."""
    plain = contiguous_strides(shape)
    strides = plain if strides is None or not is_dense(shape, strides) else tuple(strides)
    return Layout(dtype, tuple(shape), strides, span(shape, strides) * dtype.itemsize, strides == plain)


def like(tensor: torch.Tensor, dtype: Any = None, memory_format: Any = None) -> Layout:
    """Return the layout that `torch.empty_like` would give."""
    shape = tensor.shape
    strides: Sequence[int] | None = tensor.stride()
    if memory_format is torch.contiguous_format:
        strides = None
    elif memory_format not in (None, torch.preserve_format):
        strides = strides_for(shape, memory_format)
    elif not is_dense(shape, tensor.stride()):
        strides = torch.empty_like(on_meta(tensor)).stride()
    return layout_of(dtype or tensor.dtype, shape, strides)


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


Place = tuple[int, tuple[int, ...]]


def places_of(tensors: Sequence[torch.Tensor]) -> list[Place]:
    """Return what changes when a tensor is given other `.data`, which moves no version."""
    return [*zip(map(torch.Tensor.data_ptr, tensors), map(torch.Tensor.stride, tensors), strict=True)]
