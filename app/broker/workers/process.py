"""Starts a worker process, answers its claims on memory, and ends it. Whatever it sends is a stranger's word."""

import asyncio
import contextlib
import functools
import hmac
import importlib.util
import logging
import secrets
import socket
import subprocess
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from ...devices.mps import mps_pipes, mps_variables
from ...errors import Error, Failure, LayerMissing, SetupError, Unsupported, VersionMismatch
from ...protocol.devices import TORCH, Device
from ...protocol.frames import END
from ...protocol.lease import decode_failure
from ...protocol.limits import CONNECT_S, MAX_SCRATCH_BYTES, WORKER_START_S
from ...protocol.terms import MPS, Terms
from ...protocol.worker_ipc import CLAIM, GRANT, MEMORY, SOFTWARE, WORK, Assignment, Claim, Confinement, Grant, Start
from ...system import expanded
from ..streams import FrameStream
from .child import Child
from .interpreter import Interpreter
from .variables import worker_variables

_REFUSALS = {kind.__name__: kind for kind in (LayerMissing, Unsupported, VersionMismatch)}
_SANDBOX_LIBRARIES = ("py_landlock", "pyseccomp")

Claiming = Callable[[Claim], Awaitable[Grant]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerConfig:
    """All that is settled when a worker's process starts."""

    python: list[str]
    variables: dict[str, str]
    kind: str
    confinement: Confinement
    scratch_id: int  # a worker cannot write in a folder that has been made anew

    @classmethod
    def of(
        cls, interpreter: Interpreter, home: Path, device: Device, gaps: list[str], scratch: Path, cache_size: int = 0
    ) -> "WorkerConfig":
        pipes = mps_pipes() if MPS in gaps else None
        variables = worker_variables(interpreter.variables, device)
        variables |= mps_variables(pipes, device.terms or Terms()) if pipes else {}
        private, largest = [str(home), str(expanded("~"))], max(MAX_SCRATCH_BYTES, cache_size)
        confinement = Confinement(gaps, str(scratch), private, _sandbox_libraries(), largest, pipes)
        if TORCH in device.engines and interpreter.core and (core := interpreter.core.find_or_start()):
            confinement.core = str(core)
        kind = SOFTWARE if device.software else device.kind
        return cls(interpreter.command, variables, kind, confinement, scratch.stat().st_ino)


def last_word(payload: memoryview) -> Error:
    """Read a worker's END. It does not get to choose an error that would make a borrower drop its pairing."""
    failure = decode_failure(payload)
    return Failure(failure.kind, failure.message[:1000]).error(_REFUSALS.get(failure.kind, SetupError))


@functools.cache
def _sandbox_libraries() -> list[str]:
    specs = [spec for name in _SANDBOX_LIBRARIES if (spec := importlib.util.find_spec(name))]
    return [str(Path(spec.origin or "").parents[bool(spec.submodule_search_locations)]) for spec in specs]


class Worker(Child):
    """One lease's process. It connects back over loopback, which works alike on every system."""

    idle_since = None  # only a model is ever idle

    def __init__(self, config: WorkerConfig, engines: list[str]) -> None:
        self.config, self.engines = config, engines
        self._claims: asyncio.Task[None] | None = None
        self._connections: list[socket.socket] = []  # until a lease takes them
        self._secret = secrets.token_bytes(32)
        with contextlib.ExitStack() as undo:
            self._listener = undo.enter_context(socket.create_server(("127.0.0.1", 0)))
            self._listener.setblocking(False)
            root = Path(Path(config.confinement.scratch).anchor)
            super().__init__(config.python, config.variables, subprocess.PIPE, root)
            undo.pop_all()
        log.debug("Worker %d is starting, with %s.", self._child.pid, engines)
        self._connecting = asyncio.create_task(self._connect())
        assignment = Assignment(self._listener.getsockname()[1], self._secret, config.kind, config.confinement, engines)
        if self._child.stdin is not None:
            with contextlib.suppress(OSError):  # it has died already, as `ready` will find
                self._child.stdin.write(msgspec.json.encode(assignment) + b"\n")
                self._child.stdin.flush()

    async def ready(self, start: Start, claim: Claiming) -> FrameStream:
        """Turn it to a lease, and wait until its engines have started. The stream is paused."""
        greeting = asyncio.ensure_future(self._greeting(start, claim))
        death = asyncio.ensure_future(self.exit_code())
        try:
            await asyncio.wait([greeting, death], timeout=WORKER_START_S, return_when=asyncio.FIRST_COMPLETED)
            if greeting.done() and not greeting.cancelled():
                return greeting.result()
            what = await self.cause_of_death() if death.done() or greeting.done() else "did not start in time"
            raise SetupError(f"The worker on {start.lender} {what}", "Its owner should check `neargpu gpus`.")
        finally:
            greeting.cancel()
            death.cancel()
            await asyncio.gather(greeting, death, return_exceptions=True)

    async def _connect(self) -> None:
        with self._listener:
            for purpose in (WORK, MEMORY):
                self._connections.append(await self._accept(purpose))
        with contextlib.suppress(psutil.Error, OSError):  # on Windows, a venv's python.exe only launches the real one
            children = self.process.children() if psutil.WINDOWS else ()
            self.process = next((each for each in children if each.name().startswith("python")), self.process)

    async def _greeting(self, start: Start, claim: Claiming) -> FrameStream:
        streams: list[FrameStream] = []
        arrived = asyncio.Event()

        class Adopt(asyncio.Protocol):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                streams.append(FrameStream(transport))
                streams[0].on_data = arrived.set

        await self._connecting
        (work, memory), self._connections = self._connections, []
        self._claims = asyncio.create_task(self._answer_claims(memory, msgspec.json.encode(start), claim))
        await asyncio.get_running_loop().create_connection(Adopt, sock=work)
        stream = streams[0]
        try:
            while (frame := stream.reader.take()) is None:
                arrived.clear()
                await arrived.wait()
            if frame[0] == END:
                raise last_word(frame[4])
        except BaseException:
            stream.transport.abort()
            raise
        stream.transport.pause_reading()
        return stream

    async def _accept(self, purpose: bytes) -> socket.socket:
        """Any local process can connect to the port. Only the worker knows the secret."""
        loop, expected = asyncio.get_running_loop(), self._secret + purpose
        while True:
            connection, _ = await loop.sock_accept(self._listener)
            with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
                undo.callback(connection.close)
                async with asyncio.timeout(CONNECT_S):
                    if hmac.compare_digest(await loop.sock_recv(connection, len(expected)), expected):
                        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        undo.pop_all()
                        return connection

    @staticmethod
    async def _answer_claims(connection: socket.socket, start: bytes, answer: Claiming) -> None:
        reader, writer = await asyncio.open_connection(sock=connection, limit=CLAIM.size)
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                writer.write(len(start).to_bytes(4, "big") + start)
                while True:
                    claim = Claim(*CLAIM.unpack(await reader.readexactly(CLAIM.size)))
                    writer.write(GRANT.pack(*await answer(claim)))
                    await writer.drain()
                    await asyncio.sleep(0)  # a flood of claims does not hold up the node
        finally:
            writer.transport.abort()

    def kill(self) -> None:
        super().kill()
        if self._claims is not None:
            self._claims.cancel()
        self._connecting.cancel()

    async def gone(self) -> None:
        await super().gone()
        await asyncio.gather(self._connecting, return_exceptions=True)
        for connection in (self._listener, *self._connections):
            connection.close()
