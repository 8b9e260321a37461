"""`torch.autocast("cuda")`, with PyTorch's policy for CUDA. A test holds these lists against PyTorch's own."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ....environments.startup.neargpu_imports import after_whole_import
from ....errors import OperationFailed, blended
from ....protocol.ops.torch_operations import TORCHVISION
from .. import internals, patches
from ..dispatch.arguments import tensors_in
from ..dispatch.devices import Devices
from ..dispatch.operators import RECURRENT
from ..dispatch.outside import mapped
from . import recurrent

# An operator that CUDA's autocast handles and that is in none of these runs in float32.
_LOW_PRECISION = """
_convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm addmv addr
baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
cudnn_convolution cudnn_convolution_transpose einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm
mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
""".split()
_WIDEST = """
addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
""".split()
_FLOAT32_RESULT = """
cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum
""".split()
_FLOAT32_INSIDE = ["ldexp.Tensor", "mvlgamma", "trace"]  # CUDA's kernels call `pow` or `sum`, which autocast widens
_WIDENS_ITSELF = {"softmax.int": "_softmax", "log_softmax.int": "_log_softmax"}  # with no float32 copy of its input
_WITH_DTYPE = {"norm.Scalar": "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim": "norm.ScalarOpt_dim_dtype"}


class _Casts(threading.local):
    """A weight is cast once in each autocast region."""

    def __init__(self) -> None:
        self.by_id: dict[tuple[int, Any], tuple[Any, Any]] = {}
        self.scripted_dtype = torch.float16  # as TorchScript sees it


class _Rules:
    """How PyTorch's own cache behaves, which has changed between versions. The core casts through that one."""

    inference_apart = True  # inference mode neither keeps a cast nor uses one
    with_gradients = True  # one that was made without gradients serves with them too

    def find_out(self) -> None:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", cache_enabled=True):
            weight = torch.ones(1, dtype=torch.float32, device="cpu", requires_grad=True)
            negative = -weight.detach()
            with torch.no_grad():
                torch.prelu(negative, weight)
            self.with_gradients = torch.prelu(negative, weight).requires_grad
            weight.data.fill_(2)
            with torch.inference_mode():
                self.inference_apart = torch.prelu(negative, weight).item() == -2


_casts, _rules = _Casts(), _Rules()
_low_dtype = torch.get_autocast_dtype


def _eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.is_cuda and value.itemsize < 8


def _cast(value: Any, dtype: torch.dtype, keeping: bool = True) -> Any:
    """Keep a weight's cast just when PyTorch would."""
    if isinstance(value, list):
        return [_cast(item, dtype, keeping) for item in value]
    if not _eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and not internals.is_view(value) and value.is_leaf
    apart = _rules.inference_apart and torch.is_inference_mode_enabled()
    if apart or not (is_weight and keeping and torch.is_autocast_cache_enabled()):
        return value.to(dtype)
    if (key := (id(value), dtype)) not in _casts.by_id:
        with torch.enable_grad() if _rules.with_gradients else contextlib.nullcontext():
            _casts.by_id[key] = value, value.to(dtype)  # the weight is kept too, so that its id stays its own
    return _casts.by_id[key][1]


def _widest(args: Any) -> Any:
    wide = any(_eligible(tensor) and tensor.dtype == torch.float32 for tensor in tensors_in(args))
    return torch.float32 if wide else _low_dtype("cuda")


