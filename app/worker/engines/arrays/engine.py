"""The array engine: one code path for CuPy and NumPy."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from ....errors import Unsupported, unknown_operation
from ....exact.arithmetic import compute
from ....protocol.lease import Define, Spec
from ....protocol.limits import MAX_RESULTS
from ....protocol.ops.arguments import filler
from ....protocol.ops.arrays import blocks, bytes_of, size_of, wire_dtype
from ....protocol.ops.operations import OPERATIONS, owner_of, resolve
from ....protocol.ops.scipy_operations import PREFIX
from ....system import available_memory
from ...engine import Engine, Prepared, Run
from ...permit import Permit
from .adapters import ADAPTERS, apart_from
from .backend import Backend
from .kernels import Kernels
from .scientific import scipy_function

_FAIL_HALF_WAY = ("pow", "power")  # in NumPy, at an integer's negative exponent


def _method(function: Callable[..., Any], owner: type) -> Callable[..., Any]:
    """Make a method check its instance. Cython's take any object for their own, and would read its memory as such."""

    def checked(instance: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(instance, owner):
            raise Unsupported(f"Its first argument must be a {owner.__name__}.")
        return function(instance, *args, **kwargs)

    return checked


class ArrayEngine(Engine):
    def __init__(self, backend: Backend, permit: Permit) -> None:
        self._backend = backend
        self._xp = backend.xp
        self._ndarray = backend.xp.ndarray
        self._lender = permit.lender
        self._kernels = Kernels(backend, permit)

    def prepare(self, define: Define) -> Prepared:
        if define.operation.startswith("kernel."):
            return self._kernels.prepare(define)
        operation = OPERATIONS.get(define.operation)
        if operation is None:
            raise unknown_operation(define.operation, self._lender, f"Update NearGPU on {self._lender}.")
        operation.check(define.args, define.kwargs)
        if operation.name.startswith(PREFIX):
            function: Callable[..., Any] = scipy_function(self._backend, define, self._lender)
        elif operation.family == "exact":
            function = functools.partial(compute, self._xp, operation.name.partition(".")[2])
        else:
            function = resolve(self._xp, operation.name)
        if owner := owner_of(self._xp, operation.name):
            function = _method(function, owner)
        if adapter := ADAPTERS.get(operation.name):
            function = functools.partial(adapter, self._backend, function)
        call = self._bind(function, define)
        # CuPy's ufuncs see to overlap themselves, as does the adapter of setitem.
        if define.written and not (operation.name == "setitem" or isinstance(function, self._xp.ufunc)):
            call = self._unaliased(call, define.written[0])
        if operation.name == "random.state":
            return Prepared(call, 0)
        if define.results is None:
            return Prepared(lambda inputs, numbers: self._as_arrays(call(inputs, numbers)), 0)
        needs = 0 if operation.family == "view" else sum(map(size_of, define.results))
        return Prepared(self._checked(call, define.results), needs, checks_first=operation.name not in _FAIL_HALF_WAY)

    @staticmethod
    def _bind(function: Callable[..., Any], define: Define) -> Run:
        count, names = len(define.args), list(define.kwargs)
        fill = filler([*define.args, *define.kwargs.values()])
        if not names:
            return lambda inputs, numbers: function(*fill(inputs, numbers))

        def call(inputs: list[Any], numbers: list[Any]) -> Any:
            values = fill(inputs, numbers)
            return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

        return call

    def _unaliased(self, call: Run, written: int) -> Run:
        def run(inputs: list[Any], numbers: list[Any]) -> Any:
            target = inputs[written]
            apart = [
                each if at == written else apart_from(self._backend, target, each) for at, each in enumerate(inputs)
            ]
            return call(apart, numbers)

        return run

    def _checked(self, call: Run, specs: list[Spec]) -> Run:
        """Hold a call to the borrower's prediction, on which the program has already acted."""
        expected = [(wire_dtype(spec.dtype), spec.shape) for spec in specs]
        conform = self._conform
        if len(expected) == 1:
            (dtype, shape), ndarray = expected[0], self._ndarray

            def run_one(inputs: list[Any], numbers: list[Any]) -> Any:
                result = call(inputs, numbers)
                if type(result) is ndarray and result.dtype is dtype and result.shape == shape:
                    return result
                return conform(result[0] if isinstance(result, tuple | list) else result, dtype, shape)

            return run_one

        def run(inputs: list[Any], numbers: list[Any]) -> tuple[Any, ...]:
            results = call(inputs, numbers)
            pairs = zip(results if expected else (), expected, strict=True)
            return tuple(conform(result, dtype, shape) for result, (dtype, shape) in pairs)

        return run

    def _conform(self, result: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
        array = result if type(result) is self._ndarray else self._as_array(result)
        if array.shape != shape:
            raise Unsupported(
                f"Its result has shape {array.shape}, where NumPy on the borrower gives {shape}. "
                "Compute this step on the host."
            )
        if array.dtype.kind == "c" != dtype.kind:
            raise Unsupported(f"Its result is complex, where the borrower expects {dtype}. Compute this on the host.")
        # CuPy and NumPy disagree on a few result dtypes. The borrower's NumPy decides.
        return array if array.dtype == dtype else self._as_array(array).astype(dtype)

    def _as_array(self, result: Any) -> Any:
        """Keep results on the device as arrays, as CuPy does where NumPy returns a scalar."""
        array = self._xp.asarray(result)
        wire_dtype(array.dtype.name)
        return array

    def _as_arrays(self, result: Any) -> Any:
        if not isinstance(result, tuple | list):
            return () if result is None else self._as_array(result)
        if len(result) > MAX_RESULTS:
            raise Unsupported(f"It returns more than {MAX_RESULTS:,} arrays. Split the work.")
        return tuple(map(self._as_array, result))

    def size_of(self, spec: Spec) -> int:
        return size_of(spec)

    def allocate(self, spec: Spec) -> Any:
        return self._xp.empty(spec.shape, wire_dtype(spec.dtype))

    def write(self, array: Any, offset: int, data: bytes | memoryview) -> None:
        if data:
            target = array.reshape(-1).view(np.uint8)[offset : offset + len(data)]
            self._backend.from_host(target, np.frombuffer(data, np.uint8))

    def read(self, array: Any, part: tuple[int, int] | None) -> Iterator[memoryview]:
        for block in blocks(array):
            yield bytes_of(self._backend.to_host(block))

    def describe(self, array: Any) -> Spec:
        return Spec(array.dtype.name, array.shape)

    def storage(self, value: Any) -> tuple[Hashable, int]:
        return self._backend.storage(value) if type(value) is self._ndarray else (id(value), 0)

    def from_dlpack(self, tensor: Any) -> Any:
        return self._xp.from_dlpack(tensor)

    def bytes_under(self, array: Any) -> Any:
        """Return a view of the bytes from an array's first element to its last."""
        if type(array) is not self._ndarray or not array.size or min(array.strides, default=0) < 0:
            raise Unsupported("It takes an array that has elements, and no negative stride.")
        size = array.itemsize + sum((n - 1) * step for n, step in zip(array.shape, array.strides, strict=True))
        first = array[(*[slice(1)] * array.ndim, ...)].reshape(1).view(np.uint8)
        return self._xp.lib.stride_tricks.as_strided(first, (size,), (1,))

    def view_of(self, flat: Any, spec: Spec, offset: int) -> Any:
        """Return a view of an array of bytes. The caller has checked that it lies within them."""
        dtype = wire_dtype(spec.dtype)
        first = flat[offset : offset + dtype.itemsize].view(dtype)
        strides = [step * dtype.itemsize if n > 1 else 0 for n, step in zip(spec.shape, spec.strides, strict=True)]
        return self._xp.lib.stride_tricks.as_strided(first, spec.shape, strides)

    def computes(self) -> bool:
        ones = self._xp.ones((64, 64), np.float32)  # CuPy compiles the other kernels, and cuBLAS multiplies
        return float((ones @ ones + ones).sum()) == 65 * 64 * 64

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(map(int, array.strides))


class NumpyEngine(ArrayEngine):
    def __init__(self, permit: Permit) -> None:
        super().__init__(Backend(), permit)
        np.seterr(all="ignore")  # as on a GPU

    def room(self) -> tuple[int | None, int | None]:
        return available_memory(), None

    def mark(self, busy: bool) -> None:
        pass  # NumPy computes during the call

    def synchronize(self) -> float | None:
        return None
