"""The messages of a lease that serves a language model. Each is the payload of one frame: CALLS up, and CHUNK down."""

import hashlib
import re
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from ..errors import BadInput, Failure
from ..text import folded, plain_text
from .codec import Decoder
from .devices import Count, Device
from .limits import CONTEXT_BYTES, MAX_CONTEXT, MAX_MODEL_PARTS, MAX_REQUEST_BYTES, MAX_SLOTS
from .terms import Size

ALIAS = "neargpu-model"  # what llama-server calls any model, so that no text of a borrower's becomes an argument

Route = Literal[
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
]
Context = Annotated[int, msgspec.Meta(ge=1, le=MAX_CONTEXT)]
Slots = Annotated[int, msgspec.Meta(ge=1, le=MAX_SLOTS)]
Bytes = Annotated[int, msgspec.Meta(ge=0, le=2**50)]


class ModelFile(msgspec.Struct, frozen=True):
    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    size: Size


class Load(msgspec.Struct, tag=True, kw_only=True):
    """A borrower's first message, unless the lease is on the owner's own server."""

    name: Annotated[str, msgspec.Meta(max_length=200)]  # only ever shown
    files: Annotated[list[ModelFile], msgspec.Meta(min_length=1, max_length=MAX_MODEL_PARTS)]
    context: Context  # of each slot, in tokens. The lender halves it until it fits
    least_context: Context
    slots: Slots = 1  # requests that it answers at once
    embeddings: bool = False
    pools: bool = False  # the model says how its tokens' embeddings are joined
    fixed_bytes: Bytes  # the borrower's estimate of what it takes beside the weights
    token_bytes: Bytes

    @property
    def key(self) -> str:
        return hashlib.sha256("".join(file.sha256 for file in self.files).encode()).hexdigest()

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def estimate(self, context: int) -> int:
        return self.size + self.fixed_bytes + self.token_bytes * context * self.slots


class Wanted(msgspec.Struct, tag=True):
    """Asks for the rest of each file, as `Piece`s in order."""

    offsets: Annotated[list[Count], msgspec.Meta(max_length=MAX_MODEL_PARTS)]


class Piece(msgspec.Struct, tag=True):
    data: bytes


class Ready(msgspec.Struct, tag=True):
    context: Context | None = None
    memory: Count | None = None


class Ask(msgspec.Struct, tag=True):
    """Opens a stream: one POST, whose JSON follows as `Data`."""

    stream: Count
    route: Route
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_REQUEST_BYTES)]


class Data(msgspec.Struct, tag=True):
    stream: Count
    data: bytes


class More(msgspec.Struct, tag=True):
    """The borrower has passed on that many bytes of an answer, which widens the stream's window."""

    stream: Count
    size: Count


class Cancel(msgspec.Struct, tag=True):
    stream: Count


class Head(msgspec.Struct, tag=True):
    stream: Count
    status: Annotated[int, msgspec.Meta(ge=100, le=999)]


class Done(msgspec.Struct, tag=True):
    stream: Count
    failure: Failure | None = None


Upward = Load | Piece | Ask | Data | More | Cancel
Downward = Wanted | Ready | Head | Data | Done
decode_upward: Decoder[Upward] = Decoder(Upward)
decode_downward: Decoder[Downward] = Decoder(Downward)


def capacity(device: Device) -> int | None:
    """Return the most that a model could take of a shared device, if nothing else were on it."""
    total = device.memory_total and (device.memory_total if device.is_gpu else device.memory_total // 2)
    most = device.memory_limit or total
    return most and max(0, most - CONTEXT_BYTES * (device.is_gpu and device.kind != "mps"))


def find_model(names: Iterable[str], wanted: str) -> str | None:
    """Find a model's name as people and apps write it: in any case, and with Ollama's `:latest` or without."""
    fitting = [name for name in names if folded(name).removesuffix(":latest") == folded(wanted).removesuffix(":latest")]
    return wanted if wanted in fitting else next(iter(fitting), None)


def parse_context(text: str) -> int | None:
    """Return tokens. 32k is 32,768, as models' makers mean it."""
    if folded(text) in ("", "default", "auto"):
        return None
    match = re.fullmatch(r"(\d{1,7}) ?(k?)( tokens)?", re.sub(r"(?<=\d)[,._ ](?=\d{3}\b)", "", folded(text)))
    if not (match and 256 <= (tokens := int(match[1]) * (1024 if match[2] else 1)) <= MAX_CONTEXT):
        raise BadInput(f"{plain_text(text)!r} is not a context. Give 256 tokens or more, such as 8192 or 32k.")
    return tokens
