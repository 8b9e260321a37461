"""Replaces one of PyTorch's C++ classes, which cannot be changed, by one that also knows borrowed devices."""

from collections.abc import Callable
from typing import Any

import torch

from .. import patches


def stand_in(name: str, for_borrowed: Callable[..., Any], default_device: str) -> None:
    """`torch.NAME(device, ...)` calls `for_borrowed` if the device is one of ours, and is otherwise unchanged."""
    original = getattr(torch, name)

    class Kind(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not replacement:
                return super().__call__(*args, **kwargs)
            device = args[0] if args else kwargs.get("device")
            if torch.device(default_device if device is None else device).type == "cuda":
                return for_borrowed(*args, **kwargs)
            return original(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original) if cls is replacement else super().__instancecheck__(value)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original) if cls is replacement else super().__subclasscheck__(other)

    replacement = Kind(name, (original,), {"__module__": "torch", "__doc__": original.__doc__})
    patches.replace(name, replacement)
