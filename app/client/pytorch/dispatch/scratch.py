"""Guesses generously at the memory that a call takes while it runs, besides its results.

A guess only decides whether the call is waited for. One that is waited for because of it is measured, where the
lender's allocator can do that, and the measure replaces the guess.
"""

import re
from typing import Any

import torch

from ....protocol.ops.tensors import is_dense
from .arguments import tensors_in
from .operators import Backward, Operator

# They make nothing but their results.
_FRUGAL = re.compile(
    r"_foreach_|_fused_|_amp_|(_to_copy|clone|copy|fill|zero|cat|stack|embedding|gather|index|index_select|masked_fill"
    r"|where|_softmax|_log_softmax|nll_loss_forward|nll_loss_backward|native_dropout|native_layer_norm)_?$"
)
# They sort, with several copies of the values and of their 64-bit indices.
_SORTING = re.compile(r"sort|topk|median|mode|kthvalue|unique|multinomial|randperm|isin|index_put|embedding.*backward")
_SORTING_BYTES = 48  # for each element


def attention_matrix(query: torch.Tensor, key: Any) -> int:
    """Return what attention takes if the lender has no fused kernel for it."""
    return int(16 * query.numel() // max(1, query.shape[-1]) * key.shape[-2])


def guess_scratch(operator: Operator, args: Any, results: int) -> int:
    """`results` is their size in bytes."""
    if isinstance(operator, Backward):
        return 8 * results + operator.forward_scratch
    if operator.overload is None or torch.Tag.pointwise in operator.overload.tags or _FRUGAL.match(operator.base):
        return 0
    inputs = [tensor for tensor in tensors_in(args) if not tensor.is_cpu]
    if operator.tuned:
        copies = sum(each.nbytes for each in inputs if not is_dense(each.shape, each.stride()))
        matrix = attention_matrix(*args[:2]) if operator.base == "scaled_dot_product_attention" else 0
        return int(8 * results + copies + matrix)
    if _SORTING.search(operator.base):
        return int(_SORTING_BYTES * max([results // 8, *(each.numel() for each in inputs)]))
    return int(4 * (results + sum(each.nbytes for each in inputs)))
