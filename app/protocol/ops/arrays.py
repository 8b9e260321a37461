"""Which dtypes and shapes cross the wire, and how an array is cut into chunks without being copied whole."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import Unsupported, blended
from ..lease import Spec
from ..limits import CHUNK_BYTES

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in _NAMES.split()}


def wire_dtype(name: str) -> np.dtype[Any]:
    try:
        return DTYPES[name]
    except KeyError:
        raise blended(
            Unsupported,
            "TypeError",
            f"A borrowed device cannot hold dtype {name}. Convert the data to one of: {', '.join(DTYPES)}.",
        ) from None


def as_shape(value: Any) -> tuple[int, ...]:
    shape = tuple(map(operator.index, value if isinstance(value, tuple | list) else (value,)))
    if any(length < 0 for length in shape):
        raise ValueError("negative dimensions are not allowed")
    return shape


def size_of(spec: Spec) -> int:
    return math.prod(spec.shape) * wire_dtype(spec.dtype).itemsize


def blocks(array: Any) -> Iterator[Any]:
    """Yield views of at most one chunk each that cover a host or device array in C order, whatever its strides."""
    if array.nbytes <= CHUNK_BYTES:
        if array.size:
            yield array
        return
    rows = CHUNK_BYTES // (array.nbytes // len(array))
    if rows:
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in array:
            yield from blocks(row)


def bytes_of(array: np.ndarray[Any, Any]) -> memoryview:
    """View a C-contiguous host array as bytes."""
    return array.reshape(-1).view(np.uint8).data
