"""Allocating and resizing on a borrowed device."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ....errors import OperationFailed, blended
from ....protocol.ops.tensors import Service, is_dense, span
from ....protocol.ops.torch_operations import refusal
from .. import internals, patches
from ..dispatch.allocator import set_storage
from ..dispatch.devices import Devices
from ..dispatch.layout import layout_of, strides_for
from ..dispatch.operators import Operator

_NEW, _GROW = Operator(Service.STORAGE_NEW, moves=True), Operator(Service.STORAGE_GROW)
_resize_within_storage = internals.on_metadata("resize_")


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Storages:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices

    def kernels(self) -> dict[str, Any]:
        return {
            "empty.memory_format": lambda shape, memory_format=None, **options: self._empty(
                shape, strides_for(shape, memory_format), **options
            ),
            "empty_strided": lambda *args, **options: self._empty(*args, **options),
            "resize_": internals.untraced(self._resize),
            "set_": lambda tensor: tensor.set_(tensor.new_empty(0)),
            "_efficientzerotensor": lambda shape, **options: torch.zeros(shape, **options),
            "record_stream": lambda tensor, stream: None,  # the lender runs everything in order
            "_has_compatible_shallow_copy_type": lambda first, second: first.layout == second.layout,
        }

    def _empty(self, shape: Any, strides: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
        if len(shape) != len(strides) or min([*shape, *strides], default=0) < 0:
            raise blended(OperationFailed, "RuntimeError", f"No tensor has shape {shape} and strides {strides}.")
        remote, dtype = self._devices.remote(device and device.index), dtype or torch.get_default_dtype()
        if is_dense(shape, strides):
            return remote.run(_NEW, (), {}, (), (layout_of(dtype, shape, strides),))[0]
        (flat,) = remote.run(_NEW, (), {}, (), (layout_of(dtype, (span(shape, strides),)),))
        return set_storage(flat, flat.untyped_storage(), 0, shape, strides)

    def _grown(self, storage: torch.UntypedStorage, nbytes: int) -> Any:
        if not storage.nbytes():
            return torch.empty(nbytes, dtype=torch.uint8, device=storage.device).untyped_storage()
        remote, grown = self._devices.remote(storage.device.index), layout_of(torch.uint8, (nbytes,))
        return remote.run(_GROW, (_as_bytes(storage), nbytes), {}, (), (grown,))[0].untyped_storage()

    def _resize(self, tensor: torch.Tensor, shape: list[int], *, memory_format: Any = None) -> torch.Tensor:
        offset, count = int(tensor.storage_offset()), math.prod(shape)
        nbytes = (offset + count) * tensor.element_size()
        if count > 0 and nbytes > tensor.untyped_storage().nbytes() and internals.swap_storage:
            self._replace_contents(tensor.untyped_storage(), nbytes)
        if count <= 0 or nbytes <= tensor.untyped_storage().nbytes():
            return _resize_within_storage(tensor, shape, memory_format=memory_format)
        # Where storages cannot be swapped, its views keep the old pointer, which stands for the same memory.
        storage = self._grown(tensor.untyped_storage(), nbytes)
        return set_storage(tensor, storage, offset, shape, strides_for(shape, memory_format))

    def install(self) -> None:
        new, resize = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_
        byteswap: Callable[..., None] = torch.UntypedStorage.byteswap

        def new_storage(kind: type, *args: Any, **options: Any) -> Any:
            device = options.get("device")
            if device is None or torch.device(device).type != "cuda":
                return new(kind, *args, **options)
            if args and not isinstance(args[0], int):
                return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
            return torch.empty(args or (0,), dtype=torch.uint8, device=device).untyped_storage()

        def resize_storage(storage: torch.UntypedStorage, nbytes: int) -> Any:
            if storage.device.type != "cuda":
                return resize(storage, nbytes)
            if nbytes != storage.nbytes():
                self._replace_contents(storage, nbytes)
            return storage

        patches.replace("UntypedStorage.__new__", staticmethod(internals.hide_from_compiler(new_storage)))

        def swap_bytes(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
            if storage.device.type != "cuda":
                return byteswap(storage, dtype)
            host = storage.cpu()
            byteswap(host, dtype)
            return storage.copy_(host)

        # PyTorch's own would read through the made-up pointer, or use an allocator that is not there.
        patches.replace("UntypedStorage.byteswap", swap_bytes)
        patches.replace("UntypedStorage.new", lambda storage: torch.UntypedStorage(device=storage.device))
        patches.replace("UntypedStorage.resize_", resize_storage)

    def _replace_contents(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        if internals.swap_storage is None:
            raise refusal("Resizing a storage on a borrowed GPU needs PyTorch 2.13 or later. Upgrade it here.")
        fresh = torch.empty(nbytes, dtype=torch.uint8, device=storage.device)
        kept = min(nbytes, storage.nbytes())
        fresh[:kept] = _as_bytes(storage)[:kept]
        self._devices.remote(storage.device.index).memory.rehome(storage, fresh.untyped_storage())
