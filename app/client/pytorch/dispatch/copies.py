"""Moves dense tensors between this machine's CPU and one borrowed device."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ....protocol.lease import Fetch
from ....protocol.ops.tensors import ENGINE
from ...lease.lease import Lease
from .allocator import Allocator
from .layout import GONE, OFFSET_BITS, OFFSET_MASK, handles, layout_of
from .services import Services

_MOST_ON_HOST, _ON_HOST_BYTES = 8, 1 << 22  # copies that are kept on their way to another device, and the size of each


def _bytes_of(host: Tensor, size: int) -> memoryview:
    """Return a tensor's memory. Through NumPy, PyTorch would never let its storage grow again."""
    return memoryview((ctypes.c_char * size).from_address(host.data_ptr()) if size else b"").cast("B")


class Copies:
    def __init__(self, lease: Lease, memory: Allocator, services: Services) -> None:
        self._lease, self._memory, self._services = lease, memory, services
        self._on_host: dict[tuple[Any, ...], Tensor] = {}
        self._on_host_at = 0

    def upload(self, host: Tensor, weights: bool) -> Tensor:
        """Copy a CPU tensor. Only what is known to be a model's `weights` may stay on the lender's disk."""
        layout, memory = layout_of(host.dtype, host.shape, host.stride()), self._memory
        data, make = _bytes_of(host, layout.nbytes), functools.partial(memory.tensor, layout)
        tensor: Tensor = self._services.wait(self._lease.upload, ENGINE, layout.spec, len(data), data, make, weights)
        if memory.held > memory.safe:
            self._services.measure_room()  # which also raises if there was none
        return tensor

    def download(self, tensor: Tensor, host: Tensor) -> None:
        """Copy into a CPU tensor of the same layout."""
        if size := tensor.numel() * tensor.element_size():
            pointer = tensor.data_ptr()
            fetch = Fetch(handles[pointer >> OFFSET_BITS], ENGINE, (pointer & OFFSET_MASK, size))
            if fetch.handle == GONE:
                raise self._lease.gone()
            self._services.wait(self._lease.download, fetch, _bytes_of(host, size))

    def on_host(self, tensor: Tensor, download: Callable[[Tensor], Tensor]) -> Tensor:
        """Return a CPU copy that nobody may change. It is used again until this device is next given a call.

        A model that is split over devices hands the same mask and positions to each of its layers.
        """
        lease, kept = self._lease, self._on_host
        with lease.exclusive:
            if lease.all_calls != self._on_host_at or lease.observer is not None:
                kept.clear()
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
            if (host := kept.get(key)) is None:
                host = download(tensor)
                if len(kept) < _MOST_ON_HOST and host.nbytes <= _ON_HOST_BYTES:
                    kept[key] = host
            self._on_host_at = lease.all_calls
            return host
