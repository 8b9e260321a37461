"""Loads the borrower's core, if it has been built. `library` is None where everything runs in Python."""

import contextlib
import ctypes
from ctypes import c_char_p, c_int, c_int64, c_void_p, py_object
from typing import Any

import torch

from ....cores.builds import BORROWER, Core
from ....store.files import home

core = Core(BORROWER, str(torch.__version__), torch.__path__[0], home())

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "open_lane": (c_void_p, c_int),
    "take": (c_int, c_void_p, py_object),
    "offer": (None, c_void_p, c_char_p, c_char_p, c_int),
    "new_tensor": (py_object, c_void_p, c_char_p, c_int64, c_int64),
    "recount": (None, c_int64, c_int64),
}


def _load() -> Any:
    if (path := core.built()) is not None:
        with contextlib.suppress(OSError):  # it is damaged, or this PyTorch was compiled otherwise
            loaded = ctypes.PyDLL(str(path))
            for name, (result, *arguments) in _SIGNATURES.items():
                getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, arguments
            return loaded
    return None


library = _load()

PROFILING, OWN_DTYPE = 1, 2


def pause(reason: int, pausing: bool) -> None:
    """Have all of this thread's calls go through Python, for as long as one reason holds."""
    if library is not None:
        library.pause_thread(reason, pausing)
