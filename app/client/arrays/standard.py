"""What the Python array API standard adds to the functions that NumPy and CuPy share, made of those."""

import functools
import math
from collections import namedtuple
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...errors import BadInput
from ...protocol.limits import MAX_DIMENSIONS
from . import shapes
from .array import Array, mistake
from .creation import Functions

UniqueAll = namedtuple("UniqueAll", "values indices inverse_indices counts")
UniqueCounts = namedtuple("UniqueCounts", "values counts")
UniqueInverse = namedtuple("UniqueInverse", "values inverse_indices")

_STANDARD_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128"


class Standard(Functions):
    def _info(self) -> Any:
        def dtypes(*, device: Any = None, kind: Any = None) -> dict[str, Any]:
            held = [np.dtype(name) for name in _STANDARD_DTYPES.split() if self._place.on(device).holds(name)]
            return {dtype.name: dtype for dtype in held if kind is None or np.isdtype(dtype, kind)}

        def default_dtypes(*, device: Any = None) -> dict[str, Any]:
            kinds = {"real floating": "f", "complex floating": "c", "integral": "i", "indexing": "i"}
            widest = {dtype.kind: dtype for dtype in dtypes(device=device).values()}
            return {name: widest[kind] for name, kind in kinds.items() if kind in widest}

        def capabilities() -> dict[str, Any]:
            whole = self._place.current().holds("int64")
            return {"boolean indexing": whole, "data-dependent shapes": whole, "max dimensions": MAX_DIMENSIONS}

        return SimpleNamespace(
            capabilities=capabilities,
            default_device=lambda: self._place.current().device,
            devices=lambda: [self._place.current().device],
            dtypes=dtypes,
            default_dtypes=default_dtypes,
        )

    def finfo(self, dtype: Any, /) -> Any:
        return np.finfo(dtype.dtype if isinstance(dtype, Array) else dtype)

    def iinfo(self, dtype: Any, /) -> Any:
        return np.iinfo(dtype.dtype if isinstance(dtype, Array) else dtype)

    def clip(self, a: Any, min: Any = None, max: Any = None, out: Any = None, **older: Any) -> Any:
        low, high = older.pop("a_min", min), older.pop("a_max", max)
        if low is None and high is None and out is None and not older:  # which CuPy refuses
            return self._call("copy", a)
        return self._call("clip", a, low, high, out, **older)

    def where(self, condition: Any, x: Any = None, y: Any = None) -> Any:
        if (x is None) != (y is None):
            raise mistake(ValueError, "where takes both x and y, or neither.")
        return self._call("nonzero", condition) if x is None else self._call("where", condition, x, y)

    def take_along_axis(self, arr: Any, indices: Any, axis: int | None = -1) -> Any:
        return self._call("take_along_axis", arr, indices, axis)

    def reshape(
        self, a: Any, shape: Any = None, order: str = "C", *, copy: bool | None = None, newshape: Any = None
    ) -> Any:
        shape = newshape if shape is None else shape
        reshaped = self._call("reshape", self._call("copy", a, order) if copy else a, shape, order)
        if copy is False and reshaped.size and not self._call("may_share_memory", a, reshaped):
            raise mistake(ValueError, "This reshape needs a copy. Leave out copy=False.")
        return reshaped

    def expand_dims(self, a: Any, axis: Any = 0) -> Any:
        return self._call("expand_dims", a, axis)

    def unstack(self, x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
        return tuple(self._call("moveaxis", x, axis, 0))

    def count_nonzero(self, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if keepdims:
            return self._call("not_equal", a, False).sum(axis, keepdims=True)
        return self._call("count_nonzero", a, axis)

    def _spread(
        self,
        name: str,
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        return self._call(name, a, axis, dtype, out, ddof if correction is None else correction, keepdims)

    std = functools.partialmethod(_spread, "std")
    var = functools.partialmethod(_spread, "var")

    def sort(
        self, a: Any, axis: Any = -1, kind: Any = None, *, stable: bool | None = None, descending: bool = False
    ) -> Any:
        if descending:
            return self._call("take_along_axis", a, self.argsort(a, axis, descending=True), axis)
        return self._call("sort", a, axis, "stable" if stable else kind)

    def argsort(
        self, a: Any, axis: Any = -1, kind: Any = None, *, stable: bool | None = None, descending: bool = False
    ) -> Any:
        if not descending:
            return self._call("argsort", a, axis, "stable" if stable else kind)
        a, axis = (self._call("ravel", a), 0) if axis is None else (a, axis)
        backwards = self._call("argsort", self._call("flip", a, axis), axis, "stable")  # so that ties keep their order
        return a.shape[axis] - 1 - self._call("flip", backwards, axis)

    def _cumulative(
        self, name: str, initial: int, x: Array, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            raise mistake(ValueError, "An array of several dimensions needs an axis. Give one.")
        totals = self._call(name, x, axis, dtype)
        if not include_initial:
            return totals
        first = self._call("full", shapes.replaced(totals.shape, axis or 0, 1), initial, totals.dtype, device=x.device)
        return self._call("concatenate", [first, totals], axis or 0)

    cumulative_sum = functools.partialmethod(_cumulative, "cumsum", 0)
    cumulative_prod = functools.partialmethod(_cumulative, "cumprod", 1)

    def vecdot(self, x1: Array, x2: Array, /, *, axis: int = -1) -> Any:
        a, b = (self._call("moveaxis", x, axis, -1) for x in (x1, x2))
        if a.shape[-1] != b.shape[-1]:
            raise mistake(ValueError, f"vecdot: shapes {x1.shape} and {x2.shape} differ along axis {axis}")
        products = (a.conj() if a.dtype.kind == "c" else a) * b
        return products.any(-1) if products.dtype == bool else products.sum(-1, products.dtype)

    def _unique(self, x: Array, **wanted: bool) -> Any:
        return self._call("unique", x, equal_nan=False, **wanted)

    def unique_values(self, x: Array, /) -> Any:
        return self._unique(x)

    def unique_counts(self, x: Array, /) -> Any:
        return UniqueCounts(*self._unique(x, return_counts=True))

    def unique_inverse(self, x: Array, /) -> Any:
        values, inverse = self._unique(x, return_inverse=True)
        return UniqueInverse(values, inverse.reshape(x.shape))

    def unique_all(self, x: Array, /) -> Any:
        values, first, inverse, counts = self._unique(x, return_index=True, return_inverse=True, return_counts=True)
        return UniqueAll(values, first, inverse.reshape(x.shape), counts)


class Linalg(Functions):
    LinAlgError = np.linalg.LinAlgError

    def matmul(self, x1: Any, x2: Any, /) -> Any:
        return self._call("matmul", x1, x2)

    def matrix_transpose(self, x: Any, /) -> Any:
        return self._call("matrix_transpose", x)

    def tensordot(self, x1: Any, x2: Any, /, *, axes: Any = 2) -> Any:
        return self._call("tensordot", x1, x2, axes)

    def vecdot(self, x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
        return self._xp.vecdot(x1, x2, axis=axis)

    def multi_dot(self, arrays: Any) -> Any:
        return functools.reduce(self.matmul, arrays)

    def outer(self, x1: Array, x2: Array, /) -> Any:
        if (x1.ndim, x2.ndim) != (1, 1):
            raise mistake(ValueError, f"linalg.outer takes two vectors, not shapes {x1.shape} and {x2.shape}.")
        return self._call("outer", x1, x2)

    def cross(self, x1: Array, x2: Array, /, *, axis: int = -1) -> Any:
        if (x1.shape[axis], x2.shape[axis]) != (3, 3):
            raise mistake(
                ValueError, f"linalg.cross takes vectors of three elements, not shapes {x1.shape} and {x2.shape}."
            )
        return self._call("cross", x1, x2, axis=axis)

    def diagonal(self, x: Any, /, *, offset: int = 0) -> Any:
        return self._call("diagonal", x, offset, -2, -1)

    def trace(self, x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
        return self.diagonal(x, offset=offset).sum(-1, dtype)

    def cholesky(self, a: Any, /, *, upper: bool = False) -> Any:
        return self._call("linalg.cholesky", a.mT.conj()).mT.conj() if upper else self._call("linalg.cholesky", a)

    def svdvals(self, x: Any, /) -> Any:
        return self._call("linalg.svd", x, compute_uv=False)

    def _relative(self, a: Array, rtol: Any) -> Any:
        return max(a.shape[-2:]) * float(np.finfo(np.result_type(a.dtype, 1.0)).eps) if rtol is None else rtol

    def pinv(self, a: Array, rcond: Any = None, *, rtol: Any = ...) -> Any:
        return self._call("linalg.pinv", a, rcond if rtol is ... else self._relative(a, rtol))

    def matrix_rank(self, A: Array, tol: Any = None, *, rtol: Any = None) -> Any:
        if A.ndim < 2 or (tol is not None and not isinstance(tol, Array)):
            return self._call("linalg.matrix_rank", A, tol)
        if tol is not None and rtol is not None:
            raise BadInput("matrix_rank takes tol or rtol. Leave one out.")
        values, bound = self.svdvals(A), self._relative(A, rtol) if tol is None else tol
        bound = bound[..., None] if isinstance(bound, Array) else bound
        return (values > (values[..., :1] * bound if tol is None else bound)).sum(-1)

    def matrix_norm(self, x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
        return self._call("linalg.norm", x, ord, (-2, -1), keepdims)

    def vector_norm(self, x: Array, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
        axes = shapes.axes_of(axis, x.ndim)
        rest = [each for each in range(x.ndim) if each not in axes]
        length = math.prod(x.shape[at] for at in axes)
        rows = x.transpose([*rest, *axes]).reshape([*(x.shape[at] for at in rest), length])
        return self._call("linalg.norm", rows, ord, -1).reshape(shapes.reduced(x.shape, axes, keepdims))
