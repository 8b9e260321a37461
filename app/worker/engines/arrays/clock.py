"""Times a GPU's work by its own events, since it computes behind the worker's back."""

from collections import deque
from collections.abc import Callable
from typing import Any


class EventClock:
    def __init__(
        self, record: Callable[[], Any], done: Callable[[Any], bool], milliseconds: Callable[[Any, Any], float]
    ) -> None:
        self._record, self._done, self._milliseconds = record, done, milliseconds
        self._stretches: deque[tuple[Any, Any]] = deque()
        self._start: Any = None
        self._busy_s = 0.0

    def mark(self, busy: bool) -> None:
        if busy:
            self._start = self._record()
        elif self._start is not None:  # an engine may start in the middle of a stretch
            self._stretches.append((self._start, self._record()))
            self._start = None
            self.busy_s()

    def busy_s(self) -> float:
        """Return the total of the stretches that have finished."""
        while self._stretches and self._done(self._stretches[0][1]):
            self._busy_s += self._milliseconds(*self._stretches.popleft()) / 1000
        return self._busy_s
