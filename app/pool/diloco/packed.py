"""Moves many tensors across the link as one for each dtype.

That costs one wait, not hundreds.
"""

from collections.abc import Hashable, Mapping
from typing import Any, Generic, TypeVar

import torch

K = TypeVar("K", bound=Hashable)

_BLOCK = 128  # int8 values that share a scale, which adds 3% to their size


class PackedTensors(Generic[K]):
    """A copy of some tensors, packed where they are. With `int8`, real numbers are rounded there too."""

    def __init__(self, tensors: Mapping[K, Any], int8: bool = False) -> None:
        self._shapes: dict[Any, dict[K, Any]] = {}
        for key, tensor in tensors.items():
            self._shapes.setdefault(tensor.dtype, {})[key] = tensor.shape
        self._packed: dict[Any, tuple[Any, Any]] = {}
        for dtype, shapes in self._shapes.items():
            runs = [tensors[key].detach().reshape(-1) for key in shapes]
            self._packed[dtype] = _quantised(runs) if int8 and dtype.is_floating_point else (torch.cat(runs), None)

    def open_on(self, device: str) -> dict[K, Any]:
        opened: dict[K, Any] = {}
        for dtype, shapes in self._shapes.items():
            values, scales = self._packed[dtype]
            values, sizes = values.to(device), [shape.numel() for shape in shapes.values()]
            if scales is None:
                runs = values.split(sizes)
            else:
                padded = (values * scales.to(device)).view(-1).split([size + -size % _BLOCK for size in sizes])
                runs = [run[:size] for run, size in zip(padded, sizes, strict=True)]
            opened |= {key: run.view(shape) for (key, shape), run in zip(shapes.items(), runs, strict=True)}
        return opened


def _quantised(runs: list[Any]) -> tuple[Any, Any]:
    """Each tensor starts a block, since their sizes differ by orders. A block that is not finite has such a scale."""
    zeros = runs[0].new_zeros(_BLOCK)
    blocks = torch.cat([part for run in runs for part in (run, zeros[: -len(run) % _BLOCK])]).float().view(-1, _BLOCK)
    scales = (blocks.abs().amax(1, keepdim=True) / 127).clamp_min(torch.finfo(torch.float32).tiny)
    return blocks.div_(scales).round_().to(torch.int8), scales
