"""Where state lives, and how a versioned file is read and written."""

import codecs
import contextlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from ..errors import StoreError
from ..system import as_others_see, expanded, make_private_folder, retry_on_windows


def home() -> Path:
    if moved := os.environ.get("NEARGPU_HOME"):
        return as_others_see(expanded(moved).absolute())
    # Imported late: under `neargpu run` the program's environment need not have it.
    import platformdirs

    return as_others_see(platformdirs.user_data_path("neargpu", appauthor=False))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder for `path`, and explain a failure to write there."""
    try:
        make_private_folder(path.parent)
        yield
    except OSError as error:
        raise StoreError(
            f"Cannot write {path}: {error.strerror}",
            "Nothing was changed. Free some space, or set NEARGPU_HOME to a folder that you can write to.",
        ) from None


def new_folder(parent: Path) -> Path:
    """Make a folder of a new name. What came out of one of tempfile's would keep rights that can lock its user out."""
    make_private_folder(folder := parent / secrets.token_hex(4))
    return folder


@contextlib.contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    folder = new_folder(parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_atomically(path: Path, content: bytes) -> None:
    with writing(path):
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")  # owner-only
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            retry_on_windows(lambda: Path(temporary).replace(path))
        finally:
            Path(temporary).unlink(missing_ok=True)


def read_if_present(path: Path) -> bytes | None:
    try:
        return retry_on_windows(path.read_bytes)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StoreError(f"Cannot read {path}: {error.strerror}", "Check its permissions.") from None


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise StoreError(
            f"{path} was written by a newer NearGPU (format {found}; this one reads {known})", "Update NearGPU."
        )


def _text_of(content: bytes) -> str:
    """Decode a file as editors save it: UTF-8, 16 or 32 with or without a mark, or Windows' old code page."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        return content.removeprefix(codecs.BOM_UTF8).decode("cp1252")


class StoredFile(msgspec.Struct, kw_only=True):
    """A JSON file in the home folder. One that cannot be read is reported and left as it is, never overwritten."""

    FILE: ClassVar[str]
    VERSION: ClassVar[int] = 1
    IF_DELETED: ClassVar[str]

    version: int = 1

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / cls.FILE
        content = read_if_present(path)
        if content is None:
            return cls()
        try:
            record = cls.parse(_text_of(content))
            if isinstance(record, dict) and "version" in record:
                check_version(path, msgspec.convert(record["version"], int, strict=False), cls.VERSION)
            return msgspec.convert(record, cls, strict=False)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            fault = str(error).rstrip(".")
            raise StoreError(f"{path} is damaged: {fault}", f"Mend it, or delete it {cls.IF_DELETED}.") from None

    @staticmethod
    def parse(text: str) -> Any:
        return json.loads(text)

    def save(self, folder: Path) -> None:
        self.version = self.VERSION  # whichever it was read in, so that an older release leaves it alone
        write_atomically(folder / self.FILE, msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    @classmethod
    @contextlib.contextmanager
    def edit(cls, folder: Path) -> Iterator[Self]:
        """Read, change and write back. Unless a file has a lock, only the node does this."""
        record = cls.load(folder)
        yield record
        record.save(folder)
