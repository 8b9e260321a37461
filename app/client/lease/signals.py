"""Holds a signal's handler back until the program can bear it.

A handler that comes while a call is being forwarded runs when that call is over, as it would after a call into CUDA,
and can then use the device. Ctrl-C's usual handler is never held back, and neither is a signal that comes again, so a
wait can always be broken. Every Python handler is wrapped, whenever it is set. The program still sees its own from
`signal.getsignal`.
"""

import _thread
import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], object]

pending: dict[int, Handler] = {}  # until the main thread's call is over
in_mid_call: list[Callable[[FrameType | None], bool]] = []  # each is given the interrupted frame
unsafe: list[Callable[[], bool]] = []  # while one holds, even an exception would abort the interpreter


def run_pending() -> None:
    while pending and threading.current_thread() is threading.main_thread():
        number = next(iter(pending))
        pending.pop(number)(number, sys._getframe(1))  # noqa: SLF001


@functools.cache
def _again(number: int) -> type:
    """An instance raises the signal again as it dies, in C. From Python code that would call the handler at once."""
    interrupt: Any = _thread.interrupt_main
    return type("Again", (), {"__del__": staticmethod(functools.partial(interrupt, number))})


def held_back(handler: Handler, number: int, frame: FrameType | None) -> object:
    if any(holds() for holds in unsafe):
        return _again(number)()
    can_wait = handler is not signal.default_int_handler and pending.pop(number, None) is None
    if can_wait and any(holds(frame) for holds in in_mid_call):
        pending[number] = handler
        return None
    return handler(number, frame)


def _wrapped(handler: Any) -> Any:
    return functools.partial(held_back, handler) if callable(handler) else handler


def _unwrapped(handler: Any) -> Any:
    return handler.args[0] if getattr(handler, "func", None) is held_back else handler


@functools.cache
def wrap_handlers() -> None:
    low_level: Any = import_module("_signal")  # also reached by modules that imported `signal.signal` earlier
    set_handler, get_handler = low_level.signal, low_level.getsignal
    low_level.signal = lambda number, handler: _unwrapped(set_handler(number, _wrapped(handler)))
    low_level.getsignal = lambda number: _unwrapped(get_handler(number))
    with contextlib.suppress(ValueError):  # not the main thread, which is the only one to run handlers
        for number in signal.valid_signals():
            if callable(handler := get_handler(number)):
                low_level.signal(number, handler)
