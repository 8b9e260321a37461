"""NVIDIA GPUs, through NVML. GeForce cards, WSL, MIG and Windows each lack some field, so each is read by itself."""

from collections.abc import Callable
from typing import Any

import pynvml

from ..protocol.devices import Device
from ..system import has_nvidia_card
from .builds import Builds, suitable


def _guarded(query: Callable[..., Any], *args: Any) -> Any:
    try:
        value = query(*args)
    except (pynvml.NVMLError, UnicodeDecodeError):  # some WSL drivers return a name that is not text
        return None
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class NvidiaGpus:
    def __init__(self) -> None:
        self.problem: str | None = None  # why a GPU that is there cannot be listed
        self._ready = False
        self._has_card = has_nvidia_card()

    def read(self) -> list[Device]:
        if not self._ready:  # tried each time: a driver may load after the node starts
            try:
                pynvml.nvmlInit()
            except (pynvml.NVMLError, OSError) as error:
                self.problem = self._explain(error)
                return []
            self._ready, self.problem = True, None
        found = map(self._read_one, range(_guarded(pynvml.nvmlDeviceGetCount) or 0))
        return [device for device in found if device is not None]

    @staticmethod
    def _read_one(index: int) -> Device | None:
        handle = _guarded(pynvml.nvmlDeviceGetHandleByIndex, index)
        # NVML's order is not CUDA's, so without a UUID a worker could not be given this very GPU.
        uuid = None if handle is None else _guarded(pynvml.nvmlDeviceGetUUID, handle)
        if not uuid:
            return None
        memory = _guarded(pynvml.nvmlDeviceGetMemoryInfo, handle)
        rates = _guarded(pynvml.nvmlDeviceGetUtilizationRates, handle)
        return Device(
            id=f"cuda:{index}",
            name=_guarded(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
            kind="cuda",
            uuid=uuid,
            memory_total=memory.total if memory and memory.total else None,
            memory_free=memory.free if memory and memory.total else None,
            utilization=float(rates.gpu) if rates and 0 <= rates.gpu <= 100 else None,
            temperature=_guarded(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        )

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
        return suitable(driver, capabilities.get(device.id), list(capabilities.values()))
