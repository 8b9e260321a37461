"""The failures that the program has not heard of yet, since nothing waited for their calls."""

from typing import NamedTuple

from ..errors import Failure
from ..protocol.limits import MAX_UNREPORTED_FAILURES


class _Refusal(NamedTuple):
    failure: Failure
    told: set[int]  # the other threads that have heard of it


class Unreported:
    """Keeps each thread's first failure for its next wait. Poison stands for its later ones.

    A call that was refused before it wrote leaves no poison, and its target lacks a change that the program counts on.
    So each such refusal is raised, in its own thread and once in any other that waits before that one does.
    """

    def __init__(self) -> None:
        self._first: dict[int, Failure] = {}
        self._refusals: dict[tuple[int, str], _Refusal] = {}

    def keep(self, thread: int, failure: Failure) -> None:
        if len(self._first) < MAX_UNREPORTED_FAILURES:
            self._first.setdefault(thread, failure)

    def keep_refusal(self, thread: int, failure: Failure) -> bool:
        """Return whether it will be raised, so that its target needs no poison."""
        if len(self._refusals) < MAX_UNREPORTED_FAILURES:
            self._refusals.setdefault((thread, failure.message), _Refusal(failure, set()))
        return (thread, failure.message) in self._refusals

    def put_back(self, thread: int, failure: Failure) -> None:
        self._first[thread] = failure

    def take(self, thread: int, every_thread: bool = False) -> Failure | None:
        if every_thread:
            thread = next(iter([*self._first, *(owner for owner, _ in self._refusals)]), thread)
        if failure := self._first.pop(thread, None):
            self._refusals.pop((thread, failure.message), None)
            return failure
        for key, (failure, told) in self._refusals.items():
            if thread not in told:
                told.add(thread)
                if key[0] == thread:
                    del self._refusals[key]
                return failure
        return None
