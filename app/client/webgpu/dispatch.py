"""Arrays on the WebGPU engine. What it lacks is refused at the call's own line, and above all that is 64 bits.

`gpu.xp` makes 32 bits where NumPy's default is 64. Where a program asks for 64 or uploads them, and everywhere under
`import cupy`, nothing is narrowed: float64 is refused, and an int64 array is held in 32 bits for as long as its values
are sure to fit them.
"""

import contextlib
import math
from typing import Any

import numpy as np

from ...errors import Error, Unsupported, blended
from ...protocol.devices import WEBGPU
from ...protocol.lease import Fetch, Spec
from ...protocol.ops.arguments import DTYPE, SCALAR
from ...protocol.ops.arrays import bytes_of
from ...protocol.ops.webgpu import DTYPES, INT32, TOTALS, check_operation, check_shape, kind_of, lacking
from ...protocol.version import WHOLE_TOTALS
from ..arrays.array import Array, mistake
from ..arrays.dispatch import Dispatcher
from ..arrays.signature import ArrayType, Signature, array_type
from ..lease.lease import Lease

_POSITIONS = ("argmax", "argmin", "count_nonzero", "flatnonzero", "nonzero")
# Given integers that fit 32 bits, these give only such integers, or fail on the lender.
_KEEP_THE_RANGE = """amax amin append arange bitwise_and bitwise_or bitwise_xor clip diag flatten max maximum meshgrid
    min minimum mod remainder repeat take take_along_axis tile where zeros ones empty full eye identity""".split()
_FAMILIES_THAT_KEEP_IT = ("view", "alike", "joining", "in_place")
_SELECTING = ("getitem", "setitem", "take", "take_along_axis")


def _no_float64(what: str) -> Error:
    message = (
        f"{what} needs float64, and this lender has only WebGPU, which computes in 32 bits. Give dtype=float32 or "
        "convert the data with astype(float32), or attach a lender that has CuPy or NumPy."
    )
    return blended(Unsupported, "TypeError", message)


def _no_int64(what: str) -> Error:
    message = (
        f"{what} needs all of int64, and this lender has only WebGPU, which computes in 32 bits. Convert the data with "
        "astype(int32) if that is wide enough, or attach a lender that has CuPy or NumPy."
    )
    return blended(Unsupported, "TypeError", message)


def _narrowed(result: ArrayType) -> ArrayType:
    """Return the type that WebGPU holds. NumPy also picks small dtypes, such as float16 for the root of a bool."""
    kind = result.dtype.kind
    return array_type(result.shape, DTYPES[kind if kind in DTYPES else kind_of(result.dtype.name)])


def _operands(call: Signature) -> list[Any]:
    """Return the dtypes and numbers that a call computes with. Indices and conditions are not among them."""
    if call.name in _SELECTING:
        values = [call.positional[0], *call.positional[2:]] if call.name == "setitem" else call.positional[:1]
        return [getattr(each, "dtype", each) for each in values]
    arrays = [array.dtype for array in (call.arrays[1:] if call.name == "where" else call.arrays)]
    return [*arrays, *(each for each in call.positional if isinstance(each, int | float | np.generic))]


def _check_whole(call: Signature, dtypes: list[np.dtype[Any]]) -> None:
    """Refuse a call with results of these dtypes, unless it gives what 64 bits would."""
    name, family = call.name, call.operation.family
    if family == "random":  # it draws as `random.py` asks, and that converts the result
        return
    operands = _operands(call)
    if np.dtype(np.float64) in dtypes or (family == "elementwise" and np.result_type(*operands) == np.float64):
        raise _no_float64(name)
    for dtype in dtypes:
        kind_of(dtype.name)
    if name == "view" and np.dtype(np.int64) in (*dtypes, *operands):
        raise _no_int64(name)
    if np.dtype(np.int64) in dtypes and name not in _POSITIONS:
        keeps = name in (*_KEEP_THE_RANGE, *TOTALS) or family in _FAMILIES_THAT_KEEP_IT
        from_floats = not name.startswith(("zeros", "ones", "empty")) and np.result_type(0, *operands).kind == "f"
        if not keeps or from_floats:
            raise _no_int64(name)


