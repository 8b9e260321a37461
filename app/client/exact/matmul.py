"""An ordinary float32 matmul whose result is checked, and what follows when the check fails."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import BadInput
from ...exact import freivalds
from ...exact.arithmetic import compute
from ...exact.freivalds import Matrix
from .record import accuse

if TYPE_CHECKING:
    from ..gpu import Gpu

_PROOF_ROWS = 8  # computed here, to see whether a suspicion holds


def _multiplied(gpu: "Gpu", a: Matrix, b: Matrix) -> Any:
    return (gpu.xp.asarray(a) @ gpu.xp.asarray(b)).get()


def checked_matmul(gpu: "Gpu", a: Matrix, b: Matrix) -> Any:
    if not all(
        type(each) in (np.ndarray, np.memmap) and each.ndim == 2 and each.dtype == np.float32 for each in (a, b)
    ):
        raise BadInput("A checked matmul takes two float32 NumPy matrices, since the check needs them on this machine.")
    a, b = np.asarray(a), np.asarray(b)
    product = _multiplied(gpu, a, b)
    rows = freivalds.suspicious_rows(a, b, product)[:_PROOF_ROWS]
    if not len(rows):
        return product
    # Honest rounding can fail that check, so from here on only exact results count.
    if freivalds.beyond_rounding(a[rows], b, product[rows], compute(np, "matmul", a[rows], b)):
        raise accuse(gpu, "multiplied two matrices wrongly")
    whole = freivalds.whole_matrices(len(a), len(b), b.shape[1])
    if not freivalds.is_product_of_whole(*whole, _multiplied(gpu, *whole)):
        raise accuse(gpu, "multiplied two matrices in less than float32's precision, or wrongly")
    product = gpu.exact.matmul(a, b).get()
    unforeseen = np.random.default_rng().integers(len(a), size=_PROOF_ROWS)
    rows = np.unique(np.concatenate([rows, unforeseen, freivalds.suspicious_rows(a, b, product)]))
    if product[rows].tobytes() != compute(np, "matmul", a[rows], b).tobytes():
        raise accuse(gpu, "got an exact matmul wrong")
    return product
