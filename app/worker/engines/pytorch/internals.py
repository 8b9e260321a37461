"""Every private name of PyTorch's that the lender uses."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ....protocol.ops.tensors import Settings

_C = torch._C
_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"

negative_view = torch._neg_view
attention_choice: Any = torch._fused_sdp_choice
assert_on_device = torch._assert_async
apple_generator = torch.mps._get_default_mps_generator


class Kernel(NamedTuple):
    function: Callable[..., Any]
    schema: Any
    takes_numbers: bool  # in place of tensors


def find_kernel(name: str) -> Kernel | None:
    """Look in the dispatcher only: `torch.ops.aten` also reaches TorchScript's built-ins, such as `save`."""
    namespace, _, name = (name if "::" in name else f"aten::{name}").partition("::")
    base, _, overload = name.partition(".")
    if not _C._dispatch_has_kernel(f"{namespace}::{name}"):
        return None
    operator = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return None
    return Kernel(operator._op, operator._schema, _C._should_allow_numbers_as_tensors(base))


def core_operator(name: str) -> Any:
    return getattr(torch.ops.neargpu_worker, name).default._op


def operators_for(device_type: str) -> list[str]:
    """List ATen's overloads. On Apple's and Intel's GPUs, leave out those that have a kernel only for others."""
    has, keys = _C._dispatch_has_kernel_for_dispatch_key, (device_type.upper(), "CompositeExplicitAutograd")
    names = [name for name in _C._dispatch_get_all_op_names() if name.startswith("aten::")]
    whole = device_type in ("cpu", "cuda")
    return [name[6:] for name in names if whole or not has(name, "CPU") or any(has(name, key) for key in keys)]


_DEFAULT_ORDER = _C._get_sdp_priority_order()
_own_order: list[list[int]] = []  # while a borrower's is in force


def _order_attention(order: list[int]) -> None:
    """CUDA picks an order for the GPU at its first attention call. That stands unless the program has set one."""
    if order != _DEFAULT_ORDER and len(order) == len(_DEFAULT_ORDER):
        _own_order[:] = _own_order or [_C._get_sdp_priority_order()]
        _C._set_sdp_priority_order(order)
    elif _own_order:
        _C._set_sdp_priority_order(_own_order.pop())


def _fix_the_workspace() -> None:
    """cuBLAS repeats its results under this setting. It takes 24 MB more, so only those who ask get it."""
    if os.environ.get(_WORKSPACE) not in (":4096:8", ":16:8"):
        os.environ[_WORKSPACE] = ":4096:8"
        if torch.cuda.is_initialized():
            _C._cuda_clearCublasWorkspaces()


def apply_settings(settings: Settings, default_dtype: Any) -> None:
    if settings.deterministic:
        _fix_the_workspace()
    torch.set_default_dtype(default_dtype)
    # The public function also imports the compiler, which takes seconds.
    _C._set_deterministic_algorithms(settings.deterministic, warn_only=settings.warn_only)
    torch.backends.cuda.enable_flash_sdp(settings.flash_attention)
    torch.backends.cuda.enable_mem_efficient_sdp(settings.efficient_attention)
    torch.backends.cuda.enable_math_sdp(settings.math_attention)
    torch.backends.cuda.enable_cudnn_sdp(settings.cudnn_attention)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(settings.reduced_math_attention)
    _order_attention(settings.attention_order)
    torch.backends.cudnn.enabled = settings.cudnn
    torch.backends.cudnn.benchmark = settings.cudnn_benchmark
    torch.backends.cudnn.deterministic = settings.cudnn_deterministic
    _C._set_cublas_allow_fp16_accumulation(settings.half_accumulation)
    _C._set_cublas_allow_fp16_reduced_precision_reduction(*settings.half_reduction)
    _C._set_cublas_allow_bf16_reduced_precision_reduction(*settings.bfloat16_reduction)
    # PyTorch raises where its older flags disagree with its newer ones, so both are set.
    _C._set_cublas_allow_tf32(settings.matmul_precision == "tf32")
    _C._set_cudnn_allow_tf32(settings.convolution_precision == "tf32")
    _C._set_fp32_precision_setter("cuda", "matmul", settings.matmul_precision)
    _C._set_fp32_precision_setter("cuda", "conv", settings.convolution_precision)
    _C._set_fp32_precision_setter("cuda", "rnn", settings.recurrent_precision)
