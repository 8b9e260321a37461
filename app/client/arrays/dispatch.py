"""Turns array operations into a lease's commands. Each distinct signature is predicted and defined only once."""

import functools
from collections import namedtuple
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from ...errors import (
    Error,
    LenderLost,
    OperationFailed,
    OutOfMemory,
    ProtocolError,
    Unsupported,
    blended,
    familiar_type,
)
from ...protocol.devices import ARRAYS
from ...protocol.lease import Define, Fetch, Reply, Spec
from ...protocol.limits import INLINE_BYTES, MAX_DIMENSIONS
from ...protocol.ops.arrays import blocks, bytes_of, wire_dtype
from ...protocol.ops.operations import OPERATIONS, Operation
from ...protocol.ops.services import STRIDES
from ..lease.lease import Lease
from ..lease.templates import Template
from .array import Array, Owner, new_array
from .doubts import Doubt, Reaches, doubt_of
from .predict import predict
from .services import Services
from .signature import ArrayType, Signature, array_type
from .tokens import Key, Tokenizer, plain_operands

T = TypeVar("T")
EigResult = namedtuple("EigResult", "eigenvalues eigenvectors")

_handle_of = attrgetter("_handle")
_NO_REACHES: Reaches = {}


@dataclass(slots=True, eq=False, kw_only=True)
class _Template(Template):
    make: Callable[[int], Any] | None  # its results. None if the lender must describe them
    out: int | None  # the input that is returned in place of results
    doubt: Doubt | None


