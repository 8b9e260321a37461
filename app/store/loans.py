"""The record of who borrowed what and when: a line of JSON as each lease begins, and another as it ends.

Those who were turned away have files of their own, so that no number of refusals pushes a loan out.
"""

import contextlib
from pathlib import Path

import msgspec

from ..api.records import Loan
from ..protocol.limits import MAX_LOG_BYTES
from ..system import open_private, retry_on_windows
from .files import check_version, read_if_present, writing

_VERSION = 1


class _Versioned(msgspec.Struct):
    version: int


def _halves(folder: Path, turned_away: bool) -> tuple[Path, Path]:
    name = "refusals" if turned_away else "loans"
    return folder / f"{name}.old.jsonl", folder / f"{name}.jsonl"


def record_loan(folder: Path, loan: Loan) -> None:
    older, path = _halves(folder, loan.turned_away)
    with writing(path):
        if path.exists() and path.stat().st_size > MAX_LOG_BYTES:
            retry_on_windows(lambda: path.replace(older))
        with open_private(path) as file:
            # The break comes first, so that a line cut short by a full disk spoils no other.
            file.write(b"\n" + msgspec.json.encode({"version": _VERSION, **msgspec.structs.asdict(loan)}))


def read_loans(folder: Path, turned_away: bool = False) -> list[Loan]:
    """Return the loans as they last stood, the newest first."""
    loans: dict[str, Loan] = {}
    for path in _halves(folder, turned_away):
        for line in (read_if_present(path) or b"").splitlines():
            with contextlib.suppress(msgspec.MsgspecError, ValueError):
                check_version(path, msgspec.json.decode(line, type=_Versioned).version, _VERSION)
                loan = msgspec.json.decode(line, type=Loan)
                loans[loan.lease] = loan
    return list(reversed(loans.values()))
