"""What the kernel classes share: finding the lease, checking their texts, and writing scalars for the wire."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, cast

import numpy as np

from ...errors import Error, OperationFailed, Unsupported, blended, familiar_type
from ..arrays.array import Array, mistake
from ..arrays.dispatch import Dispatcher


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise mistake(TypeError, f"A kernel's {what} must be a string, not {type(value).__name__}.")
    return str(value)


def texts(what: str, values: Iterable[object]) -> tuple[str, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise mistake(TypeError, f"A kernel's {what} must be a tuple of strings, not {type(values).__name__}.")
    return tuple(text(what, value) for value in values)


def whole(what: str, value: Any) -> int:
    if not isinstance(value, int | np.integer):
        raise mistake(TypeError, f"A kernel's {what} takes integers, not {type(value).__name__}.")
    if not -(2**63) <= value < 2**63:
        raise mistake(OverflowError, f"{value} is too large for a kernel's {what}.")
    return int(value)


def numbers_of(value: Any, dtype: np.dtype[Any]) -> tuple[Any, ...]:
    """Convert a scalar as CuPy does, which is by NumPy's rules for assignment."""
    cell = np.empty((), dtype)
    try:
        cell[()] = value
    except (TypeError, ValueError, OverflowError) as error:
        message = f"{value!r} cannot be a kernel's {dtype}: {error}"
        raise blended(OperationFailed, familiar_type(error), message) from None
    number = cell.item()
    return (number.real, number.imag) if dtype.kind == "c" else (number,)


def not_an_argument(value: object) -> Error:
    advice = "Move it to the device with asarray()." if isinstance(value, np.ndarray) else "Use arrays and numbers."
    return blended(Unsupported, "TypeError", f"A kernel was given a {type(value).__name__} of this machine. {advice}")


class Compiled:
    """Source that compiles on each lease where it is used. Making one touches no device."""

    _current: ClassVar[Callable[[], Dispatcher]]

    def _dispatcher(self, arrays: list[Array]) -> Dispatcher:
        if not arrays:
            return type(self)._current()
        dispatcher = cast(Dispatcher, arrays[0]._dispatcher)
        for array in arrays:
            if array._dispatcher.lease.over:
                raise array._dispatcher.lease.gone()
            if array._dispatcher.lease is not dispatcher.lease:
                raise mistake(ValueError, "A kernel was given arrays of two leases. Copy one with asarray(a.get()).")
        return dispatcher

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            message = f"{type(self).__name__}.{name} is not available on a borrowed device."
            raise blended(Unsupported, "AttributeError", message)
