"""The interpreter that workers run in: what it can do, and changing it for another."""

import asyncio
import contextlib
import dataclasses
from pathlib import Path

import msgspec

from ...api.records import Installation
from ...cores.builds import WORKER, Core
from ...devices.inventory import Inventory
from ...errors import BadInput, Error, SetupError
from ...protocol.devices import ARRAYS, TORCH, WEBGPU, Device
from ...protocol.worker_ipc import Engines
from ...store.settings import Settings
from .installing import Installer
from .interpreter import Interpreter
from .llama import Llama
from .sandbox_probe import SandboxProbes

# A library or a driver can take the whole probe down, which must not cost the other engines.
_SUSPECTS = ((), (WEBGPU,), (ARRAYS,), (TORCH,), (WEBGPU, ARRAYS, TORCH))


def _has_nvidia(devices: list[Device]) -> bool:
    return any(device.kind == "cuda" for device in devices)


async def _with_llama(interpreter: Interpreter, engines: Engines, server: str | None) -> Interpreter:
    llama = await asyncio.to_thread(Llama.examine, server) if server else None
    engines.llama = llama.devices if llama else None
    return dataclasses.replace(interpreter, llama=llama)


class EngineManager:
    def __init__(self, home: Path, settings: Settings) -> None:
        self.inventory = Inventory()
        self.installer = Installer(home, self._adopt)
        self.sandbox_probes = SandboxProbes(home)
        self.interpreter: Interpreter | None = None
        self.probed = asyncio.Event()
        self._home = home
        self._settings = settings
        self._probed_nvidia = False

    async def probe(self) -> None:
        python, server, interpreter = self._settings.worker_python, self._settings.llama_server, None
        self._probed_nvidia = _has_nvidia(await self.inventory.devices())
        try:
            interpreter, engines = await self._try_out_or_own(python)
            interpreter = await self._with_stored_llama(interpreter, engines)
        except Error as error:
            engines = Engines({}, dict.fromkeys(("cpu", "cuda"), str(error).rstrip(".")))
        if (python, server) == (self._settings.worker_python, self._settings.llama_server):
            self.use(interpreter, engines)  # else whoever changed one meanwhile has probed the new one

    async def _with_stored_llama(self, interpreter: Interpreter, engines: Engines) -> Interpreter:
        try:
            return await _with_llama(interpreter, engines, self._settings.llama_server)
        except Error as error:
            engines.llama_problem = str(error).rstrip(".")
            return interpreter

    async def try_settings(self, new: Settings) -> tuple[Interpreter, Engines]:
        """Try out the Python and the llama-server of new settings. Raise if one that has changed does not work."""
        same_python = new.worker_python == self._settings.worker_python
        interpreter, engines = await (self._try_out_or_own if same_python else self._try_out)(new.worker_python)
        if new.llama_server == self._settings.llama_server:
            return await self._with_stored_llama(interpreter, engines), engines
        return await _with_llama(interpreter, engines, new.llama_server), engines

    async def follow_driver(self) -> None:
        """At boot, the driver may load after the node has looked for engines."""
        if not self._probed_nvidia and _has_nvidia(self.inventory.latest):
            await self.probe()

    async def _try_out_or_own(self, python: str | None) -> tuple[Interpreter, Engines]:
        """Installed engines stop working when the Python under them is replaced. They can then be installed again."""
        try:
            return await self._try_out(python)
        except Error:
            if not (python and self.installer.made(python)):
                raise
        return await self._try_out(None)

    async def _try_out(self, python: str | None) -> tuple[Interpreter, Engines]:
        interpreter = await asyncio.to_thread(Interpreter.prepare, python, self._home)
        kinds = {device.kind for device in await self.inventory.devices()}
        for crashing in _SUSPECTS[:-1]:
            with contextlib.suppress(SetupError):
                engines = await asyncio.to_thread(interpreter.probe_engines, kinds, crashing)
                core = Core(WORKER, *engines.torch, self._home) if engines.torch else None
                return dataclasses.replace(interpreter, core=core), engines
        return interpreter, await asyncio.to_thread(interpreter.probe_engines, kinds, _SUSPECTS[-1])

    def use(self, interpreter: Interpreter | None, engines: Engines) -> None:
        """Leases that are open keep their workers."""
        self.interpreter = interpreter
        self.inventory.set_engines(engines)
        self.probed.set()

    async def install(self, device: Device, only: list[str]) -> Installation:
        packages = await asyncio.to_thread(self.inventory.packages_for, device)
        packages = {engine: each for engine, each in packages.items() if engine in only or not only}
        if not packages or self.interpreter is None:
            why = device.problem or (
                "It has its engines" if device.engines and not device.software else "It is not a GPU"
            )
            raise BadInput(f"There is nothing that NearGPU can install for {device.name}. {why}.")
        return self.installer.start(device, packages, self.interpreter.python)

    async def _adopt(self, setting: str, value: str, device: Device) -> None:
        before = await self.inventory.engines_under(self.inventory.engines, device.uuid)
        interpreter, engines = await self.try_settings(msgspec.structs.replace(self._settings, **{setting: value}))
        if not set(await self.inventory.engines_under(engines, device.uuid)) > set(before):
            why = engines.problems.get(device.kind) or engines.webgpu_problem or "WebGPU does not find the GPU"
            raise SetupError(
                f"The download worked, but {why if setting == 'worker_python' else 'llama.cpp does not find the GPU'}. "
                f"Update the {'NVIDIA' if device.kind == 'cuda' else 'graphics'} driver, and try again."
            )
        with Settings.edit(self._home) as stored:
            setattr(stored, setting, value)
        setattr(self._settings, setting, value)
        self.use(interpreter, engines)
