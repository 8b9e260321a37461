"""Sparse tensors on a borrowed device: PyTorch's own kind, whose indices and values are ordinary borrowed tensors.

The lender knows nothing of them. An operator runs as PyTorch's own kernel if that only handles those parts, as one of
sparse_math.py, or else on this machine's CPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....protocol.ops.torch_operations import refusal
from .. import internals
from . import sparse_math
from .arguments import mixed_devices, tensors_in
from .devices import Devices
from .kernels import Kernel, forwarding
from .operators import Operator
from .outside import can_run_here, run_here

_KEYS = {"SparseCPU": "SparsePrivateUse1", "SparseCsrCPU": "SparseCsrPrivateUse1"}

# The CPU's kernels for these read no data themselves. A name covers its overloads and its in-place form.
_ON_THE_PARTS = """
_coalesced _dimI _dimV _indices _nnz _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _values
ccol_indices col_indices crow_indices dense_dim empty empty_like indices is_coalesced row_indices sparse_dim values
clone copy copy_sparse_to_sparse resize_as_sparse sparse_resize sparse_resize_and_clear zero fill resize permute
unsqueeze view_as_complex view_as_real _sparse_broadcast_to
abs angle asin asinh atan atanh ceil conj_physical _conj_physical deg2rad erf erfinv expm1 floor frac isinf isnan
isneginf isposinf log1p nan_to_num neg rad2deg relu round sgn sign signbit sin sinh sqrt tan tanh threshold_backward
trunc div floor_divide pow any sum native_norm norm
""".split()


def _is_dense(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout is torch.strided


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.layout in sparse_math.MATRICES and tensor.dim() == 2 and not tensor.dense_dim()


def _has_entries(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and (tensor.layout is torch.sparse_coo or _is_matrix(tensor))


def _is_number(value: Any) -> bool:
    return not isinstance(value, Tensor) or (_is_dense(value) and not value.dim())


# Each of these returns None for arguments that it does not serve. The CPU then does, or says what is wrong with them.


def _add(first: Any, second: Any, *, alpha: Any = 1) -> Tensor | None:
    if not _has_entries(second) or first.shape != second.shape:
        return None
    if _is_dense(first):
        return sparse_math.add_into(first.to(torch.promote_types(first.dtype, second.dtype), copy=True), second, alpha)
    alike = first.is_sparse and second.is_sparse and first.sparse_dim() == second.sparse_dim()
    return sparse_math.joined(first, second, alpha) if alike else None


def _add_in_place(first: Tensor, second: Any, *, alpha: Any = 1) -> Tensor | None:
    if not _has_entries(second) or first.shape != second.shape or not torch.can_cast(second.dtype, first.dtype):
        return None
    if _is_dense(first):
        return sparse_math.add_into(first, second, alpha)
    total = _add(first, second, alpha=alpha)
    return None if total is None else first.copy_(total)


def _scale(first: Any, second: Any) -> Tensor | None:
    sparse, factor = (second, first) if _is_number(first) else (first, second)
    if not (sparse.is_sparse and _is_number(factor)):
        return None
    return sparse_math.with_values(sparse, internals.coo_parts(sparse)[1] * factor)


def _scale_in_place(sparse: Tensor, factor: Any) -> Tensor | None:
    if not (sparse.is_sparse and _is_number(factor)):
        return None
    internals.coo_parts(sparse)[1].mul_(factor)
    return sparse


def _scale_into(first: Any, second: Any, *, out: Tensor) -> Tensor | None:
    """PyTorch makes this of `sparse.mul_(2)`."""
    return _scale_in_place(out, first if out is second else second) if out is first or out is second else None


def _mask(dense: Tensor, mask: Tensor) -> Tensor | None:
    return (
        sparse_math.masked(dense, mask)
        if _is_dense(dense) and _has_entries(mask) and dense.shape == mask.shape
        else None
    )


def _fit(left: Tensor, right: Tensor) -> bool:
    return left.dim() == right.dim() == 2 and left.shape[1] == right.shape[0] and left.dtype == right.dtype


def _mm(left: Tensor, right: Tensor) -> Tensor | None:
    if _fit(left, right) and _is_matrix(left) and _is_dense(right):
        return sparse_math.product(left, right)
    if _fit(left, right) and _is_dense(left) and _is_matrix(right):
        return sparse_math.product(right.t(), left.t()).t().contiguous()
    return None


def _mv(matrix: Tensor, vector: Tensor) -> Tensor | None:
    result = _mm(matrix, vector[:, None]) if _is_dense(vector) and vector.dim() == 1 else None
    return None if result is None else result[:, 0]


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor | None:
    if not _is_dense(bias) or bias.dtype != left.dtype or (result := _mm(left, right)) is None:
        return None
    result = result if alpha == 1 else result.mul_(alpha)
    return result.add_(bias, alpha=beta) if beta else result


def _sampled_addmm(pattern: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor | None:
    plain = pattern.layout is torch.sparse_csr and _is_matrix(pattern) and _is_dense(left) and _is_dense(right)
    if not (plain and _fit(left, right) and (*pattern.shape, pattern.dtype) == (len(left), right.shape[1], left.dtype)):
        return None
    values = sparse_math.sampled_product(pattern, left, right) * alpha
    return sparse_math.with_values(pattern, values.add_(pattern.values(), alpha=beta) if beta else values)


def _to_dense(sparse: Tensor, dtype: Any = None, masked_grad: bool | None = None) -> Tensor | None:
    if dtype is not None or not _has_entries(sparse):
        return None
    return sparse_math.add_into(torch.zeros(sparse.shape, dtype=sparse.dtype, device=sparse.device), sparse)


def _to_coo(source: Tensor, sparse_dim: int | None = None, **options: Any) -> Tensor | None:
    if any(value not in (None, torch.sparse_coo) for value in options.values()) or source.is_sparse:
        return None
    count = source.dim() if sparse_dim is None else sparse_dim
    if _is_matrix(source) and count == 2:
        indices, values = sparse_math.entries(source)
        return sparse_math.coo(indices, values.clone(), source.shape, source.layout is torch.sparse_csr)
    if not _is_dense(source) or not 0 < count <= source.dim():
        return None
    present = source != 0
    indices = (present.flatten(count).any(-1) if count < source.dim() else present).nonzero().T.contiguous()
    return sparse_math.coo(indices, source[tuple(indices)], source.shape, True)


def _to_csr(source: Tensor, dense_dim: int | None = None) -> Tensor | None:
    if dense_dim or not (_is_matrix(source) or (_is_dense(source) and source.dim() == 2)):
        return None
    (rows, columns), values = internals.coo_parts(source.to_sparse().coalesce())
    return torch.sparse_csr_tensor(
        sparse_math.compress(rows, len(source)), columns, values, source.shape, check_invariants=False
    )


def _to(source: Tensor, *, dtype: Any = None, device: Any = None, layout: Any = None, **options: Any) -> Tensor:
    if layout not in (None, source.layout):
        raise refusal(f"to() does not turn {source.layout} into {layout}. Use to_dense() or to_sparse().")
    return sparse_math.moved(source, device or source.device, dtype or source.dtype)


_WRITTEN: dict[str, Callable[..., Tensor | None]] = {
    "add.Tensor": _add,
    "add_.Tensor": _add_in_place,
    "sub.Tensor": lambda first, second, alpha=1: _add(first, second, alpha=-alpha),
    "sub_.Tensor": lambda first, second, alpha=1: _add_in_place(first, second, alpha=-alpha),
    "mul.Tensor": _scale,
    "mul_.Tensor": _scale_in_place,
    "mul.out": _scale_into,
    "mm": _mm,
    "mv": _mv,
    "addmm": _addmm,
    "sparse_sampled_addmm": _sampled_addmm,
    "sparse_mask": _mask,
    "_coalesce": sparse_math.coalesce,
    "_to_dense": _to_dense,
    "_to_sparse": _to_coo,
    "_to_sparse.sparse_dim": _to_coo,
    "_to_sparse_csr": _to_csr,
    "_to_copy": _to,
}
_FROM_DENSE = ("_to_sparse", "_to_sparse.sparse_dim", "_to_sparse_csr")


def _on_its_device(devices: Devices, kernel: Kernel) -> Kernel:
    """C++ makes a sparse tensor's first parts on the current device, whichever it has been asked for."""

    def run(*args: Any, **kwargs: Any) -> Any:
        places = [each.device for each in tensors_in([*args, *kwargs.values()]) if each.is_cuda]
        wanted = kwargs.get("device")
        place = wanted if wanted is not None and wanted.type == "cuda" else next(iter(places), None)
        before, devices.current.index = devices.current.index, devices.checked(None if place is None else place.index)
        try:
            return kernel(*args, **kwargs)
        finally:
            devices.current.index = before

    return run


