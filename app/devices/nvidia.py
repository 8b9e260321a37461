"""NVIDIA GPUs, through NVML. GeForce cards, WSL, MIG and Windows each lack some field, so each is read by itself."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import psutil
import pynvml

from ..protocol.devices import Device
from ..system import has_nvidia_card
from .builds import Builds, suitable
from .mps import is_mps

_RECENT_S = 1.5
_NO_INSTANCE = "It is in MIG mode and has no instances. Make one with nvidia-smi, or turn MIG off"


def _guarded(query: Callable[..., Any], *args: Any) -> Any:
    try:
        value = query(*args)
    except (pynvml.NVMLError, UnicodeDecodeError):  # some WSL drivers return a name that is not text
        return None
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _mig_instances(gpu: Any) -> dict[int, Any] | None:
    """Return None unless the GPU is in MIG mode, in which only its instances compute."""
    if (_guarded(pynvml.nvmlDeviceGetMigMode, gpu) or [0])[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    slots = range(_guarded(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0)
    found = {slot: _guarded(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, slot) for slot in slots}
    return {slot: handle for slot, handle in found.items() if handle is not None}


def _described(device_id: str, uuid: str, handle: Any, gpu: Any, problem: str | None) -> Device:
    memory = _guarded(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _guarded(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return Device(
        id=device_id,
        name=_guarded(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        kind="cuda",
        uuid=uuid,
        memory_total=memory.total if memory and memory.total else None,
        memory_free=memory.free if memory and memory.total else None,
        utilization=float(rates.gpu) if rates and 0 <= rates.gpu <= 100 else None,
        temperature=_guarded(pynvml.nvmlDeviceGetTemperature, gpu, pynvml.NVML_TEMPERATURE_GPU),
        problem=problem,
    )


def _foreign(pid: int, ours: set[int]) -> bool:
    """One that cannot be seen has ended, or is our own worker as the host of a container numbers it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        with contextlib.suppress(psutil.AccessDenied):
            return pid not in ours and pid > 0 and not is_mps(psutil.Process(pid))
        return True
    return False


class NvidiaGpus:
    def __init__(self) -> None:
        self.problem: str | None = None  # why a GPU that is there cannot be listed
        self._ready = False
        self._handles: dict[str, Any] = {}  # by UUID
        self._has_card = has_nvidia_card()

    def read(self) -> list[Device]:
        if not self._ready:  # tried each time: a driver may load after the node starts
            try:
                pynvml.nvmlInit()
            except (pynvml.NVMLError, OSError) as error:
                self.problem = self._explain(error)
                return []
            self._ready, self.problem = True, None
        handles: dict[str, Any] = {}
        devices = []
        for index in range(_guarded(pynvml.nvmlDeviceGetCount) or 0):
            gpu = _guarded(pynvml.nvmlDeviceGetHandleByIndex, index)
            instances = None if gpu is None else _mig_instances(gpu)
            parts = {f"cuda:{index}.{number}": handle for number, handle in (instances or {}).items()}
            for device_id, handle in (parts or {f"cuda:{index}": gpu}).items():
                # NVML's order is not CUDA's, so without a UUID a worker could not be given this very GPU.
                if handle is not None and (uuid := _guarded(pynvml.nvmlDeviceGetUUID, handle)):
                    handles[uuid] = handle
                    devices.append(_described(device_id, uuid, handle, gpu, _NO_INSTANCE if instances == {} else None))
        self._handles = handles
        return devices

    def memory_by_process(self, uuid: str) -> dict[int, int]:
        """Windows and WSL do not say, and in a container the process ids are the host's."""
        return {each.pid: each.usedGpuMemory for each in self._processes(uuid) if each.usedGpuMemory}

    def load_beside(self, uuid: str, ours: set[int]) -> float | None:
        """Return the recent load of all other programs, in per cent."""
        if (handle := self._handles.get(uuid)) is None:
            return None
        # Under MIG and MPS no load is known for each program, so one that holds the device counts as using it.
        mig = uuid.startswith("MIG-")
        clients = self._processes(uuid) if mig else _guarded(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle)
        if any(_foreign(each.pid, ours) for each in clients or ()):
            return 100.0
        try:
            samples = (
                [] if mig else pynvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - _RECENT_S) * 1e6))
            )
        except pynvml.NVMLError as error:
            return 0.0 if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS) else None
        loads = {each.pid: each.smUtil for each in sorted(samples, key=lambda each: each.smUtil) if each.smUtil <= 100}
        return float(sum(load for pid, load in loads.items() if _foreign(pid, ours)))

    def _processes(self, uuid: str) -> list[Any]:
        queries = pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetMPSComputeRunningProcesses
        handle = self._handles.get(uuid)
        return [] if handle is None else [each for query in queries for each in _guarded(query, handle) or ()]

    def _explain(self, error: Exception) -> str | None:
        code = getattr(error, "value", None)
        if code == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return "The NVIDIA driver has been updated, so its GPU cannot be used until this machine restarts"
        if self._has_card:
            state = "installed" if code == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else "running"
            return f"This machine has an NVIDIA GPU, but its driver is not {state}. Install the driver, and restart"
        return None

    def builds_for(self, device: Device) -> Builds | str:
        version = _guarded(pynvml.nvmlSystemGetCudaDriverVersion)
        capabilities = {
            f"cuda:{index}": capability
            for index in range(_guarded(pynvml.nvmlDeviceGetCount) or 0)
            if (handle := _guarded(pynvml.nvmlDeviceGetHandleByIndex, index)) is not None
            if (capability := _guarded(pynvml.nvmlDeviceGetCudaComputeCapability, handle))
        }
        driver = (version // 1000, version % 1000 // 10) if version else None
        return suitable(driver, capabilities.get(device.id.partition(".")[0]), list(capabilities.values()))
