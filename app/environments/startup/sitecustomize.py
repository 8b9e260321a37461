"""Runs first in every Python that has this folder on its PYTHONPATH. Any version must be able to parse it."""

import sys

if __name__ == "sitecustomize" and sys.hexversion >= 0x03060000:
    __import__("neargpu_startup").start()
