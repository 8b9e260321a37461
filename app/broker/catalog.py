"""This machine's devices as they are lent: with their terms, their sandbox and their problems."""

import asyncio
import copy

import msgspec

from ..errors import BadInput, Error, SetupError
from ..protocol.devices import LLAMA, Device, find_device
from ..store.settings import Settings
from .monitor import WorkerMonitor
from .shares import Shares
from .workers.engines import EngineManager
from .workers.interpreter import Interpreter
from .workers.sandbox_probe import Outcome


class Catalog:
    def __init__(self, settings: Settings, engines: EngineManager, shares: Shares, monitor: WorkerMonitor) -> None:
        self._settings, self.engines, self.shares, self._monitor = settings, engines, shares, monitor

    async def devices(self, with_engines: bool = False) -> list[Device]:
        """List this machine's devices. Their engines are known a moment after the node starts."""
        if with_engines:
            await self.engines.probed.wait()
        return [self.as_lent(device) for device in await self.engines.inventory.devices()]

    def as_lent(self, device: Device) -> Device:
        uuid, tried = (
            device.uuid or "",
            self.engines.sandbox_probes.result(self.engines.interpreter, device),
        )
        terms, failed = self.shares.terms.get(uuid), tried.failed if isinstance(tried, Outcome) else {}
        problems = [str(tried).rstrip(".")] if terms and isinstance(tried, Error) else [device.problem]
        problems += [f"{device.libraries([name])[0]} does not compute on it. {why}" for name, why in failed.items()]
        return msgspec.structs.replace(
            device,
            engines=[engine for engine in device.engines if engine not in failed],
            terms=terms,
            memory_limit=terms.memory_limit if terms else None,
            models=terms.server_models if terms else [],
            paused=uuid in self._monitor.paused,
            sandbox=self.shares.judged(uuid, tried.sandbox) if isinstance(tried, Outcome) else None,
            problem=". ".join(filter(None, problems)) or None,
        )

    def as_found(self, device: Device) -> Device:
        """Return a device as it was before `as_lent`, with its terms, and the engines that have failed their probe."""
        found = next((each for each in self.engines.inventory.latest if each.uuid == device.uuid), device)
        return msgspec.structs.replace(found, terms=device.terms)

    async def shared(self) -> list[Device]:
        return [device for device in await self.devices() if device.terms] if self.shares.terms else []

    def shared_lately(self) -> list[Device]:
        return [device for device in map(self.as_lent, self.engines.inventory.latest) if device.terms]

    async def missing(self) -> list[str]:
        listed = {device.uuid for device in await self.shared()}
        return [uuid for uuid in self.shares.terms if uuid not in listed]

    async def examined(self, wanted: str | None, wholly: bool = True) -> Device:
        """Find a device, and look again for engines if it lacks any (`wholly`) or all. That can take seconds."""
        device = self.pick(await self.devices(with_engines=True), wanted)
        if not device.engines or (wholly and set(device.installable) - {LLAMA}):
            await self.engines.probe()
            device = self.pick(await self.devices(), wanted)
        return device

    async def sandbox(
        self, device: Device, agreeing: list[str] | None, anew: bool = False
    ) -> tuple[Interpreter, Outcome]:
        """Try a device unless that has been done. What kept it from being lent may have passed, and is tried again.

        With `anew`, so is an engine that failed beside others that did not.
        """
        device = self.as_found(device)
        interpreter, sandbox_probes, uuid = (
            self.engines.interpreter,
            self.engines.sandbox_probes,
            device.uuid or "",
        )
        if interpreter is None or not device.engines:
            raise SetupError(
                f"{self._settings.shown_name} has no engine for its {device.name}. Its owner should run `neargpu gpus`."
            )
        earlier = sandbox_probes.result(interpreter, device)
        stands = isinstance(earlier, Outcome) and not (anew and earlier.failed)
        if isinstance(earlier, Outcome) and not self.shares.judged(uuid, earlier.sandbox, agreeing).agreed:
            stands = False
        tried = await asyncio.shield(sandbox_probes.start(interpreter, device, again=not stands))
        if isinstance(tried, Error):
            raise copy.copy(tried)
        return interpreter, tried._replace(sandbox=self.shares.judged(uuid, tried.sandbox, agreeing))

    def pick(self, devices: list[Device], wanted: str | None) -> Device:
        if device := find_device(devices, wanted):
            return device
        raise BadInput(
            f"{self._settings.shown_name} has no device {wanted!r}. It has: {', '.join(each.id for each in devices)}."
        )
