"""The array engine on an NVIDIA GPU, through CuPy."""

import contextlib
import sys
from collections.abc import Hashable
from importlib import import_module
from typing import Any

import cupy
import cupyx
import numpy as np

from ....protocol.ops.services import Properties
from ...budget import Budget
from ...permit import Permit
from .backend import Backend
from .clock import EventClock
from .engine import ArrayEngine
from .internals import give_nvrtc_ascii_paths


class CupyBackend(Backend):
    xp = cupy

    def to_host(self, array: Any) -> np.ndarray[Any, Any]:
        host: np.ndarray[Any, Any] = array.get(order="C")
        return host

    def from_host(self, target: Any, source: np.ndarray[Any, Any]) -> None:
        # CUDA has staged pageable memory by the time this returns, so the frame's buffer can be reused.
        target.set(source)

    def storage(self, array: Any) -> tuple[Hashable, int]:
        memory = array.data.mem
        return id(memory), memory.size

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def spread_seed(self, seed: int) -> int:
        # CuPy seeds element i with seed + i, so seeds 0 and 1 would give the same numbers, shifted by one.
        return int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0] >> np.uint64(2))

    def scipy(self, module: str) -> Any:
        return import_module(f"cupyx.scipy.{module}")

    def zeroing(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context within which all new memory holds zeros."""

        def allocate(size: int) -> Any:
            memory = cupy.get_default_memory_pool().malloc(size)
            memory.memset_async(0, size)
            return memory

        context: contextlib.AbstractContextManager[Any] = cupy.cuda.using_allocator(allocate)
        return context


class CupyEngine(ArrayEngine):
    """Adds the GPU's allocator and clock. The broker sets CUDA_VISIBLE_DEVICES to its UUID, so it is device 0 here."""

    def __init__(self, budget: Budget, permit: Permit) -> None:
        super().__init__(CupyBackend(), permit)
        if sys.platform == "win32":
            give_nvrtc_ascii_paths()
        # By default CuPy returns rubbish for a singular matrix where NumPy raises.
        cupyx.seterr(linalg="raise")
        self._pool = cupy.get_default_memory_pool()
        self._stream = cupy.cuda.get_current_stream()
        self._clock = EventClock(self.record, lambda event: event.done, self.milliseconds)
        cupy.zeros(1).get()  # makes the context, so that a driver's fault shows when the lease opens
        budget.add_pool(self)

    def reserved(self) -> int:
        return int(self._pool.total_bytes())

    def free(self) -> int:
        return int(cupy.cuda.runtime.memGetInfo()[0])

    def cap(self, size: int | None) -> None:
        self._pool.set_limit(size=size or 0)  # to CuPy, 0 is no limit

    def empty_cache(self) -> None:
        plans = cupy.fft.config.get_plan_cache()  # each holds a work area from the pool
        if plans.get_curr_size():  # clearing runs the garbage collector
            plans.clear()
        self._pool.free_all_blocks()

    def record(self) -> Any:
        return self._stream.record(cupy.cuda.Event())

    def milliseconds(self, start: Any, end: Any) -> float:
        return float(cupy.cuda.get_elapsed_time(start, end))

    def room(self) -> tuple[int | None, int | None]:
        free, total = cupy.cuda.runtime.memGetInfo()
        return free, total

    def properties(self) -> Properties:
        runtime = cupy.cuda.runtime
        return Properties(
            {"runtime": runtime.runtimeGetVersion(), "driver": runtime.driverGetVersion()},
            runtime.getDeviceProperties(0),
            dict(cupy.cuda.Device(0).attributes),
        )

    def mark(self, busy: bool) -> None:
        self._clock.mark(busy)

    def synchronize(self) -> float | None:
        self._stream.synchronize()
        return self._clock.busy_s()
