"""The few things that differ between the devices that PyTorch drives."""

from time import perf_counter
from typing import Any

import torch

from ....protocol.devices import Device
from ....protocol.ops.tensors import CPU_SEED_MASK, Memory, Properties, Usage
from ....protocol.worker_ipc import UNLIMITED
from ....system import available_memory
from ...handles import Handles
from ..arrays.clock import EventClock
from .internals import apple_generator


def drives_nvidia() -> bool:
    return bool(torch.version.cuda and torch.cuda.is_available())


def other_gpus() -> list[Device]:
    """List the GPUs that NVML does not know. Their load is not known either."""
    found = []
    for kind, module in (("rocm", torch.cuda), ("xpu", torch.xpu))[0 if torch.version.hip else 1 :]:
        for index in range(module.device_count() if module.is_available() else 0):
            facts = module.get_device_properties(index)
            uuid = f"{kind}-{index}-{getattr(facts, 'uuid', facts.name)}"
            found.append(
                Device(id=f"{kind}:{index}", name=facts.name, kind=kind, uuid=uuid, memory_total=facts.total_memory)
            )
    if torch.backends.mps.is_available():
        total = torch.mps.recommended_max_memory()
        found.append(Device(id="mps:0", name="Apple GPU", kind="mps", uuid="mps", memory_total=total))
    return found


class Host:
    """The CPU. It computes during the call, and its memory is counted by the lease's handles."""

    seed_mask = CPU_SEED_MASK
    lacks: tuple[torch.dtype, ...] = ()

    def __init__(self, device: Device, handles: Handles, place: Any) -> None:
        self.place = place
        self._device = device
        self._handles = handles
        self._budget = handles.budget
        self._watched: tuple[int | None, int] | None = None

    def properties(self) -> Properties:
        return Properties(bfloat16=True, figures={"total_memory": self.room().total})

    def room(self) -> Memory:
        budget = self._budget
        budget.refresh()
        free, total, used = self._memory()
        if budget.limit < UNLIMITED:
            free, total = max(0, min(free, budget.allowed - used)), min(total, budget.limit)
        return Memory(free, total, budget.used, self._cached())

    def watch(self) -> None:
        """Note where the memory stands, for `usage`."""
        self._watched = self._ever_allocated(), self._budget.used

    def usage(self) -> Usage | None:
        if self._watched is None:
            return None
        (allocated, used), self._watched = self._watched, None
        taken = None if allocated is None else (self._ever_allocated() or 0) - allocated
        return Usage(taken, max(0, self._budget.used - used), self.room())

    def _ever_allocated(self) -> int | None:
        """Return a running total, which unlike the peak can be read without resetting what the program may read."""
        return None

    def _cached(self) -> int:
        return 0

    def _memory(self) -> tuple[int, int, int]:
        """Return what is free on the device, its total, and what this lease takes of it."""
        used, free = self._budget.used, available_memory()
        if free is None:
            free = max(0, (self._device.memory_free or 0) - used)
        return free, self._device.memory_total or free, used

    def statistics(self) -> dict[str, int]:
        figures = {"current": self._budget.used, "peak": self._handles.memory_peak}
        kinds = ("allocated", "active", "requested", "reserved")
        return {f"{kind}_bytes.all.{which}": size for kind in kinds for which, size in figures.items()}

    def reset_peak(self) -> None:
        self._handles.memory_peak = self._budget.used

    def release(self) -> None:
        """Empty the cache, and hand what it held back to the share. The CPU's has gone back already."""

    def default_generator(self) -> Any:
        return torch.default_generator

    def record(self) -> Any:
        return perf_counter()

    def milliseconds(self, start: Any, end: Any) -> float:
        return float(end - start) * 1000

    def mark(self, busy: bool) -> None:
        """There is no queue to time."""

    def synchronize(self) -> float | None:
        return None


