"""Turns a request in Ollama's interface into one in OpenAI's."""

import base64
import binascii
from typing import Any

import msgspec

from ...errors import BadInput, Unsupported

_SAMPLING = """
temperature top_k top_p min_p typical_p seed stop repeat_penalty repeat_last_n presence_penalty frequency_penalty
mirostat mirostat_tau mirostat_eta
""".split()


class Function(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | None = None


class ToolCall(msgspec.Struct):
    function: Function
    id: str | None = None


class Message(msgspec.Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class Named(msgspec.Struct, kw_only=True):
    model: str | None = None
    name: str | None = None  # what older clients call it
    options: dict[str, Any] | None = None
    keep_alive: float | str | None = None

    @property
    def wanted(self) -> str:
        return self.model or self.name or ""

    def count(self, option: str) -> int:
        """Return a positive option, or 0."""
        value = (self.options or {}).get(option)
        return max(0, int(value)) if isinstance(value, int | float) else 0


class Generating(Named, kw_only=True):
    """A request to /api/chat or /api/generate."""

    messages: list[Message] | None = None
    tools: list[dict[str, Any]] | None = None
    prompt: str | None = None
    system: str | None = None
    images: list[str] | None = None
    raw: bool | None = None
    suffix: str | None = None
    template: str | None = None
    context: list[int] | None = None
    format: str | dict[str, Any] | None = None
    think: bool | str | None = None
    stream: bool | None = None


class Embedding(Named, kw_only=True):
    input: str | list[str] | None = None
    prompt: str | None = None  # in /api/embeddings
    dimensions: int | None = None


def _image(encoded: str) -> dict[str, Any]:
    try:
        kind = "png" if base64.b64decode(encoded[:8]).startswith(b"\x89PNG") else "jpeg"
    except (binascii.Error, ValueError):
        raise BadInput("An image is not in base64. Send it as Ollama's manual shows.") from None
    return {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{encoded}"}}


def _messages(messages: list[Message]) -> list[dict[str, Any]]:
    """Ollama pairs a tool's result with its call by name or by order, and OpenAI by an id."""
    translated, unanswered = [], dict[str, str]()
    for at, message in enumerate(messages):
        made: dict[str, Any] = {"role": message.role.lower(), "content": message.content or ""}
        if message.images:
            made["content"] = [*map(_image, message.images), {"type": "text", "text": message.content or ""}]
        if message.thinking:
            made["reasoning_content"] = message.thinking
        for number, call in enumerate(message.tool_calls or ()):
            unanswered[called := call.id or f"c{at:04}{number:04}"] = call.function.name
            function = {
                "name": call.function.name,
                "arguments": msgspec.json.encode(call.function.arguments or {}).decode(),
            }
            made.setdefault("tool_calls", []).append({"id": called, "type": "function", "function": function})
        if made["role"] == "tool":
            fitting = (called for called, name in unanswered.items() if message.tool_name in (None, "", name))
            made["tool_call_id"] = message.tool_call_id or next(fitting, "")
            made["name"] = unanswered.pop(made["tool_call_id"], message.tool_name or "")
        translated.append(made)
    return translated


def translated(asked: Generating) -> dict[str, Any]:
    """Return a request for a stream of chat completions, or of plain ones if it is `raw`."""
    for field in ("suffix", "template", "context"):
        if getattr(asked, field):
            raise Unsupported(f"NearGPU does not take `{field}`. Use /api/chat, or a `raw` prompt.")
    request: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
    request |= {name: value for name, value in (asked.options or {}).items() if name in _SAMPLING and value is not None}
    if most := asked.count("num_predict"):
        request["max_tokens"] = most
    if asked.format == "json":
        request["response_format"] = {"type": "json_object"}
    elif isinstance(asked.format, dict):
        request["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": asked.format}}
    elif asked.format:
        raise BadInput('`format` must be "json" or a JSON schema.')
    if asked.raw:
        return request | {"prompt": asked.prompt}
    if asked.think is not None:
        effort = {"reasoning_effort": asked.think or "none"} if asked.think is not True else {}
        request |= {"chat_template_kwargs": {"enable_thinking": bool(asked.think), **effort}, **effort}
    alone = [Message("system", asked.system)] * bool(asked.system) + [
        Message("user", asked.prompt, images=asked.images)
    ]
    return request | {"messages": _messages(asked.messages or alone)} | ({"tools": asked.tools} if asked.tools else {})
