"""Every operation of protocol/ops/exact.py, on NumPy or CuPy. The lender and the borrower run this same code."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import Unsupported, blended
from . import products
from .elementwise import ELEMENTWISE, ranked, ranks
from .floats import narrow, piece_size, widen
from .sums import partial_sums, rounded_sums


def _each_element(xp: Any, name: str, *operands: Any) -> Any:
    shape, step = np.broadcast_shapes(*(each.shape for each in operands)), piece_size(xp)
    flat = [xp.broadcast_to(each, shape).reshape(-1) for each in operands]
    result = xp.zeros(math.prod(shape), np.float32)
    for start in range(0, len(result), step):
        result[start : start + step] = ELEMENTWISE[name](xp, *(each[start : start + step] for each in flat))
    return result.reshape(shape)


def _sum_rows(xp: Any, rows: Any) -> Any:
    """Sum each row. A long one is first made short, a piece at a time, so that its temporaries stay small."""
    special, terms, step = xp.zeros(len(rows)), [], piece_size(xp)
    for start in range(0, rows.shape[1], step):
        wide = widen(xp, rows[:, start : start + step])
        if not (finite := xp.isfinite(wide)).all():
            special, wide = special + xp.where(finite, 0.0, wide).sum(1), xp.where(finite, wide, 0.0)
        terms.append(wide if rows.shape[1] <= step else partial_sums(xp, wide))
    total = rounded_sums(xp, xp.concatenate(terms, 1), 1).view(np.int32)
    return xp.where(special == 0, total, narrow(xp, special).view(np.int32)).view(np.float32)


def _max_rows(xp: Any, rows: Any) -> Any:
    return ranked(xp, ranks(xp, rows).max(1))


def _along_the_last_axis(xp: Any, name: str, x: Any) -> Any:
    *shape, length = x.shape
    if name == "max" and not length:
        raise ValueError("an empty axis has no maximum")
    rows, result = x.reshape(math.prod(shape), length), xp.zeros(math.prod(shape), np.float32)
    step, reduce = max(1, piece_size(xp) // max(1, length)), _sum_rows if name == "sum" else _max_rows
    for start in range(0, len(rows) if length else 0, step):
        result[start : start + step] = reduce(xp, rows[start : start + step])
    return result.reshape(shape)


def _matmul(xp: Any, name: str, a: Any, b: Any) -> Any:
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"shapes {a.shape} and {b.shape} are not matrices that can be multiplied")
    if a.ndim == b.ndim == 2:
        return products.matmul(xp, a, b)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (xp.broadcast_to(each, batch + each.shape[-2:]) for each in (a, b))
    result = xp.zeros((*batch, a.shape[-2], b.shape[-1]), np.float32)
    for at in np.ndindex(batch) if result.size else ():
        result[at] = products.matmul(xp, a[at], b[at])
    return result


_KINDS: dict[str, Callable[..., Any]] = {"matmul": _matmul, "sum": _along_the_last_axis, "max": _along_the_last_axis}


def compute(xp: Any, name: str, *operands: Any) -> Any:
    if not all(isinstance(each, xp.ndarray) and each.dtype == np.float32 for each in operands):
        raise blended(Unsupported, "TypeError", "Exact arithmetic is on float32 arrays. Convert them first.")
    with np.errstate(all="ignore"):
        kind: Callable[..., Any] = _KINDS.get(name, _each_element)
        return kind(xp, name, *operands)