class WebGpuDispatcher(Dispatcher):
    engine = WEBGPU

    def __init__(self, lease: Lease, stands_in: bool) -> None:
        lease.require(WHOLE_TOTALS)
        super().__init__(lease, stands_in)

    def holds(self, dtype: str) -> bool:
        return dtype in DTYPES.values()

    def default(self, dtype: Any) -> np.dtype[Any]:
        wide = np.dtype(dtype)
        return wide if self.stands_in else np.dtype(DTYPES[wide.kind])

    def spec_of(self, array: ArrayType) -> Spec:
        return _narrowed(array).spec

    def described(self, name: str, inputs: list[Array], spec: Spec) -> ArrayType:
        if name in _POSITIONS:
            return array_type(spec.shape, self.default(np.int64))
        found = super().described(name, inputs, spec)
        return array_type(found.shape, inputs[0].dtype) if name == "getitem" else found

    def strides_of(self, array: Array) -> tuple[int, ...]:
        return tuple(stride * (2 if array.dtype == np.int64 else 1) for stride in super().strides_of(array))

    def predict(self, signature: Signature) -> Any:
        check_operation(signature.name, signature.kwargs)
        asked = []
        for argument in (*signature.args, *signature.kwargs.values()):
            if isinstance(argument, list) and argument[0] == DTYPE:
                kind_of(argument[1])
                asked.append(argument[1])
            elif isinstance(argument, list) and argument[0] == SCALAR and "complex" in argument[1]:
                kind_of(argument[1])
        if "float64" in asked:
            raise _no_float64(signature.name)
        if signature.name == "repeat" and not isinstance(signature.args[1], int):
            raise lacking("repeat with a count for each element")
        prediction = super().predict(signature)
        results = [prediction] if isinstance(prediction, ArrayType) else [*(prediction or ())]
        for result in results:
            check_shape(result.shape, math.prod(result.shape))
        given = [array.dtype for array in signature.arrays[: 1 if signature.name in _SELECTING else None]]
        if whole := self.stands_in or "int64" in asked or np.dtype(np.int64) in given:
            written = [signature.arrays[at].dtype for at in signature.written]
            if prediction is None and signature.name not in (*_POSITIONS, "getitem") and given != [np.float32]:
                raise _no_int64(signature.name)  # the lender would choose its dtype
            _check_whole(signature, [*(result.dtype for result in results), *written])
        narrowed = [each if whole and each.dtype == np.int64 else _narrowed(each) for each in results]
        if prediction is None or isinstance(prediction, ArrayType):
            return prediction and narrowed[0]
        return type(prediction)(narrowed)

    def convert(self, value: Any, dtype: Any) -> Array:
        if dtype is None and not isinstance(value, Array | np.ndarray):  # it was written out in the program
            with contextlib.suppress(Unsupported, ValueError):  # it holds device arrays, or is refused below
                value = np.asarray(value)
                if value.dtype.name in ("float64", "int64"):
                    self._check_range(value)
                    with np.errstate(over="ignore"):
                        value = value.astype(self.default(value.dtype))
        return super().convert(value, dtype)

    def _check_range(self, host: np.ndarray[Any, Any]) -> None:
        if host.dtype.name == "int64" and host.size:
            for end in (int(host.min()), int(host.max())):
                if end not in INT32:
                    message = f"asarray: {end} does not fit int32, the WebGPU engine's only integer. Use float32."
                    raise mistake(OverflowError, message)

    def upload(self, host: np.ndarray[Any, Any]) -> Array:
        if host.dtype.name == "float64":
            raise _no_float64("This upload")
        check_shape(host.shape, host.size)
        self._check_range(host)
        array = super().upload(host.astype(DTYPES[kind_of(host.dtype.name)], copy=False))
        array._type = array_type(host.shape, host.dtype.name)
        return array

    def fetch(self, array: Array, out: np.ndarray[Any, Any] | None = None) -> np.ndarray[Any, Any]:
        if array.dtype != np.int64:
            return super().fetch(array, out)
        held, out = np.empty(array.shape, np.int32), np.empty(array.shape, np.int64) if out is None else out
        self.lease.download(Fetch(array._handle, self.engine), bytes_of(held))
        out[...] = held
        return out


def dispatcher_for(lease: Lease, engine: str, stands_in: bool = False) -> Dispatcher:
    """Make the dispatcher for whichever engine serves a device's arrays."""
    return (WebGpuDispatcher if lease.device.engine_for(engine) == WEBGPU else Dispatcher)(lease, stands_in)
