"""A storage behind a handle, and the tensors that are made of it."""

import functools
import math
from typing import Any, NamedTuple

import torch

from ....errors import ProtocolError, Unsupported
from ....protocol.lease import Spec
from ....protocol.ops.tensors import CONJUGATE, CONSTANTS, DTYPES, NEGATIVE, is_dense
from ...engine import Run
from .internals import negative_view

NAMED = {name: getattr(torch, name) for name in CONSTANTS if hasattr(torch, name)}
_DTYPE_NAMES = {NAMED[name]: name for name in DTYPES if name in NAMED}


def dtype_named(name: str) -> Any:
    if NAMED.get(name) not in _DTYPE_NAMES:
        raise Unsupported(f"A borrowed device cannot hold dtype {name[:40]}. Convert the tensor to another.")
    return NAMED[name]


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    flags: int = 0

    @classmethod
    def predicted(cls, spec: Spec) -> "Layout":
        if len(spec.shape) != len(spec.strides) or not is_dense(spec.shape, spec.strides):
            raise ProtocolError("A result must fill its storage.")  # the gaps would hold old memory
        return shared_layout(dtype_named(spec.dtype), spec.shape, spec.strides, 0)

    @classmethod
    def natural(cls, tensor: torch.Tensor) -> "Layout":
        """Return the dense layout that is nearest to a tensor's own."""
        if tensor.dtype not in _DTYPE_NAMES:
            dtype_named(str(tensor.dtype))
        shape, strides = tuple(tensor.shape), tensor.stride()
        if not is_dense(shape, strides):
            strides = torch.empty_like(tensor, device="meta").stride()
        return cls(tensor.dtype, shape, strides)

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    @property
    def spec(self) -> Spec:
        return Spec(_DTYPE_NAMES[self.dtype], self.shape, self.strides)


# Equal layouts are then nearly always one object, and `is` tells whether a remembered view will do.
shared_layout = functools.lru_cache(8192)(Layout)


class Stored:
    """It remembers its latest view, since most tensors are used in one way only."""

    __slots__ = ("base", "charged", "layout", "nbytes", "offset", "shared", "tape", "view")

    def __init__(self, tensor: torch.Tensor, layout: Layout, nbytes: int) -> None:
        self.base = self.view = tensor
        self.layout = layout
        self.offset = 0
        self.nbytes = self.charged = nbytes  # a tape's memory is charged to its token
        self.tape: Any = None
        self.shared: Any = None  # the array of bytes that has the same memory

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.view.shape)

    def viewed(self, layout: Layout, offset: int) -> Any:
        """`as_strided` checks that the view lies within the storage."""
        dtype, shape, strides, flags = layout
        if self.base.dtype is not dtype:
            self.base = self.base.new_empty(0, dtype=dtype).set_(self.base.untyped_storage())
        view = self.base.as_strided(shape, strides, offset // dtype.itemsize)
        if flags & CONJUGATE:
            view = view.conj()
        if flags & NEGATIVE:
            view = negative_view(view)
        self.view, self.layout, self.offset = view, layout, offset
        return view

    def part(self, start: int, count: int) -> Any:
        return self.base.new_empty(0, dtype=torch.uint8).set_(self.base.untyped_storage()).narrow(0, start, count)


def keep(result: Any, layout: Layout, nbytes: int, place: Any) -> Stored:
    """Give a result a storage of its own, in the layout on which the program has already acted."""
    dtype, shape, strides, _ = layout
    if result is None or result.dtype is not dtype or result.shape != shape:
        found = "None" if result is None else f"{result.dtype} of shape {tuple(result.shape)}"
        raise Unsupported(
            f"Its result is {found}, where PyTorch on the borrower gives {dtype} of shape {shape}. "
            "Compute this step on the CPU."
        )
    storage = result.untyped_storage()
    same_order = (actual := result.stride()) == strides
    if (
        storage.nbytes() != nbytes
        or hasattr(storage, "has_handle")  # the operation returned one of its inputs, or one result twice
        or result.device != place
        or result.is_conj()
        or result.is_neg()
        or not (same_order or all(size < 2 or a == b for size, a, b in zip(shape, actual, strides, strict=True)))
    ):
        result = torch.empty_strided(shape, strides, dtype=dtype, device=place).copy_(result)
        storage = result.untyped_storage()
    elif not same_order:
        result = result.as_strided(shape, strides)
    storage.has_handle = True
    return Stored(result, layout, nbytes)


class Single(NamedTuple):
    """A call that has one result."""

    call: Run
    layout: Layout
    nbytes: int
    place: Any

    def run(self, inputs: list[Any], numbers: list[Any]) -> Stored:
        call, layout, nbytes, place = self
        result = call(inputs, numbers)
        return keep(result[0] if type(result) is list else result, layout, nbytes, place)