def _kernel(devices: Devices, name: str) -> Kernel:
    overload, written = internals.overload(name), _WRITTEN.get(name)

    def run(*args: Any, **kwargs: Any) -> Any:
        places = [*dict.fromkeys(each.device for each in tensors_in([*args, *kwargs.values()]) if each.dim())]
        if len(places) > 1:
            raise mixed_devices(places[0], places[1], name)
        if written and (result := written(*args, **kwargs)) is not None:
            return result
        return _elsewhere(devices, overload, *args, **kwargs)

    return run


def _elsewhere(devices: Devices, overload: Any, *args: Any, **kwargs: Any) -> Any:
    if not can_run_here(overload):
        name = internals.schema_of(overload).name
        raise refusal(f"{name} does not take sparse tensors on a borrowed GPU. Use to_dense(), or the CPU.")
    return run_here(devices, overload, args, kwargs)


def dense_kernels(devices: Devices) -> dict[str, Kernel]:
    """Return the kernels that take dense tensors, and make sparse ones or their indices."""
    bags = "_embedding_bag_backward"
    on_lender, in_parts = (
        forwarding(devices, Operator(bags, internals.overload(bags))),
        internals.kernel_at(bags, "CPU"),
    )
    return {name: _kernel(devices, name) for name in _FROM_DENSE} | {
        bags: lambda *args: (in_parts if args[9] else on_lender)(*args),  # that argument is `sparse`
        "_convert_indices_from_coo_to_csr": sparse_math.compress,
        "_convert_indices_from_csr_to_coo": sparse_math.expand,
    }


def install(devices: Devices) -> None:
    for host_key, key in _KEYS.items():
        for name in internals.operator_names():
            if name in _WRITTEN:
                kernel = _kernel(devices, name)
            elif not internals.has_kernel(name, host_key) or "pin" in name:
                continue
            elif name.partition(".")[0].removesuffix("_") in _ON_THE_PARTS:
                kernel = internals.kernel_at(name, host_key)
            else:
                kernel = _kernel(devices, name)
            internals.register(name, _on_its_device(devices, kernel), key)
        internals.register_fallback(functools.partial(_elsewhere, devices), key)
