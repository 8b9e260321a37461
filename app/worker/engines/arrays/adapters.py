"""Evens out where CuPy refuses, or gets wrong, a form that NumPy takes.

Each adapter wraps one operation and is applied on every backend, so that a CPU lender tests it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .backend import Backend

Function = Callable[..., Any]
Adapter = Callable[..., Any]  # takes the backend and the function, then the call's own arguments

ADAPTERS: dict[str, Adapter] = {}


def _adapts(names: str) -> Callable[[Adapter], Adapter]:
    def register(adapter: Adapter) -> Adapter:
        ADAPTERS.update(dict.fromkeys(names.split(), adapter))
        return adapter

    return register


def apart_from(backend: Backend, target: Any, source: Any) -> Any:
    """Copy a source that shares memory with its target. On a GPU, reading and writing it would race."""
    overlaps = type(source) is type(target) and backend.storage(source)[0] == backend.storage(target)[0]
    return source.copy() if overlaps else source


@_adapts("setitem")
def _setitem(backend: Backend, setitem: Function, array: Any, index: tuple[Any, ...], value: Any) -> None:
    if type(value) is type(array) and not any(type(part) in (type(array), bool) for part in index):
        # `a[1:] += b` ends by assigning the view to itself, which needs no work.
        target = array[index if any(part is ... for part in index) else (*index, ...)]
        if _layout(backend, target) == _layout(backend, value):
            return
    setitem(array, tuple(apart_from(backend, array, part) for part in index), apart_from(backend, array, value))


def _layout(backend: Backend, array: Any) -> tuple[object, ...]:
    return backend.address(array), array.shape, array.strides, array.dtype


@_adapts("diagonal diag broadcast_to")
def _writable(backend: Backend, view: Function, *args: Any, **options: Any) -> Any:
    result = view(*args, **options)
    if isinstance(result, np.ndarray):  # which NumPy makes read-only, and CuPy does not
        result.flags.writeable = True
    return result


@_adapts("random.state")
def _state(backend: Backend, make: Function, seed: int) -> Any:
    return make(backend.spread_seed(seed))


@_adapts("random.choice")
def _choice(backend: Backend, choice: Function, state: Any, count: int, size: Any, replace: bool, p: Any = None) -> Any:
    if replace or p is None:
        return choice(state, count, size=size, replace=replace, p=p)
    if p.shape != (count,) or (p < 0).any() or abs(float(p.sum()) - 1) > 1e-4 or int((p > 0).sum()) < size[0]:
        raise ValueError("p must hold one probability for each item, add up to 1, and allow enough different items")
    # The items whose exponential clocks ring first are a weighted sample without replacement.
    return backend.xp.argsort(state.standard_exponential(size=count) / p)[: size[0]]


@_adapts("pad")
def _pad(backend: Backend, pad: Function, *args: Any, mode: str = "constant", **options: Any) -> Any:
    return pad(*args, mode="constant" if mode == "empty" else mode, **options)  # old memory is never shown


@_adapts("linspace")
def _linspace(backend: Backend, linspace: Function, start: Any, stop: Any, **options: Any) -> Any:
    if not isinstance(start, complex) and not isinstance(stop, complex):
        return linspace(start, stop, **options)
    options.pop("dtype", None)  # the engine casts the result
    return linspace(start.real, stop.real, **options) + 1j * linspace(start.imag, stop.imag, **options)


@_adapts("put")
def _put(backend: Backend, put: Function, a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    if mode == "raise" and isinstance(a, np.ndarray):
        a.take(ind)  # NumPy would write as far as the first index that is out of range
    put(a, ind, v, mode=mode)  # by default CuPy would wrap it


@_adapts("ravel_multi_index")
def _strict(backend: Backend, function: Function, *args: Any, mode: Any = "raise", **options: Any) -> Any:
    return function(*args, mode=mode, **options)  # by default CuPy would wrap an index that is out of range


@_adapts("interp")
def _interp(backend: Backend, interp: Function, x: Any, *args: Any, **options: Any) -> Any:
    return interp(x if x.flags.c_contiguous else x.copy(), *args, **options)


@_adapts("sort argsort")
def _sort(backend: Backend, sort: Function, a: Any, kind: str | None = None, **options: Any) -> Any:
    return sort(a, kind=kind and "stable", **options)


@_adapts("linalg.solve")
def _solve(backend: Backend, solve: Function, a: Any, b: Any) -> Any:
    if b.ndim == 1 or a.shape[:-2] == b.shape[:-2]:
        return solve(a, b)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return solve(*(backend.xp.broadcast_to(each, batch + each.shape[-2:]) for each in (a, b)))


@_adapts("linalg.pinv")
def _pinv(backend: Backend, pinv: Function, a: Any, rcond: float | None = None) -> Any:
    return pinv(a) if rcond is None else pinv(a, rcond=rcond)


@_adapts("expand_dims")
def _expand_dims(backend: Backend, expand_dims: Function, a: Any, axis: Any) -> Any:
    return expand_dims(a, tuple(axis) if isinstance(axis, list) else axis)


@_adapts("empty_like zeros_like ones_like full_like")
def _like(backend: Backend, like: Function, a: Any, *args: Any, shape: Any = None, **options: Any) -> Any:
    if shape is not None:
        lengths = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        a, options = backend.xp.broadcast_to(backend.xp.zeros((), a.dtype), lengths), {"order": "C", **options}
    return like(a, *args, **options)


@_adapts("clip")
def _clip(backend: Backend, clip: Function, a: Any, low: Any, high: Any, **options: Any) -> Any:
    if a.dtype.kind in "iu":  # a bound past the dtype's range bounds nothing
        limits = np.iinfo(a.dtype)
        low = max(low, int(limits.min)) if type(low) is int else low
        high = min(high, int(limits.max)) if type(high) is int else high
    return clip(a, low, high, **options)
