"""Stands in for NVIDIA's library in a node that has this folder on its PYTHONPATH, and reports one GPU.

The JSON file that STAND_IN_PROCESSES names, if any, says who uses it: each process id with its memory and its load.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

NVML_SUCCESS, NVML_ERROR_NOT_FOUND, NVML_ERROR_LIBRARY_NOT_FOUND, NVML_ERROR_LIB_RM_VERSION_MISMATCH = 0, 6, 12, 18
NVML_TEMPERATURE_GPU, NVML_DEVICE_MIG_ENABLE = 0, 1

_ANSWERS = {
    "nvmlInit": None,
    "nvmlSystemGetCudaDriverVersion": 13000,
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetHandleByIndex": "handle",
    "nvmlDeviceGetUUID": "GPU-stand-in",
    "nvmlDeviceGetName": "Stand-in GPU",
    "nvmlDeviceGetCudaComputeCapability": (8, 6),
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=12 * 2**30, free=9 * 2**30),
    "nvmlDeviceGetUtilizationRates": SimpleNamespace(gpu=61),
    "nvmlDeviceGetTemperature": 54,
    "nvmlDeviceGetMigMode": [0, 0],
    "nvmlDeviceGetMPSComputeRunningProcesses": [],
}


class NVMLError(Exception):
    pass


def _processes(*_: object) -> list[SimpleNamespace]:
    listed = json.loads(Path(name).read_text()) if (name := os.environ.get("STAND_IN_PROCESSES")) else {}
    return [SimpleNamespace(pid=int(pid), usedGpuMemory=held, smUtil=load) for pid, (held, load) in listed.items()]


def __getattr__(name: str) -> Any:
    if name in ("nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetProcessUtilization"):
        return _processes
    if name not in _ANSWERS:
        raise AttributeError(name)
    return lambda *_: _ANSWERS[name]
