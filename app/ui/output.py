"""A program's latest output, as a terminal would leave it. One thread may add to it while another reads."""

import codecs
import itertools
import re
import sys
import threading
from collections import deque
from typing import NamedTuple

KEPT_LINES = 5000

_LONGEST_LINE = 2000  # characters; a longer one is broken
_LINE_COST = 80  # in characters, however short it is
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[@-_])|[\0-\x08\x0b-\x1f\x7f-\x9f]")


def _visible(line: str) -> str:
    """Return a progress bar's last state, with no colours."""
    return _ESCAPES.sub("", line.rstrip("\r").rpartition("\r")[2])


class Portion(NamedTuple):
    lines: list[str]
    unfinished: str | None  # the line after them; None while more are left
    position: int  # to go on from


class Output:
    def __init__(self, whole_lines: bool = False) -> None:
        self._longest = sys.maxsize if whole_lines else _LONGEST_LINE
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._count, self._unfinished = 0, ""
        self._lock = threading.Lock()

    def add(self, chunk: bytes) -> None:
        with self._lock:
            *lines, rest = (self._unfinished + self._decode(chunk)).split("\n")
            rest = rest[rest.rstrip("\r").rfind("\r") + 1 :]
            if len(rest) > self._longest:
                lines, rest = [*lines, rest], ""
            if max(map(len, lines), default=0) > self._longest:
                step, whole = self._longest, map(_visible, lines[-KEPT_LINES:])
                lines = [line[at : at + step] for line in whole for at in range(0, len(line) or 1, step)]
            self._lines.extend(lines)
            self._count, self._unfinished = self._count + len(lines), rest

    def read(self, position: int, characters: int = sys.maxsize) -> Portion:
        """Return about that much of what follows a position, which is 0 at first."""
        taken: list[str] = []
        with self._lock:
            first = self._count - len(self._lines)
            position = max(position, first)
            for line in itertools.islice(self._lines, position - first, None):
                if characters <= 0:
                    return Portion(taken, None, position + len(taken))
                taken.append(_visible(line))
                characters -= len(taken[-1]) + _LINE_COST
            return Portion(taken, _visible(self._unfinished), self._count)
