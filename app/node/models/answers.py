"""Reads a model server's answers, which are a stranger's: whole events, the figures in them, and its errors."""

import re
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from ...api.models import LoadedModel
from ...errors import BadInput, Error, OperationFailed, ProtocolError
from ...protocol.codec import MALFORMED
from ...protocol.limits import MAX_ANSWER_BYTES
from ...protocol.models import ALIAS
from ...text import plain_text
from .lease import Answer

_TOKENS = re.compile(rb'"(?:predicted_n|completion_tokens|output_tokens)": ?(\d{1,9})')
_EVENT_END = re.compile(rb".*(?:\n\n|\r\n\r\n)", re.DOTALL)
_MODEL = b'"model":'


def _named(data: bytes, name: str) -> bytes:
    """Within a JSON string each of those quotes would have a backslash, so the model's own words are safe."""
    return data.replace(_MODEL + msgspec.json.encode(ALIAS), _MODEL + msgspec.json.encode(name))


def bound(held: int) -> None:
    if held > MAX_ANSWER_BYTES:
        raise ProtocolError("The answer is too long to hold. Ask for less at a time, or for a stream.")


async def whole(answer: Answer, name: str) -> bytes:
    body = bytearray()
    async for chunk in answer.chunks():
        body += chunk
        bound(len(body))
    return _named(bytes(body), name)


async def events(answer: Answer, shown: LoadedModel) -> AsyncIterator[bytes]:
    """Yield runs of whole events, so that an error can follow any of them. Keep the model's figures meanwhile."""
    rest, first_at = bytearray(), None
    async for chunk in answer.chunks():
        now, seen = time.perf_counter(), max(0, len(rest) - 3)
        rest += chunk
        bound(len(rest))
        if match := _EVENT_END.match(rest, seen):
            run, rest = bytes(rest[: match.end()]), rest[match.end() :]
            if first_at is None:
                first_at, shown.first_token_s, shown.tokens_per_s = now, now - answer.asked_at, None
            elif (counts := _TOKENS.findall(run)) and int(counts[-1]) > 1 and now > first_at:
                shown.tokens_per_s = (int(counts[-1]) - 1) / (now - first_at)
            yield _named(run, shown.name)
    if rest:
        yield _named(bytes(rest), shown.name)


def error_in(record: Any, lender: str, status: int = 500) -> Error:
    said = record.get("error", record) if isinstance(record, dict) else None
    said = said.get("message") if isinstance(said, dict) else said
    words = plain_text(said, 1000) if isinstance(said, str) else f"HTTP status {status}"
    advice = ""
    if "context size" in words.lower():
        advice = "Send less, or add the model again with a larger --context."
    if "batch size" in words:
        advice = "Embed shorter texts."
    return (BadInput if 400 <= status < 500 else OperationFailed)(f"The model on {lender} says: {words}", advice)


async def check(answer: Answer, lender: str) -> None:
    """Raise the server's error, if that is its answer."""
    if answer.status != 200:
        body = await whole(answer, "")
        try:
            record = msgspec.json.decode(body)
        except MALFORMED:
            record = None
        raise error_in(record, lender, answer.status)
