"""Adds float64 terms with no error, and rounds the total once to float32.

The terms are cut into whole-number digits on a grid of powers of two. Digits are so short that they add up exactly in
float64, in any order, so the device's own `sum` may do it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .floats import exponent_above, narrow, power_of_two


def spare_bits(count: int) -> int:
    """Return how long whole numbers can be, if the sum of `count` of them is to stay within 2**52."""
    return 52 - count.bit_length()


def digits(xp: Any, terms: Any, axis: int, width: int) -> tuple[Any, Iterator[Any]]:
    """Return each line's unit, and arrays of digits: a term is the sum of digit[i] * unit / 2**(i * width)."""
    unit = power_of_two(exponent_above(xp.abs(terms).max(axis, keepdims=True)) - width)

    def cut(rest: Any) -> Iterator[Any]:
        while True:
            yield (digit := xp.rint(rest))
            rest -= digit
            if not rest.any():
                return
            rest *= 2.0**width

    return unit, cut(terms / unit)


def partial_sums(xp: Any, rows: Any) -> Any:
    """Return a few columns whose rows have exactly the same sums."""
    width = spare_bits(rows.shape[1])
    unit, parts = digits(xp, rows, 1, width)
    return xp.stack([part.sum(1) * 2.0 ** (-at * width) for at, part in enumerate(parts)], 1) * unit


def rounded_sums(xp: Any, terms: Any, axis: int) -> Any:
    """Sum a matrix of finite terms along an axis, and round each total once to float32."""
    width = spare_bits(terms.shape[axis])
    unit, parts = digits(xp, terms, axis, width)
    limbs = [part.sum(axis) for part in parts]
    for at in range(len(limbs) - 1, 0, -1):  # after which no limb is more than half a unit of the one before
        carry = xp.rint(limbs[at] / 2.0**width)
        limbs[at] -= carry * 2.0**width
        limbs[at - 1] += carry
    total, lost = limbs[0], xp.zeros_like(limbs[0])
    for at, limb in enumerate(limbs[1:], 1):
        # Once an addition has lost something, the later limbs are too small to change which way the rest lies.
        term = xp.where(lost == 0, limb * 2.0 ** (-at * width), 0.0)
        before, total = total, total + term
        lost += term - (total - before)
    # An inexact total is made odd, so that it cannot pass for a tie between two float32s.
    bits = total.view(np.int64)
    nudge = xp.where((lost != 0) & (bits & 1 == 0), xp.where((lost > 0) == (total > 0), 1, -1), 0)
    return narrow(xp, (bits + nudge).view(np.float64) * unit.reshape(-1) + 0.0)
