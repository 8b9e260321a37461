"""An array on the lender. Only reading its values waits."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ...protocol.errors import BadInput, OperationFailed, Unsupported, blended
from ...protocol.operations import OPERATIONS, unknown_operation
from .signature import ArrayType, Shape

if TYPE_CHECKING:
    from .dispatch import Dispatcher

ON_THE_HOST = "Compute this step with NumPy, on a copy made with .get()."
_OPERANDS = (bool, int, float, complex, np.generic, np.ndarray, list, tuple)


class Array:
    __slots__ = ("__weakref__", "_dispatcher", "_handle", "_type")

    __array_ufunc__ = None  # so that NumPy's scalars and arrays defer to our operators
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, dispatcher: "Dispatcher", handle: int, array_type: ArrayType) -> None:
        self._dispatcher = dispatcher
        self._handle = handle
        self._type = array_type
        dispatcher.lease.free_with(self, handle)

    @property
    def shape(self) -> Shape:
        return self._type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise blended(OperationFailed, "TypeError", "len() of unsized object")
        return self.shape[0]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise unknown_operation(f"ndarray.{name}", "NearGPU", ON_THE_HOST)

    # Reading

    def get(self, *, out: np.ndarray[Any, Any] | None = None) -> np.ndarray[Any, Any]:
        """Wait, and return a copy on this machine."""
        if out is not None and not (
            (out.shape, out.dtype) == (self.shape, self.dtype) and out.flags.c_contiguous and out.flags.writeable
        ):
            raise BadInput(f"out must be a writable, C-contiguous NumPy array of {self.dtype} and shape {self.shape}.")
        return self._dispatcher.lease.within(self._dispatcher.fetch, self, out)

    def item(self, *index: Any) -> Any:
        if index:
            flat = len(index) == 1 and not isinstance(index[0], tuple)
            return (self.ravel() if flat else self)[index[0] if len(index) == 1 else index].item()
        if self.size != 1:
            raise blended(
                OperationFailed, "ValueError", f"An array of shape {self.shape} is not one value. Use .any() or .all()."
            )
        return self.get().item()

    def tolist(self) -> Any:
        return self.get().tolist()

    def tobytes(self) -> bytes:
        return self.get().tobytes()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise blended(OperationFailed, "TypeError", "only integer scalar arrays can be converted to an index")
        return operator.index(self.item())

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise blended(Unsupported, "TypeError", "This array is on the lender. Copy it here explicitly with .get().")

    def __reduce__(self) -> NoReturn:
        self.__array__()

    def __format__(self, specification: str) -> str:
        return format(self.get(), specification) if specification else str(self)

    def __str__(self) -> str:
        options = np.get_printoptions()
        if self.size <= options["threshold"]:
            return str(self.get())
        # Download only the corners that NumPy would print, and one more element to stand for the rest.
        edge = options["edgeitems"]
        corners = [[*range(edge + 1), *range(n - edge, n)] if n > 2 * edge else [*range(n)] for n in self.shape]
        return np.array2string(self[np.ix_(*corners)].get(), threshold=0)

    def __repr__(self) -> str:
        # Debuggers and tracebacks call this, so it neither waits nor raises.
        return f"<array of shape {self.shape} and dtype {self.dtype} on {self._dispatcher.lease.lender.name}>"

    # Indexing and views

    def __getitem__(self, index: Any) -> "Array":
        return self._call("getitem", index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._check_fits(value)
        self._call("setitem", index, value)

    def _check_fits(self, value: Any) -> None:
        """Refuse a number that an integer array cannot hold. Found by the lender, that would poison the array."""
        if type(value) in (int, float) and self.dtype.kind in "iu":
            try:
                np.array(value, self.dtype)
            except (OverflowError, ValueError) as error:
                raise blended(OperationFailed, type(error).__name__, str(error)) from None

    def __iter__(self) -> Iterator["Array"]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(self._call("equal", value)._call("any"))

    def _call(self, name: str, *args: Any, **kwargs: Any) -> "Array":
        result: Array = self._dispatcher.call(name, self, *args, **kwargs)
        return result

    @property
    def T(self) -> "Array":
        return self._call("transpose")

    @property
    def mT(self) -> "Array":
        return self._call("matrix_transpose")

    @property
    def real(self) -> "Array":
        return self._call("real")

    @real.setter
    def real(self, value: Any) -> None:
        self._call("real")[...] = value

    @property
    def imag(self) -> "Array":
        return self._call("imag")

    @imag.setter
    def imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise blended(OperationFailed, "TypeError", "array does not have imaginary part to set")
        self._call("imag")[...] = value

    def reshape(self, *shape: Any, **options: Any) -> "Array":
        return self._call("reshape", shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> "Array":
        return self._call("transpose", axes[0] if len(axes) == 1 else axes or None)

    def ravel(self, order: str = "C") -> "Array":
        return self._call("ravel", order)

    def view(self, dtype: Any = None) -> "Array":
        return self._call("view", self.dtype if dtype is None else dtype)

    # Copying and changing

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True) -> "Array":
        if not copy and order == "K" and np.dtype(dtype) == self.dtype:
            return self
        return self._call("astype", dtype, order)

    def copy(self, order: str = "C") -> "Array":
        return self._call("copy", order)

    def __copy__(self) -> "Array":
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> "Array":
        return self.copy("K")

    def clip(self, min: Any = None, max: Any = None, out: "Array | None" = None) -> "Array":
        return self._call("clip", min, max, out)

    def set(self, host: Any) -> None:
        """Copy host data into this array."""
        self[...] = self._dispatcher.lease.within(self._dispatcher.convert, host, None)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, kind: str | None = None) -> None:
        self[...] = self._call("sort", axis, kind)

    def __imatmul__(self, other: Any) -> "Array":
        product = self._call("matmul", other)
        if product.shape != self.shape:
            raise blended(OperationFailed, "ValueError", f"@= cannot put shape {product.shape} into {self.shape}")
        self._call("copyto", product)
        return self


def _method(name: str) -> Callable[..., Any]:
    operation = OPERATIONS[name]

    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.lease.within(self._dispatcher.run, operation, (self, *args), kwargs)

    method.__name__ = name
    return method


def _operator(name: str, arrange: Callable[[Array, Any], tuple[Any, ...]]) -> Callable[[Array, Any], Any]:
    operation = OPERATIONS[name]

    def method(self: Array, other: Any) -> Any:
        if type(other) is not Array and not isinstance(other, _OPERANDS):
            return NotImplemented
        dispatcher = self._dispatcher
        return dispatcher.lease.within(dispatcher.run, operation, arrange(self, other), None)

    return method


def _in_place(self: Array, other: Any) -> tuple[Any, ...]:
    if type(other) is int:
        self._check_fits(other)
    return self, other, self


_METHODS = """all any argmax argmin argpartition argsort conj conjugate cumprod cumsum diagonal dot flatten max mean min
    nonzero prod put repeat round searchsorted squeeze std sum swapaxes take trace var"""
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
_NOT_IN_PLACE = {"matmul": "matmul", "divmod": "divmod"}


def _add_methods() -> None:
    for name in _METHODS.split():
        setattr(Array, name, _method(name))
    for symbol, name in _UNARY.items():
        setattr(Array, f"__{symbol}__", _method(name))
    for symbol, name in (_COMPARISONS | _ARITHMETIC | _NOT_IN_PLACE).items():
        setattr(Array, f"__{symbol}__", _operator(name, lambda self, other: (self, other)))
    for symbol, name in (_ARITHMETIC | _NOT_IN_PLACE).items():
        setattr(Array, f"__r{symbol}__", _operator(name, lambda self, other: (other, self)))
    for symbol, name in _ARITHMETIC.items():
        setattr(Array, f"__i{symbol}__", _operator(name, _in_place))


_add_methods()
