"""The functions of `gpu.exact` and `neargpu.exact`, and their arrays, which refuse whatever would not be exact."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import numpy as np

from ..errors import Error, OperationFailed, Unsupported, blended, familiar_type

Shape = tuple[int, ...]

# These only arrange elements, with one constant argument each.
ARRANGING = ("reshape", "transpose", "getitem")


class Computer(Protocol):
    """Where exact arrays are kept. Its values have a `shape`."""

    def put(self, host: np.ndarray[Any, Any]) -> Any: ...
    def get(self, value: Any) -> np.ndarray[Any, Any]: ...
    def apply(self, name: str, values: list[Any], argument: Any = None) -> Any: ...

    def adopt(self, array: Any) -> Any:
        """Return the value for an ordinary array that is kept here, or None."""


def refusal(what: str) -> Error:
    return blended(
        Unsupported,
        "AttributeError",
        f"{what} is not among the exact operations: {', '.join(FUNCTIONS)}. "
        "Build it from those, or take an array's .array to leave exact arithmetic.",
    )


def shape_of(name: str, shapes: list[Shape], argument: Any = None) -> Shape:
    """Return the shape of an operation's result, or raise what NumPy would."""
    first = shapes[0]
    try:
        if name in ARRANGING:
            return tuple(arranged(name, np.broadcast_to(np.float32(0), first), argument).shape)
        if name in ("sum", "max"):
            if name == "max" and not first[-1]:
                raise ValueError("an empty axis has no maximum")
            return first[:-1]
        if name != "matmul":
            return np.broadcast_shapes(*shapes)
        if first[-1] != shapes[1][-2]:
            raise ValueError(f"shapes {first} and {shapes[1]} are not aligned")
        return (*np.broadcast_shapes(first[:-2], shapes[1][:-2]), first[-2], shapes[1][-1])
    except (ValueError, TypeError, IndexError) as error:
        raise blended(OperationFailed, familiar_type(error), f"{name}: {error}") from None


def arranged(name: str, array: Any, argument: Any) -> Any:
    return array[argument] if name == "getitem" else getattr(array, name)(argument)


