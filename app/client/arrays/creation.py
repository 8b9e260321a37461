"""The functions that bring data to a device, take it back, or make it there."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import BadInput
from .array import Array
from .interop import adopted
from .place import Place


class Functions:
    """A group of the namespace's functions: each public method of a subclass is one."""

    def __init__(self, place: Place, xp: Any) -> None:
        self._place, self._call, self._xp = place, place.call, xp


class Creation(Functions):
    def asarray(
        self,
        a: Any,
        dtype: Any = None,
        order: str | None = None,
        *,
        copy: bool | None = None,
        device: Any = None,
        blocking: bool = False,
    ) -> Any:
        """Put data on a device. An upload never needs the host's array afterwards, so `blocking` changes nothing."""
        dispatcher = self._place.on(device)
        source = a = adopted(a) if dispatcher.stands_in else a
        if (
            isinstance(a, Array)
            and a._dispatcher.lease is not dispatcher.lease
            and (device is not None or dispatcher.stands_in)
        ):
            source = a.get()
        array: Array = dispatcher.convert(source, dtype)
        order = order and order.upper()
        if copy is False and (array is not a or (order in ("C", "F") and not array.flags[order])):
            raise BadInput("This needs a copy. Leave out copy=False.")
        if copy and array is a:
            return array.copy(order or "K")
        in_columns = isinstance(a, np.ndarray) and a.flags.fnc  # such an array is uploaded as it lies
        if array.ndim and (order == "F" or (order == "C" and (isinstance(a, Array) or in_columns))):
            array = array._call("asfortranarray" if order == "F" else "ascontiguousarray")
        return array

    asanyarray = asarray

    def array(
        self,
        obj: Any,
        dtype: Any = None,
        copy: bool | None = True,
        order: str | None = None,
        subok: bool = False,
        ndmin: int = 0,
        **options: Any,
    ) -> Any:
        # To CuPy, as to NumPy 1, copy=False means only if needed.
        needed = copy is False and self._place.current().stands_in
        array = self.asarray(obj, dtype, order, copy=None if needed else copy, **options)
        return array.reshape((1,) * (ndmin - array.ndim) + array.shape) if ndmin > array.ndim else array

    def asnumpy(self, a: Any, stream: Any = None, order: Any = "C", out: Any = None, *, blocking: bool = True) -> Any:
        if isinstance(a, Array):
            return a.get(order=order, out=out)
        if out is None:
            return np.asarray(a, order=order)
        out[...] = a
        return out

    def from_dlpack(self, x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
        if self._place.current().stands_in and isinstance(x := adopted(x), Array):
            device = x.device if device is None else device
        return self.asarray(x if isinstance(x, Array) else np.from_dlpack(x), device=device, copy=copy)

    def astype(self, x: Array, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
        return (x if device is None else x.to_device(device)).astype(dtype, copy=copy)

    def require(self, a: Any, dtype: Any = None, requirements: Any = None) -> Any:
        letters = {name[0].upper() for name in requirements or ()}
        return self.asarray(a, dtype, next(iter(letters & {"C", "F"}), None), copy="O" in letters or None)

    def asarray_chkfinite(self, a: Any, dtype: Any = None, order: str | None = None) -> Any:
        array = self.asarray(a, dtype, order)
        if not self._xp.isfinite(array).all():
            raise BadInput("The array must not contain infinities or NaNs.")
        return array

    def arange(self, start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None, device: Any = None) -> Any:
        start, stop = (0, start) if stop is None else (start, stop)
        return self._call("arange", start, stop, 1 if step is None else step, dtype, device=device)

    def linspace(
        self,
        start: Any,
        stop: Any,
        num: int = 50,
        endpoint: bool = True,
        retstep: bool = False,
        dtype: Any = None,
        axis: int = 0,
        *,
        device: Any = None,
    ) -> Any:
        xp, intervals = self._xp, num - bool(endpoint)
        if any(isinstance(end, Array | list | tuple) for end in (start, stop)):
            ends = [end if isinstance(end, int | float | complex) else self._place.array(end) for end in (start, stop)]
            start, stop = (self._place.array(end, xp.result_type(*ends, 1.0)) for end in ends)
            counts = xp.arange(num, dtype=start.dtype).reshape((num,) + (1,) * max(start.ndim, stop.ndim))
            points = counts * ((stop - start) / max(intervals, 1)) + start
            if endpoint and num > 1:
                points[-1] = stop
            if dtype is not None:
                points = (xp.floor(points) if np.dtype(dtype).kind in "iu" else points).astype(dtype)
        else:
            points = self._call(
                "linspace", start, stop, num, endpoint, dtype=_between(start, stop, dtype), device=device
            )
        points = xp.moveaxis(points, 0, axis) if axis else points
        return (points, (stop - start) / intervals if intervals > 0 else np.nan) if retstep else points

    def logspace(
        self,
        start: Any,
        stop: Any,
        num: int = 50,
        endpoint: bool = True,
        base: Any = 10.0,
        dtype: Any = None,
        *,
        device: Any = None,
    ) -> Any:
        return self._call("logspace", start, stop, num, endpoint, base, _between(start, stop, dtype), device=device)

    def meshgrid(self, *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
        return self._call("meshgrid", *xi, sparse=sparse, indexing=indexing) if xi else ()

    def fromfunction(self, function: Callable[..., Any], shape: Any, *, dtype: Any = float, **options: Any) -> Any:
        return function(*self._xp.indices(shape, dtype), **options)


def _between(start: Any, stop: Any, dtype: Any) -> Any:
    """Return the dtype of the points between two ends. The ends are sent as Python's numbers, which lose theirs."""
    typed = dtype is None and any(isinstance(end, np.generic) for end in (start, stop))
    return np.result_type(*(getattr(end, "dtype", end) for end in (start, stop)), 1.0) if typed else dtype


class Grid:
    """`mgrid` and `ogrid`. Only the axes cross the link."""

    def __init__(self, xp: Any, dense: bool) -> None:
        self._xp, self._dense = xp, dense

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self._xp.asarray(np.ogrid[key])
        axes = tuple(map(self._xp.asarray, np.ogrid[key]))
        return self._xp.stack(self._xp.broadcast_arrays(*axes)) if self._dense else axes


class Joiner:
    """`r_` and `c_`, without their string directives."""

    def __init__(self, xp: Any, in_columns: bool) -> None:
        self._xp, self._in_columns = xp, in_columns

    def __getitem__(self, key: Any) -> Any:
        xp = self._xp
        parts = [np.r_[part] if isinstance(part, slice) else part for part in (key if type(key) is tuple else (key,))]
        if any(isinstance(part, str) for part in parts):
            raise BadInput("r_ and c_ take no string directive on a borrowed device. Use concatenate.")
        parts = [part if isinstance(part, int | float | complex) else xp.asarray(part) for part in parts]
        dtype = xp.result_type(*parts)
        arrays = [xp.atleast_1d(xp.asarray(part, dtype)) for part in parts]
        if not self._in_columns:
            return xp.concatenate(arrays)
        return xp.concatenate([each[:, None] if each.ndim == 1 else each for each in arrays], -1)
