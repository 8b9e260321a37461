"""Starts worker processes in the interpreter that the settings name, and asks that interpreter for its engines."""

import asyncio
import contextlib
import hmac
import secrets
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..client.environment import environment_for, find_python
from ..protocol.devices import Device
from ..protocol.errors import SetupError
from ..protocol.frames import END
from ..protocol.lease import Assignment, Engines, decode_failure
from ..protocol.limits import CONNECT_S, WORKER_START_S
from ..system import hold_child, start_apart
from .streams import FrameStream

_POLL_S = 0.02


@dataclass(frozen=True)
class Interpreter:
    python: str
    variables: dict[str, str]

    @classmethod
    def prepare(cls, setting: str | None, home: Path) -> "Interpreter":
        python = find_python(setting) if setting else sys.executable
        return cls(python, environment_for(python, home))

    @property
    def command(self) -> list[str]:
        return [self.python, "-P", "-m", "neargpu.worker"]

    def probe_engines(self, kinds: set[str]) -> Engines:
        """The node itself never imports CuPy or torch, which would hold memory and could take it down."""
        try:
            result = subprocess.run(
                [*self.command, "--probe", *kinds],
                env=self.variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=WORKER_START_S,
            )
            return msgspec.json.decode(result.stdout.splitlines()[-1], type=Engines)
        except (OSError, subprocess.TimeoutExpired, IndexError, msgspec.MsgspecError):
            raise SetupError(f"{self.python} cannot run a worker. Check worker_python in the settings.") from None


class Worker:
    """One lease's process. It connects back over loopback, which works alike on every system."""

    def __init__(self, interpreter: Interpreter, lender: str, device: Device, engines: list[str]) -> None:
        self._lender = lender
        self._secret = secrets.token_bytes(32)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        variables = dict(interpreter.variables)
        if device.kind != "rocm":  # ROCm reads this variable too, and its worker picks by the probe's numbering
            variables["CUDA_VISIBLE_DEVICES"] = (device.uuid or "") if device.kind == "cuda" else ""
        self._process = start_apart(interpreter.command, variables, subprocess.PIPE)
        self._let_go = hold_child(self._process.pid)
        self.pid = self._process.pid
        assignment = Assignment(self._listener.getsockname()[1], self._secret, lender, device, engines)
        if self._process.stdin is not None:
            with contextlib.suppress(OSError):  # it has died already, as `ready` will find
                self._process.stdin.write(msgspec.json.encode(assignment) + b"\n")
                self._process.stdin.flush()

    async def ready(self) -> FrameStream:
        """Wait until the engine has started."""
        greeting = asyncio.ensure_future(self._greeting())
        death = asyncio.ensure_future(self.exit_code())
        try:
            await asyncio.wait([greeting, death], timeout=WORKER_START_S, return_when=asyncio.FIRST_COMPLETED)
            if greeting.done():
                return greeting.result()
            what = f"stopped with code {death.result()}" if death.done() else "did not start in time"
            raise SetupError(f"The worker on {self._lender} {what}. Its owner should check `neargpu gpus`.")
        finally:
            greeting.cancel()
            death.cancel()
            await asyncio.gather(greeting, death, return_exceptions=True)
            self._listener.close()

    async def _greeting(self) -> FrameStream:
        loop = asyncio.get_running_loop()
        connection = await self._accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        streams: list[FrameStream] = []
        arrived = asyncio.Event()

        class Adopt(asyncio.Protocol):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                streams.append(FrameStream(transport))
                streams[0].on_data = arrived.set

        await loop.create_connection(Adopt, sock=connection)
        stream = streams[0]
        while (frame := stream.reader.take()) is None:
            arrived.clear()
            await arrived.wait()
        if frame[0] == END:
            stream.transport.abort()
            raise decode_failure(frame[4]).error()
        return stream

    async def _accept(self) -> socket.socket:
        """Any local process can connect to the port. Only the worker knows the secret."""
        loop = asyncio.get_running_loop()
        while True:
            connection, _ = await loop.sock_accept(self._listener)
            with contextlib.suppress(OSError):
                async with asyncio.timeout(CONNECT_S):
                    if hmac.compare_digest(await loop.sock_recv(connection, len(self._secret)), self._secret):
                        return connection
            connection.close()

    async def exit_code(self) -> int:
        while (code := self._process.poll()) is None:  # noqa: ASYNC110 (asyncio cannot watch a Popen)
            await asyncio.sleep(_POLL_S)
        return code

    async def kill(self) -> None:
        """End the process, even in mid-call, and wait until its memory is free."""
        self._process.kill()
        self._let_go()
        await self.exit_code()
        if self._process.stdin is not None:
            with contextlib.suppress(OSError):
                self._process.stdin.close()
