"""The members of `cupyx`, besides the functions of `cupyx.scipy`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np

from ...errors import BadInput
from ..arrays.array import Array


@dataclass(repr=False)
class Timings:
    """Seconds, for each repeat: of the program making its calls, and of each device by the lender's events."""

    name: str
    cpu_times: np.ndarray[Any, Any]
    gpu_times: np.ndarray[Any, Any]
    devices: tuple[int, ...]

    def to_str(self, show_gpu: bool = False) -> str:
        rows = {"CPU": self.cpu_times}
        if show_gpu:
            rows |= {f"GPU-{device}": times for device, times in zip(self.devices, self.gpu_times, strict=True)}
        parts = (
            f"{label}: {us.mean():.3f} us +/- {us.std():.3f} (min: {us.min():.3f} / max: {us.max():.3f}) us"
            for label, us in ((label, seconds * 1e6) for label, seconds in rows.items())
        )
        return f"{self.name}:    {'    '.join(parts)}"

    def __repr__(self) -> str:
        return self.to_str(show_gpu=True)


def _benchmark(
    cupy: Any,
    func: Callable[..., Any],
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    n_repeat: int = 10000,
    *,
    name: str | None = None,
    n_warmup: int = 10,
    max_duration: float = math.inf,
    devices: tuple[int, ...] | None = None,
) -> Timings:
    if not callable(func) or not isinstance(args, tuple) or n_repeat < 1:
        raise BadInput("benchmark takes a function, a tuple of its arguments, and at least one repeat.")
    chosen = devices or (cupy.cuda.get_device_id(),)

    def record(index: int) -> Any:
        with cupy.cuda.Device(index):
            return cupy.cuda.Stream.null.record()

    for _ in range(n_warmup):
        func(*args, **kwargs or {})
    for index in chosen:
        record(index).synchronize()
    rows, spent_s = list[list[float]](), 0.0
    while len(rows) < n_repeat and (spent_s <= max_duration or not rows):
        starts, began = [*map(record, chosen)], perf_counter()
        func(*args, **kwargs or {})
        calling_s, ends = perf_counter() - began, [*map(record, chosen)]
        rows.append([calling_s, *(ms / 1000 for ms in map(cupy.cuda.get_elapsed_time, starts, ends))])
        spent_s += perf_counter() - began
    times = np.array(rows).T
    return Timings(name or getattr(func, "__name__", "function"), times[0], times[1:], chosen)


@contextlib.contextmanager
def _time_range(cupy: Any, message: Any = None, *colours: Any, sync: bool = False, **colour: Any) -> Iterator[None]:
    """Wait at the end of a range if asked, and mark nothing: NVIDIA's profilers cannot watch a lender."""
    try:
        yield
    finally:
        if sync:
            cupy.cuda.runtime.deviceSynchronize()


def _like(make: Callable[..., Any]) -> Callable[..., Any]:
    def like(a: Any, dtype: Any = None, order: str = "K", subok: Any = None, shape: Any = None) -> Any:
        return make(a.shape if shape is None else shape, dtype or a.dtype, "F" if order == "F" else "C")

    return like


def cupyx_members(cupy: Any) -> dict[str, Any]:
    def array_module(*args: Any) -> Any:
        return cupy._scipy if cupy.get_array_module(*args) is cupy else import_module("scipy")

    def fft_backend(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Serve `scipy.fft.set_backend(cupyx.scipy.fft)`. Host arrays fall through to SciPy's own."""
        ours = args and isinstance(args[0], Array) and hasattr(cupy._scipy.fft, method.__name__)
        return getattr(cupy._scipy.fft, method.__name__)(*args, **kwargs) if ours else NotImplemented

    return {
        "scipy": cupy._scipy,  # before the members that go into it
        "profiler.benchmark": functools.partial(_benchmark, cupy),
        "profiler.time_range": functools.partial(_time_range, cupy),
        "profiler.profile": contextlib.nullcontext,
        "scatter_add": cupy.add.at,
        "scatter_max": cupy.maximum.at,
        "scatter_min": cupy.minimum.at,
        "rsqrt": lambda x, out=None: cupy.divide(1, cupy.sqrt(x), out),
        "empty_pinned": np.empty,
        "zeros_pinned": np.zeros,
        "empty_like_pinned": _like(np.empty),
        "zeros_like_pinned": _like(np.zeros),
        "scipy.get_array_module": array_module,
        # The lender keeps its own plans.
        "scipy.fft.get_fft_plan": lambda a, shape=None, axes=None, value_type="C2C": contextlib.nullcontext(),
        "scipy.fft.__ua_domain__": "numpy.scipy.fft",
        "scipy.fft.__ua_function__": fft_backend,
    }
