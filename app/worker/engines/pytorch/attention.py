"""Checks what the fused attention operators take on trust, and makes their results tensors.

Their kernels follow the starts and lengths of packed sequences wherever those lead. Those are checked on the device, so
nothing waits, and a wrong one ends the lease as any index out of range does on CUDA.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from ....errors import OperationFailed, blended
from ....protocol.ops.tensors import TENSOR
from .internals import assert_on_device, attention_choice
from .stored import dtype_named

_SEEDS = ("philox_seed", "philox_offset", "rng_state")
_PACKING = "cum_seq_q cu_seqlens_q cum_seq_k cu_seqlens_k seqused_k seqlen_k block_table".split()


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise blended(OperationFailed, "RuntimeError", f"{what}. Pass what the forward pass returned.")


def _first(named: dict[str, Any], *names: str) -> Any:
    """The operators have several names for one thing, and an empty tensor or 0 for none."""
    values = (named.get(name) for name in names)
    return next((each for each in values if (each.numel() if isinstance(each, torch.Tensor) else each)), None)


def _lengths(starts: Any, total: int | None, longest: int | None, checks: list[Any]) -> Any:
    lengths = starts.diff()
    checks += [starts >= 0, lengths >= 0]
    checks += [] if total is None else [starts <= total]
    checks += [] if longest is None else [lengths <= longest]
    return lengths


def _check_sequences(named: dict[str, Any]) -> None:
    query, key, pages = named["query"], named["key"], named.get("block_table")
    starts, key_starts = _first(named, "cum_seq_q", "cu_seqlens_q"), _first(named, "cum_seq_k", "cu_seqlens_k")
    used, checks = _first(named, "seqused_k", "seqlen_k"), list[Any]()
    count = len(query) if starts is None else starts.numel() - 1
    most = key.shape[-3]  # keys that one sequence can have
    if starts is not None:
        _lengths(starts, query.shape[-3], _first(named, "max_q", "max_seqlen_q"), checks)
    if pages is not None:
        _require(len(pages) == count, "The table of pages does not have a row for each sequence")
        checks += [pages >= 0, pages < len(key)]
        most = pages.shape[1] * key.shape[1]
    if key_starts is not None:
        _require(key_starts.numel() == count + 1, "There are not as many sequences of keys as of queries")
        longest = _first(named, "max_k", "max_seqlen_k")
        if pages is None:
            _lengths(key_starts, most, longest, checks)
            most = most - key_starts[:-1]
        else:
            _lengths(key_starts, None, most, checks)
    if used is not None:
        _require(used.numel() == count, "There is not one length for each sequence")
        checks += [used >= 0, used <= most]
    if checks:
        assert_on_device(torch.cat([check.flatten() for check in checks]).all(), "A packed sequence is out of range.")


def _check_saved(named: dict[str, Any]) -> None:
    query, sums = named["query"], named["logsumexp"]
    rows = query.shape[:-1]
    _require(named["out"].shape[:-1] == rows, "The output does not have the queries' shape")
    _require(
        sums.dtype == torch.float32 and sums.numel() >= rows.numel(), "The log-sum-exp is too small, or not float32"
    )
    if named["dropout_p"]:
        seeds = [named[name] for name in _SEEDS if name in named]
        _require(sum(seed.nbytes for seed in seeds) >= 16 and seeds[0].nbytes >= 8, "The random state is too small")


def guarded(function: Callable[..., Any], operation: str, names: list[str]) -> Callable[..., Any]:
    """The numbers among an operator's results become None. The borrower knows them."""

    def run(*args: Any, **kwargs: Any) -> Any:
        named = dict(zip(names, args, strict=False)) | kwargs
        if "logsumexp" in named:
            _check_saved(named)
            if "efficient" in operation and named["dropout_p"]:  # which reads these on the host
                named |= {name: named[name].cpu() for name in _SEEDS[:2]}
        _check_sequences(named)
        return [each if isinstance(each, torch.Tensor) else None for each in function(**named)]

    return run


def _is_tensor(item: Any) -> bool:
    return isinstance(item, list) and item[:1] == [TENSOR]


def is_fixed(operation: str, given: dict[str, Any]) -> bool:
    """Whether the checks above depend on nothing but a template, whose arguments are `given` as they are written."""

    def nbytes(name: str) -> int:
        item: Any = given.get(name)
        return int(math.prod(item[2]) * dtype_named(item[1]).itemsize) if _is_tensor(item) else 0

    if any(nbytes(name) or not (given.get(name) is None or _is_tensor(given[name])) for name in _PACKING):
        return False
    seeds = [nbytes(name) for name in _SEEDS if name in given]
    return "logsumexp" not in given or ("efficient" not in operation and sum(seeds) >= 16 and seeds[0] >= 8)


def is_flash(query: Any, key: Any, value: Any, dropout: float, causal: bool, grouped: bool) -> bool:
    """Whether this device would train such attention with its flash kernel."""
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in (query, key, value)]
        choice = attention_choice(*leaves, None, dropout, causal, enable_gqa=grouped)
    return bool(choice == torch.nn.attention.SDPBackend.FLASH_ATTENTION.value)
