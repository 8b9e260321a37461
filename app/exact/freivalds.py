"""Checks a float32 product C = A @ B in the time of a few passes over it, by Freivalds' method: C v against A (B v).

The vectors are drawn after C has arrived, so a lender cannot fit its errors to them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

Matrix = np.ndarray[Any, Any]

_VECTORS = 8
_BLOCK = 2**16  # elements made float64 at a time, which stay in the cache
_UNIT = 2.0**-24  # of float32's rounding
_FLUSHED = 2.0**-126  # a GPU may take anything smaller for zero


def _blocks(matrix: Matrix) -> Iterator[Matrix]:
    step = max(1, _BLOCK // max(1, matrix.shape[1]))
    return (matrix[start : start + step].astype(np.float64) for start in range(0, len(matrix), step))


def _times(matrix: Matrix, vectors: Matrix, squares: Matrix) -> list[Matrix]:
    """Return `matrix @ vectors` and `matrix**2 @ squares`, in one pass."""
    parts = ((each @ vectors, np.square(each, each) @ squares) for each in _blocks(matrix))
    return [np.concatenate(each) for each in zip(*parts, strict=True)]


def _residues(a: Matrix, b: Matrix, c: Matrix, vectors: Matrix) -> tuple[Matrix, Matrix]:
    """Return the typical size of each row of (C - A B) v, and the length of row that its rounding is relative to."""
    # Each column counts alike, or a large one would hide any error in the rest.
    lengths = np.sqrt(sum(np.einsum("ij,ij->j", each, each) for each in _blocks(b)))
    weights = np.where((lengths > 0) & np.isfinite(lengths), 1 / lengths, 1.0)
    vectors = vectors * weights[:, None]
    true, uncancelled = _times(a, *_times(b, vectors, weights**2))
    found = np.concatenate([each @ vectors for each in _blocks(c)])
    return np.sqrt(np.square(found - true).mean(1)), np.sqrt(np.maximum(np.square(true).mean(1), uncancelled))


def suspicious_rows(a: Matrix, b: Matrix, c: Matrix) -> Matrix:
    """Return the rows that are further off than float32 usually is, the worst first. That is not yet proof."""
    if not (a.size and c.size):
        return np.flatnonzero(c.any(1))
    with np.errstate(all="ignore"):
        residue, length = _residues(a, b, c, np.random.default_rng().standard_normal((b.shape[1], _VECTORS)))
        excess = np.where(residue == 0, 0, residue / (2 * _UNIT * np.sqrt(len(b)) * length))
    rows = np.flatnonzero(~(excess <= 1) | ~np.isfinite(length))
    return rows[np.argsort(-np.nan_to_num(excess[rows], nan=np.inf))]


def beyond_rounding(a: Matrix, b: Matrix, c: Matrix, exact: Matrix) -> bool:
    """Whether an entry of `c` is further from the `exact` product than any order of float32 operations could put it."""
    with np.errstate(all="ignore"):
        left, right, steps = np.abs(a, dtype=np.float64), np.abs(b, dtype=np.float64), (len(b) + 2) * _UNIT
        magnitude = left @ right
        bound = magnitude * 2 * np.expm1(steps) + 2 * _FLUSHED * (2 * len(b) + left.sum(1)[:, None] + right.sum(0))
        return bool((~(np.abs(c - exact.astype(np.float64)) <= bound) & (magnitude + bound < 2.0**127)).any())


def whole_matrices(rows: int, inner: int, columns: int) -> tuple[Matrix, Matrix]:
    """Return matrices whose product float32 gets exactly in any order, and which TF32 or half precision cannot hold."""
    random = np.random.default_rng()
    a = random.integers(-4095, 4096, (rows, inner), np.int16) | 1
    b = random.integers(-1, 2, (inner, columns), np.int8)
    b[random.permutation(inner)[4096:]] = 0  # so that no partial sum passes 2**24
    return a.astype(np.float32), b.astype(np.float32)


def is_product_of_whole(a: Matrix, b: Matrix, c: Matrix) -> bool:
    """Check a product of `whole_matrices`, exactly in float64. A wrong one passes once in 2**64."""
    vectors = np.random.default_rng().integers(0, 256, (b.shape[1], _VECTORS)).astype(np.float64)
    with np.errstate(all="ignore"):
        pieces = (slice(start, start + 2**20) for start in range(0, b.shape[1], 2**20))
        whole = bool((c == np.rint(c)).all())
        return whole and all(np.array_equal(c[:, at] @ vectors[at], a @ (b[:, at] @ vectors[at])) for at in pieces)
