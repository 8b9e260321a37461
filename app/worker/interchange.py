"""Makes an array and a tensor that have the same memory. Only a lease that has started both engines comes here."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from ..errors import OperationFailed, ProtocolError
from ..protocol.lease import Define, Spec
from ..protocol.ops.services import TO_ARRAY
from .engine import Prepared
from .handles import Handles

if TYPE_CHECKING:
    from .engines.arrays.engine import ArrayEngine
    from .engines.pytorch.engine import TorchEngine


class Interchange:
    """Stands where an engine would. Shared memory goes by the array's key, so it is counted and poisoned as one."""

    def __init__(self, arrays: "ArrayEngine", tensors: "TorchEngine", handles: Handles) -> None:
        self._arrays, self._tensors, self._handles = arrays, tensors, handles

    def prepare(self, define: Define) -> Prepared:
        if define.results is None or len(define.results) != 1:
            raise ProtocolError("It has one result.")
        (spec,) = define.results
        if define.operation == TO_ARRAY:
            return Prepared(lambda inputs, numbers: self._to_array(inputs[0], spec, int(numbers[0])), 0)
        return Prepared(lambda inputs, _: self._to_tensor(inputs[0], spec), 0)

    def _to_array(self, stored: Any, spec: Spec, offset: int) -> Any:
        self._tensors.check_view(stored, spec, offset)
        if stored.shared is None:
            key = self._tensors.storage(stored)[0]
            self._tensors.share(stored, self._arrays.from_dlpack(stored.part(0, stored.nbytes)))
            self._handles.rename(key, self.storage(stored)[0])
        return self._arrays.view_of(stored.shared, spec, offset)

    def _to_tensor(self, array: Any, spec: Spec) -> Any:
        stored = self._tensors.share(None, self._arrays.bytes_under(array))
        if stored.nbytes != self._tensors.size_of(spec):
            raise OperationFailed("The array lies otherwise in memory than the borrower expects.")
        return stored

    def storage(self, value: Any) -> tuple[Hashable, int]:
        return self._arrays.storage(getattr(value, "shared", value))

    def describe(self, value: Any) -> Spec:
        raise ProtocolError("It has one result.")