class ExactArray:
    """An array whose operators are the exact ones. It never changes, so `x += y` makes a new array."""

    __slots__ = ("_exact", "_value")
    dtype = np.dtype(np.float32)

    def __init__(self, exact: "Exact", value: Any) -> None:
        self._exact, self._value = exact, value

    @property
    def shape(self) -> Shape:
        return tuple(self._value.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def array(self) -> Any:
        """The ordinary array behind it, which is not to be changed."""
        return self._value

    def get(self) -> np.ndarray[Any, Any]:
        return self._exact._computer.get(self._value)

    def item(self) -> float:
        return float(self.get().item())

    __float__ = item

    def reshape(self, *shape: Any) -> "ExactArray":
        lengths = np.ravel(shape).tolist() if shape != ((),) else []
        return self._exact._apply("reshape", self, argument=tuple(lengths))

    def transpose(self, *axes: Any) -> "ExactArray":
        given = np.ravel(axes).tolist() if axes not in ((), (None,)) else range(self.ndim)[::-1]
        return self._exact._apply("transpose", self, argument=tuple(given))

    @property
    def T(self) -> "ExactArray":
        return self.transpose()

    def __getitem__(self, index: Any) -> "ExactArray":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is None or part is ... or isinstance(part, slice | int | np.integer) for part in parts) or any(
            type(part) is bool for part in parts
        ):
            raise blended(Unsupported, "IndexError", "An exact array takes only integers and slices as indices.")
        return self._exact._apply("getitem", self, argument=parts if ... in parts else (*parts, ...))

    def __len__(self) -> int:
        if not self.shape:
            raise blended(OperationFailed, "TypeError", "len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator["ExactArray"]:
        return (self[row] for row in range(len(self)))

    def sum(self, axis: Any = None, keepdims: bool = False) -> "ExactArray":
        return self._exact.sum(self, axis, keepdims)

    def max(self, axis: Any = None, keepdims: bool = False) -> "ExactArray":
        return self._exact.max(self, axis, keepdims)

    def dot(self, other: Any) -> "ExactArray":
        return self._exact.dot(self, other)

    def __neg__(self) -> "ExactArray":
        return self._exact.multiply(self, -1)

    def __pos__(self) -> "ExactArray":
        return self

    def __deepcopy__(self, memo: object) -> "ExactArray":
        return self

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """Take over NumPy's ufuncs, so that `host + x` is exact too."""
        return self._from_numpy(
            ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", inputs, options
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._from_numpy(function.__name__, args, kwargs)

    def _from_numpy(self, name: str, args: Any, options: dict[str, Any]) -> Any:
        if name not in FUNCTIONS or not options.keys() <= {"axis", "keepdims"}:
            raise blended(Unsupported, "TypeError", str(refusal(" with ".join([f"numpy.{name}", *options]))))
        return getattr(self._exact, name)(*args, **options)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise blended(Unsupported, "TypeError", "Copy an exact array to NumPy explicitly, with .get().")

    def __getattr__(self, name: str) -> NoReturn:
        raise refusal(f"ndarray.{name}")

    def __repr__(self) -> str:
        return f"<exact array of shape {self.shape}>"


def _check_arrays(data: Any) -> None:
    if isinstance(data, list | tuple):
        for item in data:
            _check_arrays(item)
    elif hasattr(data, "mask"):
        raise blended(Unsupported, "TypeError", "Exact arithmetic knows no masks. Fill the array first.")
    elif hasattr(data, "dtype") and data.dtype != np.float32 and not isinstance(data, np.generic):
        message = f"Exact arithmetic is on float32, and this array is {data.dtype}. Convert it with astype()."
        raise blended(Unsupported, "TypeError", message)


class Exact:
    def __init__(self, computer: Computer) -> None:
        self._computer = computer

    def asarray(self, data: Any, dtype: Any = np.float32) -> ExactArray:
        """Make an exact array. Python's numbers are rounded, but an array must be float32, so no loss goes unseen."""
        if np.dtype(dtype) != np.float32:
            raise blended(Unsupported, "TypeError", f"Exact arithmetic is on float32, not {np.dtype(dtype)}.")
        if isinstance(data, ExactArray):
            if data._exact is not self:
                advice = "Use the `exact` that it came from, or copy it with .get()."
                raise blended(Unsupported, "TypeError", f"This exact array is kept elsewhere. {advice}")
            return data
        _check_arrays(data)
        if (value := self._computer.adopt(data)) is None:
            with np.errstate(over="ignore"):
                host = np.asarray(float(data) if isinstance(data, int) else data)
                if host.dtype.kind not in "biuf":
                    raise blended(Unsupported, "TypeError", f"Exact arithmetic is on real numbers, not {host.dtype}.")
                value = self._computer.put(host.astype(np.float32, copy=False))
        return ExactArray(self, value)

    def _apply(self, name: str, *operands: Any, argument: Any = None) -> ExactArray:
        arrays = [*map(self.asarray, operands)]
        shape_of(name, [each.shape for each in arrays], argument)
        return ExactArray(self, self._computer.apply(name, [each._value for each in arrays], argument))

    def add(self, x1: Any, x2: Any) -> ExactArray:
        return self._apply("add", x1, x2)

    def subtract(self, x1: Any, x2: Any) -> ExactArray:
        return self._apply("subtract", x1, x2)

    def multiply(self, x1: Any, x2: Any) -> ExactArray:
        return self._apply("multiply", x1, x2)

    def divide(self, x1: Any, x2: Any) -> ExactArray:
        return self._apply("divide", x1, x2)

    def maximum(self, x1: Any, x2: Any) -> ExactArray:
        return self._apply("maximum", x1, x2)

    def sqrt(self, x: Any) -> ExactArray:
        return self._apply("sqrt", x)

    def exp(self, x: Any) -> ExactArray:
        return self._apply("exp", x)

    def tanh(self, x: Any) -> ExactArray:
        return self._apply("tanh", x)

    def matmul(self, x1: Any, x2: Any) -> ExactArray:
        a, b = self.asarray(x1), self.asarray(x2)
        if not (a.ndim and b.ndim):
            raise blended(
                OperationFailed, "ValueError", "matmul: an operand has no dimensions. Multiply by a number with *."
            )
        product = self._apply("matmul", a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
        if min(a.ndim, b.ndim) > 1:
            return product
        return product[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]

    def dot(self, x1: Any, x2: Any) -> ExactArray:
        a, b = self.asarray(x1), self.asarray(x2)
        if not (a.ndim and b.ndim):
            return self.multiply(a, b)
        if b.ndim <= 2:
            return self.matmul(a, b)
        rest = (*b.shape[:-2], b.shape[-1])
        columns = b.transpose(b.ndim - 2, *range(b.ndim - 2), b.ndim - 1).reshape(b.shape[-2], math.prod(rest))
        return self.matmul(a, columns).reshape(a.shape[:-1] + rest)

    def sum(self, x: Any, axis: Any = None, keepdims: bool = False) -> ExactArray:
        return self._reduce("sum", self.asarray(x), axis, keepdims)

    def max(self, x: Any, axis: Any = None, keepdims: bool = False) -> ExactArray:
        return self._reduce("max", self.asarray(x), axis, keepdims)

    def _reduce(self, name: str, x: ExactArray, axis: Any, keepdims: bool) -> ExactArray:
        given = range(x.ndim) if axis is None else [*map(operator.index, axis if isinstance(axis, tuple) else (axis,))]
        if not all(-x.ndim <= each < x.ndim for each in given):
            raise blended(OperationFailed, "AxisError", f"{name}: an array of shape {x.shape} has no axis {axis}.")
        axes, shape = [each % x.ndim for each in given], x.shape
        if len({*axes}) < len(axes):
            raise blended(OperationFailed, "ValueError", f"{name}: axis {axis} names one axis twice.")
        kept = [each for each in range(x.ndim) if each not in axes]
        if [*kept, *axes] != [*range(x.ndim)]:
            x = x.transpose(*kept, *axes)
        if len(axes) != 1:
            x = x.reshape(*(shape[each] for each in kept), math.prod(shape[each] for each in axes))
        result = self._apply(name, x)
        return result.reshape(tuple(1 if at in axes else n for at, n in enumerate(shape))) if keepdims else result

    def __getattr__(self, name: str) -> NoReturn:
        raise refusal(f"exact.{name}")


FUNCTIONS = [name for name in vars(Exact) if not name.startswith("_")]


def _operator(name: str, reflected: bool) -> Callable[[ExactArray, Any], ExactArray]:
    def method(self: ExactArray, other: Any) -> ExactArray:
        result: ExactArray = getattr(self._exact, name)(*((other, self) if reflected else (self, other)))
        return result

    return method


def _refusing(symbol: str) -> Callable[..., NoReturn]:
    def method(self: ExactArray, *others: Any) -> NoReturn:
        raise blended(Unsupported, "TypeError", str(refusal(f"The operator {symbol}")))

    return method


def _add_operators() -> None:
    names = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "matmul": "matmul"}
    for symbol, name in names.items():
        setattr(ExactArray, f"__{symbol}__", _operator(name, reflected=False))
        setattr(ExactArray, f"__r{symbol}__", _operator(name, reflected=True))
    for symbol in "pow rpow floordiv rfloordiv mod rmod abs int round lt le gt ge eq ne bool setitem".split():
        setattr(ExactArray, f"__{symbol}__", _refusing(symbol))


_add_operators()
