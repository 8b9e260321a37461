"""The members of `cupy.cuda`."""

from typing import Any

from ...errors import OutOfMemory
from .devices import CUDARuntimeError, Devices, Facts
from .memory import PinnedMemoryPool, Pools
from .streams import get_elapsed_time, stream_classes


def _for_a_profiler(*args: Any, **options: Any) -> None:
    """Ignore a mark for NVIDIA's profilers, which cannot watch a lender."""


def _runtime(devices: Devices) -> dict[str, Any]:
    def properties(device: int) -> Facts:
        """Return a device's properties. For one that has no CUDA, the capability is 0.0."""
        facts, described = devices.facts(device, "properties"), devices.dispatcher(device).lease.device
        facts.update({"major": 0, "minor": 0} | facts, name=described.name.encode())
        if total := devices.memory(device).total or described.memory_total:
            facts["totalGlobalMem"] = total
        return facts

    def set_device(device: int) -> None:
        devices.Device(device).use()

    return {
        "CUDARuntimeError": CUDARuntimeError,
        "getDeviceCount": lambda: devices.count,
        "getDevice": lambda: devices.current.index,
        "setDevice": set_device,
        "getDeviceProperties": properties,
        "deviceSynchronize": lambda: devices.synchronize(devices.current.index),
        "memGetInfo": lambda: devices.Device().mem_info,
        "runtimeGetVersion": lambda: devices.facts(devices.current.index, "versions").get("runtime", 0),
        "driverGetVersion": lambda: devices.facts(devices.current.index, "versions").get("driver", 0),
        "deviceCanAccessPeer": lambda device, peer: 0,
        "is_hip": False,
    }


def cuda_members(devices: Devices, pools: Pools) -> dict[str, Any]:
    stream, event = stream_classes(devices)
    modules = {
        "device": {"Device": devices.Device, "get_device_id": lambda: devices.current.index},
        "stream": {
            "Stream": stream,
            "Event": event,
            "get_current_stream": stream._current,
            "get_elapsed_time": get_elapsed_time,
        },
        "memory": pools.members(),
        "pinned_memory": {
            "PinnedMemoryPool": PinnedMemoryPool,
            "alloc_pinned_memory": bytearray,
            "set_pinned_memory_allocator": lambda allocator=None: None,
        },
    }
    return {
        **{name: member for members in modules.values() for name, member in members.items()},
        **{f"{module}.{name}": member for module, members in modules.items() for name, member in members.items()},
        **{f"runtime.{name}": member for name, member in _runtime(devices).items()},
        **dict.fromkeys(("nvtx.RangePush", "nvtx.RangePop", "nvtx.Mark"), _for_a_profiler),
        **dict.fromkeys(("profiler.start", "profiler.stop"), _for_a_profiler),
        "memory.OutOfMemoryError": OutOfMemory,
        "using_allocator": pools.using_allocator,
        "is_available": lambda: True,
    }
