"""All of this machine's devices with their engines. They are read only on demand, to keep an idle node idle."""

import asyncio
import time

import msgspec

from ..protocol.devices import Device
from ..protocol.lease import ARRAYS, TORCH, Engines
from ..protocol.tensors import REQUIREMENT as TORCH_REQUIREMENT
from .cpu import Cpu
from .nvidia import NvidiaGpus

_FRESH_S = 0.9


class Inventory:
    def __init__(self) -> None:
        self._nvidia = NvidiaGpus()
        self._cpu = Cpu()
        self._engines = Engines({}, {})
        self._python = ""
        self._devices: list[Device] = []
        self._read_at = -_FRESH_S
        self._reading = asyncio.Lock()

    def set_engines(self, engines: Engines, python: str) -> None:
        self._engines, self._python = engines, python
        self._read_at = -_FRESH_S

    async def devices(self) -> list[Device]:
        async with self._reading:
            if time.monotonic() - self._read_at > _FRESH_S:
                # NVML can take tens of milliseconds, which a relayed call must not wait for.
                self._devices = await asyncio.to_thread(self._read)
                self._read_at = time.monotonic()
                for device in self._devices:
                    self._fit_engines(device)
        return self._devices

    def _read(self) -> list[Device]:
        return [*self._nvidia.read(), *map(msgspec.structs.replace, self._engines.devices), self._cpu.read()]

    def _fit_engines(self, device: Device) -> None:
        device.engines = self._engines.usable.get(device.kind, [])
        device.problem = self._engines.problems.get(device.kind)
        if device.problem and device.kind == "cuda" and "cpu" in self._engines.usable:
            packages = {ARRAYS: self._nvidia.cupy_package(), TORCH: TORCH_REQUIREMENT}
            missing = " ".join(f'"{package}"' for engine, package in packages.items() if engine not in device.engines)
            device.problem += f". Run: {self._python} -m pip install {missing}"
