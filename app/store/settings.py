"""The one file that people edit by hand."""

import json
import re
import socket
from typing import Annotated, Any, ClassVar

import msgspec

from ..errors import BadInput
from ..protocol.limits import DEFAULT_CACHE_BYTES, DEFAULT_PORT
from ..sizes import parse_size
from ..text import folded, plain_text
from .files import StoredFile

# A string is matched first, so that what looks like a comment inside one is left alone.
_STRING = r'("(?:\\.|[^"\\\n])*")'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")
_PASTED_PATH = re.compile(r'"[A-Za-z]:(\\[^"\\\n]+)+\\?"')  # from Windows, with its backslashes not doubled
_WORD_PROCESSED = str.maketrans("\u201c\u201d\u201e\u00a0\u200b\ufeff", '"""   ')


class Settings(StoredFile, forbid_unknown_fields=True):
    FILE: ClassVar[str] = "settings.json"
    VERSION: ClassVar[int] = 2  # version 1 lacks llama_server, and a release that reads only that would refuse it
    IF_DELETED: ClassVar[str] = "to use the defaults; pairings, shares and attachments are kept in other files"

    name: str | None = None  # what neighbours see; the host name if unset
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = DEFAULT_PORT  # 0 takes any free port
    interfaces: list[str] = msgspec.field(default_factory=list)  # by name; all of them if empty
    worker_python: str | None = None  # the interpreter or environment with the engines; NearGPU's own if unset
    llama_server: str | None = None  # llama.cpp's server, for language models
    cache_size: Annotated[int, msgspec.Meta(ge=0)] = DEFAULT_CACHE_BYTES  # of each borrower's upload cache; 0 is none

    @property
    def shown_name(self) -> str:
        return plain_text(self.name or "") or plain_text(socket.gethostname().partition(".")[0]) or "neargpu"

    @staticmethod
    def parse(text: str) -> Any:
        """Read JSON as people write it: with comments, a trailing comma, curly quotes, or keys in any case."""
        try:
            return _loosely(text)
        except json.JSONDecodeError:  # only now, since a name may hold such characters
            return _loosely(text.translate(_WORD_PROCESSED))


def parse_cache_size(text: str) -> int:
    if folded(text) in ("off", "none") or re.fullmatch(r"0+([.,]0*)? ?([kmgt]i?)?b?", folded(text)):
        return 0
    try:
        return parse_size(text, None) if folded(text) not in ("", "default") else DEFAULT_CACHE_BYTES
    except BadInput:  # whose advice is about a device's memory
        raise BadInput(f"{text!r} is not a size for the upload cache. Write it like 16G, or off.") from None


def _loosely(text: str) -> Any:
    text = _PASTED_PATH.sub(lambda match: match[0].replace("\\", "\\\\"), re.sub(r"\r\n?", "\n", text))
    for extra in (_COMMENT, _TRAILING_COMMA):
        text = extra.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    return json.loads(text.strip("\x1a\0").rstrip() or "{}", object_pairs_hook=_tidy)


def _tidy(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for written, value in pairs:
        key = written.strip().lower().replace("-", "_")
        if key in record:
            raise ValueError(f"`{key}` is given twice")
        record[key] = (value.replace("\0", "").strip() or None) if isinstance(value, str) else value
    if isinstance(names := record.get("interfaces"), str):  # one name, or several with commas, may stand for a list
        record["interfaces"] = [name.strip() for name in names.split(",") if name.strip()]
    elif isinstance(names, list):
        record["interfaces"] = [name.strip() if isinstance(name, str) else name for name in names]
    if type(size := record.get("cache_size")) in (str, int, bool):  # a bare 16 is too small to be meant as bytes
        record["cache_size"] = parse_cache_size({True: "", False: "off"}[size] if type(size) is bool else str(size))
    return {key: value for key, value in record.items() if value is not None}
