"""The node's event loop, which takes a connection that is reset in its stride on every system."""

import asyncio
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")

_NETWORK_NAME_DELETED = 64  # how Windows reports a reset during an accept


def _is_reset(error: object) -> bool:
    return isinstance(error, ConnectionError) or getattr(error, "winerror", None) == _NETWORK_NAME_DELETED


async def next_connection(accept: Callable[[], Awaitable[T]]) -> T:
    """Accept, and pass over those that have hung up already."""
    while True:
        try:
            return await accept()
        except OSError as error:
            if not _is_reset(error):
                raise


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log what nobody has handled, but for asyncio's own stumbles over a peer that has gone."""
    error, where = context.get("exception"), f"{context['message']} {context.get('future')}"
    # Python 3.11 closes a transport twice if its peer hangs up just as writing resumes.
    closed_twice = isinstance(error, AttributeError) and "_call_connection_lost" in where
    reset = _is_reset(error) and ("_call_connection_lost" in where or "accept_coro" in where)  # on Windows
    if not (closed_twice or reset):
        loop.default_exception_handler(context)


if sys.platform == "win32":

    class _Proactor(asyncio.IocpProactor):
        """With the plain one, a single reset during an accept makes a server close its port for good."""

        def accept(self, listener: socket.socket) -> asyncio.Future[Any]:
            once = super().accept
            return asyncio.ensure_future(next_connection(lambda: once(listener)))


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        loop = asyncio.ProactorEventLoop(_Proactor())
    else:
        loop = asyncio.new_event_loop()
    loop.set_exception_handler(_report)
    return loop
