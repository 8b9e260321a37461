"""The demo's work where there is no screen: solves linear systems on the attached device, and NumPy checks them."""

import contextlib
import sys
import time
from typing import Any

import numpy as np

from ..client.gpu import borrow
from ..errors import Error

_UNKNOWNS, _COLUMNS, _STEPS = 1024, 64, 20
_TOLERANCE = 1e-4
_SECONDS = 2


def conjugate_gradient(xp: Any, a: Any, b: Any) -> Any:
    """Solve a x = b for each column of b. `xp` may be NumPy or a borrowed device; no line waits."""
    x, residual = xp.zeros_like(b), b.copy()
    direction, squared = residual.copy(), (residual * residual).sum(axis=0)
    for _ in range(_STEPS):
        product = a @ direction
        step = squared / (direction * product).sum(axis=0)
        x += step * direction
        residual -= step * product
        previous, squared = squared, (residual * residual).sum(axis=0)
        direction = residual + squared / previous * direction
    return x


def main() -> int:
    random, solved, worst = np.random.default_rng(), 0, 0.0
    with borrow() as gpu:
        xp, deadline = gpu.xp, time.monotonic() + _SECONDS
        with contextlib.suppress(KeyboardInterrupt):
            while not solved or time.monotonic() < deadline:
                m = random.standard_normal((_UNKNOWNS, _UNKNOWNS), np.float32)
                b = random.standard_normal((_UNKNOWNS, _COLUMNS), np.float32)
                on_device = xp.asarray(m)
                a = on_device @ on_device.T / _UNKNOWNS + xp.eye(_UNKNOWNS, dtype=xp.float32)
                x = conjugate_gradient(xp, a, xp.asarray(b)).get()
                # With einsum this check uses no thread pool, which would compete with a lender on the same CPU.
                back = np.einsum("ij,j", m, np.einsum("ij,i", m, x[:, 0])) / _UNKNOWNS + x[:, 0]
                worst = float(np.max([worst, np.linalg.norm(back - b[:, 0]) / np.linalg.norm(b[:, 0])]))
                solved += 1
        print(f"Solved {solved} systems of {_UNKNOWNS:,} unknowns. NumPy's check: worst relative residual {worst:.1e}.")
        print(gpu.report())
    return 0 if worst < _TOLERANCE else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"neargpu: {error}")
