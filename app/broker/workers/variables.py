"""The environment variables that a worker gets. They are named one by one: NVIDIA_API_KEY is not CUDA's."""

import os
import site
import sys
from collections.abc import Mapping
from pathlib import Path

from ...protocol.devices import Device

_LOADER = """
LD_LIBRARY_PATH DYLD_LIBRARY_PATH DYLD_FALLBACK_LIBRARY_PATH CONDA_PREFIX NEARGPU_LIBRARIES
PYTHONPATH PYTHONHOME PYTHONNOUSERSITE PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX
OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS OPENBLAS_CORETYPE OPENBLAS_L2_SIZE
"""
_WINDOWS_LOADER = "PATH SYSTEMROOT SYSTEMDRIVE WINDIR PROGRAMFILES PROGRAMW6432 PROGRAMDATA PROCESSOR_ARCHITECTURE"
_DRIVERS = """
CUDA_PATH CUDA_HOME CUDA_MODULE_LOADING CUBLAS_WORKSPACE_CONFIG NVIDIA_TF32_OVERRIDE CUPY_ACCELERATORS
PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_ENABLE_MPS_FALLBACK
ROCM_PATH ROCM_HOME HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HSA_OVERRIDE_GFX_VERSION CUDA_VISIBLE_DEVICES
ZE_AFFINITY_MASK ZE_FLAT_DEVICE_HIERARCHY ONEAPI_DEVICE_SELECTOR
"""
_VULKAN = "VK_DRIVER_FILES VK_ICD_FILENAMES VK_ADD_DRIVER_FILES LP_NUM_THREADS GGML_VK_VISIBLE_DEVICES".split()
_TOOLKITS = ("/usr/local/cuda", "/opt/cuda")


def worker_variables(inherited: Mapping[str, str], device: Device) -> dict[str, str]:
    names = f"{_LOADER} {_WINDOWS_LOADER * (sys.platform == 'win32')} {_DRIVERS * (device.kind != 'cpu')}".split()
    names += _VULKAN if device.adapter else ()
    variables = {name: inherited[name] for name in names if name in inherited}
    variables["PYTHONUSERBASE"] = site.getuserbase()  # which Python would work out from the home folder
    variables["TORCH_DISABLE_NATIVE_JIT"] = "1"  # or a few operators would go to Triton, which starts a compiler
    if device.kind != "rocm":  # ROCm reads this variable too, and its worker picks by the probe's numbering
        variables["CUDA_VISIBLE_DEVICES"] = (device.uuid or "") if device.kind == "cuda" else ""
    if device.kind == "cuda" and not {"CUDA_PATH", "CUDA_HOME"} & set(variables):
        # Or CuPy would start a program to look for the toolkit.
        for folder in filter(lambda folder: Path(folder, "include").is_dir(), _TOOLKITS):
            variables.setdefault("CUDA_PATH", folder)
    if "PYTHONPATH" in variables:  # the worker has another working folder
        entries = variables["PYTHONPATH"].split(os.pathsep)
        variables["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in entries)
    return variables
