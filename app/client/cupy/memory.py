"""Memory pools and allocators. A lease has one allocator, on the lender, and every pool here is a view of it."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from ...errors import BadInput
from ...protocol.ops import services
from .devices import Devices, lacking


def _no_pointers(*args: Any) -> NoReturn:
    """Refuse to allocate. A program can name this as its allocator, but not call it."""
    raise lacking("A pointer to device memory")


class MemoryPool:
    _devices: Devices
    _limits: dict[int, int]
    malloc = staticmethod(_no_pointers)

    def __init__(self, allocator: Any = None) -> None:
        """Ignore the allocator, since the lender uses its own."""

    def _memory(self) -> services.Memory:
        index = self._devices.current.index
        return self._devices.memory(index) if self._devices.is_open(index) else services.Memory(None, None, 0, 0)

    def used_bytes(self) -> int:
        return self._memory().used

    def total_bytes(self) -> int:
        return self._memory().reserved

    def free_bytes(self) -> int:
        memory = self._memory()
        return memory.reserved - memory.used

    def free_all_blocks(self, stream: Any = None) -> None:
        if self._devices.is_open(self._devices.current.index):
            self._devices.current_dispatcher().services.tell(services.TIDY)

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        if None not in (size, fraction) or not (0 <= (size or 0) < 2**62 and 0 <= (fraction or 0) <= 1):
            raise BadInput("Give either a size in bytes, or a fraction from 0 to 1. A size of 0 lifts the limit.")
        size = int(self._devices.Device().mem_info[1] * fraction if fraction else size or 0)
        self._devices.current_dispatcher().services.tell(services.LIMIT, size)
        self._limits[self._devices.current.index] = size

    def get_limit(self) -> int:
        return self._limits.get(self._devices.current.index, 0)

    def __getattr__(self, name: str) -> NoReturn:
        raise lacking(f"cupy.cuda.MemoryPool.{name}")


class PinnedMemoryPool:
    """Hands out ordinary memory, since pinned memory would not speed up a socket."""

    def __init__(self, allocator: Any = None) -> None:
        self.malloc = bytearray

    def free_all_blocks(self) -> None:
        """Do nothing, since this pool keeps no blocks."""

    def n_free_blocks(self) -> int:
        return 0


class Pools:
    def __init__(self, devices: Devices) -> None:
        self.MemoryPool: type[MemoryPool] = type("MemoryPool", (MemoryPool,), {"_devices": devices, "_limits": {}})
        self.default, self.pinned = self.MemoryPool(), PinnedMemoryPool()
        self._allocator: Any = self.default.malloc

    def set_allocator(self, allocator: Any = None) -> None:
        self._allocator = allocator

    @contextlib.contextmanager
    def using_allocator(self, allocator: Any = None) -> Iterator[None]:
        before, self._allocator = self._allocator, allocator
        try:
            yield
        finally:
            self._allocator = before

    def members(self) -> dict[str, Any]:
        return {
            "MemoryPool": self.MemoryPool,
            "MemoryAsyncPool": self.MemoryPool,
            "malloc_managed": _no_pointers,
            "malloc_async": _no_pointers,
            "set_allocator": self.set_allocator,
            "get_allocator": lambda: self._allocator,
        }
