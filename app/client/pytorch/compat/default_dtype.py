"""Gives one thread a default dtype of its own. PyTorch has one for the process, and transformers changes it to load."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .. import patches
from ..dispatch.library import OWN_DTYPE, pause

_CONVERSIONS = {"float", "double", "half", "bfloat16", "type"}


def _names_a_dtype(values: Any) -> bool:
    """Whether arguments decide a floating result's dtype, which otherwise is the default."""
    if isinstance(values, list | tuple):
        return any(map(_names_a_dtype, values))
    if isinstance(values, torch.Tensor):
        return bool(values.is_floating_point() or values.is_complex())
    return isinstance(values, torch.dtype | np.ndarray | np.generic | torch.UntypedStorage)


class _Converting(torch.overrides.TorchFunctionMode):
    def __init__(self, shared: Any) -> None:
        super().__init__()
        self.shared = self.own = shared

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if self.own is self.shared or not isinstance(result, torch.Tensor) or result.dtype is not self.shared:
            return result
        chosen = function.__name__ in _CONVERSIONS or _names_a_dtype([args, [*(kwargs or {}).values()]])
        return result if chosen else result.to(self.own)


@contextlib.contextmanager
def own_default_dtype() -> Iterator[None]:
    """Within it, `set_default_dtype` in this thread leaves the others alone. One thread at a time may be inside."""
    get, put, thread = torch.get_default_dtype, torch.set_default_dtype, threading.get_ident()
    mode = _Converting(get())

    def get_default_dtype() -> Any:
        return mode.own if threading.get_ident() == thread else get()

    def set_default_dtype(dtype: torch.dtype) -> None:
        if threading.get_ident() == thread:
            mode.own = dtype
        else:
            put(dtype)

    try:
        patches.put("get_default_dtype", get_default_dtype)
        patches.put("set_default_dtype", set_default_dtype)
        pause(OWN_DTYPE, True)
        with mode:
            yield
    finally:
        pause(OWN_DTYPE, False)
        patches.put("get_default_dtype", get)
        patches.put("set_default_dtype", put)
