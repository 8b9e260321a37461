"""A stream of frames on an asyncio transport, and the takeover of an aiohttp connection to carry one."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import cast

from aiohttp import web

from ..protocol.frames import FrameReader


def _ignore(*_: object) -> None:
    pass


def drop(transport: asyncio.BaseTransport) -> None:
    """End a connection now, in whatever state it is."""
    with contextlib.suppress(AttributeError):  # on early 3.11, from a TLS transport that was closed twice
        cast(asyncio.Transport, transport).abort()


class FrameStream(asyncio.BufferedProtocol):
    """Reads straight into a frame buffer. Its user sets the callbacks."""

    def __init__(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.reader = FrameReader()
        self.closed = asyncio.Event()
        self.on_data: Callable[[], None] = self.discard
        self.on_lost: Callable[[Exception | None], None] = _ignore
        self.on_congestion: Callable[[bool], None] = _ignore
        transport.set_protocol(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.reader.space()

    def buffer_updated(self, nbytes: int) -> None:
        self.reader.filled(nbytes)
        self.on_data()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        self.on_lost(exc)

    def pause_writing(self) -> None:
        self.on_congestion(True)

    def resume_writing(self) -> None:
        self.on_congestion(False)

    def discard(self) -> None:
        self.reader.clear()

    def release(self) -> None:
        """Stop calling the user. Whatever still arrives is dropped."""
        self.on_data, self.on_lost, self.on_congestion = self.discard, _ignore, _ignore
        self.reader.retire()


async def take_over(request: web.Request, headers: dict[str, str], use: Callable[[FrameStream], None]) -> None:
    """Answer 101, hand the connection to `use` as a frame stream, and return when it has closed.

    aiohttp has no public way to do this. It is told of the close through its protocol's `connection_lost`.
    """
    transport, http = request.transport, request.protocol
    if transport is None or transport.is_closing():
        raise ConnectionResetError("the borrower hung up")
    stream = FrameStream(transport)
    lines = ["HTTP/1.1 101 Switching Protocols", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    transport.write("\r\n".join(lines).encode())
    use(stream)
    try:
        await stream.closed.wait()
    finally:
        drop(transport)
        http.connection_lost(None)


async def stop_accepting(listener: socket.socket) -> None:
    """Call before closing a server: asyncio leaves a connection half made if it was accepted in the same turn."""
    with contextlib.suppress(NotImplementedError):  # on Windows, which accepts in another way
        asyncio.get_running_loop().remove_reader(listener)
    await asyncio.sleep(0)
