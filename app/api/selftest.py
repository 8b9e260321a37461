"""What `neargpu selftest` finds. It prints this, the window shows it, and it is saved to attach to a bug."""

from typing import ClassVar

import msgspec

from ..text import counted
from .formatting import UNKNOWN

SAME, AS_EXPECTED = "same", "as expected"  # the second, where direct use cannot be made to do it
COLUMNS = ("Check", "Beside direct use", "Beside the CPU", "Time")


class Row(msgspec.Struct):
    """One check of the borrowed device. A comparison is a word, or None where there is nothing to compare with."""

    title: str
    direct: str | None = None
    cpu: str | None = None
    detail: str | None = None  # of what went wrong
    direct_s: float | None = None  # for one step
    borrowed_s: float | None = None

    @property
    def passed(self) -> bool:
        return bool(verdicts := {self.direct, self.cpu} - {None}) and verdicts <= {SAME, AS_EXPECTED}

    @property
    def cells(self) -> tuple[str, str, str, str]:
        time = f"{self.borrowed_s / self.direct_s:.2f}× direct" if self.borrowed_s and self.direct_s else ""
        return self.title, self.direct or UNKNOWN, self.cpu or UNKNOWN, time


class SelfTest(msgspec.Struct, kw_only=True):
    FILE: ClassVar[str] = "selftest.json"

    version: int = 1
    software: dict[str, str] = {}  # versions, by name
    device: str | None = None  # its model
    kind: str | None = None
    memory_total: int | None = None
    sandbox: str | None = None
    problem: str | None = None  # why an engine is missing
    rows: list[Row] = []
    failure: str | None = None  # why it stopped early
    seconds: float | None = None  # once it is over

    @property
    def passed(self) -> bool:
        return bool(self.rows) and self.failure is None and all(row.passed for row in self.rows)

    def as_file(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    @property
    def verdict(self) -> str:
        if self.failure is not None:
            return f"The self-test could not finish. {self.failure}"
        if self.passed:
            return f"{self.device} passed all {counted(len(self.rows), 'check')}."
        return f"{self.device} failed {sum(not row.passed for row in self.rows)} of {counted(len(self.rows), 'check')}."


class Progress(msgspec.Struct):
    """A line of `neargpu selftest --progress`."""

    step: str
    share: float  # that is done
    found: SelfTest
