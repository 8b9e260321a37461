"""Answers the functions of `torch.cuda` and `torch.accelerator` from the lender."""

from collections.abc import Callable
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch

from ....errors import Unsupported, blended
from ....protocol.ops.tensors import Memory, Service
from ...nvml.figures import device_figures
from .. import internals, patches
from ..dispatch.devices import Devices
from ..dispatch.refusals import refusing
from ..dispatch.remote_device import RemoteDevice

# What a device that is not NVIDIA's has of these. Libraries compare and divide them, so None would not do.
_UNLESS_REPORTED = dict.fromkeys(("multi_processor_count", "max_threads_per_multi_processor", "warp_size"), 1)
_UNLESS_REPORTED |= dict.fromkeys(
    """major minor is_multi_gpu_board L2_cache_size clock_rate memory_clock_rate memory_bus_width pci_bus_id
    pci_device_id pci_domain_id regs_per_multiprocessor shared_memory_per_block shared_memory_per_block_optin
    shared_memory_per_multiprocessor max_threads_per_block""".split(),
    0,
)

# Every counter of CUDA's allocator. Those that a lender's own allocator does not keep stay at 0.
_POOLED = """allocation segment active inactive_split allocated_bytes reserved_bytes active_bytes inactive_split_bytes
requested_bytes"""
_COUNTED = [f"{name}.{pool}" for name in _POOLED.split() for pool in ("all", "small_pool", "large_pool")]
_COUNTERS = [
    *map(
        ".".join,
        product([*_COUNTED, "oversize_allocations", "oversize_segments"], "current peak allocated freed".split()),
    ),
    *"num_alloc_retries num_ooms num_sync_all_streams num_device_alloc num_device_free max_split_size".split(),
]

_GRAPHS = "CUDA graphs cannot be captured on a borrowed GPU. Call the model directly."
_LOAD = "A lender tells only its load and its memory. Use utilization() or mem_get_info()."
_ALLOCATOR = "The lender's allocator is not open to borrowers. Leave this call out."
_REFUSED = {
    **dict.fromkeys(("make_graphed_callables", "graph_pool_handle", "CUDAGraph.__new__"), _GRAPHS),
    **dict.fromkeys(("memory_usage", "temperature"), _LOAD),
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
        named = {
            "xcc_count": None,
            "uuid": found.lease.device.uuid or found.lease.device.id,
            "gcnArchName": found.lease.device.name,
        }
        return SimpleNamespace(**_UNLESS_REPORTED | named | found.properties.figures | ours)

    def room(device: Any = None) -> tuple[int, int]:
        memory = remote(device).services.ask(Service.MEMORY_ROOM, Memory)
        return memory.free, memory.total

    def statistics(index: int) -> dict[str, Any]:
        return _nested(
            dict.fromkeys(_COUNTERS, 0) | remote(index).services.ask(Service.MEMORY_STATISTICS, dict[str, int])
        )

    def summary(device: Any = None, abbreviated: bool = False) -> str:
        figures = remote(device).services.ask(Service.MEMORY_STATISTICS, dict[str, int])
        return "\n".join(f"{name}: {value:,}" for name, value in figures.items() if ".all." in name)

    def measured(figure: str, device: Any = None) -> int:
        target = devices.target(internals.device_index(device))
        if (value := getattr(device_figures(target), figure)) is None:
            message = f"The {figure.replace('_', ' ')} of the device on {target[0].name} is not known just now."
            raise blended(Unsupported, "RuntimeError", f"{message} See `neargpu peers`.")
        return round(float(value))

    def empty_cache() -> None:
        for index in filter(devices.within_reach, range(devices.count)):
            if each := devices.working(index):
                each.tell(Service.MEMORY_EMPTY_CACHE)

    def if_open(action: Callable[[Any], None]) -> Callable[..., None]:
        def act(index: int | None = None) -> None:
            if devices.checked(index) in devices.remotes:
                action(devices.remote(index))

        return act

    def synchronize(index: int | None = None) -> None:
        if before := devices.remotes.get(devices.checked(index)):
            before.lease.raise_lost_work()
            devices.remote(index).synchronize()

    reset_peak = if_open(lambda remote: remote.tell(Service.MEMORY_RESET_PEAK))
    beneath: dict[str, Any] = {
        "cuda._lazy_init": lambda: patches.put("cuda._initialized", True),  # the lease opens when it is needed
        "_C._accelerator_emptyHostCache": _nothing,
        "_C._cuda_resetAccumulatedMemoryStats _C._accelerator_resetAccumulatedStats": _nothing,
        "cuda._lazy_call": lambda function, **_: function(),
        "_C._accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "cuda._is_in_bad_fork": lambda: devices.forked,
        "_C._cuda_getDevice _C._accelerator_getDeviceIndex": lambda: devices.current.index,
        "_C._cuda_setDevice _C._accelerator_setDeviceIndex": lambda index: exchange_index(index) and None,
        "cuda._exchange_device cuda._maybe_exchange_device": exchange_index,
        "_C._accelerator_exchangeDevice _C._accelerator_maybeExchangeDevice": exchange_index,
        "_C._cuda_synchronize _C._accelerator_synchronizeDevice": synchronize,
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
        "utilization": lambda device=None: measured("utilization", device),
        "device_memory_used": lambda device=None: measured("memory_used", device),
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
