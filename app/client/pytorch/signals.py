"""Holds back signal handlers while the device guard is being called, where an exception would abort the interpreter.

Every Python handler is wrapped, whenever it is set. The program still sees its own from `signal.getsignal`.
"""

import _thread
import contextlib
import functools
import signal
from collections.abc import Callable
from importlib import import_module
from typing import Any

from . import internals


@functools.cache
def _again(number: int) -> type:
    """An instance raises the signal again as it dies, in C. From Python code that would call the handler at once."""
    interrupt: Any = _thread.interrupt_main
    return type("Again", (), {"__del__": staticmethod(functools.partial(interrupt, number))})


def hold_back_while(unsafe: Callable[[], bool]) -> None:
    low_level: Any = import_module("_signal")  # also reached by modules that imported `signal.signal` earlier
    set_handler, get_handler = low_level.signal, low_level.getsignal

    def wrapped(handler: Any) -> Any:
        def handle(number: int, frame: Any) -> Any:
            return _again(number)() if unsafe() else handler(number, frame)

        vars(handle)["held_back"] = handler
        return internals.hide_from_compiler(handle) if callable(handler) else handler

    def unwrapped(handler: Any) -> Any:
        return getattr(handler, "held_back", handler)

    low_level.signal = lambda number, handler: unwrapped(set_handler(number, wrapped(handler)))
    low_level.getsignal = lambda number: unwrapped(get_handler(number))
    with contextlib.suppress(ValueError):  # not the main thread, which is the only one to run handlers
        for number in signal.valid_signals():
            if callable(handler := get_handler(number)):
                low_level.signal(number, handler)
