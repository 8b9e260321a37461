"""Which builds of PyTorch and CuPy suit an NVIDIA driver and GPU."""

import sys
from typing import NamedTuple

from ..protocol.devices import TORCH
from ..protocol.tensors import REQUIREMENT

_TURING, _BLACKWELL = (7, 5), (10, 0)
_OLDEST_GPU = (5, 0)


class Builds(NamedTuple):
    cuda: tuple[int, int]

    def pip_arguments(self, engine: str) -> list[str]:
        major, minor = self.cuda
        if engine != TORCH:
            return [f"cupy-cuda{major}x[ctk]>=14"]
        # Whatever PyTorch is there may meet the requirement and still lack CUDA.
        arguments = ["--ignore-installed", REQUIREMENT]
        if sys.platform == "linux" and major == 13:  # the ordinary wheel
            return arguments
        return [*arguments, "--index-url", f"https://download.pytorch.org/whl/cu{major}{minor}"]


def suitable(driver: tuple[int, int] | None, capability: tuple[int, int] | None) -> Builds | str:
    """Return the builds for a driver's CUDA version and a GPU's compute capability, or why there are none.

    A driver runs any build of its own major version, or an earlier one. CUDA 13 dropped the GPUs before Turing, and
    Blackwell needs 12.8.
    """
    capability = capability or _TURING
    if capability < _OLDEST_GPU:
        return "This GPU is too old for PyTorch and CuPy"
    if driver is None or driver < (12, 0):
        return "They need a driver for CUDA 12 or later, so update the NVIDIA driver"
    if driver >= (13, 0) and capability >= _TURING:
        return Builds((13, 0))
    return Builds((12, 8) if capability >= _BLACKWELL else (12, 6))
