"""Turns array operations into a lease's commands. Each distinct signature is predicted and defined only once."""

from collections import namedtuple
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ...errors import Error, OperationFailed, OutOfMemory, ProtocolError, Unsupported, blended, familiar_type
from ...protocol.devices import ARRAYS
from ...protocol.lease import Call, Define, Fetch, Spec, Upload
from ...protocol.limits import INLINE_BYTES, MAX_DIMENSIONS, MAX_RESULTS
from ...protocol.ops.arrays import blocks, bytes_of, wire_dtype
from ...protocol.ops.operations import OPERATIONS, Operation
from ...protocol.ops.services import STRIDES
from ..lease.lease import Lease
from .array import Array, new_array
from .doubts import Doubt, Reaches, doubt_of
from .place import Device
from .predict import predict
from .services import Services
from .signature import ArrayType, Signature, array_type
from .tokens import Key, Tokenizer, plain_operands

EigResult = namedtuple("EigResult", "eigenvalues eigenvectors")

_handle_of = attrgetter("_handle")
_NO_REACHES: Reaches = {}


class _Template(NamedTuple):
    slot: int
    results: list[ArrayType] | None  # None if the call must wait for them
    gather: Callable[[list[Array]], Any] | None  # None for a single result
    out: int | None  # the input that is returned in place of results
    doubt: Doubt | None


