"""Trains the commonest whole layers without a tape, through the very operator that the lender would pick.

That has a derivative in PyTorch's own autograd, so both passes are plain calls, which cost a fraction of a tape's.
Each function returns None for a call that needs the tape after all.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....protocol.ops.tensors import Service, is_untested
from .. import internals
from .operators import Operator
from .orders import family_of
from .remote_device import RemoteDevice

_MOST_NORMS = 64  # signatures. Each costs a wait, since only cuDNN knows how much it keeps for the backward pass
_NORM = internals.overload("_batch_norm_with_update")
_FLASH, _CPU_FLASH = (internals.overload(f"_scaled_dot_product_flash_attention{end}") for end in ("", "_for_cpu"))


def _batch_norm(remote: RemoteDevice, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    source, *channels, training, momentum, epsilon, _ = args
    if not training or any(each is None for each in channels):
        return None
    signature = source.dtype, source.shape, source.stride(), *((x.dtype, x.shape, x.stride()) for x in channels)
    if signature not in remote.norms:
        dense = source.is_contiguous() or source.is_contiguous(memory_format=torch.channels_last)
        alike = set(signature[3:]) == {(channels[0].dtype, source.shape[1:2], (1,))}
        if not (dense and alike and source.numel()) or len(remote.norms) >= _MOST_NORMS or remote.lease.observer:
            return None
        remote.norms.add(signature)
    result: Tensor = _NORM(source, *channels, momentum, epsilon)[0]
    return result


def _attention(remote: RemoteDevice, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    query, key, value = args[:3]
    named = operator.named(args, kwargs)
    mask, dropout, causal = named.get("attn_mask"), named.get("dropout_p", 0.0), named.get("is_causal", False)
    on_cpu, version = remote.lease.device.kind == "cpu", remote.properties.torch
    if (
        mask is not None
        or version is None
        or is_untested(version)
        or not (query.dim() == key.dim() == value.dim() == 4)
    ):
        return None
    if not (query.numel() and key.numel()) or key.shape != value.shape or (query.shape[-1] % 8 and not on_cpu):
        return None
    family = family_of(operator, args, kwargs, remote.current_settings(), query.shape[1], key.shape[1])
    if family not in remote.takes_flash:
        if remote.lease.observer is not None:
            return None
        asked = query, key, value, dropout, causal, kwargs.get("enable_gqa", False)
        remote.takes_flash[family] = remote.services.ask(Service.ATTENTION_IS_FLASH, bool, *asked)
    if not remote.takes_flash[family]:
        return None
    result: Tensor = (_CPU_FLASH if on_cpu else _FLASH)(query, key, value, dropout, causal, scale=kwargs.get("scale"))[
        0
    ]
    return result


_FORMS: dict[str, Callable[..., Tensor | None]] = {
    "batch_norm": _batch_norm,
    "scaled_dot_product_attention": _attention,
}


def without_tape(remote: RemoteDevice, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    known = remote.lease.device.kind in ("cpu", "cuda") and operator.name in _FORMS
    return _FORMS[operator.name](remote, operator, args, kwargs) if known else None