class Device:
    """What `.device` gives for an array of `gpu.xp`."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._served_by = dispatcher

    def __repr__(self) -> str:
        return f"<{self._served_by.lease.label}>"


class Dispatcher(Owner):
    engine = ARRAYS
    xp: Any  # the namespace that its arrays belong to

    def __init__(self, lease: Lease, stands_in: bool) -> None:
        self.lease = lease
        self.stands_in = stands_in  # for CuPy. Its arrays then show their values, and move between devices
        self.device: Any = Device(self)
        self.services = Services(lease, self.engine)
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

    def handle_of(self, array: Array) -> int:
        return int(_handle_of(array))

    def strides_of(self, array: Array) -> tuple[int, ...]:
        return self.services.ask(STRIDES, tuple[int, ...], array)

    def foreign(self, operation: str, array: Array) -> Error:
        for lease in (array._dispatcher.lease, self.lease):
            if isinstance(lease.ending, LenderLost):
                return lease.gone()
        where, how = ("device", "cupy.asarray(a)") if self.stands_in else ("lease", "gpu.xp.asarray(a.get())")
        return blended(
            Unsupported, "TypeError", f"{operation} was given an array from another {where}. Copy it with {how}."
        )

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.run(OPERATIONS[name], args, kwargs)

    def run(self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        began = perf_counter()
        operands = None if kwargs else plain_operands(self, operation, args)
        if operands is None or (template := self._templates.get(operands[0])) is None:
            tokenizer = Tokenizer(self, operation)
            key = tokenizer.key(args, kwargs)
            inputs, numbers, reaches = tokenizer.arrays, tokenizer.numbers, tokenizer.reaches
            known_as = key if operands is None else operands[0]
            template = self._templates.get(known_as) or self._define(operation, key, known_as, began)
        else:
            (_, inputs, numbers), reaches = operands, _NO_REACHES
        handles, make, doubt = [*map(_handle_of, inputs)], template.make, template.doubt
        if make is None:
            make_described = functools.partial(self._make_described, operation.name, inputs)
            results = self.lease.request(template, handles, numbers, make_described, began)[0]
        elif doubt is not None and doubt(numbers, reaches):
            results = self.lease.request(template, handles, numbers, make, began)[0]
            doubt.untried = False
        else:
            results = self.lease.submit(template, handles, numbers, make, began)
        return results if template.out is None else inputs[template.out]

    def make(self, types: Iterable[ArrayType], gather: Callable[[list[Array]], T], first: int) -> T:
        """Make the arrays that own a run of handles."""
        return gather([new_array(self, each, handle) for handle, each in enumerate(types, first)])

    def _make_described(self, name: str, inputs: list[Array], first: int, reply: Reply) -> Any:
        if reply.results is None or not (reply.sequence or len(reply.results) == 1):
            raise ProtocolError(f"{self.lease.lender.name} did not describe the results of {name}.")
        gather: Any = (EigResult._make if name == "linalg.eig" else tuple) if reply.sequence else itemgetter(0)
        return self.make([self.described(name, inputs, spec) for spec in reply.results], gather, first)

    def predict(self, signature: Signature) -> Any:
        """Return the types of a call's results. An engine with fewer operations or dtypes refuses and narrows here."""
        return predict(signature)

    def _define(self, operation: Operation, key: Key, known_as: Hashable, began: float) -> _Template:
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

        make: Callable[[int], Any] | None
        if prediction is None:
            results, make = None, None
        elif out is not None or operation.family == "in_place":
            results, make = [], lambda first: None
        elif isinstance(prediction, ArrayType):
            results, make = [prediction], functools.partial(new_array, self, prediction)
        else:
            results = list(prediction)
            make = functools.partial(self.make, results, getattr(prediction, "_make", type(prediction)))
        specs = None if results is None else [self.spec_of(_check_dimensions(each)) for each in results]
        define = Define(0, self.engine, operation.name, signature.args, signature.kwargs, specs, signature.written)
        template = _Template(define=define, make=make, out=out, doubt=doubt)
        self.lease.define(template, self._templates, known_as, began)
        return template

    def convert(self, value: Any, dtype: Any) -> Array:
        """Make a device array of host data, or of nested sequences that may hold device arrays."""
        if isinstance(value, Array):
            if value._dispatcher.lease is not self.lease:
                raise self.foreign("asarray", value)
            unchanged = dtype is None or np.dtype(dtype) == value.dtype
            return value if unchanged else self.call("astype", value, dtype)
        try:
            host = np.asarray(value, dtype)
        except Unsupported:  # NumPy met a device array inside
            return self.convert(self.call("stack", [self.convert(item, dtype) for item in value]), dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise blended(OperationFailed, familiar_type(error), f"asarray: {error}") from None
        if host.flags.f_contiguous and not host.flags.c_contiguous:  # keep the order, and copy nothing
            return self.convert(self.call("transpose", self.upload(host.T)), None)
        return self.upload(host)

    def upload(self, host: np.ndarray[Any, Any]) -> Array:
        kind = _check_dimensions(array_type(host.shape, wire_dtype(host.dtype.name)))
        data: Iterable[memoryview] = (bytes_of(np.ascontiguousarray(block, kind.dtype)) for block in blocks(host))
        if host.nbytes <= INLINE_BYTES:  # the quicker way for a few numbers
            data = [memoryview(host.astype(kind.dtype, copy=False).tobytes())]
        return self.lease.upload(self.engine, kind.spec, host.nbytes, data, functools.partial(new_array, self, kind))

    def fetch(self, array: Array, out: np.ndarray[Any, Any] | None = None) -> np.ndarray[Any, Any]:
        try:
            host = np.empty(array.shape, array.dtype) if out is None else out
        except (MemoryError, ValueError):
            raise OutOfMemory(f"This machine has no room for an array of shape {array.shape}. Fetch a part.") from None
        self.lease.download(Fetch(array._handle, self.engine), bytes_of(host))
        return host


def _check_dimensions(result: ArrayType) -> ArrayType:
    if len(result.shape) > MAX_DIMENSIONS or any(length >= 2**63 for length in result.shape):
        raise blended(Unsupported, "ValueError", f"An array of shape {result.shape} is too large. Use a smaller one.")
    return result
