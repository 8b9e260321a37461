"""The sparse operators that training needs, written over dense ones. The lender then checks every index as usual.

Sums go through `index_put_`, which unlike `index_add_` adds in a fixed order on CUDA, as the sparse kernels do.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .. import internals

_GATHERED = 1 << 26  # elements of a product's dense operand that are gathered at a time
MATRICES = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def coo(indices: Tensor, values: Tensor, shape: Any, coalesced: bool = False) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False, is_coalesced=coalesced)


def compress(lines: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    """Turn sorted row numbers into where each row starts."""
    return torch.searchsorted(lines.contiguous(), torch.arange(size + 1, device=lines.device), out_int32=out_int32)


def expand(starts: Tensor, others: Tensor, *, out_int32: bool = False, transpose: bool = False) -> Tensor:
    """Turn a compressed matrix's indices into those of a COO tensor, with any batch dimensions first."""
    *batch, count = others.shape
    numbers = torch.arange(count, device=others.device, dtype=starts.dtype).expand(others.shape).contiguous()
    lines = torch.searchsorted(starts.contiguous(), numbers, right=True) - 1
    leading = torch.meshgrid(*(torch.arange(size, device=others.device) for size in others.shape), indexing="ij")
    parts = [*leading[: len(batch)], *((others, lines) if transpose else (lines, others))]
    return torch.stack([part.reshape(-1).to(torch.int32 if out_int32 else torch.int64) for part in parts])


def entries(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and values of a COO tensor, or of a CSR or CSC matrix."""
    if sparse.layout is torch.sparse_coo:
        return internals.coo_parts(sparse)
    starts, others, values = parts_of(sparse)
    return expand(starts, others, transpose=sparse.layout is torch.sparse_csc), values


def parts_of(compressed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if compressed.layout in (torch.sparse_csr, torch.sparse_bsr):
        return compressed.crow_indices(), compressed.col_indices(), compressed.values()
    return compressed.ccol_indices(), compressed.row_indices(), compressed.values()


def moved(sparse: Tensor, device: Any, dtype: Any) -> Tensor:
    if sparse.layout is torch.sparse_coo:
        indices, values = internals.coo_parts(sparse)
        return coo(
            indices.to(device, copy=True), values.to(device, dtype, copy=True), sparse.shape, sparse.is_coalesced()
        )
    starts, others, values = parts_of(sparse)
    parts = starts.to(device, copy=True), others.to(device, copy=True), values.to(device, dtype, copy=True)
    return torch.sparse_compressed_tensor(*parts, sparse.shape, layout=sparse.layout, check_invariants=False)


def coalesce(sparse: Tensor) -> Tensor:
    indices, values = internals.coo_parts(sparse)
    sizes = sparse.shape[: len(indices)]
    steps = [math.prod(sizes[at + 1 :]) for at in range(len(sizes))]
    flat = sum((row * step for row, step in zip(indices, steps, strict=True)), indices.new_zeros(indices.shape[1]))
    kept, where = torch.unique(flat, return_inverse=True)
    summed = values.new_zeros(len(kept), *values.shape[1:]).index_put_((where,), values, accumulate=True)
    rows = [kept // step % size for step, size in zip(steps, sizes, strict=True)] if len(kept) else []
    return coo(torch.stack(rows) if rows else indices.new_zeros(len(sizes), len(kept)), summed, sparse.shape, True)


def add_into(dense: Tensor, sparse: Tensor, alpha: Any = 1) -> Tensor:
    indices, values = entries(sparse)
    values = values.to(dense.dtype)
    dense.unsqueeze(0).index_put_(  # the extra dimension serves a tensor that has no sparse one
        (indices.new_zeros(indices.shape[1]), *indices), values if alpha == 1 else values * alpha, accumulate=True
    )
    return dense


def joined(first: Tensor, second: Tensor, alpha: Any) -> Tensor:
    """Add two COO tensors. As on CUDA, the entries stand side by side until there are more than the shape holds."""
    (indices, values), (more_indices, more) = map(internals.coo_parts, (first, second))
    dtype = torch.promote_types(values.dtype, more.dtype)
    values = torch.cat([values.to(dtype), more.to(dtype) if alpha == 1 else more.to(dtype) * alpha])
    total = coo(torch.cat([indices, more_indices], 1), values, first.shape)
    return coalesce(total) if len(values) > math.prod(first.shape[: len(indices)]) else total


def with_values(pattern: Tensor, values: Tensor) -> Tensor:
    if pattern.layout is torch.sparse_coo:
        return coo(internals.coo_parts(pattern)[0].clone(), values, pattern.shape, pattern.is_coalesced())
    indices = [each.clone() for each in parts_of(pattern)[:2]]
    return torch.sparse_compressed_tensor(
        indices[0], indices[1], values, pattern.shape, layout=pattern.layout, check_invariants=False
    )


def masked(dense: Tensor, mask: Tensor) -> Tensor:
    indices, _ = entries(mask)
    return with_values(mask, dense.unsqueeze(0)[indices.new_zeros(indices.shape[1]), *indices])


def _pieces(count: int, width: int) -> list[slice]:
    step = max(1, _GATHERED // max(1, width))
    return [slice(start, start + step) for start in range(0, count, step)]


def product(sparse: Tensor, dense: Tensor) -> Tensor:
    (rows, columns), values = entries(sparse)
    result = dense.new_zeros(sparse.shape[0], dense.shape[1])
    for piece in _pieces(len(values), dense.shape[1]):
        result.index_put_((rows[piece],), dense.index_select(0, columns[piece]) * values[piece, None], accumulate=True)
    return result


def sampled_product(pattern: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return the entries of `left @ right` at a sparse matrix's places."""
    (rows, columns), values = entries(pattern)
    result = left.new_zeros(len(values))
    for piece in _pieces(len(values), left.shape[1]):
        result[piece] = (left.index_select(0, rows[piece]) * right.T.index_select(0, columns[piece])).sum(1)
    return result
