"""Float32 matrices on any engine, for the test drive. It writes its own calls, so it needs no PyTorch here."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ...protocol.devices import ARRAYS, TORCH, WEBGPU
from ...protocol.lease import Call, Define, Fetch, Free, Reply, Spec, Synchronize, Upload
from ...protocol.ops import arguments, services, tensors
from ..gpu import Gpu
from ..lease.uploads import chunks_of

Matrix = np.ndarray[Any, np.dtype[np.float32]]

_INLINE_BYTES = 4 * 4096  # so that the longest row of factors travels in one frame with its calls


class Kept(NamedTuple):
    """A matrix on the device. It stays until it is freed."""

    handle: int
    rows: int
    columns: int


# Each operation's name, the arguments after its matrices, and its keywords.
_ON_ARRAYS: dict[str, tuple[str, list[Any], dict[str, Any]]] = {
    "scale": ("multiply", [], {}),
    "matmul": ("matmul", [], {}),
    "row_maxima": ("max", [], {"axis": 1, "keepdims": True}),
    "join": ("concatenate", [], {}),
}
_ON_TENSORS: dict[str, tuple[str, list[Any], dict[str, Any]]] = {
    "scale": ("mul.Tensor", [], {}),
    "matmul": ("mm", [], {}),
    "row_maxima": ("amax", [[tensors.LIST, 1], True], {}),
    "join": ("cat", [], {}),
}


class Matrices:
    def __init__(self, gpu: Gpu) -> None:
        self._lease = gpu._lease
        self.engine = next((each for each in (ARRAYS, TORCH) if each in gpu.device.engines), WEBGPU)
        self._slots: dict[Hashable, int] = {}

    def _spec(self, rows: int, columns: int) -> Spec:
        return Spec("float32", (rows, columns), (columns, 1) if self.engine == TORCH else ())

    def _new(self, rows: int, columns: int) -> Kept:
        return Kept(self._lease.within(self._lease.new_handles, 1), rows, columns)

    def upload(self, matrix: Matrix) -> Kept:
        lease, data, kept = self._lease, matrix.data.cast("B"), self._new(*matrix.shape)
        command = Upload(kept.handle, self.engine, self._spec(*matrix.shape), None)
        if len(data) <= _INLINE_BYTES:
            command.data = data.tobytes()
            lease.meter.bytes_up += len(data)
            lease.within(lease.send, command)
        else:
            lease.within(lease.upload, command, chunks_of(data), len(data))
        return kept

    def download(self, kept: Kept, into: Matrix | None = None) -> Matrix:
        into = np.empty((kept.rows, kept.columns), np.float32) if into is None else into
        self._lease.within(self._lease.ask, Fetch(kept.handle, self.engine), into.data.cast("B"))
        return into

    def _slot(self, key: Hashable, operation: str, args: list[Any], kwargs: Any, results: list[Spec] | None) -> int:
        if key not in self._slots:
            define = Define(0, self.engine, operation, args, kwargs, results, [])
            self._slots[key] = self._lease.within(self._lease.define, define, self._slots, key)
        return self._slots[key]

    def _call(self, name: str, operands: list[Kept], rows: int, columns: int) -> Kept:
        shapes, result = tuple(each[1:] for each in operands), self._new(rows, columns)
        offsets: list[bool | int | float] = []
        if self.engine == TORCH:
            operation, rest, keywords = _ON_TENSORS[name]
            args: list[Any] = [[tensors.TENSOR, "float32", shape, (shape[1], 1), 0] for shape in shapes]
            args, offsets = [[tensors.LIST, *args]] if name == "join" else args, [0] * len(operands)
        else:
            operation, rest, keywords = _ON_ARRAYS[name]
            args = [[arguments.ARRAY]] * len(operands)
            args = [[arguments.LIST, *args]] if name == "join" else args
        slot = self._slot((name, shapes), operation, [*args, *rest], keywords, [self._spec(rows, columns)])
        self._lease.within(self._lease.send, Call(slot, [each.handle for each in operands], offsets, result.handle))
        self._lease.meter.ops += 1
        return result

    def scale(self, matrix: Kept, factors: Matrix) -> Kept:
        """Multiply by one row or one column of factors."""
        result = self._call("scale", [matrix, sent := self.upload(factors)], matrix.rows, matrix.columns)
        self.free(sent)
        return result

    def matmul(self, left: Kept, right: Kept) -> Kept:
        return self._call("matmul", [left, right], left.rows, right.columns)

    def row_maxima(self, matrix: Kept) -> Kept:
        return self._call("row_maxima", [matrix], matrix.rows, 1)

    def join(self, parts: list[Kept]) -> Kept:
        """Put matrices one under another, and free them."""
        result = self._call("join", parts, sum(part.rows for part in parts), parts[0].columns)
        self.free(*parts)
        return result

    def digest(self, kept: Kept) -> object:
        """Wait for what the lender says is the SHA-256 of a matrix."""
        lease, held = self._lease, self._new(0, 0)
        hashing = self._slot(services.DIGEST, services.DIGEST, [], {}, [Spec("bool", ())])
        revealing = self._slot(services.REVEAL, services.REVEAL, [], {}, None)
        lease.within(lease.send, Call(hashing, [kept.handle], [], held.handle))
        reply: Reply = lease.within(lease.ask, Call(revealing, [held.handle], [], 0))
        self.free(held)
        return reply.value

    def free(self, *matrices: Kept) -> None:
        self._lease.within(self._lease.send, Free([each.handle for each in matrices]))

    def wait(self) -> Reply:
        return self._lease.within(self._lease.ask, Synchronize())
