"""Solves a linear system on the attached GPU, and with NumPy to compare.

neargpu run examples/conjugate_gradient.py
"""

from typing import Any

import numpy as np

import neargpu


def solve(xp: Any, a: Any, b: Any) -> Any:
    """The same lines run on NumPy and on a borrowed device."""
    x, residual = xp.zeros_like(b), b.copy()
    direction, squared = b.copy(), b @ b
    while xp.sqrt(squared) > 1e-10:  # the only line that waits for the lender
        product = a @ direction
        step = squared / (direction @ product)
        x += step * direction
        residual -= step * product
        previous, squared = squared, residual @ residual
        direction = residual + squared / previous * direction
    return x


random = np.random.default_rng(0)
m = random.standard_normal((1000, 1000))
a, b = m @ m.T / 1000 + np.eye(1000), random.standard_normal(1000)

with neargpu.borrow() as gpu:
    x = solve(gpu.xp, gpu.xp.asarray(a), gpu.xp.asarray(b)).get()

print(f"Largest difference from numpy.linalg.solve: {abs(x - np.linalg.solve(a, b)).max():.1e}")
