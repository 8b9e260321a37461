"""Loads torchvision's operators, and checks what their kernels take on trust.

Values are checked on the device, as in attention.py, so nothing waits.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ....errors import OperationFailed, blended
from .internals import assert_on_device


def libraries() -> list[Path]:
    """List the files that hold its operators. Importing all of it would take seconds."""
    origin = getattr(importlib.util.find_spec("torchvision"), "origin", None)
    return [path for path in Path(origin).parent.glob("_C*") if path.suffix in (".so", ".pyd")] if origin else []


@functools.cache
def load() -> bool:
    """Return whether its operators are there. A build for another PyTorch does not load."""
    with contextlib.suppress(OSError, RuntimeError):
        for library in libraries():
            torch.ops.load_library(library)
    return hasattr(torch.ops.torchvision, "nms")


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise blended(OperationFailed, "RuntimeError", f"{what}. Check the call's arguments.")


def _require_within(values: torch.Tensor, lowest: int, limit: int, what: str) -> None:
    assert_on_device(((values >= lowest) & (values < limit)).all(), f"{what} is out of range.")


def _require_finite(values: torch.Tensor, what: str) -> None:
    if values.is_cpu:  # where NaN becomes a wild index. On a GPU it becomes 0
        _require(bool(values.isfinite().all()), f"{what} are not finite")


def _check_regions(operation: str, named: dict[str, Any]) -> None:
    rois, pooled = named["rois"], (named["pooled_height"], named["pooled_width"])
    shape = (
        named["input"].shape
        if "input" in named
        else [named[each] for each in ("batch_size", "channels", "height", "width")]
    )
    _require(rois.dim() == 2 and rois.shape[1] == 5 and len(shape) == 4, "It takes images, and regions of 5 numbers")
    _require(min(pooled) > 0 and min(shape[2:]) > 0, "An image or a pooled region has no size")
    _require_finite(rois * named["spatial_scale"], "The regions")
    _require_within(rois[:, 0], 0, shape[0], "A region's batch index")
    if "grad" in named:
        wanted = len(rois), shape[1] // (pooled[0] * pooled[1] if "ps_roi" in operation else 1), *pooled
        _require(named["grad"].shape == wanted, "The gradient does not have the result's shape")
        for name, lowest, limit in (("argmax", -1, shape[2] * shape[3]), ("channel_mapping", 0, shape[1])):
            if name in named:
                _require(named[name].shape == wanted, f"{name} does not have the result's shape")
                _require_within(named[name], lowest, limit, name)


def _check_deformation(named: dict[str, Any]) -> None:
    images, weight, groups = named["input"], named["weight"], named["offset_groups"]
    _require(images.dim() == weight.dim() == 4, "It takes images and weights of 4 dimensions")
    steps = [[named[f"{name}_{axis}"] for name in ("stride", "pad", "dilation")] for axis in "hw"]
    positive = [groups, named["groups"], *(min(stride, pad + 1, dilation) for stride, pad, dilation in steps)]
    _require(min(positive) > 0, "A stride, a padding, a dilation or a count of groups is too small")
    even = not (images.shape[1] % groups or len(weight) % named["groups"])
    _require(even and weight.shape[1] * named["groups"] == images.shape[1], "The channels do not fit the groups")
    size = [
        (length + 2 * pad - dilation * (side - 1) - 1) // stride + 1
        for length, side, (stride, pad, dilation) in zip(images.shape[2:], weight.shape[2:], steps, strict=True)
    ]
    taps = groups * weight.shape[2] * weight.shape[3]
    channels = {"offset": 2 * taps, "mask": taps if named["use_mask"] else None, "grad": len(weight)}
    for name, count in channels.items():
        if count is not None and name in named:
            _require(named[name].shape == (len(images), count, *size), f"{name} does not fit the result's shape")
    _require_finite(named["offset"], "The offsets")


def guarded(function: Callable[..., Any], operation: str, names: list[str]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        named = dict(zip(names, args, strict=False)) | kwargs
        if "rois" in named:
            _check_regions(operation, named)
        elif "offset" in named:
            _check_deformation(named)
        return function(*args, **kwargs)

    return run
