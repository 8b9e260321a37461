"""Float32 matrices on any engine, for the test drive. It writes its own calls, so it needs no PyTorch here."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ...protocol.devices import ARRAYS, TORCH, WEBGPU
from ...protocol.lease import Define, Fetch, Reply, Spec
from ...protocol.ops import arguments, services, tensors
from ..arrays.services import Services
from ..gpu import Gpu, lease_of
from ..lease.lease import Held
from ..lease.templates import Template
from ..lease.uploads import chunks_of

Matrix = np.ndarray[Any, np.dtype[np.float32]]


class Kept(NamedTuple):
    """A matrix on the device."""

    held: Held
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
        self._lease = lease_of(gpu)
        self.engine = next((each for each in (ARRAYS, TORCH) if each in gpu.device.engines), WEBGPU)
        self._services = Services(self._lease, self.engine)
        self._templates: dict[Hashable, Template] = {}

    def _spec(self, rows: int, columns: int) -> Spec:
        return Spec("float32", (rows, columns), (columns, 1) if self.engine == TORCH else ())

    def upload(self, matrix: Matrix) -> Kept:
        spec, chunks = self._spec(*matrix.shape), chunks_of(matrix.data.cast("B"))  # so that no cache has them
        return Kept(self._lease.upload(self.engine, spec, matrix.nbytes, chunks, self._lease.hold), *matrix.shape)

    def download(self, kept: Kept, into: Matrix | None = None) -> Matrix:
        into = np.empty((kept.rows, kept.columns), np.float32) if into is None else into
        self._lease.download(Fetch(kept.held.handle, self.engine), into.data.cast("B"))
        return into

    def _call(self, name: str, operands: list[Kept], rows: int, columns: int) -> Kept:
        shapes = tuple(each[1:] for each in operands)
        offsets: list[bool | int | float] = []
        if self.engine == TORCH:
            operation, rest, keywords = _ON_TENSORS[name]
            args: list[Any] = [[tensors.TENSOR, "float32", shape, (shape[1], 1), 0] for shape in shapes]
            args, offsets = [[tensors.LIST, *args]] if name == "join" else args, [0] * len(operands)
        else:
            operation, rest, keywords = _ON_ARRAYS[name]
            args = [[arguments.ARRAY]] * len(operands)
            args = [[arguments.LIST, *args]] if name == "join" else args
        define = Define(0, self.engine, operation, [*args, *rest], keywords, [self._spec(rows, columns)], [])
        template = self._templates.setdefault((name, shapes), Template(define=define))
        handles = [each.held.handle for each in operands]
        return Kept(self._lease.submit(template, handles, offsets, self._lease.hold), rows, columns)

    def scale(self, matrix: Kept, factors: Matrix) -> Kept:
        """Multiply by one row or one column of factors."""
        return self._call("scale", [matrix, self.upload(factors)], matrix.rows, matrix.columns)

    def matmul(self, left: Kept, right: Kept) -> Kept:
        return self._call("matmul", [left, right], left.rows, right.columns)

    def row_maxima(self, matrix: Kept) -> Kept:
        return self._call("row_maxima", [matrix], matrix.rows, 1)

    def join(self, parts: list[Kept]) -> Kept:
        """Put matrices one under another."""
        return self._call("join", parts, sum(part.rows for part in parts), parts[0].columns)

    def digest(self, kept: Kept) -> object:
        """Wait for what the lender says is the SHA-256 of a matrix."""
        return self._services.ask(services.REVEAL, object, self._services.hold(services.DIGEST, kept.held))

    def wait(self) -> Reply:
        return self._lease.synchronize()
