"""The device guard that PyTorch's C++ calls, and a backward pass that can be interrupted.

C++ asks the guard for its device type from functions that must not throw, even while it unwinds for a Python error.
Any exception that escapes from the guard aborts the interpreter, and two things would raise one. The first is the
error that is already on its way, which Python finds at the first call. So the guard answers from a generator that
catches it, and the backward pass raises it afterwards. The generator sits in `yield from`, where Python does not switch
threads, so one serves them all. The second is a signal's handler, such as Ctrl-C's: lease/signals.py holds those back.
"""

import functools
import gc
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...lease import signals
from .. import internals, patches
from . import pinning

_SPARES = 32  # each catches one error. They are started in advance, since starting one can switch threads
_YOUNG_COLLECTIONS = 1000  # between two full ones

_thread = threading.local()
_spares: deque[Iterator[Any]] = deque()


@internals.hide_from_compiler
def _answers() -> Iterator[Any]:
    try:
        yield from map(next, itertools.repeat(itertools.repeat(internals.DEVICE_TYPE)))
    except SystemError as complaint:
        _thread.caught = complaint.__cause__


def _start_spares() -> None:
    while len(_spares) < _SPARES:
        spare = _answers()
        next(spare)
        _spares.append(spare)


class _Guard(internals.DeviceGuard):
    type_ = itertools.chain.from_iterable(iter(_spares.popleft, None)).__next__


class _Hooks(internals.Hooks):
    is_available = is_built = itertools.repeat(True).__next__
    has_primary_context = (-1).__le__  # of any index


def _references() -> int:
    """C++ holds one more from when it looks the guard's method up until that returns."""
    return sys.getrefcount(_Guard.type_)


class _NoCollection:
    """From Python 3.12 a collection can start on the way into the guard, and would eat the error."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._inside: set[object] = set()
        self._collecting = False

    def enter(self, run: object) -> None:
        with self._lock:
            if not self._inside:
                self._collecting = gc.isenabled()
            self._inside.add(run)
            gc.disable()

    def leave(self, run: object) -> None:
        with self._lock:
            self._inside.discard(run)
            others = bool(self._inside)
            if self._collecting and not others:
                gc.enable()
        # A pool's backward passes may overlap without a break. Collecting here harms no other thread.
        if self._collecting and others and gc.get_count()[0] > gc.get_threshold()[0] > 0:
            gc.collect(2 if gc.get_count()[2] > _YOUNG_COLLECTIONS else 1)


def _interruptible(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    no_collection = _NoCollection()

    def run(*args: Any, **kwargs: Any) -> Any:
        _start_spares()
        this = object()
        try:
            no_collection.enter(this)
            # On the calling thread, late errors and Ctrl-C reach their owner. The engine has a thread for one
            # device only, in any case.
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        except BaseException:
            caught = vars(_thread).pop("caught", None)
            if caught is None:
                raise
        finally:
            no_collection.leave(this)
        try:
            raise caught
        finally:
            del caught  # or this frame would keep the graph alive, through the traceback

    return run


def _with_interruptible_backward(engine: Any) -> Any:
    class Engine:
        run_backward = staticmethod(_interruptible(engine.run_backward))
        __getattr__ = staticmethod(functools.partial(getattr, engine))

    return Engine()


def install() -> bool:
    _start_spares()
    if not internals.take_the_name(_Guard(), hooks := _Hooks()):
        return False
    pinning.install(hooks)
    at_rest = _references()
    signals.unsafe.append(lambda: _references() > at_rest)
    internals.hide_from_compiler(signals.held_back)
    signals.wrap_handlers()
    patches.wrap("autograd.Variable._execution_engine", _with_interruptible_backward)
    return True
