"""Takes a call's arguments apart into tokens, which key its template, and the operands that vary between calls."""

import contextlib
import operator
from typing import Any

import numpy as np

from ...errors import Error, Unsupported, blended
from ...protocol.limits import MAX_NESTING
from ...protocol.ops.arguments import COMPLEX, DTYPE, ELLIPSIS, LIST, LONG, NUMBER, SCALAR, SLICE, TUPLE
from ...protocol.ops.arrays import wire_dtype
from ...protocol.ops.operations import Operation
from .array import Array, Owner
from .doubts import Reaches
from .signature import EXACT, Token

Key = tuple[str, tuple[Token, ...], tuple[tuple[str, Token], ...]]

_INT64 = range(-(2**63), 2**63)
_ASSIGNED = ("value", "values", "val", "v")
_PYTHON_NUMBERS = (bool, int, float, complex)
_NUMBERS = {kind: (NUMBER, kind) for kind in (bool, int, float)}


def type_error(message: str) -> Error:
    return blended(Unsupported, "TypeError", message)


def plain_operands(
    dispatcher: Owner, operation: Operation, args: tuple[Any, ...]
) -> tuple[tuple[Any, ...], list[Array], list[Any]] | None:
    """Key a call of nothing but arrays and numbers, at a third of the tokenizer's cost. Return None for any other."""
    if len(args) > len(operation.operands):
        return None
    key: list[Any] = [operation.name]
    arrays, numbers = [], []
    for value in args:
        kind = type(value)
        if kind is Array and value._dispatcher is dispatcher:
            key.append(value._type)
            arrays.append(value)
        elif (kind is float or (kind is int and value in _INT64)) and operation.operands[len(key) - 1] == "#":
            key.append(kind)
            numbers.append(value)
        else:
            return None
    return tuple(key), arrays, numbers


