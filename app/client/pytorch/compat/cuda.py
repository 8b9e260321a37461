"""Answers the functions of `torch.cuda` and `torch.accelerator` from the lender."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ....protocol.ops.tensors import Memory, Service
from .. import internals, patches
from ..dispatch.devices import Devices
from ..dispatch.refusals import refusing
from ..dispatch.remote_device import RemoteDevice

# What a device that is not NVIDIA's has of these. Libraries compare and divide them, so None would not do.
_UNLESS_REPORTED = {"major": 0, "minor": 0, "is_multi_gpu_board": 0, "multi_processor_count": 1}

_GRAPHS = "CUDA graphs cannot be captured on a borrowed GPU. Call the model directly."
_LOAD = "It would read this machine's driver. `neargpu peers` shows the lender's load."
_ALLOCATOR = "The lender's allocator is not open to borrowers. Leave this call out."
_REFUSED = {
    **dict.fromkeys(("make_graphed_callables", "graph_pool_handle", "CUDAGraph.__new__"), _GRAPHS),
    **dict.fromkeys(("utilization", "memory_usage", "device_memory_used", "temperature"), _LOAD),
    **dict.fromkeys(("power_draw", "clock_rate", "list_gpu_processes"), _LOAD),
    **dict.fromkeys(("caching_allocator_alloc", "change_current_allocator", "memory_snapshot"), _ALLOCATOR),
    "memory._record_memory_history": _ALLOCATOR,
}


def _nothing(*args: Any, **kwargs: Any) -> None:
    """For what has no counterpart across a network, and changes no result."""


def _refusing(name: str, why: str) -> Callable[..., Any]:
    return refusing(f"torch.cuda.{name.partition('.')[0]} does not work under NearGPU. {why}")


def _nested(flat: dict[str, int]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        *path, last = name.split(".")
        level = nested
        for step in path:
            level = level.setdefault(step, {})
        level[last] = value
    return nested


def install(devices: Devices) -> None:
    def remote(device: Any = None) -> RemoteDevice:
        return devices.remote(internals.device_index(device))

    def exchange_index(index: int) -> int:
        previous, devices.current.index = devices.current.index, devices.checked(index)
        return previous

    def properties(device: Any = None) -> SimpleNamespace:
        found = remote(device)
        ours = {"name": found.lease.device.name, "is_integrated": 0}  # its memory is never this machine's
        return SimpleNamespace(**_UNLESS_REPORTED | found.properties.figures | ours)

    def room(device: Any = None) -> tuple[int, int]:
        memory = remote(device).services.ask(Service.MEMORY_ROOM, Memory)
        return memory.free, memory.total

    def statistics(index: int) -> dict[str, Any]:
        return _nested(remote(index).services.ask(Service.MEMORY_STATISTICS, dict[str, int]))

    def summary(device: Any = None, abbreviated: bool = False) -> str:
        figures = remote(device).services.ask(Service.MEMORY_STATISTICS, dict[str, int])
        return "\n".join(f"{name}: {value:,}" for name, value in figures.items() if ".all." in name)

    def empty_cache() -> None:
        for index in filter(devices.within_reach, range(devices.count)):
            if each := devices.working(index):
                each.tell(Service.MEMORY_EMPTY_CACHE)

    def if_open(action: Callable[[Any], None]) -> Callable[..., None]:
        def act(index: int | None = None) -> None:
            if devices.checked(index) in devices.remotes:
                action(devices.remote(index))

        return act

    reset_peak = if_open(lambda remote: remote.tell(Service.MEMORY_RESET_PEAK))
    beneath: dict[str, Any] = {
        "cuda._lazy_init _C._accelerator_emptyHostCache": _nothing,
        "_C._cuda_resetAccumulatedMemoryStats _C._accelerator_resetAccumulatedStats": _nothing,
        "cuda._lazy_call": lambda function, **_: function(),
        "_C._accelerator_isAllocatorInitialized": lambda: bool(devices.remotes),
        "cuda._is_in_bad_fork": lambda: devices.forked,
        "_C._cuda_getDevice _C._accelerator_getDeviceIndex": lambda: devices.current.index,
        "_C._cuda_setDevice _C._accelerator_setDeviceIndex": lambda index: exchange_index(index) and None,
        "cuda._exchange_device cuda._maybe_exchange_device": exchange_index,
        "_C._accelerator_exchangeDevice _C._accelerator_maybeExchangeDevice": exchange_index,
        "_C._cuda_synchronize _C._accelerator_synchronizeDevice": if_open(lambda remote: remote.synchronize()),
        "_C._cuda_resetPeakMemoryStats _C._accelerator_resetPeakStats": reset_peak,
        "_C._cuda_memoryStats _C._accelerator_getDeviceStats": statistics,
        "_C._accelerator_getMemoryInfo": room,
        "_C._cuda_emptyCache _C._accelerator_emptyCache": empty_cache,
    }
    runtime = SimpleNamespace(
        cudaError=SimpleNamespace(success=0),
        cudaMemGetInfo=room,
        **dict.fromkeys(
            ("cudaHostRegister", "cudaHostUnregister", "cudaProfilerStart", "cudaProfilerStop"), lambda *_: 0
        ),
    )
    public: dict[str, Any] = {
        "is_available": lambda: True,
        "device_count": lambda: devices.count,
        "init": lambda: remote() and None,
        "get_device_properties": properties,
        "is_bf16_supported": lambda including_emulation=True: remote().properties.bfloat16,
        "is_current_stream_capturing": lambda: False,
        "can_device_access_peer": lambda device, peer_device: False,
        "get_allocator_backend": lambda: "native",
        "get_arch_list": lambda: [f"sm_{facts.major}{facts.minor}" for facts in [properties()] if facts.major],
        "memory_summary": summary,
        "host_memory_stats": dict,
        "get_per_process_memory_fraction": lambda device=None: 1.0,
        "get_sync_debug_mode": lambda: 0,
        "cudart": lambda: runtime,
        **dict.fromkeys(("ipc_collect", "set_per_process_memory_fraction", "set_sync_debug_mode"), _nothing),
        **dict.fromkeys(
            ("nvtx.range_push", "nvtx.range_pop", "nvtx.range_start", "nvtx.range_end", "nvtx.mark"), _nothing
        ),
        **{name: _refusing(name, why) for name, why in _REFUSED.items()},
    }
    patches.replace_all(beneath | {f"cuda.{name}": function for name, function in public.items()})