class Dispatcher:
    """`call` takes the lease. The other methods are for code that already has it."""

    engine = ARRAYS
    stands_in = False  # for CuPy. Its arrays then show their values, and move between devices, as CuPy's do
    xp: Any  # the namespace that its arrays belong to

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.device: Any = Device(self)
        self.services = Services(self)
        self._templates: dict[Hashable, _Template] = {}

    @property
    def called(self) -> str:
        return "cupy" if self.stands_in else "gpu.xp"

    def holds(self, dtype: str) -> bool:
        return True

    def default(self, dtype: Any) -> np.dtype[Any]:
        """Return what a new array gets where NumPy's would be of this dtype, float64 or int64."""
        found: np.dtype[Any] = np.dtype(dtype)
        return found

    def spec_of(self, array: ArrayType) -> Spec:
        """Return how the lender holds an array."""
        return array.spec

    def described(self, name: str, inputs: list[Array], spec: Spec) -> ArrayType:
        """Return the type of a result that the lender has described."""
        return array_type(spec.shape, wire_dtype(spec.dtype))

    def strides_of(self, array: Array) -> tuple[int, ...]:
        return self.services.ask(STRIDES, tuple[int, ...], array)

    def foreign(self, operation: str) -> Error:
        where, how = ("device", "cupy.asarray(a)") if self.stands_in else ("lease", "gpu.xp.asarray(a.get())")
        return blended(
            Unsupported, "TypeError", f"{operation} was given an array from another {where}. Copy it with {how}."
        )

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.lease.within(self.run, OPERATIONS[name], args, kwargs)

    def run_named(self, name: str, *args: Any) -> Any:
        return self.run(OPERATIONS[name], args, None)

    def run(self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        lease, operands = self.lease, None if kwargs else plain_operands(self, operation, args)
        if operands is None or (template := self._templates.get(operands[0])) is None:
            tokenizer = Tokenizer(self, operation)
            key = tokenizer.key(args, kwargs)
            inputs, numbers, reaches = tokenizer.arrays, tokenizer.numbers, tokenizer.reaches
            known_as = key if operands is None else operands[0]
            template = self._templates.get(known_as) or self._define(operation, key, known_as)
        else:
            (_, inputs, numbers), reaches = operands, _NO_REACHES
        slot, results, gather, out, doubt = template
        waits = lease.sync or (doubt is not None and doubt(numbers, reaches))
        first = lease.new_handles(MAX_RESULTS if results is None else len(results))
        lease.meter.ops += 1
        if results is not None and gather is None and not waits:  # the usual call, kept short
            result = new_array(self, first, results[0])
            lease.send_call(Call(slot, [*map(_handle_of, inputs)], numbers, first))
            return result
        lease.collect()
        call = Call(slot, [*map(_handle_of, inputs)], numbers, first)
        if results is None:
            reply = lease.ask(call)
            if reply.results is None or not (reply.sequence or len(reply.results) == 1):
                raise ProtocolError(f"{lease.lender.name} did not describe the results of {operation.name}.")
            results = [self.described(operation.name, inputs, spec) for spec in reply.results]
            gather = (EigResult._make if operation.name == "linalg.eig" else tuple) if reply.sequence else None
            arrays = [new_array(self, first + offset, result) for offset, result in enumerate(results)]
        else:
            # Made before the call is queued, so that an interruption cannot leave results that nothing frees.
            arrays = [new_array(self, first + offset, result) for offset, result in enumerate(results)]
            (lease.ask if waits else lease.send)(call)
            if doubt is not None:
                doubt.untried = False
        if out is not None:
            return inputs[out]
        return arrays[0] if gather is None else gather(arrays)

    def predict(self, signature: Signature) -> Any:
        """An engine with fewer operations or dtypes refuses and narrows here."""
        return predict(signature)

    def _define(self, operation: Operation, key: Key, known_as: Hashable) -> _Template:
        signature = Signature(operation, key[1], key[2])
        out = signature.written[0] if "out" in signature.kwargs else None
        try:
            prediction = self.predict(signature)
            doubt = None if prediction is None else doubt_of(signature)
            if out is not None and prediction is not None and prediction.shape != signature.arrays[out].shape:
                raise ValueError(f"a result of shape {prediction.shape} does not fit {signature.arrays[out].shape}")
        except Error:
            raise
        except Exception as error:
            raise blended(OperationFailed, familiar_type(error), f"{operation.name}: {error}") from None

        gather: Callable[[list[Array]], Any] | None = None
        if prediction is None:
            results = None
        elif out is not None or operation.family == "in_place":
            results, gather = [], lambda _: None
        elif isinstance(prediction, ArrayType):
            results = [prediction]
        else:
            results, gather = list(prediction), getattr(prediction, "_make", type(prediction))
        specs = None if results is None else [*map(self.spec_of, results)]
        define = Define(0, self.engine, operation.name, signature.args, signature.kwargs, specs, signature.written)
        for result in results or ():
            _check_dimensions(result)
        slot = self.lease.define(define, self._templates, known_as)
        template = self._templates[known_as] = _Template(slot, results, gather, out, doubt)
        return template

    def convert(self, value: Any, dtype: Any) -> Array:
        """Make a device array of host data, or of nested sequences that may hold device arrays."""
        if isinstance(value, Array):
            if value._dispatcher is not self:
                raise self.foreign("asarray")
            unchanged = dtype is None or np.dtype(dtype) == value.dtype
            return value if unchanged else self.run_named("astype", value, dtype)
        try:
            host = np.asarray(value, dtype)
        except Unsupported:  # NumPy met a device array inside
            return self.convert(self.run_named("stack", [self.convert(item, dtype) for item in value]), dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise blended(OperationFailed, familiar_type(error), f"asarray: {error}") from None
        if host.flags.f_contiguous and not host.flags.c_contiguous:  # keep the order, and copy nothing
            return self.convert(self.run_named("transpose", self.upload(host.T)), None)
        return self.upload(host)

    def upload(self, host: np.ndarray[Any, Any]) -> Array:
        lease, dtype = self.lease, wire_dtype(host.dtype.name)
        lease.collect()
        array = new_array(self, lease.new_handles(1), _check_dimensions(array_type(host.shape, dtype)))
        if host.nbytes <= INLINE_BYTES:
            lease.meter.bytes_up += host.nbytes
            lease.send(Upload(array._handle, self.engine, array._type.spec, host.astype(dtype, copy=False).tobytes()))
        else:
            chunks = (bytes_of(np.ascontiguousarray(block, dtype)) for block in blocks(host))
            lease.upload(Upload(array._handle, self.engine, array._type.spec, None), chunks, host.nbytes)
        lease.meter.ops += 1
        lease.meter.moves += 1
        return array

    def fetch(self, array: Array, out: np.ndarray[Any, Any] | None = None) -> np.ndarray[Any, Any]:
        try:
            host = np.empty(array.shape, array.dtype) if out is None else out
        except (MemoryError, ValueError):
            raise OutOfMemory(f"This machine has no room for an array of shape {array.shape}. Fetch a part.") from None
        self.lease.ask(Fetch(array._handle, self.engine), bytes_of(host))
        return host


def _check_dimensions(result: ArrayType) -> ArrayType:
    if len(result.shape) > MAX_DIMENSIONS or any(length >= 2**63 for length in result.shape):
        raise blended(Unsupported, "ValueError", f"An array of shape {result.shape} is too large. Use a smaller one.")
    return result
