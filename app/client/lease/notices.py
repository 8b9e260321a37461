"""Calls a program back when a lender gives notice."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from ...errors import BadInput
from ...link.channel import Notice

F = TypeVar("F", bound=Callable[[Notice], object])

_callbacks: list[Callable[[Notice], object]] = []


def on_notice(callback: F) -> F:
    """Have `callback(notice)` called, on a thread of its own, whenever a lender says that it will end a lease."""
    if not callable(callback):
        raise BadInput(f"{callback!r} is not a function. Give one that takes the notice.")
    _callbacks.append(callback)
    return callback


class Callbacks:
    """One lease's."""

    def __init__(self, calls: Callable[[], int]) -> None:
        self._calls, self._saved_at = calls, -1

    def call(self, notice: Notice) -> None:
        # Saving is work, and withdraws a notice for idling. Saving the same again would keep the place for ever.
        if _callbacks and not (notice.idle and self._calls() == self._saved_at):
            with contextlib.suppress(RuntimeError):  # the program is ending
                threading.Thread(target=self._run, args=[notice], name="neargpu-notice", daemon=False).start()

    def _run(self, notice: Notice) -> None:
        try:
            with contextlib.ExitStack() as each_in_turn:  # even after one has failed
                for callback in reversed(_callbacks):
                    each_in_turn.callback(callback, notice)
        finally:
            self._saved_at = self._calls()
