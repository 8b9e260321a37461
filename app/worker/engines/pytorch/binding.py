"""Compiles a template's arguments once, so that each call only fills in its tensors and numbers."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ....errors import ProtocolError, Unsupported
from ....protocol.limits import MAX_HOST_VALUES, MAX_NESTING
from ....protocol.ops.tensors import COMPLEX, CONSTANT, HELD, HOST, LEAF, LIST, NUMBER, TENSOR
from .stored import NAMED, Layout, dtype_named, shared_layout

Fill = Callable[[list[Any], list[Any]], Any]
"""Makes an argument from a call's inputs and numbers."""

_PLAIN = (type(None), bool, int, float, str)


class Binding:
    def __init__(self, args: list[Any], kwargs: dict[str, Any], place: Any) -> None:
        self.leaves: list[bool] = []  # for each tensor, in order
        self._place = place
        self._inputs = self._numbers = 0
        self.args = self._list(args, 0)
        self._names, self._values = list(kwargs), self._list(list(kwargs.values()), 0)

    def kwargs(self, inputs: list[Any], numbers: list[Any]) -> dict[str, Any]:
        return dict(zip(self._names, self._values(inputs, numbers), strict=True))

    def _list(self, items: list[Any], depth: int) -> Fill:
        if depth > MAX_NESTING:
            raise ProtocolError("An argument is nested too deeply.")
        constants, tensors, fills = [], [], []
        for position, item in enumerate(items):
            constant, fill = self._item(item, depth)
            constants.append(constant)
            if isinstance(fill, Layout):
                tensors.append((position, self._take_input(), self._take_numbers(1), fill))
            elif fill is not None:
                fills.append((position, fill))

        def fill_list(inputs: list[Any], numbers: list[Any]) -> list[Any]:
            values = constants.copy()
            for position, at, number, layout in tensors:  # in line, since there may be hundreds
                stored, offset = inputs[at], numbers[number]
                same = stored.layout is layout and stored.offset == offset
                values[position] = stored.view if same else stored.viewed(layout, offset)
            for position, fill in fills:
                values[position] = fill(inputs, numbers)
            return values

        return fill_list

    def _item(self, item: Any, depth: int) -> tuple[Any, Fill | Layout | None]:
        match item:
            case _ if isinstance(item, _PLAIN):
                return item, None
            case [int(tag), *parts] if tag == LIST:
                plain = all(isinstance(part, _PLAIN) for part in parts)
                return (parts, None) if plain else (None, self._list(parts, depth + 1))
            case [int(tag), str(dtype), list(shape), list(strides), int(flags)] if tag == TENSOR:
                self.leaves.append(bool(flags & LEAF))
                layout, place = shared_layout(dtype_named(dtype), (*shape,), (*strides,), flags & ~LEAF), self._place
                if 0 in shape:
                    return None, lambda *_: torch.empty_strided(shape, strides, dtype=layout.dtype, device=place)
                return None, layout
            case [int(tag), str(dtype), list(shape)] if tag == HOST:
                self.leaves.append(False)
                return None, self._host(dtype_named(dtype), shape)
            case [int(tag)] if tag == NUMBER:
                number = self._take_numbers(1)
                return None, lambda _, numbers: numbers[number]
            case [int(tag)] if tag == HELD:
                held = self._take_input()
                return None, lambda inputs, _: inputs[held]
            case [int(tag), float(real), float(imaginary)] if tag == COMPLEX:
                return complex(real, imaginary), None
            case [int(tag), str(name)] if tag == CONSTANT:
                if name not in NAMED:
                    raise Unsupported(f"A borrowed device does not know torch.{name[:40]}. Do this step on the CPU.")
                return NAMED[name], None
        raise ProtocolError("An argument is not plain data.")

    def _host(self, dtype: torch.dtype, shape: list[int]) -> Fill:
        count = math.prod(shape) * (2 if dtype.is_complex else 1)
        if not 0 <= count <= MAX_HOST_VALUES:
            raise ProtocolError("A CPU tensor among the arguments is too large.")
        first = self._take_numbers(count)

        def fill(inputs: list[Any], numbers: list[Any]) -> Any:
            return torch.tensor(numbers[first : first + count], dtype=dtype.to_real()).view(dtype).view(shape)

        return fill

    def _take_input(self) -> int:
        self._inputs += 1
        return self._inputs - 1

    def _take_numbers(self, count: int) -> int:
        self._numbers += count
        return self._numbers - count
