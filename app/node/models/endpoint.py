"""The loopback port that apps talk to, and who may use it."""

import hmac
import ipaddress
import logging
import re
import secrets
import socket
from pathlib import Path

import msgspec
from aiohttp import web

from ...api.actions import SetEndpoint
from ...api.models import Endpoint
from ...broker.streams import stop_accepting
from ...errors import BadInput, NoKey, NotAllowed, SetupError, Unsupported
from ...protocol.limits import DEFAULT_ENDPOINT_PORT
from ...store.models import StoredEndpoint
from ...text import folded, plain_text
from .ollama import Ollama
from .openai import OpenAi
from .replies import Handler, guarded
from .router import Router

_HOST = "127.0.0.1"
_KEYED = "/{key:ng-[0-9a-f]+}"
_APPS = ("app://", "file://", "tauri://", "vscode-webview://", "vscode-file://")  # no web page has such an origin

log = logging.getLogger(__name__)


def _origin(text: str) -> str:
    if not (match := re.fullmatch(r"([a-z][a-z0-9+.-]*://)?([^/\s*]+)(/.*)?", folded(text))):
        raise BadInput(f"{plain_text(text)!r} is not a web page's origin. Write it like http://localhost:3000.")
    return f"{match[1] or 'http://'}{match[2]}"


def _names_this_machine(host: str) -> bool:
    """A page whose own name has been pointed at this machine sends no Origin, but its name shows here."""
    name = re.sub(r":\d+$", "", host).strip("[]").lower()
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _bind(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        advice = "Stop the program that has it, or choose another with `neargpu endpoint --port`."
        raise SetupError(
            f"The endpoint cannot use port {port} ({error.strerror.partition(' (')[0] if error.strerror else error})",
            advice,
        ) from None


async def _unsupported(request: web.Request) -> web.StreamResponse:
    path = re.sub(r"^/ng-[0-9a-f]+", "", request.path)[:100]
    raise Unsupported(f"NearGPU does not serve {request.method} {path}. Models are managed with `neargpu models`.")


class EndpointServer:
    def __init__(self, home: Path, router: Router) -> None:
        self._home, self._stored = home, StoredEndpoint.load(home)
        self._routes = OpenAi(router).routes() | Ollama(router).routes()
        self._running: tuple[socket.socket, web.AppRunner] | None = None
        self._problem: str | None = None

    def shown(self) -> Endpoint:
        stored, base = self._stored, f"http://{_HOST}:{self._stored.port}"
        shown = Endpoint(on=stored.on, origins=stored.origins, needs_key=stored.needs_key, problem=self._problem)
        if stored.on:
            shown.url, shown.anthropic_url, shown.api_key = f"{base}/v1", base, stored.key
            shown.ollama_host = f"{base}/{stored.key}" if stored.needs_key else base
        return shown

    async def restore(self) -> None:
        if self._stored.on:
            try:
                await self._serve(_bind(self._stored.port))
            except SetupError as error:
                log.warning("%s", error)
                self._problem = str(error)

    async def change(self, asked: SetEndpoint) -> Endpoint:
        new = msgspec.structs.replace(self._stored, on=asked.on)
        new.key = new.key if new.key and not asked.new_key else f"ng-{secrets.token_hex(20)}"
        new.needs_key = new.needs_key if asked.needs_key is None else asked.needs_key
        if asked.origins is not None:
            new.origins = [*dict.fromkeys(_origin(each) for each in asked.origins if folded(each) not in ("", "none"))]
        if asked.port is not None and not 0 <= asked.port <= 65535:
            raise BadInput(f"{asked.port} is not a port. Give a number from 1024 to 65535.")
        listener = None
        if new.on and not (self._running and asked.port in (None, new.port)):
            listener = (
                self._first_port()
                if asked.port is None and not new.port
                else _bind(new.port if asked.port is None else asked.port)
            )
            new.port = listener.getsockname()[1]
        try:
            new.save(self._home)
        except BaseException:
            if listener is not None:
                listener.close()
            raise
        self._stored, self._problem = new, None
        if listener is not None or not new.on:
            await self.stop()
        if listener is not None:
            await self._serve(listener)
        return self.shown()

    @staticmethod
    def _first_port() -> socket.socket:
        try:
            return _bind(DEFAULT_ENDPOINT_PORT)
        except SetupError:  # another user of this machine has it
            return _bind(0)

    async def _serve(self, listener: socket.socket) -> None:
        app = web.Application()
        for prefix in (_KEYED, ""):
            for (method, path), handler in self._routes.items():
                for each in (method, "HEAD") if method == "GET" else (method,):
                    if prefix + path:
                        app.router.add_route(each, prefix + path, self._guarded(handler))
        app.router.add_route("*", "/{rest:.*}", self._guarded(_unsupported))
        app.on_response_prepare.append(self._add_headers)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        self._running = listener, runner
        await runner.setup()
        await web.SockSite(runner, listener).start()

    async def stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            await stop_accepting(running[0])
            await running[1].cleanup()

    def _welcomes(self, origin: str) -> bool:
        return origin in self._stored.origins or origin.startswith(_APPS)

    def _guarded(self, handler: Handler) -> Handler:
        async def admit(request: web.Request) -> web.StreamResponse:
            headers, origin = request.headers, request.headers.get("Origin")
            if not _names_this_machine(headers.get("Host", "")):
                raise NotAllowed(f"The endpoint answers only as {_HOST} or localhost.")
            if origin is not None and not self._welcomes(origin):
                raise NotAllowed(
                    "Web pages may not use the endpoint", "`neargpu endpoint --origin ADDRESS` lets one in."
                )
            if request.method == "OPTIONS":  # a browser's question, which never has the key
                return web.Response(status=204)
            keys = (
                headers.get("Authorization", "").partition(" ")[2],
                headers.get("x-api-key", ""),
                request.path.split("/")[1],
            )
            right = (
                hmac.compare_digest(key.strip().encode(errors="replace"), self._stored.key.encode()) for key in keys
            )
            if self._stored.needs_key and not (self._stored.key and any(right)):
                raise NoKey(
                    "The key is wrong or missing", "`neargpu endpoint` prints it, and Ollama's address with it."
                )
            return await handler(request)

        return guarded(admit)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Content-Type-Options"] = "nosniff"
        if self._welcomes(origin := request.headers.get("Origin", "")):
            response.headers["Access-Control-Allow-Origin"], response.headers["Vary"] = origin, "Origin"
            response.headers["Access-Control-Allow-Headers"] = request.headers.get("Access-Control-Request-Headers", "")
