"""Zooms into the Mandelbrot set on the borrowed device, and checks a row of the first picture against NumPy."""

import sys
import time
from typing import Any

import numpy as np
from picture import coloured, show

import neargpu

WIDTH, HEIGHT, STEPS = 640, 400, 160
CENTRE = -0.7453, 0.1127


def steps_inside(xp: Any, x: Any, y: Any) -> Any:
    """Count the steps before each point escapes. `xp` is NumPy, or its namesake on the borrowed device."""
    real, imaginary, count = x + 0 * y, y + 0 * x, 0 * (x + y)
    for _ in range(STEPS):
        across, up = real * real, imaginary * imaginary
        inside = across + up < 4
        count += inside
        real, imaginary = xp.where(inside, across - up + x, 2), xp.where(inside, 2 * real * imaginary + y, 2)
    return count


def main(seconds: float = 15) -> None:
    with neargpu.borrow() as gpu:
        print(f"Zooming in for {seconds:.0f} s, on {gpu.device.name} on {gpu.peer}.")
        started, pictures = time.monotonic(), 0
        while (share := (time.monotonic() - started) / seconds) < 1 or not pictures:
            reach = 1.6 * 0.004 ** min(share, 1)
            x = (CENTRE[0] + np.linspace(-reach, reach, WIDTH)).astype(np.float32)[None]
            y = (CENTRE[1] + np.linspace(reach, -reach, HEIGHT) * HEIGHT / WIDTH).astype(np.float32)[:, None]
            count = steps_inside(gpu.xp, gpu.xp.asarray(x), gpu.xp.asarray(y)).get()
            show(coloured(np.sqrt(count / STEPS), "0b1030", "1763d1", "e8ecf2", "f2b04c", "c23a52", "11151b"))
            if not pictures:
                same = np.mean(steps_inside(np, x, y[HEIGHT // 2]) == count[HEIGHT // 2])
                print(f"In the middle row, {same:.1%} of the points are just as NumPy has them here.")
            pictures += 1
        print(f"Drew {pictures:,} pictures of {WIDTH * HEIGHT:,} points, with {STEPS} steps for each.")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
