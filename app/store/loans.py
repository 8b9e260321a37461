"""The record of who borrowed what and when: a line of JSON as each lease begins, and another as it ends."""

import contextlib
from pathlib import Path

import msgspec

from ..api.records import Loan
from ..protocol.limits import MAX_LOG_BYTES
from ..system import open_private, retry_on_windows
from .files import check_version, read_if_present, writing

FILE, OLDER = "loans.jsonl", "loans.old.jsonl"
_VERSION = 1


class _Versioned(msgspec.Struct):
    version: int


def record_loan(folder: Path, loan: Loan) -> None:
    path = folder / FILE
    with writing(path):
        if path.exists() and path.stat().st_size > MAX_LOG_BYTES:
            retry_on_windows(lambda: path.replace(folder / OLDER))
        with open_private(path) as file:
            # The break comes first, so that a line cut short by a full disk spoils no other.
            file.write(b"\n" + msgspec.json.encode({"version": _VERSION, **msgspec.structs.asdict(loan)}))


def read_loans(folder: Path) -> list[Loan]:
    """Return the loans as they last stood, the newest first."""
    loans: dict[str, Loan] = {}
    for path in (folder / OLDER, folder / FILE):
        for line in (read_if_present(path) or b"").splitlines():
            with contextlib.suppress(msgspec.MsgspecError, ValueError):
                check_version(path, msgspec.json.decode(line, type=_Versioned).version, _VERSION)
                loan = msgspec.json.decode(line, type=Loan)
                loans[loan.lease] = loan
    return list(reversed(loans.values()))
