"""NVIDIA GPUs, through NVML. GeForce cards, WSL, MIG and Windows each lack some field, so each is read by itself."""

from collections.abc import Callable
from typing import Any

import pynvml

from ..protocol.devices import Device


def _guarded(query: Callable[..., Any], *args: Any) -> Any:
    try:
        value = query(*args)
    except (pynvml.NVMLError, UnicodeDecodeError):  # some WSL drivers return a name that is not text
        return None
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class NvidiaGpus:
    def __init__(self) -> None:
        self._ready = False

    def read(self) -> list[Device]:
        if not self._ready:  # tried each time: a driver may load after the node starts
            try:
                pynvml.nvmlInit()
            except (pynvml.NVMLError, OSError):
                return []
            self._ready = True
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

    def cupy_package(self) -> str:
        """Name the build of CuPy that suits the driver."""
        version = _guarded(pynvml.nvmlSystemGetCudaDriverVersion) if self._ready else None
        return f"cupy-cuda{13 if version and version >= 13000 else 12}x[ctk]"
