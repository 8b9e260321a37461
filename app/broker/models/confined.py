"""Loads a borrower's model into a confined llama-server: has it uploaded, claims its memory, and starts the server."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import aiohttp

from ...devices.adapters import llama_device
from ...devices.inventory import Inventory
from ...errors import Error, LenderLost, OperationFailed, OutOfMemory, ProtocolError, SetupError
from ...protocol.models import Load, Ready, Route
from ...protocol.worker_ipc import Claim, Program
from ...sizes import format_size
from ...text import plain_text
from ..leases import Lease, Leases
from ..workers.child import Child
from ..workers.llama import Llama, estimated_bytes
from ..workers.llama_process import LlamaProcess, LlamaServer
from ..workers.process import WorkerConfig
from .host import Dialogue
from .shelf import Shelf

_POLL_S = 0.05
_DYING_S = 1.0

C = TypeVar("C", bound=Child)


class ConfinedServer:
    def __init__(
        self, lease: Lease, leases: Leases, inventory: Inventory, llama: Llama, config: WorkerConfig, shelf: Shelf
    ) -> None:
        self.child: Child | None = None
        self.memory = 0
        self._lease, self._leases, self._inventory = lease, leases, inventory
        self._llama, self._config, self._shelf = llama, config, shelf
        self._device = llama_device(lease.device, llama.devices)
        self._server: LlamaServer

    async def start(self, dialogue: Dialogue) -> Ready:
        if not isinstance(load := await dialogue.receive(), Load):
            raise ProtocolError("A model's lease starts with Load.")
        load.name = plain_text(load.name) or "a model"
        self._leases.name_model(self._lease, load.name)
        room = await self._room(self._leases.yielding_bytes(self._lease.budget))
        self._check(load, load.least_context, load.estimate(load.least_context), room)
        paths = await self._shelf.fetch(load, dialogue)
        context = await self._claim(load, paths, dialogue)
        command = functools.partial(self._llama.serving, paths[0], load, context, self._device)
        self._server = await self._begin(lambda: LlamaServer(self._config, command, paths), dialogue)
        while not await self._server.answers():
            if not self._server.alive:
                raise OperationFailed(
                    f"llama-server on {self._leases.lender} could not load {load.name}: it "
                    f"{await self._server.cause_of_death()}",
                    "Try a smaller model or context. A new kind of model may need a newer llama.cpp there.",
                )
            await asyncio.sleep(_POLL_S)
        return Ready(context, self.memory)

    async def _begin(self, make: Callable[[], C], dialogue: Dialogue) -> C:
        await dialogue.unpaused()
        try:
            child = self.child = make()
        except OSError as error:
            raise SetupError(
                f"{self._leases.lender} cannot start llama.cpp: {error.strerror}. Tell its owner."
            ) from None
        return child

    async def _room(self, idle: int) -> int:
        """Return what the model could have, once others had let go of `idle` bytes."""
        lease = self._lease
        room = lease.budget.allowed(lease.account) + idle
        for device in await self._inventory.devices(afresh=True) if lease.device.kind == "cuda" else ():
            if device.uuid == lease.device.uuid and device.memory_free is not None:
                room = min(room, max(0, device.memory_free + idle - lease.account.context))
        if total := lease.device.memory_total or self._llama.memory.get(self._device or ""):
            others = sum(each.charge for each in lease.budget.accounts if each is not lease.account)
            room = min(room, max(0, total - others + idle - lease.account.context))
        return room

    def _check(self, load: Load, context: int, needs: int, room: int) -> None:
        if needs > room:
            raise OutOfMemory(
                f"{load.name} needs about {format_size(needs)} with a context of {context:,} tokens, which is "
                f"{format_size(needs - room)} more than is free on {self._lease.device.name} on {self._leases.lender}",
                "Use a smaller model or context, or try again when its other work is done.",
            )

    async def _claim(self, load: Load, paths: list[Path], dialogue: Dialogue) -> int:
        """Claim memory for the largest context that fits, and return that. Only the least ousts a vanished borrower."""
        context, lease = max(load.context, load.least_context), self._lease
        while True:
            needs = await self._estimate(load, paths, context, dialogue)
            room = await self._room(self._leases.yielding_bytes(lease.budget, only_models=context > load.least_context))
            if needs <= room or context == load.least_context:
                break
            context = max(context // 2, load.least_context)
        self._check(load, context, needs, room)
        while needs > (room := await self._room(0)) and self._leases.make_way(lease.budget, 1):
            await self._leases.ended()
        self._check(load, context, needs, room)
        lease.budget.claim(lease.account, Claim(needs, needs, 0))
        self.memory = needs
        return context

    async def _estimate(self, load: Load, paths: list[Path], context: int, dialogue: Dialogue) -> int:
        """Ask llama.cpp, in the sandbox since it reads the borrower's file. Some builds cannot say."""
        device, needs, why = self._lease.device, None, "is missing"
        if command := self._llama.estimating(paths[0], load, context, self._device):
            program = Program(command, [*map(str, paths)])
            estimator = await self._begin(lambda: LlamaProcess(self._config, program), dialogue)
            needs, why = estimated_bytes(await estimator.last_lines(), device.is_gpu), await estimator.cause_of_death()
            await estimator.gone()
            self.child = None
        if needs is None and device.is_gpu and self._lease.budget.terms.memory_limit:  # which little else would hold
            raise SetupError(
                f"{self._leases.lender} cannot tell whether {load.name} keeps within its limit: llama-fit-params {why}",
                "Its owner should install a newer llama.cpp.",
            )
        return needs or load.estimate(context)

    async def post(self, route: Route, body: bytes) -> aiohttp.ClientResponse:
        return await self._server.session.post(route, data=body, allow_redirects=False)

    async def outlive(self) -> None:
        while self._server.alive:  # noqa: ASYNC110 (asyncio cannot watch a Popen)
            await asyncio.sleep(_DYING_S / 4)
        raise await self._crash()

    async def _crash(self) -> Error:
        cause = await self._server.cause_of_death()
        return LenderLost(f"llama-server on {self._leases.lender} {cause}", "The next request loads the model again.")

    async def explain(self, error: Exception) -> Error:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DYING_S):
                await self._server.exit_code()
            raise await self._crash()
        return OperationFailed(f"llama-server on {self._leases.lender} broke off its answer. Try again.")

    async def stop(self) -> None:
        self._shelf.release()
        if self.child is not None:
            self.child.kill()
            await self.child.gone()
