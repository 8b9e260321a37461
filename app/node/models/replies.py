"""How each interface reads a request, and words an error: at once, or in the middle of a stream."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Literal, TypeVar

import msgspec
from aiohttp import web

from ... import errors
from ...errors import BadInput, Error
from ...protocol.codec import MALFORMED
from ...protocol.limits import MAX_REQUEST_BYTES
from ...sizes import format_size

T = TypeVar("T")
Dialect = Literal["openai", "anthropic", "ollama"]
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

# For each kind of error, the HTTP status and the type as OpenAI and Anthropic both name it.
_KINDS: dict[Any, tuple[int, str]] = {
    errors.NoKey: (401, "authentication_error"),
    errors.NotAllowed: (403, "permission_error"),
    errors.UnknownModel | errors.Unsupported: (404, "not_found_error"),
    BadInput | errors.OutOfMemory: (400, "invalid_request_error"),
    errors.OperationFailed | errors.ProtocolError: (502, "api_error"),
    Error: (503, "api_error"),
}


def dialect_of(request: web.Request) -> Dialect:
    if "/v1/messages" in request.path or "anthropic-version" in request.headers:
        return "anthropic"
    return "openai" if "/v1/" in request.path else "ollama"


def _worded(error: Error, dialect: Dialect) -> tuple[int, bytes]:
    status, kind = next(found for kinds, found in _KINDS.items() if isinstance(error, kinds))
    code = "model_not_found" if isinstance(error, errors.UnknownModel) else None
    forms = {
        "openai": {"error": {"message": str(error), "type": kind, "param": None, "code": code}},
        "anthropic": {"type": "error", "error": {"type": kind, "message": str(error)}},
        "ollama": {"error": str(error)},
    }
    return status, msgspec.json.encode(forms[dialect])


def refusal(request: web.Request, error: Error) -> web.Response:
    status, body = _worded(error, dialect_of(request))
    # Every lender has been tried already, and the libraries would otherwise ask twice more.
    return web.Response(status=status, body=body, content_type="application/json", headers={"x-should-retry": "false"})


def json_reply(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


async def read(request: web.Request, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.clone(client_max_size=MAX_REQUEST_BYTES).read(), type=shape)
    except web.HTTPRequestEntityTooLarge:
        raise BadInput(f"The request is larger than {format_size(MAX_REQUEST_BYTES)}. Send less at a time.") from None
    except MALFORMED as error:
        raise BadInput(f"The request is malformed: {error}. Send JSON, as this interface's manual shows.") from None


async def stream_reply(request: web.Request, parts: AsyncGenerator[bytes]) -> web.StreamResponse:
    """Send each part as it comes. An error before the first is raised, and one after it ends the stream."""
    dialect, response = dialect_of(request), web.StreamResponse(headers={"Cache-Control": "no-cache"})
    response.content_type = "application/x-ndjson" if dialect == "ollama" else "text/event-stream"
    with contextlib.suppress(ConnectionError):
        try:
            async with contextlib.aclosing(parts):
                async for part in parts:
                    await response.prepare(request)
                    await response.write(part)
        except Error as error:
            if not response.prepared:
                raise
            frame = {"openai": b"data: %b\n\n", "anthropic": b"event: error\ndata: %b\n\n", "ollama": b"%b\n"}
            await response.write(frame[dialect] % _worded(error, dialect)[1])
    return response


def guarded(handler: Handler) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except Error as error:
            return refusal(request, error)

    return handle
