"""Stands in for CuPy where a test needs values, which a hollow GPU cannot give, or a wheel to install.

Its arrays are NumPy's. Its custom kernels are compiled by NVRTC, and run on the CPU. It shows nothing about a driver, a
memory pool or a GPU.
"""

import importlib
import time
from types import SimpleNamespace
from typing import Any

import numpy


class CompileException(Exception):
    def __init__(self, log: str, source: str) -> None:
        super().__init__(log)
        self.source = source


class CUDADriverError(RuntimeError):
    pass


class ndarray(numpy.ndarray):
    def __array_finalize__(self, source: Any) -> None:
        shares = isinstance(source, ndarray) and numpy.may_share_memory(self, source)
        self._memory = source._memory if shares else SimpleNamespace(size=self.nbytes)

    @property
    def data(self) -> Any:
        return SimpleNamespace(mem=self._memory, ptr=self.ctypes.data)

    def get(self, order: str = "C") -> Any:
        return numpy.ascontiguousarray(self)

    def set(self, source: Any) -> None:
        self[...] = source


_stream = SimpleNamespace(record=lambda event: event, synchronize=lambda: None)
_pool = SimpleNamespace(total_bytes=int, set_limit=lambda size: None, free_all_blocks=lambda: None)
fft = SimpleNamespace(config=SimpleNamespace(get_plan_cache=lambda: SimpleNamespace(get_curr_size=int)))
cuda = SimpleNamespace(
    runtime=SimpleNamespace(getDeviceCount=lambda: 1, memGetInfo=lambda: (2**33, 2**33)),
    compiler=SimpleNamespace(CompileException=CompileException),
    driver=SimpleNamespace(CUDADriverError=CUDADriverError),
    get_current_stream=lambda: _stream,
    Event=lambda: SimpleNamespace(done=True, at=time.perf_counter()),
    get_elapsed_time=lambda start, end: 1000 * (end.at - start.at),
)


def get_default_memory_pool() -> Any:
    return _pool


def asarray(values: Any) -> Any:
    return values if isinstance(values, ndarray) else numpy.asarray(values).view(ndarray)


def __getattr__(name: str) -> Any:
    if name in ("RawModule", "ElementwiseKernel", "ReductionKernel"):  # late, since the stand-in wheel has no such file
        return getattr(importlib.import_module("cupy.kernels"), name)
    found = getattr(numpy, name)
    if name in ("zeros", "ones", "empty"):
        return lambda *args, **kwargs: asarray(found(*args, **kwargs))
    return found
