"""Writes files for a spreadsheet, in which text from peers stays text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..errors import StoreError
from ..store.files import write_atomically

# A spreadsheet runs a cell that starts with one of these. Some split cells at semicolons, even within quotes.
_FORMULA = re.compile(r"(^|[;,])(?=[\s\"]*[-+=@\uff0d\uff0b\uff1d\uff20])")


def _inert(cell: object) -> object:
    return _FORMULA.sub(r"\1'", cell) if isinstance(cell, str) else cell


def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows({key: _inert(cell) for key, cell in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel misreads other scripts


def write_export(path: Path, content: bytes) -> None:
    try:
        if not path.parent.is_dir():
            raise StoreError
        write_atomically(path, content)
    except StoreError:
        raise StoreError(f"Cannot write {path}. Choose a folder that exists, has room, and is yours.") from None
