"""Takes a call's arguments apart: `scan` for every call, and `Writer`, in the same order, for a new template."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ....errors import Error, OperationFailed, blended
from ....protocol.limits import MAX_HOST_VALUES
from ....protocol.ops.tensors import COMPLEX, CONJUGATE, CONSTANT, HELD, HOST, LEAF, LIST, NEGATIVE, NUMBER, TENSOR
from ....protocol.ops.torch_operations import refusal
from ...lease.lease import Held
from .layout import LOWEST_POINTER, OFFSET_BITS, OFFSET_MASK, dtype_name, handles

_HOST_ARGUMENTS = {
    "batch_sizes",
    "scalars",
    "targets",
    "input_lengths",
    "target_lengths",
}  # CUDA, too, takes them there


def mixed_devices(first: object, second: object, operation: str) -> Error:
    return blended(
        OperationFailed,
        "RuntimeError",
        f"Expected all tensors to be on the same device, but found at least two devices, {first} and {second}, in "
        f"{operation}. Move one of them with .to().",
    )


def scan(values: Iterable[Any], key: list[Any], inputs: list[int], numbers: list[Any], varying: Any) -> None:
    """Split arguments into a template's key and a call's own values. `varying` holds the types of those numbers."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            pass
        elif kind in varying:
            key.append(kind)
            numbers.append(value)
            continue
        elif kind is int or value is None:
            key.append(value)
            continue
        elif kind is list or kind is tuple:
            if value and type(value[0]) is int and int not in varying:
                key.append((list, *value))
            else:
                key.append(list)
                scan(value, key, inputs, numbers, varying)
                key.append(tuple)
            continue
        elif kind is Held:
            key.append(kind)
            inputs.append(value.handle)
            continue
        elif kind is bool or not isinstance(value, Tensor):
            # 1, 1.0 and True are equal, as are 0.0 and -0.0, yet they give different results.
            key.append((kind, repr(value) if kind is float or kind is complex else value))
            continue
        pointer = value.data_ptr()
        key += value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()
        if pointer >= LOWEST_POINTER:
            inputs.append(handles[pointer >> OFFSET_BITS])
            numbers.append(pointer & OFFSET_MASK)
        elif value.is_cpu:
            key.append("cpu")
            if value.numel() <= MAX_HOST_VALUES:
                numbers += _host_values(value)


def _host_values(tensor: Tensor) -> list[Any]:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    values: list[Any] = tensor.resolve_neg().flatten().tolist() if tensor.dim() else [tensor.item()]
    return values


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class Writer:
    """Writes arguments as protocol/ops/tensors.py lays down, and notes which inputs the call changes."""

    def __init__(self, operation: str, device: Any, varying: Any, leaves: Iterable[bool]) -> None:
        self.written: list[int] = []
        self._operation = operation
        self._device = device
        self._varying = varying
        self._leaves = iter(leaves)
        self._inputs = 0

    def write(self, value: Any, name: str, written: bool) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            return self._tensor(value, name, written)
        if kind in self._varying:
            return [NUMBER]
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list or kind is tuple:
            return [LIST, *(self.write(item, name, written) for item in value)]
        if kind is complex:
            return [COMPLEX, value.real, value.imag]
        if kind is Held:
            self._inputs += 1
            return [HELD]
        if kind is torch.dtype:
            return [CONSTANT, dtype_name(value)]
        if kind is torch.memory_format or value is torch.strided:
            return [CONSTANT, str(value).removeprefix("torch.")]
        raise refusal(f"{self._operation} cannot take {value!r} on a borrowed GPU. Do this step on the CPU.")

    def _tensor(self, tensor: Tensor, name: str, written: bool) -> Any:
        flags = LEAF * next(self._leaves, False) | CONJUGATE * tensor.is_conj() | NEGATIVE * tensor.is_neg()
        if tensor.is_cpu and not written and (not tensor.dim() or name in _HOST_ARGUMENTS):
            return [HOST, dtype_name(tensor.dtype), list(tensor.shape)]
        if tensor.device != self._device:
            raise mixed_devices(self._device, tensor.device, self._operation)
        if tensor.numel():
            if tensor.data_ptr() < LOWEST_POINTER:
                raise blended(OperationFailed, "RuntimeError", f"{self._operation} got a tensor that has no storage.")
            self.written += [self._inputs] * written
            self._inputs += 1
        return [TENSOR, dtype_name(tensor.dtype), list(tensor.shape), list(tensor.stride()), flags]
