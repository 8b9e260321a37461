"""Tells the person at a program what is happening to its link."""

import contextlib
import sys


def say(news: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # it may be closed, or None
        sys.stderr.write(f"neargpu: {news}\n")
        sys.stderr.flush()
