"""The parts of `cupy` that run on the borrower: files, decorators and test helpers. No file is named to a lender."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..arrays.array import Array

Function = Callable[..., Any]

_READERS = "frombuffer fromfile fromiter fromstring genfromtxt loadtxt"
_WRITERS = "save savetxt savez savez_compressed"
_ASSERTIONS = """assert_allclose assert_array_almost_equal assert_array_almost_equal_nulp assert_array_equal
    assert_array_less assert_array_max_ulp"""


def _on_host_copies(function: Function) -> Function:
    def here(value: Any) -> Any:
        return value.get() if isinstance(value, Array) else value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(here, args), **{name: here(value) for name, value in kwargs.items()})

    return call


class _Archive(Mapping[str, Any]):
    """A .npz file, whose arrays go to the device as they are read."""

    def __init__(self, cupy: Any, npz_file: Any) -> None:
        self._cupy, self.npz_file, self.files = cupy, npz_file, npz_file.files

    def __getitem__(self, name: str) -> Any:
        return self._cupy.asarray(self.npz_file[name])

    def __iter__(self) -> Iterator[str]:
        yield from self.files

    def __len__(self) -> int:
        return len(self.files)

    def close(self) -> None:
        self.npz_file.close()

    def __enter__(self) -> "_Archive":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _fuse(function: Function | None = None, *, kernel_name: str | None = None) -> Any:
    """Return the function as it is. Its operations travel together anyway, and only WebGPU fuses them."""
    return function or _fuse


def _check(name: str, *args: Any, **kwargs: Any) -> Any:
    return _on_host_copies(getattr(np.testing, name))(*args, **kwargs)  # which is slow to import


def host_members(cupy: Any) -> dict[str, Any]:
    memos: list[Any] = []

    def uploaded(read: Function, *args: Any, **options: Any) -> Any:
        return cupy.asarray(read(*args, **options))

    def load(file: Any, mmap_mode: Any = None, allow_pickle: bool | None = None) -> Any:
        loaded = np.load(file, mmap_mode, bool(allow_pickle))
        if isinstance(loaded, np.lib.npyio.NpzFile):
            return _Archive(cupy, loaded)
        return cupy.asarray(loaded) if isinstance(loaded, np.ndarray) else loaded

    def clear_memo() -> None:
        for memo in memos:
            memo.cache_clear()

    def memoize(for_each_device: bool = False) -> Function:
        def decorate(function: Function) -> Function:
            remembered = functools.cache(lambda device, *args, **kwargs: function(*args, **kwargs))
            memos.append(remembered)

            @functools.wraps(function)
            def call(*args: Any, **kwargs: Any) -> Any:
                return remembered(for_each_device and cupy.cuda.get_device_id(), *args, **kwargs)

            return call

        return decorate

    return {
        "fuse": _fuse,
        "memoize": memoize,
        "clear_memo": clear_memo,
        "AxisError": np.exceptions.AxisError,
        "get_array_module": lambda *args: cupy if any(isinstance(arg, Array) for arg in args) else np,
        "load": load,
        **{name: functools.partial(uploaded, getattr(np, name)) for name in _READERS.split()},
        **{name: _on_host_copies(getattr(np, name)) for name in _WRITERS.split()},
        **{f"testing.{name}": functools.partial(_check, name) for name in _ASSERTIONS.split()},
    }
