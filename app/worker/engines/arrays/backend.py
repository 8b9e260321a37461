"""The few things that differ between array libraries, as NumPy does them. cuda.py has CuPy's."""

import contextlib
from collections.abc import Hashable
from importlib import import_module
from typing import Any

import numpy as np


class Backend:
    xp: Any = np

    def to_host(self, array: Any) -> np.ndarray[Any, Any]:
        return np.ascontiguousarray(array)

    def from_host(self, target: Any, source: np.ndarray[Any, Any]) -> None:
        target[...] = source

    def storage(self, array: Any) -> tuple[Hashable, int]:
        if array.base is None:
            return id(array), array.nbytes
        owner, size = array, array.nbytes
        while (base := getattr(owner, "base", None)) is not None:
            owner, size = base, getattr(base, "nbytes", size)
        return id(owner), size

    def address(self, array: Any) -> int:
        return int(array.__array_interface__["data"][0])

    def spread_seed(self, seed: int) -> int:
        return seed

    def scipy(self, module: str) -> Any:
        return import_module(f"scipy.{module}")

    def zeroing(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()
