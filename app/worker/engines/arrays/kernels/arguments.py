"""Makes a launch's arguments from their forms, and from one call's arrays and numbers."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .....errors import Unsupported
from .....protocol.ops.arrays import wire_dtype
from .....protocol.ops.kernels import ON_DEVICE, Form

_Taker = Callable[[Iterator[Any], Iterator[Any]], Any]


def _struct(size: int, numbers: Iterator[Any]) -> np.ndarray[Any, Any]:
    """Pack a struct as a host array of one element, which CuPy passes by value."""
    data = b"".join([next(numbers).to_bytes(8, "little") for _ in range(0, size, 8)])
    return np.frombuffer(data, f"V{size}", count=1)


def _taker(form: Form) -> _Taker:
    if form is None:
        return lambda arrays, numbers: None
    if form == ON_DEVICE:
        return lambda arrays, numbers: next(arrays)
    if isinstance(form, int):
        return lambda arrays, numbers: _struct(form, numbers)
    scalar = wire_dtype(form).type
    if form.startswith("complex"):
        return lambda arrays, numbers: scalar(complex(next(numbers), next(numbers)))
    return lambda arrays, numbers: scalar(next(numbers))


def binder(forms: list[Form], ndarray: type) -> Callable[[list[Any], list[Any]], list[Any]]:
    takers = [_taker(form) for form in forms]

    def bind(inputs: list[Any], numbers: list[Any]) -> list[Any]:
        for each in inputs:
            if type(each) is not ndarray:
                raise Unsupported("A kernel takes only arrays and numbers.")
        arrays, rest = iter(inputs), iter(numbers)
        return [take(arrays, rest) for take in takers]

    return bind
