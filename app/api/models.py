"""What a node tells of language models: those that the user has added, those that are loaded, and the endpoint."""

from typing import Literal

import msgspec

from ..protocol.models import Bytes, Context, Slots

ModelState = Literal["starting", "uploading", "loading", "ready", "reconnecting", "paused"]


class AddedFile(msgspec.Struct):
    path: str
    sha256: str
    size: int
    modified_ns: int


class AddedModel(msgspec.Struct, kw_only=True):
    """A model of this user's. Its files stay where they were found."""

    name: str
    source: str
    files: list[AddedFile]
    added: float  # seconds since 1970
    architecture: str
    parameters: int
    quantization: str
    trained_context: Context
    embeds: bool  # it only makes embeddings
    tools: bool  # its chat template knows of them
    fixed_bytes: Bytes  # as in protocol.models.Load
    token_bytes: Bytes
    context: Context | None = None  # the user's choice
    slots: Slots = 1

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Adding(msgspec.Struct):
    """A step of `neargpu models add`."""

    step: str
    share: float | None = None
    name: str | None = None  # once it has been added


class Fit(msgspec.Struct):
    alias: str
    device: str  # NAME on PEER
    fits: bool | None  # None where the device's memory is unknown
    why: str | None = None


class ListedModel(msgspec.Struct, kw_only=True):
    name: str
    size: int | None = None  # unknown for a lender's own
    lender: str | None = None  # whose own server has it
    embeds: bool = False
    devices: list[Fit]
    problem: str | None = None


class LoadedModel(msgspec.Struct, kw_only=True):
    name: str
    peer: str
    peer_id: str
    device: str  # its id on the lender
    device_name: str
    state: ModelState = "starting"
    share: float | None = None  # of the model that the lender has, while it is uploaded
    bytes_sent: int = 0  # of the model, in this lease
    context: int | None = None
    memory: int | None = None  # that the lender has set aside
    requests: int = 0  # under way
    tokens_per_s: float | None = None  # of the latest streamed answer, by this machine's clock
    first_token_s: float | None = None  # from sending it to a model that was loaded


class Endpoint(msgspec.Struct, kw_only=True):
    on: bool
    url: str | None = None  # OpenAI's base
    anthropic_url: str | None = None
    api_key: str | None = None
    ollama_host: str | None = None  # holds the key, since Ollama's clients have no place for one
    origins: list[str] = []  # web pages that may use it
    needs_key: bool = True
    problem: str | None = None
