"""Serves `pin_memory=True`. Pinning would not speed up a socket, so it gives ordinary memory that answers to the name.

PyTorch asks a device's hooks for a pinned allocator, and that method cannot be overridden from Python. A kernel in
Python that looked at the flag would slow every allocation on the CPU sixfold. So the hooks get a copy of their C++
method table, in which that method returns PyTorch's second allocator of ordinary memory.
"""

import contextlib
import ctypes
import sys
from pathlib import Path
from typing import Any

import torch

from .. import internals

_METHODS, _TYPE_FACTS = 128, 2  # words in a table: more than any hooks have, and those before them
_WORD = ctypes.sizeof(ctypes.c_void_p)

# Each as its library, its name there, and its name on Windows.
_ALLOCATOR = "c10", "_ZN3c1028GetDefaultMobileCPUAllocatorEv", "?GetDefaultMobileCPUAllocator@c10@@YAPEAUAllocator@1@XZ"
_CUDA_HOOKS = "torch_cpu", "_ZN2at6detail12getCUDAHooksEv", "?getCUDAHooks@detail@at@@YAAEBUCUDAHooksInterface@2@XZ"


def _function(library: str, name: str, on_windows: str) -> Any:
    file = {"win32": f"{library}.dll", "darwin": f"lib{library}.dylib"}.get(sys.platform, f"lib{library}.so")
    function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / file))[on_windows if ".dll" in file else name]
    function.restype = ctypes.c_void_p
    return function


def _own_table(address: int) -> Any:
    """Give a C++ object a copy of its method table, and return that."""
    pointer, table = ctypes.c_size_t.from_address(address), (ctypes.c_void_p * (_TYPE_FACTS + _METHODS))()
    ctypes.memmove(table, pointer.value - _TYPE_FACTS * _WORD, ctypes.sizeof(table))
    pointer.value = ctypes.addressof(table) + _TYPE_FACTS * _WORD
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # C++ destructors still use it after Python has ended
    return table


def install(hooks: object) -> None:
    get_allocator, table = _function(*_ALLOCATOR), _own_table(internals.address_of(hooks))
    for place in range(_TYPE_FACTS, len(table)):  # the method's place differs between versions
        method, table[place] = table[place], ctypes.cast(get_allocator, ctypes.c_void_p)
        with contextlib.suppress(RuntimeError):
            internals.overload("_pin_memory")(torch.empty(1, device="cpu"))
            if torch.backends.cuda.is_built():  # factories would pin with this machine's own GPU, if it has one
                _own_table(_function(*_CUDA_HOOKS)())[place] = table[place]
            break
        table[place] = method
    allocator = get_allocator().to_bytes(_WORD, sys.byteorder)
    internals.override("is_pinned", lambda tensor, device=None: allocator in internals.storage_fields(tensor), "CPU")