class Gpu(Host):
    """What `torch.cuda`, `torch.xpu` and `torch.mps` have in common."""

    seed_mask = 0

    def __init__(self, device: Device, handles: Handles, place: Any) -> None:
        super().__init__(device, handles, place)
        self._module = torch.get_device_module(place.type)
        self._clock = EventClock(self.record, self._has_passed, self.milliseconds)
        self._select()
        torch.zeros(1, device=place).item()  # makes the context, so that a driver's fault shows when the lease opens

    def _select(self) -> None:
        """Make it the current device, where there can be several."""

    def empty_cache(self) -> None:
        self._module.empty_cache()

    def release(self) -> None:
        self.empty_cache()

    def record(self) -> Any:
        event = self._module.Event(enable_timing=True)
        event.record()
        return event

    def _has_passed(self, event: Any) -> bool:
        return bool(event.query())

    def milliseconds(self, start: Any, end: Any) -> float:
        start.synchronize()
        end.synchronize()
        return float(start.elapsed_time(end))

    def mark(self, busy: bool) -> None:
        self._clock.mark(busy)

    def synchronize(self) -> float | None:
        self._module.synchronize()
        return self._clock.busy_s()


class AppleGpu(Gpu):
    """It is timed by the host's clock: through PyTorch 2.14, its events can hang, or seem to end before they start."""

    lacks = (torch.float64, torch.complex128)

    def record(self) -> Any:
        self._module.synchronize()
        return perf_counter()

    def _has_passed(self, event: Any) -> bool:
        return True

    def milliseconds(self, start: Any, end: Any) -> float:
        return Host.milliseconds(self, start, end)

    def _memory(self) -> tuple[int, int, int]:
        total, used = torch.mps.recommended_max_memory(), self._budget.used
        return max(0, total - torch.mps.driver_allocated_memory()), total, used

    def default_generator(self) -> Any:
        return apple_generator()


class CachingGpu(Gpu):
    """NVIDIA, AMD and Intel GPUs, which share PyTorch's caching allocator."""

    def __init__(self, device: Device, handles: Handles, place: Any) -> None:
        super().__init__(device, handles, place)
        _, self._total, _ = self._memory()
        self._budget.add_pool(self)

    def _select(self) -> None:
        self._module.set_device(self.place)

    def reserved(self) -> int:
        return int(self._module.memory_reserved())

    def free(self) -> int:
        return self._memory()[0]

    def release(self) -> None:
        self._budget.tidy()

    def cap(self, size: int | None) -> None:
        self._module.set_per_process_memory_fraction(min(1.0, size / self._total) if size else 1.0)

    def properties(self) -> Properties:
        facts = self._module.get_device_properties(self.place)
        figures = {name: getattr(facts, name) for name in dir(facts) if not name.startswith("_")}
        figures |= {"uuid": str(facts.uuid)} if "uuid" in figures else {}
        figures = {name: value for name, value in figures.items() if type(value) in (bool, int, str)}
        return Properties(
            cuda=torch.version.cuda,
            bfloat16=self._module.is_bf16_supported(),
            figures=figures | {"total_memory": self.room().total},
        )

    def _memory(self) -> tuple[int, int, int]:
        free, total = self._module.mem_get_info()
        return free, total, self.reserved()

    def _ever_allocated(self) -> int | None:
        return int(self._module.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["allocated"])

    def _cached(self) -> int:
        figures = self._module.memory_stats_as_nested_dict()
        return int(figures["reserved_bytes"]["all"]["current"] - figures["active_bytes"]["all"]["current"])

    def statistics(self) -> dict[str, int]:
        return {name: value for name, value in self._module.memory_stats().items() if type(value) is int}

    def reset_peak(self) -> None:
        self._module.reset_peak_memory_stats()

    def default_generator(self) -> Any:
        return self._module.default_generators[self.place.index]


class IntelGpu(CachingGpu):
    def _memory(self) -> tuple[int, int, int]:
        try:
            return super()._memory()
        except RuntimeError:  # many integrated ones cannot say what is free
            total, reserved = self._module.get_device_properties(self.place).total_memory, self.reserved()
            return max(0, total - reserved), total, reserved


def open_device(device: Device, handles: Handles) -> Host:
    if device.kind == "mps":
        return AppleGpu(device, handles, torch.device("mps", 0))
    if device.kind == "cuda":  # the broker sets CUDA_VISIBLE_DEVICES to its UUID
        return CachingGpu(device, handles, torch.device("cuda", 0))
    if device.kind == "rocm":
        return CachingGpu(device, handles, torch.device("cuda", int(device.id.partition(":")[2])))
    if device.kind == "xpu":
        return IntelGpu(device, handles, torch.device(device.id))
    return Host(device, handles, torch.device(device.kind))
