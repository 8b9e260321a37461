"""NVIDIA's Multi-Process Service. NearGPU notices its daemon and passes it a share's limits, but never sets it up."""

import contextlib
import os
from pathlib import Path

import psutil

from ..protocol.terms import Terms

_PIPES = "CUDA_MPS_PIPE_DIRECTORY"


def is_mps(process: psutil.Process) -> bool:
    return process.name().startswith("nvidia-cuda-mps")


def mps_pipes() -> str | None:
    """Return the daemon's folder, if it runs. Without the daemon, MPS's limits do nothing and say nothing."""
    folder = Path(os.environ.get(_PIPES) or "/tmp/nvidia-mps").absolute()
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        if is_mps(psutil.Process(int((folder / "nvidia-cuda-mps-control.pid").read_text()))):
            return str(folder)
    return None


def mps_variables(pipes: str, terms: Terms) -> dict[str, str]:
    variables = {_PIPES: pipes}
    if terms.memory_limit is not None:  # the worker sees one device
        variables["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = f"0={terms.memory_limit // 2**20}M"
    if terms.compute_percent is not None:
        variables["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(terms.compute_percent)
    return variables
