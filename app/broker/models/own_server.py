"""Lends a model server that the owner runs, such as Ollama: inference only, on the models that the owner chose.

A request is read and written anew with only the fields below, since such servers take others that load, keep or
resize a model, and may read `Model` as `model`.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import aiohttp
import msgspec

from ...api.actions import Share
from ...errors import BadInput, Error, NeedsConsent, NotAllowed, SetupError
from ...protocol.codec import MALFORMED
from ...protocol.limits import CONNECT_S, MAX_SERVER_MODELS
from ...protocol.models import Ready, Route, find_model
from ...protocol.terms import OWN_SERVER, OWN_SERVER_RISK, Terms, parse_server
from ...text import plain_text, typed
from ..leases import Lease, Leases
from ..workers.child import Child
from ..workers.llama_process import plain_session
from .host import Dialogue

_FIELDS = frozenset(
    """
    model messages prompt suffix input instructions system stream stream_options stop stop_sequences seed n
    max_tokens max_completion_tokens max_output_tokens temperature top_p top_k min_p typical_p repeat_penalty
    frequency_penalty presence_penalty logit_bias logprobs top_logprobs response_format text
    tools tool_choice parallel_tool_calls reasoning reasoning_effort thinking encoding_format dimensions
    """.split()
)
_UNLOAD_S = 0.5


class _Listed(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Listed] | None


def _session(address: str) -> aiohttp.ClientSession:
    return plain_session(f"{address}/", aiohttp.TCPConnector(force_close=True), {})


async def _models_of(address: str) -> list[str]:
    try:
        async with asyncio.timeout(CONNECT_S), _session(address) as session, session.get("v1/models") as response:
            response.raise_for_status()
            listing = msgspec.json.decode(await response.read(), type=_Listing)
    except (aiohttp.ClientError, TimeoutError, *MALFORMED):
        raise BadInput(
            f"No model server lists its models at {address}/v1/models",
            "Start it, or give its address. Ollama's is localhost:11434.",
        ) from None
    return [each.id for each in listing.data or ()]


async def with_own_server(asked: Share, terms: Terms) -> Terms:
    """Add the owner's own server to the terms, once it has shown the models and the owner has agreed."""
    server = terms.server if asked.server is None else parse_server(asked.server)
    names = [*filter(typed, terms.server_models if asked.server_models is None else asked.server_models)]
    if server is None:
        if names and asked.server_models:
            raise BadInput("Those models need their server. Give its address too, such as --server localhost:11434.")
        return msgspec.structs.replace(terms, server=None, server_models=[])
    if terms.pause_for_owner:
        raise BadInput(
            "NearGPU cannot tell your server's work from your own, and so cannot pause. Choose one of the two."
        )
    if (server, names) == (terms.server, terms.server_models):
        return terms
    listed = await _models_of(server)
    chosen = [find_model(listed, name) for name in names]
    if not chosen or None in chosen or len(chosen) > MAX_SERVER_MODELS:
        lacks = f"It has no {plain_text(names[chosen.index(None)])!r}. " if None in chosen else ""
        has = ", ".join(plain_text(name, 200) for name in listed) or "none"
        raise BadInput(f"{lacks}Name the server's models that you lend, up to {MAX_SERVER_MODELS}. It has: {has}.")
    if server != terms.server and OWN_SERVER not in asked.agree:
        raise NeedsConsent(OWN_SERVER_RISK, "To lend it all the same, add --agree.")
    return msgspec.structs.replace(terms, server=server, server_models=[*dict.fromkeys(filter(None, chosen))])


def _addresses(value: Any, name: str = "") -> Iterator[str]:
    """Yield what a server might fetch. A tool's own arguments are only text to it."""
    if isinstance(value, dict):
        for key, each in value.items():
            if not (key == "input" and value.get("type") == "tool_use"):
                yield from _addresses(each, key)
    elif isinstance(value, list):
        for each in value:
            yield from _addresses(each, name)
    elif isinstance(value, str) and name.casefold().endswith("url") and not value.startswith("data:"):
        yield value


def permitted(body: bytes, models: list[str], lender: str) -> dict[str, Any]:
    try:
        request = msgspec.json.decode(body, type=dict[str, Any])
        request = {name: value for name, value in request.items() if name in _FIELDS}
        address = next(_addresses([request.get(name) for name in ("messages", "input", "system")]), None)
    except MALFORMED as error:
        raise BadInput(f"The request is not a JSON object ({error}).") from None
    if request.get("model") not in models:
        raise NotAllowed(f"The owner of {lender} lends only these models: {', '.join(models)}.")
    if address is not None:
        raise NotAllowed(f"{lender} does not fetch {plain_text(address)}. Send the file itself, as a data: address.")
    tools = request.get("tools")
    for tool in tools if isinstance(tools, list) else ():
        kinds = [value for key, value in tool.items() if key.casefold() == "type"] if isinstance(tool, dict) else []
        if any(kind not in ("function", "custom") for kind in kinds):  # such as web search, or an MCP server
            raise NotAllowed(f"{lender} runs no tools of its own. Offer the model only functions.")
    return request


class UsedModels:
    """Those that borrowers have had an owner's server load. It keeps them long after their leases."""

    def __init__(self) -> None:
        self._used: set[tuple[str | None, str, str]] = set()

    def note(self, uuid: str | None, address: str, model: str) -> None:
        self._used.add((uuid, address, model))

    async def unload(self, uuid: str | None) -> None:
        """Have Ollama free a device, or all. Other servers know no such request."""

        async def one(address: str, model: str) -> None:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(_UNLOAD_S), _session(address) as session:
                    (await session.post("api/generate", json={"model": model, "keep_alive": 0})).close()

        chosen = {each for each in self._used if uuid in (None, each[0])}
        self._used -= chosen
        await asyncio.gather(*(one(address, model) for _, address, model in chosen))


class OwnServer:
    child: Child | None = None
    memory = 0

    def __init__(self, lease: Lease, leases: Leases, used: UsedModels) -> None:
        self._lease, self._leases, self._used_by_all = lease, leases, used
        self._address = lease.budget.terms.server or ""
        self._session = _session(self._address)
        self._used: set[str] = set()

    async def start(self, dialogue: Dialogue) -> Ready:
        return Ready()

    async def post(self, route: Route, body: bytes) -> aiohttp.ClientResponse:
        request = await asyncio.to_thread(permitted, body, self._lease.budget.terms.server_models, self._leases.lender)
        self._used_by_all.note(self._lease.device.uuid, self._address, request["model"])
        if request["model"] not in self._used:
            self._used.add(request["model"])
            self._leases.name_model(self._lease, ", ".join(sorted(self._used)))
        return await self._session.post(route[1:], data=msgspec.json.encode(request), allow_redirects=False)

    async def outlive(self) -> None:
        pass

    async def explain(self, error: Exception) -> Error:
        lender = self._leases.lender
        return SetupError(f"The model server on {lender} does not answer. Its owner should start it again.")

    async def stop(self) -> None:
        await self._session.close()
