"""Supplies the copies behind `nn.DataParallel`.

PyTorch has those only in CUDA's C++, and Hugging Face's Trainer uses them as soon as it sees two GPUs.
"""

from typing import Any

import torch

from .. import patches


def _on(index: int | None) -> Any:
    return torch.device("cpu" if index == -1 else "cuda" if index is None else f"cuda:{index}")


def _broadcast(tensor: torch.Tensor, indices: list[int]) -> list[Any]:
    return [tensor.to(_on(index)) for index in indices]


def _broadcast_all(tensors: list[torch.Tensor], indices: list[int], buffer_size: int) -> list[list[Any]]:
    return [[tensor.to(_on(index)) for tensor in tensors] for index in indices]


def _scatter(tensor: torch.Tensor, indices: list[int], sizes: list[int] | None, dim: int, streams: Any) -> list[Any]:
    parts = tensor.chunk(len(indices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [part.to(_on(index)).contiguous() for part, index in zip(parts, indices, strict=False)]


def _gather(tensors: list[torch.Tensor], dim: int, index: int | None) -> torch.Tensor:
    return torch.cat([tensor.to(_on(index)) for tensor in tensors], dim)


def install() -> None:
    patches.replace_all({"_C._broadcast": _broadcast, "_C._broadcast_coalesced": _broadcast_all})
    patches.replace_all({"_C._scatter": _scatter, "_C._gather": _gather})
    patches.put("cuda.nccl.is_available", lambda tensors: False)
