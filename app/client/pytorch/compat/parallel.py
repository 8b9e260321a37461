"""Several GPUs at once: refuses `torch.distributed`, and supplies the copies behind `nn.DataParallel`.

PyTorch has those only in CUDA's C++, and Hugging Face's Trainer uses them as soon as it sees two GPUs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import internals, patches
from ..dispatch.refusals import refusing

_refuse = refusing(
    "torch.distributed does not work on borrowed GPUs. Run one process, with nn.DataParallel if need be."
)


def _on(index: int | None) -> Any:
    return (
        torch.device("cpu") if index == -1 else torch.device("cuda") if index is None else torch.device("cuda", index)
    )


def _broadcast(tensor: torch.Tensor, indices: list[int]) -> list[Any]:
    return [tensor.to(_on(index)) for index in indices]


def _broadcast_all(tensors: list[torch.Tensor], indices: list[int], buffer_size: int) -> list[list[Any]]:
    return [[tensor.to(_on(index)) for tensor in tensors] for index in indices]


def _scatter(tensor: torch.Tensor, indices: list[int], sizes: list[int] | None, dim: int, streams: Any) -> list[Any]:
    parts = tensor.chunk(len(indices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [part.to(_on(index)).contiguous() for part, index in zip(parts, indices, strict=False)]


def _gather(tensors: list[torch.Tensor], dim: int, index: int | None) -> torch.Tensor:
    return torch.cat([tensor.to(_on(index)) for tensor in tensors], dim)


def _without_nccl(start: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(start)
    def init_process_group(backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        return _refuse() if "nccl" in str(backend).lower() else start(backend, *args, **kwargs)

    return init_process_group


def install() -> None:
    if torch.distributed.is_available():
        internals.override_collectives(_refuse)
        patches.wrap("distributed.init_process_group", _without_nccl)
    patches.replace_all({"_C._broadcast": _broadcast, "_C._broadcast_coalesced": _broadcast_all})
    patches.replace_all({"_C._scatter": _scatter, "_C._gather": _gather})
    patches.put("cuda.nccl.is_available", lambda tensors: False)
