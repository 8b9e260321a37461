"""Stands where a worker would, behind a lease's relay, and passes its streams to a model's server as HTTP requests."""

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

import aiohttp
import psutil

from ...errors import Busy, Error, Failure, LenderLost, ProtocolError
from ...protocol.codec import encode
from ...protocol.frames import ACK, CALLS, CHUNK, PING, FrameReader, pack
from ...protocol.limits import CHUNK_BYTES, IDLE_MODEL_S, MAX_REQUEST_BYTES, MAX_STREAMS, STREAM_WINDOW_BYTES
from ...protocol.models import Ask, Cancel, Data, Done, Downward, Head, Load, More, Piece, Ready, Route, decode_upward
from ..streams import FrameStream
from ..workers.child import Child

_LOOK_S = 2.0


@dataclass
class Dialogue:
    """What a server needs of its lease while it starts."""

    send: Callable[[Downward], None]
    receive: Callable[[], Awaitable[Load | Piece]]
    unpaused: Callable[[], Awaitable[object]]


class Server(Protocol):
    child: Child | None
    memory: int

    async def start(self, dialogue: Dialogue) -> Ready: ...
    async def post(self, route: Route, body: bytes) -> aiohttp.ClientResponse: ...
    async def stop(self) -> None: ...

    async def outlive(self) -> None:
        """Wait, and raise when it has died."""

    async def explain(self, error: Exception) -> Error:
        """Say why a request broke off. Raise if the server has died."""


@dataclass
class _Stream:
    ask: Ask
    body: bytearray = field(default_factory=bytearray)
    window: int = STREAM_WINDOW_BYTES
    widened: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


class Host:
    def __init__(self) -> None:
        self.idle_since: float | None = None
        self._inner, self._outer = socket.socketpair()
        self._writer: asyncio.StreamWriter | None = None
        self._streams: dict[int, _Stream] = {}
        self._for_start = asyncio.Queue[Load | Piece](4)
        self._started = False
        self._unpaused = asyncio.Event()
        self._unpaused.set()

    def start(self, server: Server, end: Callable[[Error], None]) -> None:
        """Call this at once."""
        self._server = server
        self._task = asyncio.create_task(self._run(server, end))

    @property
    def process(self) -> psutil.Process | None:
        return self._server.child.process if self._server.child else None

    async def ready(self) -> FrameStream:
        """Return the relay's end, paused."""
        transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=self._outer)
        transport.pause_reading()
        return FrameStream(transport)

    def set_paused(self, paused: bool) -> None:
        (self._unpaused.clear if paused else self._unpaused.set)()
        if self._server.child:
            self._server.child.set_paused(paused)

    def kill(self) -> None:
        self._task.cancel()
        if self._server.child:
            self._server.child.kill()

    async def gone(self) -> None:
        await asyncio.wait([self._task])
        (self._writer or self._inner).close()
        await self._server.stop()

    async def cause_of_death(self) -> str:
        return "met an error of its own"

    async def _run(self, server: Server, end: Callable[[Error], None]) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._inner, limit=CHUNK_BYTES)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._start(server))
                tasks.create_task(self._end_when_idle())
                await self._read(reader, server, tasks)
                raise LenderLost("The lease has ended.")
        except* Error as errors:
            end(next(each for each in errors.exceptions if isinstance(each, Error)))
        finally:
            self._writer.transport.abort()

    async def _start(self, server: Server) -> None:
        self._send(await server.start(Dialogue(self._send, self._for_start.get, self._unpaused.wait)))
        self._started = True
        await server.outlive()

    async def _end_when_idle(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_S)
            if time.monotonic() - (self.idle_since or math.inf) > IDLE_MODEL_S:
                raise LenderLost("The model was idle, and was unloaded", "The next request loads it again.")
            if self._started and not self._streams and self.idle_since is None:
                await asyncio.sleep(_LOOK_S)  # for the request that had it loaded
                self.idle_since = None if self._streams else time.monotonic()

    def _send(self, message: Downward) -> None:
        self._write(pack(CHUNK, payload=encode(message)))

    def _write(self, frame: bytes) -> None:
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(frame)

    async def _read(self, reader: asyncio.StreamReader, server: Server, tasks: asyncio.TaskGroup) -> None:
        frames = FrameReader()
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(len(space := frames.space())):
                space[: len(data)] = data
                frames.filled(len(data))
                while (frame := frames.take()) is not None:
                    if frame[0] == PING:
                        self._write(pack(ACK, server.memory))
                    elif frame[0] == CALLS:
                        await self._take(frame[4], server, tasks)
                    elif frame[0] != ACK:
                        raise ProtocolError(f"A model's lease takes no frame of kind {frame[0]}.")

    async def _take(self, payload: memoryview, server: Server, tasks: asyncio.TaskGroup) -> None:
        message = decode_upward(payload)
        if isinstance(message, Load | Piece) == self._started or (
            type(message) is Ask and message.stream in self._streams
        ):
            raise ProtocolError(f"{type(message).__name__} came out of turn.")
        if isinstance(message, Load | Piece):
            await self._for_start.put(message)
        elif isinstance(message, Ask):
            await self._drain()  # so that a borrower who never reads cannot pile refusals up
            self._open(message)
        elif (stream := self._streams.get(message.stream)) is None:
            pass  # it has ended meanwhile
        elif isinstance(message, Cancel):
            self._close(stream)
        elif isinstance(message, More):
            stream.window = min(stream.window + message.size, STREAM_WINDOW_BYTES)
            stream.widened.set()
        else:
            stream.body += message.data
            if len(stream.body) > stream.ask.size or stream.task is not None:
                raise ProtocolError("A request is longer than it said.")
            if len(stream.body) == stream.ask.size:
                stream.task = tasks.create_task(self._answer(stream, server))

    async def _drain(self) -> None:
        if self._writer is not None:
            await self._writer.drain()

    def _open(self, ask: Ask) -> None:
        held = ask.size + sum(each.ask.size for each in self._streams.values())
        if len(self._streams) >= MAX_STREAMS or held > 2 * MAX_REQUEST_BYTES:
            self._send(Done(ask.stream, Failure.of(Busy("This model has too many requests at once. Try again."))))
        else:
            self._streams[ask.stream], self.idle_since = _Stream(ask), None

    def _close(self, stream: _Stream) -> None:
        del self._streams[stream.ask.stream]
        if stream.task is not None and stream.task is not asyncio.current_task():
            stream.task.cancel()  # which closes its connection, and so stops the generation
        if not self._streams:
            self.idle_since = time.monotonic()

    async def _answer(self, stream: _Stream, server: Server) -> None:
        number, failure = stream.ask.stream, None
        try:
            await self._unpaused.wait()
            async with await server.post(stream.ask.route, bytes(stream.body)) as response:
                self._send(Head(number, response.status))
                while data := await response.content.read(stream.window):
                    stream.window -= len(data)
                    self._send(Data(number, data))
                    await self._drain()
                    while not stream.window:
                        stream.widened.clear()
                        await stream.widened.wait()
        except (aiohttp.ClientError, OSError, ValueError) as error:
            failure = Failure.of(error if isinstance(error, Error) else await server.explain(error))
        except Error as error:
            failure = Failure.of(error)
        self._close(stream)
        self._send(Done(number, failure))
