"""Makes the standard streams safe to print to: on a console that is not UTF-8, and under pythonw, which has none."""

import ctypes
import io
import os
import sys
from pathlib import Path

_unseen = False


def prepare_streams() -> None:
    global _unseen
    _unseen = sys.stderr is None
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):  # a peer's name may not fit its encoding
            stream.reconfigure(errors="backslashreplace")
    # A child from pythonw has no console either, so each program that it started in turn would flash up a new one.
    # A child from python has one, which `start_apart` hides.
    python = Path(sys.executable)
    if python.name.lower() == "pythonw.exe" and python.with_name("python.exe").is_file():
        sys.executable = str(python.with_name("python.exe"))


def report_failure(text: str) -> None:
    print(f"neargpu: {text}", file=sys.stderr, flush=True)
    if sys.platform == "win32" and _unseen:
        error_icon = 0x10
        ctypes.windll.user32.MessageBoxW(None, text, "NearGPU", error_icon)


def printable_json(encoded: bytes) -> str:
    """Where the output is not UTF-8, use JSON's own escapes, which read the same in every encoding."""
    text = encoded.decode()
    if (getattr(sys.stdout, "encoding", None) or "utf-8").lower().replace("-", "") == "utf8":
        return text
    return "".join(letter if letter.isascii() else f"\\u{_units(letter)}" for letter in text)


def _units(letter: str) -> str:
    return letter.encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")