class Tokenizer:
    __slots__ = ("_dispatcher", "_operation", "arrays", "numbers", "reaches")

    def __init__(self, dispatcher: Owner, operation: Operation) -> None:
        self.arrays: list[Array] = []  # holds uploaded temporaries until the call is queued
        self.numbers: list[Any] = []
        self.reaches: Reaches = {}
        self._dispatcher = dispatcher
        self._operation = operation

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Key:
        operation = self._operation
        names = operation.required
        if kwargs or len(args) != len(names):
            args, kwargs = self._bind(args, kwargs or {})
            names += names[-1:] * (len(args) - len(names))
        positional = tuple(map(self._argument, names, args))
        if not kwargs:
            return operation.name, positional, ()
        return operation.name, positional, tuple(zip(kwargs, map(self._argument, kwargs, kwargs.values()), strict=True))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Put required arguments in position and the rest by name, which NumPy and CuPy both understand."""
        operation = self._operation
        ordered = () if operation.spreads else operation.ordered
        named = dict(zip(ordered, args, strict=False))
        unknown = [name for name in kwargs if name not in operation.marks or name in named]
        named |= kwargs
        if unknown:
            raise self._usage(f"does not take {unknown[0]}= here")
        if not operation.spreads:
            if len(args) > len(ordered):
                raise self._usage(f"takes at most {len(ordered)} arguments by position")
            if missing := [name for name in operation.required if name not in named]:
                raise self._usage(f"needs the argument {missing[0]}")
            args = tuple(named.pop(name) for name in operation.required)
        elif len(args) < len(operation.required):
            raise self._usage("needs at least one array")
        marks = operation.marks
        return args, {name: v for name, v in named.items() if v is not None or not marks[name]}

    def _usage(self, problem: str) -> Error:
        operation = self._operation
        return type_error(f"{operation.name} {problem}. On a borrowed device it takes: {', '.join(operation.marks)}.")

    def _argument(self, name: str, value: Any) -> Token:
        mark = self._operation.marks[name]
        if type(value) is Array and mark in ("#", "@", "!", "*", "?"):
            return self._array(value)
        written_out = isinstance(value, list | tuple | range) or (mark == "@" and type(value) in _PYTHON_NUMBERS)
        if written_out and name in ("indices", "ind"):
            return self._written_index(value, np.intp if name == "ind" else None)
        if written_out and self._operation.family == "in_place" and name in _ASSIGNED:
            # Straight to the right dtype. One guessed from the values could lose digits, or be refused.
            return self._array(self._dispatcher.convert(value, self.arrays[0].dtype))
        if isinstance(value, np.ndarray) and value.ndim and self._takes_host_data(name):
            return self._array(self._dispatcher.convert(value, None))
        if mark == "#":
            return self._number(value)
        if mark == "?" and isinstance(value, list | tuple) and any(type(item) is Array for item in value):
            items = (self._array(item) if type(item) is Array else self._constant(item) for item in value)
            return (TUPLE if isinstance(value, tuple) else LIST, *items)
        if mark in ("@", "*"):
            return self._array(self._uploaded(value))
        if mark == "[":
            return (TUPLE, *map(self._index, value if isinstance(value, tuple) else (value,)))
        if mark == "@@":
            rows = self._unstacked(value) if isinstance(value, Array) else value
            return (LIST, *(self._array(self._uploaded(row)) for row in rows))
        if mark == "!":
            if isinstance(value, tuple) and len(value) == 1:
                return self._argument(name, value[0])
            raise type_error(f"{self._operation.name} can write only into an array on the device.")
        if mark == "%":
            try:
                return DTYPE, wire_dtype(np.dtype(value).name).name
            except TypeError as error:
                raise error if isinstance(error, Error) else type_error(f"{self._operation.name}: {error}") from None
        return self._constant(value)

    def _takes_host_data(self, name: str) -> bool:
        """Whether CuPy takes a host array here: as values for an index array, or to describe regions."""
        if self._operation.name == "setitem":
            return name == "value" and len(self.arrays) > 1
        return name in ("structure", "index") and self._operation.name.startswith("scipy.ndimage")

    def _unstacked(self, array: Array) -> list[Array]:
        return [self._dispatcher.call("getitem", array, row) for row in range(len(array))]

    def _array(self, array: Array) -> Token:
        if array._dispatcher.lease is not self._dispatcher.lease:
            raise self._dispatcher.foreign(self._operation.name, array)
        self.arrays.append(array)
        return array._type

    def _uploaded(self, value: Any) -> Array:
        """Upload what was written out in the program. Like CuPy, refuse to move a host array unasked."""
        if isinstance(value, Array):
            return value
        if isinstance(value, np.ndarray) and value.ndim:
            raise type_error(
                f"{self._operation.name} was given a NumPy array, which is on this machine. "
                f"Move it to the device first with {self._dispatcher.called}.asarray()."
            )
        return self._dispatcher.convert(value, None)

    def _number(self, value: Any) -> Token:
        kind = type(value)
        if kind is float or kind is bool or (kind is int and value in _INT64):
            self.numbers.append(value)
            return _NUMBERS[kind]
        if isinstance(value, np.generic | np.ndarray) and not value.ndim:
            return SCALAR, wire_dtype(value.dtype.name).name, self._number(value.item())
        if isinstance(value, complex):
            return COMPLEX, self._number(value.real), self._number(value.imag)
        if value is None or isinstance(value, int | float):
            return self._constant(value)
        return self._array(self._uploaded(value))

    def _index(self, part: Any) -> Token:
        if isinstance(part, Array):
            return self._array(part)
        if isinstance(part, list | tuple | range | np.ndarray):
            return self._written_index(part)
        if isinstance(part, slice):
            return SLICE, self._constant(part.start), self._constant(part.stop), self._constant(part.step)
        return (ELLIPSIS,) if part is ... else self._constant(part)

    def _written_index(self, index: Any, dtype: Any = None) -> Token:
        """Upload an index from this machine, whose range can still be checked without waiting."""
        with contextlib.suppress(Unsupported, ValueError):  # it holds arrays on the device, or `convert` will refuse it
            index = np.asarray(index, np.int64 if isinstance(index, list | tuple | range) and not index else dtype)
            if index.size and index.dtype.kind in "iu":
                self.reaches[len(self.arrays)] = max(int(index.max()) + 1, -int(index.min()))
        return self._array(self._dispatcher.convert(index, None))

    def _constant(self, value: Any, depth: int = 0) -> Token:
        if value is None or type(value) is str:
            return value
        if isinstance(value, np.generic | np.ndarray):
            return self._constant(value.tolist(), depth + 1) if depth < MAX_NESTING else self._refuse(value)
        if isinstance(value, bool | float):
            return EXACT, value if isinstance(value, bool) else float(value), repr(value)
        if isinstance(value, int):
            return operator.index(value) if operator.index(value) in _INT64 else (LONG, str(value))
        if isinstance(value, complex):
            return COMPLEX, self._constant(value.real), self._constant(value.imag)
        if isinstance(value, Array) and value.ndim <= 1:
            return self._constant(self._dispatcher.fetch(value), depth)  # it may set a shape, so this must wait
        if isinstance(value, tuple | list | range) and depth < MAX_NESTING - 2:
            return TUPLE if isinstance(value, tuple) else LIST, *(self._constant(item, depth + 1) for item in value)
        return self._refuse(value)

    def _refuse(self, value: Any) -> Token:
        raise type_error(
            f"{self._operation.name} was given a {type(value).__name__}, which cannot be sent to a lender. "
            "Use numbers, strings, tuples and arrays."
        )
