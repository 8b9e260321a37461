"""The copies behind `nn.DataParallel`, which PyTorch has only in CUDA's C++. Trainer uses it if it sees two GPUs."""

from typing import Any

import torch

from . import internals


def _on(index: int | None) -> Any:
    return torch.device("cpu") if index == -1 else torch.device("cuda", index)


def _broadcast(tensor: Any, indices: list[int]) -> list[Any]:
    return [tensor.to(_on(index)) for index in indices]


def _broadcast_all(tensors: list[Any], indices: list[int], buffer_size: int) -> list[list[Any]]:
    return [[tensor.to(_on(index)) for tensor in tensors] for index in indices]


def _scatter(tensor: Any, indices: list[int], sizes: list[int] | None, dim: int, streams: Any) -> list[Any]:
    parts = tensor.chunk(len(indices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [part.to(_on(index)).contiguous() for part, index in zip(parts, indices, strict=False)]


def _gather(tensors: list[Any], dim: int, index: int | None) -> Any:
    return torch.cat([tensor.to(_on(index)) for tensor in tensors], dim)


def install() -> None:
    internals.answer(broadcast=_broadcast, broadcast_all=_broadcast_all, scatter=_scatter, gather=_gather)
    torch.nn.parallel.comm.nccl.is_available = lambda tensors: False
