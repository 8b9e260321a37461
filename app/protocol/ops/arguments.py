"""How a template's arguments are written, so that only data can reach an operation.

None, booleans, 64-bit integers, floats and strings stand for themselves. Everything else is a list that starts with
a tag. The placeholders ARRAY and NUMBER are filled, in order, from each call's handles and numbers.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from ...errors import ProtocolError
from ..limits import MAX_NESTING
from .arrays import wire_dtype

ARRAY: Final = 0
NUMBER: Final = 1
TUPLE: Final = 2  # items
LIST: Final = 3  # items
SLICE: Final = 4  # start, stop, step
ELLIPSIS: Final = 5
COMPLEX: Final = 6  # real, imaginary
DTYPE: Final = 7  # name
SCALAR: Final = 8  # dtype name, value: a NumPy scalar, which promotes by its dtype where a Python number does not
LONG: Final = 9  # decimal digits: an integer past 64 bits

_PLAIN = (type(None), bool, int, float, str)


@dataclass(slots=True)
class Operands:
    """What one call puts in a template's placeholders."""

    arrays: list[Any]
    numbers: list[Any]
    arrays_used: int = 0
    numbers_used: int = 0

    def decode(self, item: Any, depth: int = 0) -> Any:
        if isinstance(item, _PLAIN):
            return item
        if depth > MAX_NESTING or not isinstance(item, list | tuple):
            raise ProtocolError("An argument is nested too deeply, or is not plain data.")
        tag = item[0]
        if tag == ARRAY:
            self.arrays_used += 1
            return self.arrays[self.arrays_used - 1]
        if tag == NUMBER:
            self.numbers_used += 1
            return self.numbers[self.numbers_used - 1]
        parts = [self.decode(part, depth + 1) for part in item[1:]]
        return _BUILDERS[tag](*parts)


def filler(items: list[Any]) -> Callable[[list[Any], list[Any]], Sequence[Any]]:
    """Return what decodes these items for each call. Constants are decoded once, where no placeholder is nested."""

    def decode_all(arrays: list[Any], numbers: list[Any]) -> list[Any]:
        return [*map(Operands(arrays, numbers).decode, items)]

    try:
        constants = [Operands([], []).decode(item) for item in items if item not in ([ARRAY], [NUMBER])]
    except IndexError:  # it wanted an operand
        return decode_all
    places, taken = [], [len(constants), len(constants) + items.count([ARRAY]), 0]
    for item in items:
        source = item[0] if item in ([ARRAY], [NUMBER]) else -1
        places.append(taken[source])
        taken[source] += 1
    if len(places) < 2:  # of which itemgetter would make no tuple
        return lambda arrays, numbers: (constants or arrays or numbers)[: len(places)]
    pick = operator.itemgetter(*places)
    return lambda arrays, numbers: pick(constants + arrays + numbers)


_BUILDERS: dict[int, Any] = {
    TUPLE: lambda *items: items,
    LIST: lambda *items: list(items),
    SLICE: slice,
    ELLIPSIS: lambda: ...,
    COMPLEX: complex,
    DTYPE: wire_dtype,
    SCALAR: lambda name, value: np.array(value, wire_dtype(name)).reshape(())[()],
    LONG: int,
}
