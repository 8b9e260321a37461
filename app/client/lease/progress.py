"""Shows how far a long upload has come."""

import contextlib
import sys
from collections.abc import Iterator
from time import perf_counter

from ...sizes import format_size

_LONG_S = 1.0
_REDRAW_S = 0.1
_PAUSE_S = 0.5  # between two uploads, after which they count as separate
_CELLS = 24


def bar(done: int, total: int) -> str:
    return f"[{'#' * (_CELLS * done // max(total, 1)):{_CELLS}}]"


class Line:
    """One line that is written over, on a terminal or in a notebook. With `anywhere`, in a file or a pipe too."""

    def __init__(self, anywhere: bool = False) -> None:
        self.width = 0
        self._anywhere = anywhere

    def draw(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if self._anywhere or sys.stderr.isatty() or "ipykernel" in sys.modules:
                sys.stderr.write(f"\r{line:{self.width}}" + ("" if line else "\r"))
                sys.stderr.flush()
                self.width = len(line)


class Progress:
    """Many uploads in a row, such as a model's, count as one."""

    def __init__(self, lender: str) -> None:
        self._lender = lender
        self._began = self._moved = self._drawn = -_PAUSE_S
        self._done = self._total = 0
        self._line = Line()
        self._expecting = False

    @contextlib.contextmanager
    def expecting(self, total: int) -> Iterator[None]:
        """Say how much is about to go, in however many uploads."""
        if outermost := not self._expecting:
            self.end()
            self._began = self._moved = perf_counter()
            self._done, self._total, self._expecting = 0, total, True
        try:
            yield
        finally:
            if outermost:
                self._expecting = False
                self.end()

    def begin(self, size: int) -> None:
        if not self._expecting:
            if perf_counter() - self._moved > _PAUSE_S:
                self.end()
                self._began, self._done = perf_counter(), 0
            self._total = 0 if self._done else size

    def advance(self, count: int) -> None:
        self._done += count
        now = self._moved = perf_counter()
        if now - self._began > _LONG_S and now - self._drawn > _REDRAW_S:
            self._drawn, sent = now, format_size(self._done)
            if self._total >= self._done:
                sent = f"{bar(self._done, self._total)} {sent} of {format_size(self._total)}"
            self._line.draw(
                f"neargpu: Uploading to {self._lender} {sent}, {self._done / (now - self._began) / 1e6:.0f} MB/s"
            )

    def end(self) -> None:
        """Call when the program turns to other work."""
        if not self._expecting:
            self._moved = -_PAUSE_S
            if self._line.width:
                self._line.draw("")

    def poll(self) -> None:
        """Rub out a line that has stood still."""
        if self._line.width and perf_counter() - self._moved > _PAUSE_S:
            self.end()
