"""Serves the control API on loopback, to whoever can read the token in this user's home folder."""

import asyncio
import contextlib
import hmac
import inspect
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from ..api.actions import CHAT_PATH, Action
from ..broker.streams import stop_accepting
from ..errors import BadInput, Error, Failure, NoNode, VersionMismatch
from ..store.running import RunningNode
from .models.replies import Handler

Handlers = Mapping[type[Action[Any]], Callable[[Any], Any]]

_under_way: set[asyncio.Future[Any]] = set()


def _refusal(status: int, error: Error) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(Failure.of(error)), content_type="application/json")


async def _to_its_end(work: Awaitable[Any]) -> Any:
    """An action goes on when its client hangs up. Only a chat stops."""
    task = asyncio.ensure_future(work)
    _under_way.add(task)
    task.add_done_callback(_ended)
    return await asyncio.shield(task)


def _ended(task: asyncio.Future[Any]) -> None:
    _under_way.discard(task)
    if not task.cancelled():
        task.exception()  # which its client has been told of, or has not waited for


def _route(handlers: Handlers, chat: Handler, token: str) -> Handler:
    by_path = {action.path(): (action, handler) for action, handler in handlers.items()}

    async def handle(request: web.Request) -> web.StreamResponse:
        # A web page can reach loopback too. It cannot know the token, and its browser adds Origin.
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if "Origin" in request.headers or not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            return _refusal(403, NoNode("This is another user's node."))
        if request.path == CHAT_PATH:
            return await chat(request)
        if request.path not in by_path:
            return _refusal(404, VersionMismatch("The running node is another version. Run `neargpu quit`, and retry."))
        action, handler = by_path[request.path]
        try:
            asked = msgspec.json.decode(await request.read(), type=action)
        except msgspec.MsgspecError as error:
            return _refusal(400, BadInput(f"The request is malformed: {error}."))
        try:
            answer = handler(asked)
            answer = await _to_its_end(answer) if inspect.isawaitable(answer) else answer
        except Error as error:
            return _refusal(409, error)
        return web.Response(body=msgspec.json.encode(answer), content_type="application/json")

    return handle


@contextlib.asynccontextmanager
async def serving_control(home: Path, handlers: Handlers, chat: Handler) -> AsyncIterator[None]:
    token = secrets.token_hex(32)
    app = web.Application()
    app.router.add_post("/{path:.*}", _route(handlers, chat, token))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2, handler_cancellation=True)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    try:
        await web.SockSite(runner, listener).start()
        RunningNode(port=listener.getsockname()[1], token=token, pid=os.getpid()).save(home)
        yield
    finally:
        await stop_accepting(listener)
        await runner.cleanup()
        for task in _under_way:
            task.cancel()
        await asyncio.gather(*_under_way, return_exceptions=True)
