"""Tries a device under the sandbox before it is lent, and finds the most of the sandbox that it works with."""

import asyncio
import contextlib
import logging
import secrets
import sys
from pathlib import Path
from typing import NamedTuple

from ...devices.adapters import llama_device
from ...errors import Error, LayerMissing, SetupError
from ...protocol.devices import LLAMA, WEBGPU, Device
from ...protocol.limits import WORKER_START_S
from ...protocol.terms import CALLS, FILES, MPS, Sandbox
from ...protocol.worker_ipc import UNLIMITED, Claim, Grant, Start
from ...store.scratch import make_scratch, remove_scratch
from ...text import plain_text
from .interpreter import Interpreter
from .llama_process import try_llama
from .process import Worker, WorkerConfig

_FEWER_AND_FEWER_LAYERS: tuple[list[str], ...] = ([], [CALLS], [FILES], [FILES, CALLS])

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    sandbox: Sandbox
    failed: dict[str, str]  # the engines that do not compute even with no sandbox, and why


async def _grant(claim: Claim) -> Grant:
    return Grant(claim.wants, UNLIMITED, UNLIMITED)


async def _attempt(interpreter: Interpreter, home: Path, device: Device, engines: list[str], gaps: list[str]) -> None:
    name = f"probe-{secrets.token_hex(4)}"  # empty, so that no kernel comes from a cache
    config = WorkerConfig.of(interpreter, home, device, gaps, make_scratch(home, name))
    start = Start("this machine", device.offered(paired=True), engines, 0, probe=True)
    try:
        if engines == [LLAMA] and (llama := interpreter.llama):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(WORKER_START_S):
                    return await try_llama(llama, config, llama_device(device, llama.devices))
            raise SetupError("llama-server did not start in time")
        worker = Worker(config, engines)
        try:
            (await worker.ready(start, _grant)).transport.abort()
        finally:
            worker.kill()
            await worker.gone()
    except OSError as error:
        raise SetupError(f"A worker does not start ({error.strerror})") from None
    finally:
        await asyncio.to_thread(remove_scratch, home, name)


def _engines_to_try(device: Device) -> list[str]:
    in_workers, llama = [each for each in device.engines if each != LLAMA], [LLAMA] * (LLAMA in device.engines)
    if device.kind == "cpu":  # it has no driver to surprise us, and PyTorch would add seconds to a click on Share
        return in_workers[:1] + llama
    # WebGPU is tried only where it is the one engine: a fault in a graphics driver must not loosen CUDA's sandbox.
    return ([each for each in in_workers if each != WEBGPU] or in_workers) + llama


async def _tightest(interpreter: Interpreter, home: Path, device: Device, engine: str) -> tuple[list[str], str | None]:
    """Return the layers that an engine needs left out, and why. Raise if it does not compute even with none."""
    cause = None if sys.platform == "linux" else "NearGPU has a sandbox only on Linux"
    for missing in _FEWER_AND_FEWER_LAYERS[-1:] if cause else _FEWER_AND_FEWER_LAYERS:
        try:
            await _attempt(interpreter, home, device, [engine], missing + [MPS] * device.mps)
        except SetupError as error:
            why = plain_text(error.what, 400)
            cause = cause or (why if isinstance(error, LayerMissing) else f"It fails under the whole sandbox ({why})")
        else:
            return missing, cause
    raise SetupError(why)


async def probe_sandbox(interpreter: Interpreter, home: Path, device: Device) -> Outcome:
    """Try each engine in a worker of its own, so that one's fault costs no other. Raise if none computes."""
    engines = _engines_to_try(device)
    tried = await asyncio.gather(
        *(_tightest(interpreter, home, device, each) for each in engines), return_exceptions=True
    )
    failed, gaps, causes = dict[str, str](), set[str](), list[str]()
    for engine, result in zip(engines, tried, strict=True):
        if isinstance(result, Error):
            failed[engine] = str(result).rstrip(".")
        elif isinstance(result, BaseException):
            raise result
        else:
            gaps.update(result[0])
            causes += filter(None, [result[1]])
    if len(failed) == len(engines):
        why = ". ".join(dict.fromkeys(failed.values()))
        raise SetupError(f"{device.name} cannot be shared, since it does not compute. {why}.")
    layers = [layer for layer in (FILES, CALLS) if layer in gaps] + [MPS] * device.mps
    return Outcome(Sandbox(layers, ". ".join([*causes[:1], *["MPS is running"] * device.mps]) or None), failed)


class SandboxProbes:
    """Remembers each result for as long as what was tried stays the same. A device has the engines that were found."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._latest: dict[str | None, tuple[object, asyncio.Task[Outcome | Error]]] = {}

    def result(self, interpreter: Interpreter | None, device: Device) -> Outcome | Error | None:
        task = self._task(interpreter, device)
        return task.result() if task and task.done() and not task.cancelled() else None

    def start(self, interpreter: Interpreter, device: Device, again: bool = False) -> asyncio.Task[Outcome | Error]:
        task = self._task(interpreter, device)
        if task is None or (again and task.done()):
            task = asyncio.create_task(self._run(interpreter, device))
            self._latest[device.uuid] = _conditions(interpreter, device), task
        return task

    def _task(self, interpreter: Interpreter | None, device: Device) -> asyncio.Task[Outcome | Error] | None:
        conditions, task = self._latest.get(device.uuid, (None, None))
        return task if conditions == _conditions(interpreter, device) else None

    async def _run(self, interpreter: Interpreter, device: Device) -> Outcome | Error:
        try:
            return await probe_sandbox(interpreter, self._home, device)
        except Error as error:
            log.warning("%s", error)
            return error


def _conditions(interpreter: Interpreter | None, device: Device) -> object:
    return interpreter and (interpreter.python, interpreter.llama), device.engines, device.mps
