"""What a worker's device needs of the sandbox."""

from typing import NamedTuple

from ...protocol.worker_ipc import Program


class Access(NamedTuple):
    gpu: bool  # the drivers' device files and calls
    vulkan: bool  # the lists of Vulkan's drivers, which a software adapter needs too
    headers: str  # the folder of CUDA's, if there is one
    program: Program | None = None  # that it is about to become
