"""The self-test's CuPy programs. The same lines run on NumPy."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from .records import LIMIT_BYTES, MOST_VALUES, OUT_OF_MEMORY, Check, Result


def _linear_algebra(xp: Any, x: Any, y: Any) -> list[Any]:
    square = x.T @ x + xp.eye(x.shape[1], dtype=x.dtype)
    return [xp.linalg.solve(square, y.T), xp.linalg.cholesky(square), xp.linalg.svd(x, compute_uv=False)]


_ON_EVERY_ENGINE: dict[str, Callable[[Any, Any, Any], list[Any]]] = {
    "CuPy: elementwise": lambda xp, x, y: [x * y + 1, xp.exp(x), xp.tanh(x.T), xp.where(x > y, x, y), x[::2, 3:9] - 1],
    "CuPy: reductions, products": lambda xp, x, y: [x.sum(0), x.max(1), x.mean(), x @ y.T],
}
_BEYOND_WEBGPU: dict[str, Callable[[Any, Any, Any], list[Any]]] = {
    "CuPy: sorting, indexing": lambda xp, x, y: [xp.sort(x), x.argsort(0), x[x > y], xp.cumsum(x, 1), x[[3, 1]]],
    "CuPy: linear algebra": _linear_algebra,
    "CuPy: Fourier transforms": lambda xp, x, y: [xp.fft.rfft(x), xp.fft.fft2(y)],
}


def _drawn(xp: Any, *shape: int) -> Any:
    return xp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def _operators(xp: Any, work: Callable[[Any, Any, Any], list[Any]]) -> list[Any]:
    both = _drawn(xp, 2, 96, 64)
    return work(xp, both[0], both[1])


def _iteration(xp: Any, side: int) -> Callable[[], Any]:
    matrix = _drawn(xp, side, side) / side**0.5

    def step() -> Any:
        state = matrix
        for _ in range(8):
            state = xp.tanh(state @ matrix) + matrix
        total = (state * state).sum()
        float(total)
        return [state, total]

    return step


def _out_of_memory(xp: Any, direct: bool) -> list[str]:
    if direct:
        xp.get_default_memory_pool().set_limit(LIMIT_BYTES)
    kept, outcome = xp.asarray(np.arange(8, dtype=np.int32)), "no error"
    try:
        # In parts, since WebGPU has a limit of its own on one array. A borrowed array fails at the next wait.
        parts = [xp.zeros(2**24, np.float32) for _ in range(LIMIT_BYTES // 2**26 + 4)]
        xp.cuda.Device().synchronize()
        del parts
    except MemoryError:
        outcome = OUT_OF_MEMORY[0]
    return [outcome, OUT_OF_MEMORY[1] if kept.get().tolist() == [*range(8)] else "the earlier data lost"]


def _library(device: str) -> Any:
    return import_module("numpy" if device == "cpu" else "cupy")


def checks(device: str, large: bool, webgpu: bool = False) -> list[Check]:
    xp, programs = _library(device), _ON_EVERY_ENGINE | ({} if webgpu else _BEYOND_WEBGPU)
    timed = functools.partial(_iteration, xp, 2048 if large else 512)
    return [
        *(Check(title, functools.partial(_operators, xp, work)) for title, work in programs.items()),
        Check("CuPy: an iteration", lambda: _iteration(xp, 128)(), timed=timed),
    ]


def memory_check(device: str, direct: bool) -> Check:
    return Check("Out of memory in CuPy", functools.partial(_out_of_memory, _library(device), direct))


def noted(array: Any) -> Result:
    host = np.empty(0) if array.size >= MOST_VALUES else np.asarray(array.get() if hasattr(array, "get") else array)
    return Result(
        f"{array.dtype} {[*array.shape]}", (), host.astype(np.complex128).tobytes(), array.dtype.kind in "biu"
    )
