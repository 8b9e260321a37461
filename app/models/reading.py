"""Checks a model's GGUF files, hashes them, and estimates from their header what llama.cpp will need."""

import contextlib
import hashlib
import time
from pathlib import Path
from typing import Any

import gguf

from ..api.models import AddedFile, AddedModel, Adding
from ..errors import BadInput
from ..protocol.limits import MAX_CONTEXT, MAX_MODEL_PARTS
from ..text import plain_text
from .sources import Found, Tell

_BLOCK = 8 * 2**20
_BATCH = 512  # tokens, for each of which llama.cpp has room for the logits and a layer's activations
_ENCODERS = ("bert", "t5encoder")


class _Reader(gguf.GGUFReader):
    """The library reads on past a file's end, for as long as a damaged count says."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if len(values := super()._get(offset, dtype, count, override_order)) < count:
            raise ValueError("it ends too soon")
        return values


def _opened(path: Path) -> gguf.GGUFReader:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic != b"GGUF":
            advice = "It is only a Git LFS pointer: download the file itself." if magic == b"vers" else ""
            raise BadInput(
                f"{path} is not a GGUF file", advice or 'Look for a copy of the model with "GGUF" in its name.'
            )
        return _Reader(path)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}", "Check its permissions.") from None
    except BadInput:
        raise
    except (ValueError, IndexError, KeyError, OverflowError, MemoryError) as error:
        if "GGMLQuantizationType" in str(error):
            raise BadInput(
                f"{path} has a kind of weights that NearGPU does not know", "Choose another quantization."
            ) from None
        raise BadInput(f"{path} is cut short or damaged", "Download it again.") from None


def _hashed(paths: list[Path], tell: Tell) -> list[AddedFile]:
    files, done, total = [], 0, sum(path.stat().st_size for path in paths)
    for path in paths:
        facts, digest = path.stat(), hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(_BLOCK):
                digest.update(block)
                tell(Adding("Reading it", (done := done + len(block)) / total))
        files.append(AddedFile(str(path), digest.hexdigest(), facts.st_size, facts.st_mtime_ns))
    return files


class _Header:
    def __init__(self, reader: gguf.GGUFReader) -> None:
        self._reader = reader
        self.architecture = plain_text(str(self.get("general.architecture", "")))

    def get(self, key: str, otherwise: Any = 0) -> Any:
        return field.contents() if (field := self._reader.get_field(key)) else otherwise

    def own(self, key: str, otherwise: Any = 0) -> Any:
        return self.get(f"{self.architecture}.{key}", otherwise)

    def by_layer(self, key: str, otherwise: Any = 0) -> list[int]:
        value = self.own(key, otherwise)
        return value if isinstance(value, list) else [value] * min(self.own("block_count"), 4096)

    def token_bytes(self) -> int:
        """Keys and values, in half precision, in the layers that look at the whole context."""
        heads = max(self.by_layer("attention.head_count") or [0])
        width = self.own("embedding_length") // max(heads, 1)
        each = self.own("attention.key_length", width) + self.own("attention.value_length", width)
        fewer = self.own("full_attention_interval", 2 if self.own("attention.sliding_window") else 1)
        return int(2 * each * sum(self.by_layer("attention.head_count_kv", heads)) // max(fewer, 1))

    def fixed_bytes(self, embeds: bool) -> int:
        tokens = self._reader.get_field("tokenizer.ggml.tokens")
        logits = len(tokens.data) if tokens and not embeds else 0
        layer = 4 * self.own("embedding_length") + 3 * max(self.by_layer("feed_forward_length") or [0])
        return int(4 * _BATCH * max(logits + self.own("embedding_length"), layer))


def describe(found: Found, name: str, tell: Tell) -> AddedModel:
    tell(Adding("Checking it"))
    try:
        return _described(found, name, tell)
    except BadInput:
        raise
    except (TypeError, ValueError):
        raise BadInput(f"The header of {found.paths[0]} is damaged", "Download it again.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename or found.paths[0]}: {error.strerror}", "Try again.") from None


def _described(found: Found, name: str, tell: Tell) -> AddedModel:
    if len(found.paths) > MAX_MODEL_PARTS:
        raise BadInput(f"The model is in more than {MAX_MODEL_PARTS} parts", "Join them with llama-gguf-split --merge.")
    readers = [*map(_opened, found.paths)]
    header, first = _Header(readers[0]), found.paths[0]
    if (parts := header.get("split.count") or 1) != len(readers):
        raise BadInput(
            f"{first} is one of {parts} parts", f"Give them their names again, ending in -00001-of-{parts:05}.gguf."
        )
    if header.get("general.type", "model") != "model" or not header.own("block_count") or header.architecture == "clip":
        raise BadInput(
            f"{first} is no language model, but perhaps an adapter or a projector", "Name the model's own file."
        )
    embeds = bool(header.own("pooling_type")) or header.architecture.endswith(_ENCODERS)
    quantization = ""
    with contextlib.suppress(ValueError):
        quantization = gguf.LlamaFileType(header.get("general.file_type", -1)).name.partition("_")[2]
    return AddedModel(
        name=name,
        source=found.source,
        added=time.time(),
        architecture=header.architecture,
        parameters=sum(int(tensor.n_elements) for reader in readers for tensor in reader.tensors),
        quantization=quantization,
        trained_context=min(header.own("context_length") or 2048, MAX_CONTEXT),
        embeds=embeds,
        tools="tool" in str(header.get("tokenizer.chat_template", "")),
        fixed_bytes=header.fixed_bytes(embeds),
        token_bytes=header.token_bytes(),
        files=_hashed(found.paths, tell),
    )
