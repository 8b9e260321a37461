"""What an array's `.flags` and `.flat` give."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ...errors import unknown_operation


@dataclass(frozen=True)
class Flags:
    c_contiguous: bool
    f_contiguous: bool

    @property
    def forc(self) -> bool:
        return self.c_contiguous or self.f_contiguous

    @property
    def fnc(self) -> bool:
        return self.f_contiguous and not self.c_contiguous

    def __getitem__(self, name: str) -> Any:
        return getattr(self, {"C": "c_contiguous", "F": "f_contiguous"}.get(name, name.lower()))

    def __getattr__(self, name: str) -> NoReturn:
        raise unknown_operation(f"ndarray.flags.{name}", "NearGPU", "Use c_contiguous, f_contiguous, forc or fnc.")


def flags_of(array: Any) -> Flags:
    axes = [*zip(array.shape, array.strides, strict=True)]
    return Flags(*(not array.size or _dense(order, array.itemsize) for order in (axes[::-1], axes)))


def _dense(axes: list[tuple[int, int]], step: int) -> bool:
    for length, stride in axes:
        if length != 1 and stride != step:
            return False
        step *= length
    return True


class Flat:
    """An array's elements in C order."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Any]:
        yield from self.copy()

    def copy(self) -> Any:
        return self.base._call("flatten")

    def __getitem__(self, index: Any) -> Any:
        return self.base.ravel()[index].copy()

    def __setitem__(self, index: Any, value: Any) -> None:
        positions = self.base._dispatcher.call("arange", 0, len(self), 1)[index]
        self.base._call("put", positions.ravel(), [value] if np.isscalar(value) else value)
