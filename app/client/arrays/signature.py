"""A call with its data taken out: enough to predict its results, and the key to its template."""

from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np

from ...protocol.lease import Spec
from ...protocol.ops.arguments import ARRAY, NUMBER, Operands
from ...protocol.ops.operations import Operation, resolve

Shape = tuple[int, ...]

# A token is a hashable form of an argument: its wire form as tuples, where a placeholder also holds the type of what
# fills it. This tag wraps a bool or a float with its repr, since as keys 1, 1.0 and True are equal, and 0.0 and -0.0.
EXACT: Final = -1
Token = Any


class ArrayType(NamedTuple):
    """All that the borrower knows about an array. It is also the array's token."""

    tag: int
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype.name, self.shape)


def array_type(shape: Any, dtype: Any) -> ArrayType:
    return ArrayType(ARRAY, tuple(map(int, shape)), np.dtype(dtype))


def phantom(shape: Shape, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Return a host array of any shape that holds one element. NumPy can make views of it for free."""
    return np.ndarray(shape, dtype, np.ones(1, dtype), 0, (0,) * len(shape))


class Signature:
    def __init__(self, operation: Operation, args: tuple[Token, ...], kwargs: tuple[tuple[str, Token], ...]) -> None:
        self.operation = operation
        self.name = operation.name
        self.arrays: list[ArrayType] = []
        self.written: list[int] = []
        self.numbers: list[Any] = []  # a 1 of each one's type
        names = [*operation.required, *operation.required[-1:] * len(args)]
        self.args = [self._wire(name, token) for name, token in zip(names, args, strict=False)]
        self.kwargs = {name: self._wire(name, token) for name, token in kwargs}

    def _wire(self, parameter: str, token: Token) -> Any:
        if not isinstance(token, tuple):
            return token
        if isinstance(token, ArrayType):
            if self.operation.marks[parameter] == "!":
                self.written.append(len(self.arrays))
            self.arrays.append(token)
            return [ARRAY]
        if token[0] == NUMBER:
            self.numbers.append(token[1](1))
            return [NUMBER]
        return token[1] if token[0] == EXACT else [token[0], *(self._wire(parameter, part) for part in token[1:])]

    def _with(self, arrays: list[Any], numbers: list[Any] | None = None) -> tuple[list[Any], dict[str, Any]]:
        decode = Operands(arrays, numbers or self.numbers).decode
        return [decode(arg) for arg in self.args], {name: decode(arg) for name, arg in self.kwargs.items()}

    @cached_property
    def _phantoms(self) -> tuple[list[Any], dict[str, Any]]:
        return self._with([phantom(array.shape, array.dtype) for array in self.arrays])

    @property
    def positional(self) -> list[Any]:
        """The arguments that go by position, with phantoms for arrays and 1 for numbers."""
        return self._phantoms[0]

    def option(self, name: str, default: Any = None) -> Any:
        return self._phantoms[1].get(name, default)

    def on_phantoms(self) -> Any:
        """Run the operation in NumPy at full size. This is only for those that copy nothing."""
        return resolve(np, self.name)(*self._phantoms[0], **self._phantoms[1])

    def in_miniature(self, numbers: list[Any] | None = None, most: int = 1, /, **changes: Any) -> Any:
        """Run the operation in NumPy on arrays of at `most` one element an axis, for its dtypes and its checks."""
        arrays = [np.ones([min(n, most) for n in array.shape], array.dtype) for array in self.arrays]
        args, kwargs = self._with(arrays, numbers)
        return resolve(np, self.name)(*args, **(kwargs | changes))

    def shaped(self, shape: Any) -> ArrayType:
        """Return the type of a result of this shape, with the dtype that NumPy gives."""
        return array_type(shape, np.asarray(self.in_miniature()).dtype)
