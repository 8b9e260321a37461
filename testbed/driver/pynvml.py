"""Stands in for NVIDIA's library in a node that has this folder on its PYTHONPATH, and reports one GPU.

It lets the tests reach what the node and the window do about missing engines. Nothing can compute on it.
"""

from types import SimpleNamespace
from typing import Any

NVML_TEMPERATURE_GPU, NVML_ERROR_LIBRARY_NOT_FOUND, NVML_ERROR_LIB_RM_VERSION_MISMATCH = 0, 12, 18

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
}


class NVMLError(Exception):
    pass


def __getattr__(name: str) -> Any:
    if name not in _ANSWERS:
        raise AttributeError(name)
    return lambda *_: _ANSWERS[name]
