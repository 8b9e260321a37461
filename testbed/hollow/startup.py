"""A card's sitecustomize. It loads the stand-ins ahead of NVIDIA's libraries, and changes nothing that is installed."""

import ctypes
import importlib.machinery
import importlib.util
import json
import mmap
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

_CARD = Path(__file__).parent
_JUMP = b"\x48\xb8%b\xff\xe0"  # on x86-64: to an address, by way of rax


def _load_nvml() -> None:
    nvml = ctypes.CDLL(str(_CARD / "nvml" / "libnvidia-ml.so.1"), ctypes.RTLD_GLOBAL)
    if not nvml.card_open(bytes(_CARD / "state"), bytes(_CARD / "trace")):
        raise OSError(f"There is no hollow card in {_CARD}.")


def _load_cuda(folder: Path) -> None:
    """Whoever asks for one of these by name later gets the one that is loaded."""
    stand_ins = [ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL) for path in sorted(folder.glob("lib*.so*"))]
    if (_CARD / "blank").exists():
        os.environ.update(PYTORCH_NO_CUDA_MEMORY_CACHING="1", USE_PYTORCH_KERNEL_CACHE="0", CUPY_CACHE_IN_MEMORY="1")
        ctypes.CDLL(str(folder / "blank" / "nvrtc.so"), ctypes.RTLD_GLOBAL)
    runtime = next(library for library in stand_ins if "libcudart" in library._name)
    _redirect_linked_runtimes(json.loads((folder / "linked.json").read_text()), runtime)
    _redirect_bindings(runtime)


def _redirect_linked_runtimes(linked: dict[str, dict[str, int]], runtime: ctypes.CDLL) -> None:
    """Some of CuPy's modules have the runtime inside them. Each of its functions gets a jump to the stand-in's."""
    loader, libc = importlib.machinery.ExtensionFileLoader, ctypes.CDLL(None)
    create = loader.create_module

    def create_module(self: Any, spec: Any) -> ModuleType:
        module = create(self, spec)
        if offsets := linked.get(os.path.realpath(spec.origin)):
            entry = _address(getattr(ctypes.CDLL(spec.origin), "PyInit_" + spec.name.rpartition(".")[2]))
            for name, offset in offsets.items():
                if function := getattr(runtime, name, None):
                    start, jump = entry + offset, _JUMP % _address(function).to_bytes(8, "little")
                    page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
                    libc.mprotect(page, 2 * mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
                    ctypes.memmove(start, jump, len(jump))
        return module

    loader.create_module = create_module


def _redirect_bindings(runtime: ctypes.CDLL) -> None:
    """CuPy calls NVIDIA's bindings, whose runtime has no symbols. It takes their addresses from a table."""
    loader, api = importlib.machinery.ExtensionFileLoader, ctypes.pythonapi
    execute = loader.exec_module

    def exec_module(self: Any, module: ModuleType) -> None:
        execute(self, module)
        for name, capsule in (
            vars(module)["__pyx_capi__"].items() if module.__name__ == "cuda.bindings.cyruntime" else ()
        ):
            if function := getattr(runtime, name, None):
                api.PyCapsule_SetPointer(ctypes.py_object(capsule), function)

    loader.exec_module = exec_module


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _excuse_wrong_sums() -> None:
    """A worker's trial still does all of its work, and still fails on an error. Only its answers cannot be right."""
    from neargpu.worker import start

    try_engine = start.try_engine
    start.try_engine = lambda name, engine: try_engine(name, SimpleNamespace(computes=lambda: [engine.computes()]))


def _run_the_next_sitecustomize() -> None:
    later = [entry for entry in sys.path[sys.path.index(str(_CARD)) :] if entry != str(_CARD)]  # it may stand twice
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", later)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize" and not hasattr(ctypes.CDLL(None), "card_open"):
    _load_nvml()
    if (_CARD / "cuda").exists():
        _load_cuda(_CARD / "cuda")
        if sys.orig_argv[-1] == "neargpu.worker" and not (_CARD / "strict").exists():
            _excuse_wrong_sums()
    _run_the_next_sitecustomize()
