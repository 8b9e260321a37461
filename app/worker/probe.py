"""Finds out which engines this interpreter has for each kind of device. It runs in a short-lived process."""

import functools
import importlib.util
import os
import platform
import runpy
import sys
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from ..protocol.devices import ARRAYS, TORCH, WEBGPU
from ..protocol.ops.tensors import SUPPORTED, failed_self_check, is_too_old, is_untested
from ..protocol.worker_ipc import Engines
from .engines.webgpu.adapters import list_adapters, wgpu_problem


def _build_of(package: str) -> dict[str, Any] | None:
    """Read a package's `version` module without importing the package, which can take seconds."""
    spec = importlib.util.find_spec(package)
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else None


def torch_build() -> dict[str, Any] | None:
    return _build_of("torch")


@functools.cache
def torch_problem() -> str | None:
    build = torch_build()
    if build is None:
        return "PyTorch is not installed"
    if is_too_old(version := build["__version__"]):
        return f"PyTorch {version} is installed, and NearGPU works with {SUPPORTED}"
    if is_untested(version):
        try:
            from .engines.pytorch.self_check import self_check

            importlib.import_module(".engines.pytorch.engine", __package__)
            self_check()
        except Exception as error:
            return failed_self_check(version, str(error).strip()[:300])
    return None


@functools.cache
def numpy_problem() -> str | None:
    """Say why NumPy will not do: version 1 picks dtypes by value, and so would not give what a borrower predicts."""
    version = (_build_of("numpy") or {}).get("version", "")
    return f"NumPy {version} is installed, and arrays need NumPy 2" if version.startswith("1.") else None


def _cupy_problem() -> str | None:
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except ModuleNotFoundError:
        return "CuPy is not installed"
    except Exception as error:
        return f"CuPy cannot start ({str(error).strip()[:300]})"
    return None


def _add_torch(engines: Engines, has_nvidia: bool, crashes: bool) -> str | None:
    """Return why an NVIDIA GPU gets no PyTorch engine."""
    if problem := "PyTorch crashes as it starts" if crashes else torch_problem():
        return problem
    engines.usable["cpu"].append(TORCH)
    build = torch_build() or {}
    if "__file__" in build:
        engines.torch = str(build["__version__"]), str(Path(build["__file__"]).parent)
    apple = sys.platform == "darwin" and platform.machine() == "arm64"
    if not (apple or build.get("hip") or build.get("xpu") or (has_nvidia and build.get("cuda"))):
        return "PyTorch is a build without CUDA"
    try:
        from .engines.pytorch.devices import drives_nvidia, other_gpus

        engines.devices = other_gpus()
        engines.usable |= {device.kind: [TORCH] for device in engines.devices}
        if not drives_nvidia():
            return "PyTorch cannot use its driver"
    except Exception as error:
        return f"PyTorch cannot start ({str(error).strip()[:300]})"
    engines.usable.setdefault("cuda", []).append(TORCH)
    return None


def _add_webgpu(engines: Engines) -> None:
    engines.webgpu_problem = wgpu_problem() or numpy_problem()
    try:
        engines.adapters = list_adapters()
    except Exception as error:
        engines.webgpu_problem = f"wgpu cannot start ({str(error).strip()[:300]})"


def probe(kinds: list[str], crashing: Collection[str] = ()) -> Engines:
    """Find the engines for these kinds of device. Those `crashing` took an earlier probe down, and are not loaded."""
    cupy_problem, has_nvidia = numpy_problem(), "cuda" in kinds
    engines = Engines({"cpu": [] if cupy_problem else [ARRAYS]}, {})
    if has_nvidia and cupy_problem is None:
        cupy_problem = "CuPy crashes as it starts" if ARRAYS in crashing else _cupy_problem()
    if has_nvidia and cupy_problem is None:
        engines.usable["cuda"] = [ARRAYS]
    problems = [_add_torch(engines, has_nvidia, TORCH in crashing), cupy_problem]
    if not engines.usable["cpu"]:
        engines.problems["cpu"] = ", and ".join(filter(None, problems))
    if has_nvidia and any(problems):
        engines.problems["cuda"] = ", and ".join(filter(None, problems))
    if WEBGPU in crashing:
        engines.webgpu_problem = "A graphics driver crashes when WebGPU looks for GPUs"
    else:
        _add_webgpu(engines)
    return engines


def _main() -> None:
    warnings.simplefilter("ignore")
    engines = probe(sys.argv[1].split(), sys.argv[2:])
    print(flush=True)  # after whatever a library has printed
    sys.stdout.buffer.write(msgspec.json.encode(engines))  # in UTF-8, which on Windows `print` would not use
    sys.stdout.flush()
    os._exit(0)  # the node is waiting, and PyTorch takes a second to unload


if __name__ == "__main__":
    _main()
