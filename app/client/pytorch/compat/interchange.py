"""Passes CuPy's arrays and tensors to each other. On the lender they have the same memory, as they do on CUDA."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch

from ....errors import Unsupported, blended
from ....protocol.devices import ARRAYS
from ....protocol.lease import Define, Spec
from ....protocol.ops.arrays import wire_dtype
from ....protocol.ops.services import TO_ARRAY, TO_TENSOR
from ....protocol.ops.tensors import span
from ....protocol.version import INTERCHANGE
from ...arrays.array import Array, new_array
from ...arrays.interop import AS_ARRAY, Exported
from ...arrays.place import dispatcher_of
from ...arrays.signature import array_type
from ...lease.lease import Lease
from ...lease.templates import Template
from .. import patches
from ..dispatch.devices import Devices
from ..dispatch.layout import GONE, OFFSET_BITS, OFFSET_MASK, dtype_name, handles, layout_of


def _refusal(kind: str, message: str) -> Exception:
    return blended(Unsupported, kind, message)


class Interchange:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._templates: dict[tuple[str, str, Spec], Template] = {}

    def _call(self, lease: Lease, operation: str, result: Spec, *call: Any) -> Any:
        lease.require(INTERCHANGE)
        if (template := self._templates.get(key := (lease.id, operation, result))) is None:
            template = Template(define=Define(0, ARRAYS, operation, [], {}, [result], []), kind="move")
            lease.define(template, self._templates, key)
        return lease.submit(template, *call)

    def to_array(self, tensor: torch.Tensor) -> Array:
        if tensor.requires_grad:
            raise _refusal("RuntimeError", "CuPy cannot take a tensor that requires a gradient. Use .detach() first.")
        if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
            raise _refusal("TypeError", "CuPy cannot take a sparse or lazily conjugated tensor. Make a plain copy.")
        dispatcher = dispatcher_of(import_module("cupy").cuda.Device(tensor.get_device()))
        if dispatcher.engine != ARRAYS:
            raise _refusal("TypeError", "This lender's arrays are WebGPU's. Go through .cpu().numpy().")
        kind = array_type(tuple(tensor.shape), wire_dtype(dtype_name(tensor.dtype)))
        if not tensor.numel():
            return dispatcher.upload(np.empty(kind.shape, kind.dtype))
        pointer, spec = tensor.data_ptr(), Spec(kind.dtype.name, kind.shape, tensor.stride())
        inputs, make = [handles[pointer >> OFFSET_BITS]], functools.partial(new_array, dispatcher, kind)
        if GONE in inputs:
            raise dispatcher.lease.gone()
        array: Array = self._call(dispatcher.lease, TO_ARRAY, spec, inputs, [pointer & OFFSET_MASK], make)
        return array

    def to_tensor(self, array: Array) -> torch.Tensor:
        dispatcher = dispatcher_of(array.device)
        if not dispatcher.stands_in or dispatcher.engine != ARRAYS:
            raise _refusal("TypeError", "Only CuPy's arrays can become tensors in place. Go through .get().")
        remote, dtype = self._devices.remote(array.device.id), getattr(torch, array.dtype.name)
        if array._dispatcher.lease is not dispatcher.lease:  # noqa: SLF001
            raise dispatcher.lease.gone("This array")
        if not array.size:
            return torch.empty(array.shape, dtype=dtype, device=remote.device)
        if any(step < 0 or step % array.itemsize for step in array.strides):
            raise _refusal("ValueError", "A tensor cannot have this array's strides. Use .copy() first.")
        strides = [step // array.itemsize for step in array.strides]
        flat = layout_of(dtype, (span(array.shape, strides),))
        make = functools.partial(remote.memory.tensor, flat)
        whole = self._call(dispatcher.lease, TO_TENSOR, flat.spec, [dispatcher.handle_of(array)], [], make)
        return remote.memory.beside(whole, dtype, 0, array.shape, strides)

    def _importing(self, from_dlpack: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def take(source: Any, *args: Any, **options: Any) -> torch.Tensor:
            source = source.value if isinstance(source, Exported) else source
            if isinstance(source, Array):
                tensor = self.to_tensor(source)
            elif isinstance(source, torch.Tensor) and source.is_cuda:
                tensor = source.detach()
            else:
                return from_dlpack(source, *args, **options)
            return tensor.to(options.get("device") or tensor.device, copy=bool(options.get("copy")))

        return take

    def install(self) -> None:
        """`torch.as_tensor` and its kin hand an array to `from_dlpack` themselves."""

        def exporting(to_dlpack: Callable[..., Any]) -> Callable[..., Any]:
            return lambda tensor, *args, **options: (
                Exported(tensor.detach()) if tensor.is_cuda else to_dlpack(tensor, *args, **options)
            )

        patches.put(f"Tensor.{AS_ARRAY}", lambda tensor: self.to_array(tensor) if tensor.is_cuda else None)
        for owner in ("", "utils.dlpack."):
            patches.wrap(f"{owner}from_dlpack", self._importing)
            patches.wrap(f"{owner}to_dlpack", exporting)
