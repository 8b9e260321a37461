"""Which builds of PyTorch and CuPy suit an NVIDIA driver and GPU.

uv's automatic choice goes by the driver alone, and so gives a GPU from before Turing a build that cannot run on it.
"""

import platform
import sys
import sysconfig
from typing import NamedTuple

from ..protocol.devices import TORCH
from ..protocol.ops import webgpu
from ..protocol.ops.tensors import REQUIREMENT

_TURING, _BLACKWELL = (7, 5), (10, 0)
_OLDEST_GPU = (5, 0)
_TORCH_INDEX = "https://download.pytorch.org/whl"

Version = tuple[int, int]


# What CuPy needs of CUDA. Its own `ctk` extra pins versions, and would replace those that PyTorch has pinned.
_MAJOR_IN_CUDA_13 = {
    "cublas": 13,
    "cuda-nvrtc": 13,
    "cuda-runtime": 13,
    "cufft": 12,
    "curand": 10,
    "cusolver": 12,
    "cusparse": 12,
}


class Builds(NamedTuple):
    cuda: Version

    @property
    def advice(self) -> str | None:
        """Say if a newer driver would bring a newer PyTorch."""
        return (
            "With a driver for CUDA 12, PyTorch ends at 2.11 on this GPU, so update the NVIDIA driver first if you can"
            if self.cuda == (12, 8)
            else None
        )

    def pip_arguments(self, engine: str) -> list[str]:
        major, minor = self.cuda
        if engine != TORCH:
            libraries = [
                f"nvidia-{name}=={its}.*" if major == 13 else f"nvidia-{name}-cu{major}"
                for name, its in _MAJOR_IN_CUDA_13.items()
            ]
            return [f"cupy-cuda{major}x>=14", *libraries]
        # Whatever PyTorch is there may meet the requirement and still lack CUDA.
        arguments = ["--ignore-installed", REQUIREMENT, "torchvision"]
        if sys.platform == "linux" and major == 13:  # the ordinary wheel
            return arguments
        return [*arguments, "--index-url", f"{_TORCH_INDEX}/cu{major}{minor}"]


def why_no_pytorch() -> str | None:
    """Say why PyPI has no PyTorch that NearGPU works with, where it has none."""
    if sys.platform == "darwin" and platform.machine() != "arm64":
        return "PyTorch has no recent build for Intel Macs. Chat, arrays and CuPy programs work without it."
    if sysconfig.get_platform() == "win-arm64":
        return "PyPI has no PyTorch for an ARM Python on Windows. NearGPU's setup program brings an x64 one."
    return None


def for_any_machine() -> dict[str, list[str]]:
    """Return pip's arguments for what needs no NVIDIA driver, by its name.

    This PyTorch is all that a borrower needs, and drives Apple's GPUs. Outside Linux only wgpu can find the others.
    """
    if sys.platform == "linux":  # where the ordinary wheel brings gigabytes of CUDA
        return {"PyTorch": [REQUIREMENT, "--index-url", f"{_TORCH_INDEX}/cpu"]}
    return ({} if why_no_pytorch() else {"PyTorch": [REQUIREMENT]}) | {"WebGPU": [webgpu.REQUIREMENT]}


def suitable(driver: Version | None, capability: Version | None, others: list[Version]) -> Builds | str:
    """Return the builds for a driver's CUDA version and a GPU's compute capability, or why there are none.

    A driver runs any build of its own major version, or an earlier one. CUDA 13 dropped the GPUs before Turing, and
    Blackwell needs 12.8. One build serves all of a machine's GPUs, so it suits the `others` too where it can. pip takes
    the newest PyTorch that the build has: 2.14 for CUDA 12.6, and 2.11 for 12.8.
    """
    capability = capability or _TURING
    if capability < _OLDEST_GPU:
        return "This GPU is too old for PyTorch and CuPy"
    if driver is None or driver < (12, 0):
        return "They need a driver for CUDA 12 or later, so update the NVIDIA driver"
    oldest = min(each for each in (capability, *others) if each >= _OLDEST_GPU)
    if driver >= (13, 0) and (oldest >= _TURING or capability >= _BLACKWELL):
        return Builds((13, 0))
    newest = max([capability, *others]) if oldest >= _TURING else capability
    return Builds((12, 8) if newest >= _BLACKWELL else (12, 6))
