"""The checkpoint file: a zip of `run.json` and one member of raw little-endian bytes for each tensor.

Nothing is pickled, so opening one runs no code. Zip's checksums find damage.
"""

import contextlib
import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch

from ...errors import StoreError
from ...store.files import check_version
from ...system import retry_on_windows
from .record import Round
from .replica import State

VERSION = 1
_FORMAT, _INDEX = "neargpu-diloco", "run.json"
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, TypeError, RuntimeError, msgspec.MsgspecError
ELSEWHERE = "It was left as it is. Give checkpoint= another path to start afresh."


class Checkpoint(msgspec.Struct, kw_only=True):
    format: str = _FORMAT
    version: int = VERSION
    rounds: list[Round]
    batches: int  # drawn so far
    optimizer: str  # its class, and the size of each group
    trained: list[str]
    tensors: dict[str, Any]
    moving: list[str]
    outer: State
    inner: State  # the borrower's, for plain data parallelism
    lenders: list[State]


@contextlib.contextmanager
def _beside(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        os.close(descriptor)
        try:
            yield Path(name)
        finally:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(
            f"Cannot write the checkpoint {path}: {error.strerror}. An earlier one there is unharmed. "
            "Free some space, or choose a folder that you can write to."
        ) from None


def check_writable(path: Path) -> None:
    with _beside(path):
        pass


def write(path: Path, checkpoint: Checkpoint) -> None:
    with _beside(path) as temporary:
        with temporary.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:

                def stored(value: Any) -> Any:
                    if isinstance(value, msgspec.Struct):
                        return msgspec.structs.asdict(value)
                    if not isinstance(value, torch.Tensor):
                        raise StoreError(f"A checkpoint cannot hold this optimiser's {type(value).__name__}.")
                    member = f"tensors/{len(archive.filelist)}"
                    raw = value.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
                    archive.writestr(member, raw.numpy().data)
                    return {"$tensor": member, "dtype": str(value.dtype), "shape": [*value.shape]}

                archive.writestr(_INDEX, json.dumps(checkpoint, default=stored))
            file.flush()
            os.fsync(file.fileno())
        retry_on_windows(lambda: temporary.replace(path))


def read(path: Path) -> Checkpoint | None:
    try:
        file = path.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StoreError(f"Cannot read the checkpoint {path}: {error.strerror}. Give the path of a file.") from None
    try:
        with file, zipfile.ZipFile(file) as archive:

            def loaded(record: dict[str, Any]) -> Any:
                if "$tensor" not in record:
                    return record
                raw, dtype = bytearray(archive.read(record["$tensor"])), _DTYPES[record["dtype"]]
                return (torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)).view(
                    record["shape"]
                )

            text = archive.read(_INDEX) if _INDEX in archive.namelist() else b"{}"
            if not isinstance(head := json.loads(text), dict) or head.get("format") != _FORMAT:
                raise StoreError(f"{path} is not a DiLoCo checkpoint. {ELSEWHERE}")
            check_version(path, head["version"], VERSION)
            return msgspec.convert(json.loads(text, object_hook=loaded), Checkpoint, str_keys=True)
    except (*_DAMAGE, OSError) as error:
        raise StoreError(f"{path} is damaged, or is not a DiLoCo checkpoint ({error}). {ELSEWHERE}") from None
