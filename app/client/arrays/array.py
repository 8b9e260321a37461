"""An array on the lender. Only reading its values waits."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import GenericAlias
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np

from ...errors import BadInput, Error, OperationFailed, Unsupported, blended, unknown_operation
from ...protocol.ops.operations import OPERATIONS, Operation
from ..lease.lease import Lease
from .interop import Interop
from .signature import ArrayType, Shape
from .views import Flags, Flat, flags_of

ON_THE_HOST = "Compute this step with NumPy, on a copy made with .get()."
_OPERANDS = (bool, int, float, complex, np.generic, np.ndarray, list, tuple)


def mistake(kind: type[Exception], message: str) -> Error:
    """Make the error that NumPy or CuPy raises for a wrong call."""
    return blended(OperationFailed, kind.__name__, message)


class Owner(Protocol):
    """What an array needs of the dispatcher that made it."""

    lease: Lease
    stands_in: bool
    xp: Any

    @property
    def called(self) -> str: ...
    def call(self, name: str, *args: Any, **kwargs: Any) -> Any: ...
    def run(self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any: ...
    def convert(self, value: Any, dtype: Any) -> "Array": ...
    def fetch(self, array: "Array", out: np.ndarray[Any, Any] | None = None) -> np.ndarray[Any, Any]: ...
    def strides_of(self, array: "Array") -> tuple[int, ...]: ...
    def default(self, dtype: Any) -> np.dtype[Any]: ...
    def foreign(self, operation: str, array: "Array") -> Exception: ...


class Array(Interop):
    __slots__ = ("__weakref__", "_dispatcher", "_handle", "_strides", "_type")

    _strides: tuple[int, ...]  # once they have been asked for
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]
    __hash__ = None  # type: ignore[assignment]

    _dispatcher: Owner
    _handle: int
    _type: ArrayType

    def __new__(cls, shape: Any, dtype: Any = float, *, order: str = "C") -> "Array":
        """Make an empty array, as CuPy's programs may. Only its stand-in has a current device to make it on."""
        cupy = sys.modules.get("cupy")
        if cupy is None or getattr(cupy, "ndarray", None) is not cls:
            raise blended(Unsupported, "TypeError", "An array needs a device. Make it with gpu.xp.empty().")
        array: Array = cupy.empty(shape, dtype, order)
        return array

    @property
    def shape(self) -> Shape:
        return self._type.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        view = self._dispatcher.xp.reshape(self, shape, copy=False)
        # They trade places, so the old handle goes when the view does.
        lease, self._strides = self._dispatcher.lease, ()
        with lease.exclusive:
            self._handle, self._type, view._handle = view._handle, view._type, self._handle
            lease.free_with(self, self._handle)
            lease.free_with(view, view._handle)

    @property
    def strides(self) -> tuple[int, ...]:
        """Return the strides. Only the lender knows them, so the first look waits."""
        if not getattr(self, "_strides", ()) and self.shape:
            self._strides = self._dispatcher.strides_of(self)
        return self._strides if self.shape else ()

    @property
    def flags(self) -> Flags:
        return flags_of(self)

    @property
    def flat(self) -> Flat:
        return Flat(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        Flat(self)[:] = values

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
            raise mistake(TypeError, "len() of unsized object")
        return self.shape[0]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise unknown_operation(f"ndarray.{name}", "NearGPU", ON_THE_HOST)

    # Reading

    def get(
        self, stream: Any = None, order: str = "C", out: np.ndarray[Any, Any] | None = None, blocking: bool = True
    ) -> np.ndarray[Any, Any]:
        """Wait, and return a copy on this machine. It waits whatever `stream` and `blocking` say."""
        if out is not None and not (
            (out.shape, out.dtype) == (self.shape, self.dtype) and out.flags.forc and out.flags.writeable
        ):
            raise BadInput(f"out must be a writable, contiguous NumPy array of {self.dtype} and shape {self.shape}.")
        if out is not None and out.flags.fnc:
            self.T.get(out=out.T)
            return out
        if out is None and order not in "Cc" and self.ndim > 1 and (order in "Ff" or self.flags.fnc):
            return self.T.get().T
        return self._dispatcher.fetch(self, out)

    def item(self, *index: Any) -> Any:
        if index:
            flat = len(index) == 1 and not isinstance(index[0], tuple)
            return (self.ravel() if flat else self)[index[0] if len(index) == 1 else index].item()
        if self.size != 1:
            raise mistake(ValueError, f"An array of shape {self.shape} is not one value. Use .any() or .all().")
        return self.get().item()

    def tolist(self) -> Any:
        return self.get().tolist()

    def tobytes(self, order: Any = "C") -> bytes:
        return self.get(order=order).tobytes(order)

    def tofile(self, *args: Any, **options: Any) -> None:
        self.get().tofile(*args, **options)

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
            raise mistake(TypeError, "only integer scalar arrays can be converted to an index")
        return operator.index(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.get(), specification) if specification else str(self)

    def __str__(self) -> str:
        return self._values(str, " ", "{}")

    def _values(self, show: Callable[[Any], str], separator: str, frame: str) -> str:
        options = np.get_printoptions()
        if self.size <= options["threshold"]:
            return show(self.get())
        # Download only the corners that NumPy would print, and one more element to stand for the rest.
        edge = options["edgeitems"]
        corners = [[*range(edge + 1), *range(n - edge, n)] if n > 2 * edge else [*range(n)] for n in self.shape]
        shown, prefix = self[np.ix_(*corners)].get(), frame.partition("{")[0]
        return frame.format(np.array2string(shown, threshold=0, separator=separator, prefix=prefix))

    def __repr__(self) -> str:
        lease = self._dispatcher.lease
        if self._dispatcher.stands_in and not lease.over and not lease.in_mid_call:
            return self._values(repr, ", ", "array({})")
        # Debuggers and tracebacks call this, so where CuPy need not be followed it neither waits nor raises.
        return f"<array of shape {self.shape} and dtype {self.dtype} on {lease.lender.name}>"

    # Indexing and views

    def __getitem__(self, index: Any) -> "Array":
        return self._call("getitem", index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._call("setitem", index, value)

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
            raise mistake(TypeError, "array does not have imaginary part to set")
        self._call("imag")[...] = value

    def reshape(self, *shape: Any, **options: Any) -> "Array":
        return self._call("reshape", shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> "Array":
        return self._call("transpose", axes[0] if len(axes) == 1 else axes or None)

    def ravel(self, order: str = "C") -> "Array":
        return self._call("ravel", order)

    def view(self, dtype: Any = None) -> "Array":
        return self._call("view", self.dtype if dtype is None or dtype is Array else dtype)

    # Copying and changing

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = None, subok: Any = None, copy: bool = True
    ) -> "Array":
        if casting is not None and not np.can_cast(self.dtype, dtype, casting):
            raise mistake(TypeError, f"{self.dtype} cannot be cast to {dtype} by the rule {casting}.")
        if not copy and order == "K":
            return self._dispatcher.convert(self, np.dtype(dtype))
        if not copy and np.dtype(dtype) == self.dtype:
            ordered: Array = self._dispatcher.xp.asarray(self, order=order, device=self.device)
            return ordered
        return self._call("astype", dtype, order)

    def copy(self, order: str = "C") -> "Array":
        return self._call("copy", order)

    def __copy__(self) -> "Array":
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> "Array":
        return self.copy("K")

    def clip(self, min: Any = None, max: Any = None, out: "Array | None" = None) -> "Array":
        return self._call("clip", min, max, out)

    def set(self, host: Any, stream: Any = None) -> None:
        """Copy host data into this array."""
        if isinstance(host, np.ndarray) and (host.shape, host.dtype.name) != (self.shape, self.dtype.name):
            raise BadInput(f"set takes {self.dtype} of shape {self.shape}, not {host.dtype} of {host.shape}.")
        self[...] = self._dispatcher.convert(host, None)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, kind: str | None = None) -> None:
        self[...] = self._call("sort", axis, kind)

    def partition(self, kth: Any, axis: int = -1) -> None:
        self[...] = self._call("partition", kth, axis)

    def compress(self, condition: Any, axis: int | None = None) -> "Array":
        result: Array = self._dispatcher.call("compress", condition, self, axis)
        return result

    def __imatmul__(self, other: Any) -> "Array":
        product = self._call("matmul", other)
        if product.shape != self.shape:
            raise mistake(ValueError, f"@= cannot put shape {product.shape} into {self.shape}")
        self._call("copyto", product)
        return self


def new_array(dispatcher: Owner, array_type: ArrayType, handle: int) -> Array:
    """Make the owner of a handle."""
    array = object.__new__(Array)
    array._dispatcher, array._handle, array._type = dispatcher, handle, array_type
    dispatcher.lease.free_with(array, handle)
    return array


def _method(name: str) -> Callable[..., Any]:
    operation = OPERATIONS[name]

    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.run(operation, (self, *args), kwargs)

    method.__name__ = name
    return method


def _operator(name: str, arrange: Callable[[Array, Any], tuple[Any, ...]]) -> Callable[[Array, Any], Any]:
    operation = OPERATIONS[name]

    def method(self: Array, other: Any) -> Any:
        if type(other) is not Array and not isinstance(other, _OPERANDS):
            return NotImplemented
        return self._dispatcher.run(operation, arrange(self, other), None)

    return method


_METHODS = """all any argmax argmin argpartition argsort choose conj conjugate cumprod cumsum diagonal dot flatten max
    mean min nonzero prod ptp put repeat round searchsorted squeeze std sum swapaxes take trace var"""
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
        setattr(Array, f"__i{symbol}__", _operator(name, lambda self, other: (self, other, self)))


_add_methods()
