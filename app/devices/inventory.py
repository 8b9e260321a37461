"""All of this machine's devices with their engines. They are read only on demand, to keep an idle node idle."""

import asyncio
import time

import msgspec
import psutil

from ..protocol.devices import ARRAYS, TORCH, Device
from ..protocol.workers import Engines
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
        self._engines = Engines({}, {})
        self._read_with = self._engines
        self._devices: list[Device] = []
        self._read_at = -_FRESH_S
        self._reading = asyncio.Lock()

    def set_engines(self, engines: Engines) -> None:
        self._engines = engines

    @property
    def latest(self) -> list[Device]:
        return self._devices

    @property
    def current(self) -> bool:
        """Whether the latest reading has today's engines, and is recent but for its load."""
        return self._read_with is self._engines and time.monotonic() - self._read_at < _RECENT_S

    async def devices(self) -> list[Device]:
        async with self._reading:
            if time.monotonic() - self._read_at > _FRESH_S or self._read_with is not self._engines:
                self._read_with = self._engines
                # NVML can take tens of milliseconds, which a relayed call must not wait for.
                self._devices = await asyncio.to_thread(self._read, self._engines)
                self._read_at = time.monotonic()
        return self._devices

    def builds_for(self, device: Device) -> Builds | str:
        return self._nvidia.builds_for(device)

    def memory_by_process(self, uuid: str) -> dict[int, int]:
        return self._nvidia.memory_by_process(uuid)

    def owner_uses(self, uuid: str, workers: list[psutil.Process]) -> bool | None:
        """Whether programs other than these keep a device busy. None where that cannot be told."""
        if uuid == "cpu":
            load: float | None = self._cpu.load_beside([psutil.Process(), *workers])
        else:
            load = self._nvidia.load_beside(uuid, {worker.pid for worker in workers})
        return None if load is None else load >= _OWNER_PERCENT

    def _read(self, engines: Engines) -> list[Device]:
        devices = [*self._nvidia.read(), *map(msgspec.structs.replace, engines.devices), self._cpu.read()]
        for device in devices:
            if device.problem:  # the driver's own
                continue
            device.mps = device.kind == "cuda" and mps_pipes() is not None
            device.engines = engines.usable.get(device.kind, [])
            device.problem = engines.problems.get(device.kind)
            if device.kind == "cpu":  # it is what would be shared in that GPU's place
                device.problem = device.problem or self._nvidia.problem
            elif device.problem and device.kind == "cuda" and "cpu" in engines.usable:
                if isinstance(builds := self.builds_for(device), str):
                    device.problem += f". {builds}"
                else:
                    device.installable = [engine for engine in (ARRAYS, TORCH) if engine not in device.engines]
        return devices
