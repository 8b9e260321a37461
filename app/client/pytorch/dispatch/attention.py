"""The fused attention operators, for programs that call them by name. Some of their results are numbers."""

import functools
from collections.abc import Callable
from typing import Any

from .. import internals
from .devices import Devices
from .kernels import Kernel, forwarding
from .operators import Operator


def _by_shape(named: dict[str, Any]) -> tuple[int, int]:
    return named["query"].shape[-2], named["key"].shape[-2]


def _efficient(named: dict[str, Any]) -> tuple[int, int]:
    packed = named["cu_seqlens_q"] is not None
    longest_key = named["max_seqlen_k"] or (0 if packed else named["key"].shape[1])
    return named["max_seqlen_q"] if packed else named["query"].shape[1], longest_key


# What gives their fifth and sixth results, the lengths of the longest query and key.
_LONGEST: dict[str, Callable[[dict[str, Any]], tuple[int, int]]] = {
    "_scaled_dot_product_flash_attention": _by_shape,
    "_scaled_dot_product_cudnn_attention": _by_shape,
    "_cudnn_attention_forward": lambda named: (named["max_q"], named["max_k"]),
    "_efficient_attention_forward": _efficient,
}


def _with_lengths(devices: Devices, operator: Operator) -> Kernel:
    forward, longest = forwarding(devices, operator), _LONGEST[operator.base]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        results = forward(*args, **kwargs)
        return *results[:4], *longest(operator.named(args, kwargs)), *results[6:]

    return kernel


@functools.cache
def operators() -> list[Operator]:
    names = [name for name in internals.operator_names() if name.partition(".")[0] in _LONGEST]
    return [Operator(name, internals.overload(name)) for name in names]


def kernels(devices: Devices) -> dict[str, Kernel]:
    return {operator.name: _with_lengths(devices, operator) for operator in operators()}
