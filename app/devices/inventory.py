"""All of this machine's devices with their engines. They are read only on demand, to keep an idle node idle."""

import asyncio
import sys
import time

import msgspec
import psutil

from ..protocol.devices import ARRAYS, LLAMA, TORCH, WEBGPU, Device
from ..protocol.ops.webgpu import REQUIREMENT
from ..protocol.worker_ipc import Engines
from .adapters import join_adapters, llama_device
from .builds import Builds
from .cpu import Cpu
from .mps import mps_pipes
from .nvidia import NvidiaGpus

_FRESH_S = 0.9
_RECENT_S = 10.0  # an attached neighbour's probes keep it so
_OWNER_PERCENT = 25  # more than a desktop takes when nobody is playing or computing


class Inventory:
    def __init__(self) -> None:
        self._nvidia = NvidiaGpus()
        self._cpu = Cpu()
        self.engines = Engines({}, {})
        self._read_with = self.engines
        self.latest: list[Device] = []
        self._read_at = -_FRESH_S
        self._reading = asyncio.Lock()

    def set_engines(self, engines: Engines) -> None:
        self.engines = engines

    @property
    def current(self) -> bool:
        """Whether the latest reading has today's engines, and is recent but for its load."""
        return self._read_with is self.engines and time.monotonic() - self._read_at < _RECENT_S

    async def devices(self, afresh: bool = False) -> list[Device]:
        async with self._reading:
            if afresh or time.monotonic() - self._read_at > _FRESH_S or self._read_with is not self.engines:
                self._read_with = self.engines
                # NVML can take tens of milliseconds, which a relayed call must not wait for.
                self.latest = await asyncio.to_thread(self._read, self.engines)
                self._read_at = time.monotonic()
        return self.latest

    async def engines_under(self, engines: Engines, uuid: str | None) -> list[str]:
        """Return the engines that a device would have with another interpreter."""
        async with self._reading:
            devices = await asyncio.to_thread(self._read, engines)
        return next((device.engines for device in devices if device.uuid == uuid), [])

    def builds_for(self, device: Device) -> Builds | str:
        return self._nvidia.builds_for(device)

    def packages_for(self, device: Device) -> dict[str, list[str]]:
        """Return what to ask of pip or conda for each missing engine. PyTorch comes first: it pins CUDA's libraries."""
        packages = {}
        if device.kind == "cuda" and not isinstance(builds := self.builds_for(device), str):
            packages = {each: builds.pip_arguments(each) for each in (TORCH, ARRAYS) if each in device.installable}
        packages |= {WEBGPU: [REQUIREMENT]} if WEBGPU in device.installable else {}
        return packages | ({LLAMA: self._llama_builds()} if LLAMA in device.installable else {})

    def _llama_builds(self) -> list[str]:
        """Return conda specs, the best first. One build serves all devices, and each but Apple's has Vulkan too."""
        cards = [self.builds_for(device) for device in self.latest if device.kind == "cuda"]
        best = (
            [f"cuda{min(majors)}*"] if (majors := [each.cuda[0] for each in cards if not isinstance(each, str)]) else []
        )
        return [f"llama.cpp * {build}" for build in [*best, *["mps*"] * (sys.platform == "darwin"), "*"]]

    def memory_by_process(self, uuid: str) -> dict[int, int]:
        return self._nvidia.memory_by_process(uuid)

    def load_by_process(self, uuid: str) -> dict[int, int] | None:
        return self._nvidia.load_by_process(uuid)

    def owner_uses(self, uuid: str, workers: list[psutil.Process]) -> bool | None:
        """Whether programs other than these keep a device busy. None where that cannot be told."""
        if uuid == "cpu" or any(each.software and each.key == uuid for each in self.engines.adapters):
            load: float | None = self._cpu.load_beside([psutil.Process(), *workers])
        else:
            load = self._nvidia.load_beside(uuid, {worker.pid for worker in workers})
        return None if load is None else load >= _OWNER_PERCENT

    def _read(self, engines: Engines) -> list[Device]:
        cards = [*self._nvidia.read(), *map(msgspec.structs.replace, engines.devices)]
        others = join_adapters(cards, engines.adapters)
        # Nobody should be told to install a library for the sake of a software adapter.
        software = [each for each in others if each.software and not engines.webgpu_problem]
        devices = [*cards, *(each for each in others if not each.software), self._cpu.read(), *software]
        for device in devices:
            if device.problem:  # the driver's own
                continue
            device.mps = device.kind == "cuda" and mps_pipes() is not None
            device.engines = engines.usable.get(device.kind, [])
            if device.adapter and not engines.webgpu_problem:
                device.engines = [*device.engines, WEBGPU]
            device.problem = engines.webgpu_problem if device.kind == WEBGPU else engines.problems.get(device.kind)
            if device.kind == "cpu":  # it is what would be shared in that GPU's place
                device.problem = device.problem or self._nvidia.problem
            elif device.problem and device.kind == "cuda" and "cpu" in engines.usable:
                if isinstance(builds := self.builds_for(device), str):
                    device.problem += f". {builds}"
                else:
                    device.installable = [engine for engine in (ARRAYS, TORCH) if engine not in device.engines]
                    if builds.advice and TORCH in device.installable:
                        device.problem += f". {builds.advice}"
            if engines.webgpu_problem and (device.adapter or device.kind == "mps"):
                device.installable = [*device.installable, WEBGPU]
            if engines.llama is not None and (device.kind == "cpu" or llama_device(device, engines.llama)):
                device.engines = [*device.engines, LLAMA]
            elif engines.usable and not device.software:
                device.installable = [*device.installable, LLAMA]
                if device.kind != "cpu" or not any(each.is_gpu for each in devices):
                    device.problem = device.problem or engines.llama_problem
        return devices
