"""Sends waves through two slits, on the borrowed device. Only the pictures cross the network."""

import sys
import time

import numpy as np
from picture import coloured, show

import neargpu

WIDTH, HEIGHT, WALL, STEPS_A_PICTURE = 640, 400, 150, 10


def main(seconds: float = 15) -> None:
    y, x = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)
    wall = (abs(x - WALL) < 3) & (abs(abs(y - HEIGHT / 2) - 40) > 8)
    to_edge = np.minimum(np.minimum(x, WIDTH - x), np.minimum(y, HEIGHT - y))
    calm = (1 - 0.12 * np.clip(1 - to_edge / 40, 0, 1) ** 2) * ~wall  # the edges swallow what reaches them
    spring = np.exp(-((x - 70) ** 2 + (y - HEIGHT / 2) ** 2) / 12)
    with neargpu.borrow() as gpu:
        print(f"Making waves for {seconds:.0f} s, on {gpu.device.name} on {gpu.peer}.")
        xp, started, step = gpu.xp, time.monotonic(), 0
        damping, source = xp.asarray(calm.astype(np.float32)), xp.asarray(spring)
        height, speed = xp.zeros_like(source), xp.zeros_like(source)
        while time.monotonic() - started < seconds or not step:
            for _ in range(STEPS_A_PICTURE):
                around = sum(xp.roll(height, shift, axis) for shift in (1, -1) for axis in (0, 1))
                speed = (speed + 0.3 * (around - 4 * height) + float(np.sin(step / 6)) * source) * damping
                height = (height + speed) * damping
                step += 1
            pixels = coloured(0.5 + np.tanh(height.get() / 2) / 2, "0b1030", "1763d1", "e8f6ff")
            pixels[wall] = 240, 176, 76
            show(pixels)
            time.sleep(0.03)  # so that the eye can follow
        print(f"Computed {step:,} steps of {WIDTH * HEIGHT:,} points. The stripes are the two waves meeting.")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