def _kernel(devices: Devices, name: str) -> Callable[..., Any]:
    base, overload = name.partition(".")[0], internals.overload(name)
    arguments = internals.schema_of(overload).arguments

    def casting(*args: Any, **kwargs: Any) -> Any:
        dtype = _low_dtype("cuda") if low else _widest(args) if base in _WIDEST else torch.float32
        if name in RECURRENT:  # which on CUDA reach autocast through cuDNN's kernel, which casts afresh each time
            dtype = recurrent.autocast_dtype(devices.remote(args[0].get_device()), dtype)
        elif base == "ldexp" and not args[1].is_floating_point():
            dtype = args[0].dtype
        with internals.outside_autocast():
            return overload(*[_cast(arg, dtype, name not in RECURRENT) for arg in args], **kwargs)

    def float32_result(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
        with internals.outside_autocast():
            if name in _WITH_DTYPE:
                defaults = [argument.default_value for argument in arguments[len(args) :]]
                dtype = torch.float32 if _eligible(args[0]) else args[0].dtype
                return internals.overload(_WITH_DTYPE[name])(*args, *defaults, dtype=dtype)
            if _eligible(args[0]) and given.get("dtype") is None:
                if name in _WIDENS_ITSELF and args[0].dtype == torch.float16 and on_nvidia(args[0]):
                    return internals.overload(_WIDENS_ITSELF[name])(args[0], given["dim"], True)
                return overload(**given | {"dtype": torch.float32})
            return overload(*args, **kwargs)

    def on_nvidia(tensor: torch.Tensor) -> bool:
        return (remote := devices.working(tensor.get_device())) is not None and bool(remote.properties.cuda)

    def unsafe(*args: Any, **kwargs: Any) -> Any:
        raise blended(
            OperationFailed,
            "RuntimeError",
            "binary_cross_entropy and BCELoss are unsafe to autocast. Use the forms that take logits.",
        )

    low = base in _LOW_PRECISION or name in RECURRENT
    if base == "binary_cross_entropy":
        return unsafe
    return float32_result if base in _FLOAT32_RESULT or name in _WITH_DTYPE else casting


def _in_float32(overload: Any, *args: Any) -> Any:
    """Run one of torchvision's operators by its policy for CUDA."""
    with internals.outside_autocast():
        results = overload(*(_cast(arg, torch.float32) for arg in args))
    return results if overload.name().endswith("nms") else mapped(results, lambda each: each.to(args[0].dtype))


def _follow_torchvision() -> None:
    for overload in internals.operators_of("torchvision"):
        if overload.name() in TORCHVISION and internals.kernel_for(overload, "AutocastCUDA"):
            internals.override_outside(overload, functools.partial(_in_float32, overload), "AutocastPrivateUse1")


def install(devices: Devices) -> list[tuple[str, bool]]:
    """Return the operators whose arguments are only cast to one dtype, each with whether that is the low one."""
    _rules.find_out()
    after_whole_import("torchvision", _follow_torchvision)
    internals.register_fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    plain, others = [], {*_WIDEST, *_FLOAT32_RESULT, *_WITH_DTYPE, *RECURRENT, "binary_cross_entropy", "ldexp"}
    for name in internals.operator_names():
        if internals.has_kernel(name, "AutocastCUDA") or name in (*RECURRENT, *_FLOAT32_INSIDE):
            internals.register(name, _kernel(devices, name), "AutocastPrivateUse1")
            if others.isdisjoint((name, base := name.partition(".")[0])):
                plain.append((name, base in _LOW_PRECISION))
    clear, is_enabled, set_enabled = torch.clear_autocast_cache, torch.is_autocast_enabled, torch.set_autocast_enabled
    set_dtype, set_scripted_dtype = torch.set_autocast_dtype, torch.set_autocast_gpu_dtype

    def clear_cache() -> None:
        _casts.by_id.clear()
        clear()

    def change(setter: Callable[[str, Any], None], device_type: str, value: Any) -> None:
        """TorchScript reads the state of PyTorch's own CUDA back end, so that one follows ours."""
        setter(device_type, value)
        set_enabled(enabled := is_enabled("cuda"))
        if enabled and (dtype := _low_dtype("cuda")) != _casts.scripted_dtype:
            with warnings.catch_warnings(action="ignore"):  # that it is deprecated
                set_scripted_dtype(dtype)
            _casts.scripted_dtype = dtype

    patches.replace("clear_autocast_cache", clear_cache)
    patches.replace("cuda.get_amp_supported_dtype", lambda: [torch.float16, torch.bfloat16])
    # With no device named, these mean PyTorch's own CUDA back end.
    patches.replace("is_autocast_enabled", lambda device_type="cuda": is_enabled(device_type))
    patches.replace("set_autocast_enabled", lambda *args: change(set_enabled, *("cuda", *args)[-2:]))
    patches.replace("set_autocast_dtype", lambda device_type, dtype: change(set_dtype, device_type, dtype))
    patches.replace("get_autocast_gpu_dtype", lambda: _low_dtype("cuda"))
    patches.replace("set_autocast_gpu_dtype", lambda dtype: torch.set_autocast_dtype("cuda", dtype))
    return plain
