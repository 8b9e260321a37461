"""An ordinary float32 matmul whose result is checked, and what follows when the check fails."""

from typing import Any

import numpy as np

from ...errors import BadInput
from ...exact import freivalds
from ...exact.arithmetic import compute
from ...exact.freivalds import Matrix
from ...exact.namespace import Exact
from ..lease.lease import Lease
from .record import accuse

_PROOF_ROWS = 8  # computed here, to see whether a suspicion holds


def _multiplied(xp: Any, a: Matrix, b: Matrix) -> Any:
    return (xp.asarray(a) @ xp.asarray(b)).get()


def checked_matmul(lease: Lease, xp: Any, exact: Exact, a: Matrix, b: Matrix) -> Any:
    if not all(
        type(each) in (np.ndarray, np.memmap) and each.ndim == 2 and each.dtype == np.float32 for each in (a, b)
    ):
        raise BadInput("A checked matmul takes two float32 NumPy matrices, since the check needs them on this machine.")
    a, b = np.asarray(a), np.asarray(b)
    product = _multiplied(xp, a, b)
    rows = freivalds.suspicious_rows(a, b, product)[:_PROOF_ROWS]
    if not len(rows):
        return product
    # Honest rounding can fail that check, so from here on only exact results count.
    if freivalds.beyond_rounding(a[rows], b, product[rows], compute(np, "matmul", a[rows], b)):
        raise accuse(lease, "multiplied two matrices wrongly")
    whole = freivalds.whole_matrices(len(a), len(b), b.shape[1])
    if not freivalds.is_product_of_whole(*whole, _multiplied(xp, *whole)):
        raise accuse(lease, "multiplied two matrices in less than float32's precision, or wrongly")
    product = exact.matmul(a, b).get()
    unforeseen = np.random.default_rng().integers(len(a), size=_PROOF_ROWS)
    rows = np.unique(np.concatenate([rows, unforeseen, freivalds.suspicious_rows(a, b, product)]))
    if product[rows].tobytes() != compute(np, "matmul", a[rows], b).tobytes():
        raise accuse(lease, "got an exact matmul wrong")
    return product
