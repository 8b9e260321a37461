"""Leaves a picture where NearGPU's window shows it."""

import contextlib
import time
from pathlib import Path

import numpy as np


def coloured(values: np.ndarray, *colours: str) -> np.ndarray:
    """Turn values from 0 to 1 into colours, which are given in hexadecimal and run into one another."""
    stops = np.array([[*bytes.fromhex(colour)] for colour in colours])
    shades = [np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, len(stops)), channel) for channel in stops.T]
    return np.stack(shades, axis=1).astype(np.uint8)[(np.clip(values, 0, 1) * 255).astype(np.uint8)]


def show(pixels: np.ndarray) -> None:
    height, width, _ = pixels.shape
    Path("result.draft").write_bytes(b"P6 %d %d 255\n" % (width, height) + pixels.astype(np.uint8).tobytes())
    for _ in range(20):
        with contextlib.suppress(PermissionError):  # on Windows, while the window reads the one before
            Path("result.draft").replace("result.ppm")
            return
        time.sleep(0.01)
