"""Ollama's interface, which llama-server lacks, on top of OpenAI's."""

import contextlib
import hashlib
import math
import re
import time
from collections.abc import AsyncGenerator
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from ...api.models import AddedModel
from ...errors import OperationFailed, ProtocolError
from ...protocol.codec import MALFORMED
from ...protocol.limits import IDLE_MODEL_S
from ...protocol.models import Route
from .answers import bound, error_in
from .ollama_requests import Embedding, Generating, Named, translated
from .openai import ask, ask_for_events
from .replies import Handler, json_reply, read, stream_reply
from .router import Router, Wish

T = TypeVar("T")

_VERSION = "0.24.0"  # the release of Ollama whose interface this follows. Apps choose features by it
_CALL_BYTES = 200  # that Python takes for a tool's call, beside its text
_AT_ONCE = re.compile(r"0+(\.0*)?[a-z]*")
_DATA = re.compile(rb"^data: ?(\{.*)$", re.MULTILINE)


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct):
    function: _Function
    index: int = 0
    id: str | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta = msgspec.field(default_factory=_Delta)
    text: str | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Vector(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _Chunk(msgspec.Struct):
    """One event of a stream, or the whole of an answer with embeddings."""

    choices: list[_Choice] = []
    data: list[_Vector] = []
    usage: _Usage | None = None
    error: Any = None


def _decoded(data: bytes | str, shape: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except MALFORMED as error:
        raise ProtocolError(f"{what} is malformed ({error}). Try again.") from None


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def _details(model: AddedModel | None) -> dict[str, Any]:
    if model is None:
        return {}
    size = f"{model.parameters / 1e9:.1f}B" if model.parameters >= 1e9 else f"{model.parameters / 1e6:.0f}M"
    family = {"family": model.architecture, "families": [model.architecture]}
    return {"format": "gguf", **family, "parameter_size": size, "quantization_level": model.quantization}


def _line(wish: Wish, chat: bool, text: str = "", thinking: str = "", **more: Any) -> dict[str, Any]:
    said = {"content" if chat else "response": text, **({"thinking": thinking} if thinking else {})}
    calls = {"tool_calls": more.pop("tool_calls")} if more.get("tool_calls") else {}
    body = {"message": {"role": "assistant", **said, **calls}} if chat else said
    return {"model": wish.name, "created_at": _date(time.time()), **body, "done": False, **more}


class Ollama:
    def __init__(self, router: Router) -> None:
        self._router = router

    def routes(self) -> dict[tuple[str, str], Handler]:
        gets = {
            "": self._alive,
            "/": self._alive,
            "/api/version": self._version,
            "/api/tags": self._tags,
            "/api/ps": self._ps,
        }
        posts = {"chat": self._generate, "generate": self._generate, "embed": self._embed, "embeddings": self._embed}
        posts |= {"show": self._show, "pull": self._pull}
        table: dict[tuple[str, str], Handler] = {("GET", path): handler for path, handler in gets.items()}
        return table | {("POST", f"/api/{name}"): handler for name, handler in posts.items()}

    async def _alive(self, request: web.Request) -> web.StreamResponse:
        return web.Response(text="Ollama is running")  # the words that apps look for

    async def _version(self, request: web.Request) -> web.StreamResponse:
        return json_reply({"version": _VERSION})

    def _described(self, name: str) -> dict[str, Any]:
        model = self._router.library.find(name)
        digest = model.files[0].sha256 if model else hashlib.sha256(name.encode()).hexdigest()
        known = {"modified_at": _date(model.added), "size": model.size} if model else {}
        return {"name": name, "model": name, "digest": digest, "details": _details(model), **known}

    async def _tags(self, request: web.Request) -> web.StreamResponse:
        return json_reply({"models": [self._described(each.name) for each in await self._router.listed()]})

    async def _ps(self, request: web.Request) -> web.StreamResponse:
        models = []
        for each in self._router.loaded():
            held = {"size": each.memory, "size_vram": each.memory if each.device != "cpu" else 0} if each.memory else {}
            until = _date(time.time() + IDLE_MODEL_S)  # at the latest, if no more is asked
            models.append(self._described(each.name) | held | {"context_length": each.context, "expires_at": until})
        return json_reply({"models": models})

    async def _show(self, request: web.Request) -> web.StreamResponse:
        model = (await self._router.wish((await read(request, Named)).wanted)).model
        if model is None:  # its owner's server is asked nothing but inference, so it is left to refuse tools itself
            return json_reply({"details": {}, "model_info": {}, "capabilities": ["completion", "tools"]})
        facts = {"general.architecture": model.architecture, "general.parameter_count": model.parameters}
        facts[f"{model.architecture}.context_length"] = model.context or model.trained_context
        able = ["embedding"] if model.embeds else ["completion", *["tools"] * model.tools]
        shown = {"details": _details(model), "model_info": facts, "capabilities": able}
        return json_reply(shown | {"modified_at": _date(model.added)})

    async def _pull(self, request: web.Request) -> web.StreamResponse:
        """Many apps pull a model before they use it. One that is here needs nothing."""
        await self._router.wish((await read(request, Named)).wanted)
        return json_reply({"status": "success"})

    async def _embed(self, request: web.Request) -> web.StreamResponse:
        asked, began = await read(request, Embedding), time.perf_counter_ns()
        wish, texts = await self._router.wish(asked.wanted, True, asked.count("num_ctx")), asked.input or asked.prompt
        chunk = _Chunk()
        if texts:
            chunk = _decoded(await ask(self._router, wish, "/v1/embeddings", {"input": texts}), _Chunk, "The answer")
        vectors = [each.embedding for each in sorted(chunk.data, key=lambda each: each.index)]
        if asked.dimensions and asked.dimensions > 0:
            cut = [each[: asked.dimensions] for each in vectors]
            vectors = [[value / length for value in each] for each in cut for length in [math.hypot(*each) or 1]]
        if request.path.endswith("/embeddings"):
            return json_reply({"embedding": vectors[0] if vectors else []})
        spent = {
            "total_duration": time.perf_counter_ns() - began,
            "prompt_eval_count": chunk.usage and chunk.usage.prompt_tokens,
        }
        return json_reply({"model": wish.name, "embeddings": vectors, **spent})

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        asked, chat = await read(request, Generating), request.path.endswith("/chat")
        wish = await self._router.wish(asked.wanted, context=asked.count("num_ctx"))
        if not (asked.messages if chat else asked.prompt):
            if unloading := bool(_AT_ONCE.fullmatch(str(asked.keep_alive))):
                self._router.unload(wish.name, busy_too=False)
            else:
                await self._router.load(wish)
            return json_reply(_line(wish, chat, done=True, done_reason="unload" if unloading else "load"))
        route: Route = "/v1/completions" if asked.raw else "/v1/chat/completions"
        parts = _parts(ask_for_events(self._router, wish, route, translated(asked)))
        if asked.stream is not False:
            return await stream_reply(request, _lines(wish, chat, parts))
        texts, thoughts, ending = bytearray(), bytearray(), dict[str, Any]()
        async with contextlib.aclosing(parts):
            async for text, thought, more in parts:
                texts += text.encode()
                thoughts += thought.encode()
                bound(len(texts) + len(thoughts))
                ending |= more
        return json_reply(_line(wish, chat, texts.decode(), thoughts.decode(), **ending))


Part = tuple[str, str, dict[str, Any]]  # text, thinking, and other fields


async def _lines(wish: Wish, chat: bool, parts: AsyncGenerator[Part]) -> AsyncGenerator[bytes]:
    async with contextlib.aclosing(parts):
        async for text, thought, more in parts:
            yield msgspec.json.encode(_line(wish, chat, text, thought, **more)) + b"\n"


async def _parts(runs: AsyncGenerator[bytes]) -> AsyncGenerator[Part]:
    """Follow a stream of completions. A tool's call comes in pieces there, and whole here."""
    began, first, reason, usage = time.perf_counter_ns(), 0, None, _Usage()
    calls, held = dict[int, _Call](), 0
    async with contextlib.aclosing(runs):
        async for run in runs:
            first = first or time.perf_counter_ns()
            for chunk in (_decoded(data, _Chunk, "The answer") for data in _DATA.findall(run)):
                if chunk.error:
                    raise error_in({"error": chunk.error}, "the lender")
                usage = chunk.usage or usage
                for choice in chunk.choices[:1]:
                    delta, reason = choice.delta, choice.finish_reason or reason
                    for piece in delta.tool_calls or ():
                        bound(held := held + _CALL_BYTES + len(msgspec.json.encode(piece)))
                        if (call := calls.setdefault(piece.index, piece)) is not piece:
                            call.function.arguments = (call.function.arguments or "") + (piece.function.arguments or "")
                    text, thought = delta.content or choice.text or "", delta.reasoning_content or delta.reasoning or ""
                    if text or thought:
                        yield text, thought, {}
    if reason is None:
        raise OperationFailed("The model's answer broke off. Try again.")
    if calls:
        yield "", "", {"tool_calls": [*map(_whole_call, calls.values())]}
    ended = time.perf_counter_ns()
    counts = {"prompt_eval_count": usage.prompt_tokens, "eval_count": usage.completion_tokens}
    times = {"total_duration": ended - began, "prompt_eval_duration": first - began, "eval_duration": ended - first}
    yield "", "", {"done": True, "done_reason": "length" if reason == "length" else "stop", **counts, **times}


def _whole_call(call: _Call) -> dict[str, Any]:
    arguments = _decoded(call.function.arguments or "{}", dict[str, Any], "The model's call of a tool")
    return {"id": call.id, "function": {"index": call.index, "name": call.function.name, "arguments": arguments}}
