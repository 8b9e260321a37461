"""Works out the layouts of a call's results, so that the call need not wait for them.

PyTorch's meta kernels can do this for most operators, but take up to 2 ms each. The operators that meet a new shape at
every generated token, and the layers that are sent whole, have direct rules.
"""

import contextlib
import enum
from collections.abc import Callable
from typing import Any

import torch

from ....protocol.ops.torch_operations import FOURIER, FUSED_ATTENTION
from ...lease.lease import Held
from .. import internals
from .arguments import tensors_in
from .layout import Layout, contiguous_strides, layout_of, like, on_meta
from .operators import RECURRENT, Operator

Layouts = list[Layout | None]


class Unknown(enum.Enum):
    LEARN = enum.auto()  # the lender is asked once for each signature. It also gives the errors that PyTorch would
    ASK = enum.auto()  # it depends on the data


_DATA_DEPENDENT = """
torchvision::nms _ctc_loss _unique _unique2 allclose bincount equal linalg_lstsq masked_select nonzero segment_reduce
unique_consecutive unique_dim unique_dim_consecutive
""".split()

# Devices differ in the side results that these keep for their backward pass.
_DEVICE_DEPENDENT = """
_batch_norm_no_update _batch_norm_with_update _embedding_bag _embedding_bag_forward_only _native_batch_norm_legit
_native_batch_norm_legit_no_training _native_multi_head_attention _weight_norm_interface batch_norm_backward
log_sigmoid_forward multilabel_margin_loss_forward native_batch_norm native_batch_norm_backward
""".split()
_DEVICE_DEPENDENT += [*FUSED_ATTENTION, *FOURIER, "_convert_weight_to_int4pack"]
_FLASH = "_scaled_dot_product_flash_attention"
_STATISTICS_DIFFER = {"native_layer_norm", "native_group_norm"}  # in half precision, except on CUDA


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the rule does not cover this call")


def _attention(query: torch.Tensor, key: Any, value: Any, mask: Any = None, *_: Any, **options: Any) -> Layouts:
    batch = slice(-3 if options.get("enable_gqa") else -2)
    _require(query.dim() == key.dim() and query.shape[batch] == key.shape[batch] and key.shape[:-1] == value.shape[:-1])
    _require(query.dtype == key.dtype == value.dtype and query.shape[-1] == key.shape[-1])
    if mask is not None:
        scores = (*query.shape[:-1], key.shape[-2])
        _require(_broadcast([mask.shape, scores]) == scores and mask.dtype in (torch.bool, torch.float32, query.dtype))
    if query.dim() == 4 and query.shape[-1] == value.shape[-1] and query.stride(-1) == 1:
        return [like(query)]
    return [layout_of(query.dtype, (*query.shape[:-1], value.shape[-1]))]


def _linear(source: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Layouts:
    _require(weight.dim() == 2 and source.shape[-1] == weight.shape[1] and source.dtype == weight.dtype)
    _require(bias is None or (bias.shape == weight.shape[:1] and bias.dtype == weight.dtype))
    return [layout_of(source.dtype, (*source.shape[:-1], weight.shape[0]))]


def _cat(tensors: list[torch.Tensor], dim: int = 0) -> Layouts:
    parts = [tensor for tensor in tensors if tensor.shape != (0,)]
    first = parts[0]
    _require(all(tensor.dtype == first.dtype for tensor in tensors) and (first.dim() < 4 or first.stride(1) != 1))
    shapes = [list(part.shape) for part in parts]
    total = sum(shape.pop(dim) for shape in shapes)
    _require(all(shape == shapes[0] for shape in shapes))
    shapes[0].insert(dim % first.dim(), total)
    return [layout_of(first.dtype, shapes[0])]


def _batch_norm(source: torch.Tensor, *per_channel: Any) -> Layouts:
    _require(source.is_floating_point() and all(each.shape == source.shape[1:2] for each in tensors_in(per_channel)))
    _require(source.is_contiguous() or source.is_contiguous(memory_format=torch.channels_last))
    return [like(source)]


def _group_norm(source: torch.Tensor, groups: int, *per_channel: Any) -> Layouts:
    _require(source.shape[1] % groups == 0)
    _require(all((each.shape, each.dtype) == (source.shape[1:2], source.dtype) for each in tensors_in(per_channel)))
    return [like(source)]


def _rms_norm(source: torch.Tensor, shape: list[int], weight: Any = None, *_: Any) -> Layouts:
    _require(source.is_contiguous() and list(source.shape[-len(shape) :]) == shape)
    _require(weight is None or (weight.dtype == source.dtype and list(weight.shape) == shape))
    return [like(source)]


def _recurrent(source: torch.Tensor, *rest: Any) -> Layouts:
    packed = not isinstance(rest[2], bool)
    hidden, *_, both_ways = rest[1:] if packed else rest[:-1]
    states = [layout_of(source.dtype, state.shape) for state in tensors_in([hidden])]
    shape = (*source.shape[:-1], states[0].shape[-1] * (1 + both_ways))
    batch_first = not packed and rest[-1]
    return [layout_of(source.dtype, shape, (shape[2], shape[0] * shape[2], 1) if batch_first else None), *states]


def _convolution(*args: Any) -> Layouts:
    """The meta kernel never gives channels last, which devices do if the input or the weight is so."""
    result = torch.convolution(*_mapped(args, on_meta))
    formats = {internals.suggested_format(tensor) for tensor in args[:2]} - {torch.contiguous_format}
    return [like(result, memory_format=formats.pop() if formats else None)]


def _convolution_backward(
    gradient: torch.Tensor, source: torch.Tensor, weight: torch.Tensor, bias_shape: Any, *rest: Any
) -> Layouts:
    bias = layout_of(weight.dtype, gradient.shape[1:2])
    return [
        layout if wanted else None for layout, wanted in zip((like(source), like(weight), bias), rest[-1], strict=True)
    ]


def _flash(query: torch.Tensor, key: Any, value: Any, dropout: float = 0.0, *rest: Any, **_: Any) -> Layouts:
    """On NVIDIA's GPUs. After the output and its sums come four lengths, the random state, and no debugging mask."""
    _require(query.dim() == 4 and not any(rest[1:]) and query.shape[-1] == value.shape[-1] and query.numel() > 0)
    state = layout_of(torch.uint64, (2,)), layout_of(torch.uint64, ()), layout_of(query.dtype, (0,))
    return [like(query), layout_of(torch.float32, query.shape[:-1]), None, None, None, None, *state]


def _flash_for_cpu(query: torch.Tensor, *_: Any, **__: Any) -> Layouts:
    return [like(query), layout_of(torch.promote_types(query.dtype, torch.float32), query.shape[:-1])]


def _flash_backward(gradient: torch.Tensor, *inputs: Any, **_: Any) -> Layouts:
    return [*map(like, inputs[:3])]


def _norm_backward(gradient: torch.Tensor, source: torch.Tensor, weight: Any, *rest: Any) -> Layouts:
    _require(weight.dim() == 1 and all(rest[-2]))  # for gradients that are not wanted, devices differ
    return [like(source), like(weight), like(weight)]


def _is_in(elements: torch.Tensor, among: torch.Tensor, **_: Any) -> Layouts:
    _require(elements.dtype is among.dtype is torch.int64)
    return [layout_of(torch.bool, elements.shape)]


def _copy(source: torch.Tensor, dtype: Any = None, memory_format: Any = None) -> Layouts:
    return [like(source, dtype, memory_format)]


_RULES: dict[str, Callable[..., Layouts]] = {
    "scaled_dot_product_attention": _attention,
    "linear": _linear,
    "cat": _cat,
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "rms_norm": _rms_norm,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "_to_copy": _copy,
    "clone": _copy,
    "isin.Tensor_Tensor": _is_in,
    f"{_FLASH}_for_cpu": _flash_for_cpu,
    f"{_FLASH}_for_cpu_backward": _flash_backward,
    "_transformer_encoder_layer_fwd": lambda source, *_: [layout_of(source.dtype, source.shape)],
    **dict.fromkeys(RECURRENT, _recurrent),
}
# For some calls of operators whose results otherwise depend on the device.
_RULES_ON_ANY: dict[str, Callable[..., Layouts]] = {"batch_norm_backward": _norm_backward}
_RULES_ON_CUDA: dict[str, Callable[..., Layouts]] = {
    **_RULES_ON_ANY,
    _FLASH: _flash,
    f"{_FLASH}_backward": _flash_backward,
}
_NO_META = "scaled_dot_product_attention batch_norm ctc_loss group_norm gru_cell linear lstm_cell rms_norm".split()


def _broadcast(shapes: list[Any]) -> tuple[int, ...]:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for at, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                _require(result[at] in (1, size))
                result[at] = size
    return tuple(result)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Held):
        return None
    return [_mapped(item, change) for item in value] if isinstance(value, list | tuple) else value


def _run(operator: Operator, args: Any, kwargs: dict[str, Any], change: Callable[[Any], Any]) -> list[Any]:
    result = operator.overload(*_mapped(args, change), **{name: _mapped(each, change) for name, each in kwargs.items()})
    return [] if result is None else [result] if isinstance(result, torch.Tensor) else list(result)


def _elementwise(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Layouts | Unknown:
    """The CPU's kernel, run on single elements, gives the dtype. Meta kernels let pass much that it refuses."""
    tensors = list(tensors_in([*args, *kwargs.values()]))
    shape = _broadcast([tensor.shape for tensor in tensors])
    try:
        results = _run(operator, args, kwargs, lambda x: torch.ones((1,)[: x.dim()], dtype=x.dtype, device="cpu"))
    except RuntimeError:
        return Unknown.LEARN
    if operator.in_place and shape != args[0].shape:
        return Unknown.LEARN
    if not operator.in_place:
        _require(all(tensor.stride() == contiguous_strides(tensor.shape) for tensor in tensors if tensor.numel() > 1))
    return [layout_of(result.dtype, shape) for result in results]


def _by_meta_kernel(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Layouts:
    if "device" in operator.names:
        kwargs = kwargs | {"device": "meta"}
    results = _run(operator, args, kwargs, lambda tensor: tensor.detach() if tensor.is_cpu else on_meta(tensor))
    wanted = operator.named(args, kwargs).get("output_mask") or [True] * len(results)
    return [
        layout_of(result.dtype, result.shape, result.stride()) if want and result is not None else None
        for result, want in zip(results, wanted, strict=True)
    ]


def _depends_on_data(operator: Operator, args: Any, kwargs: dict[str, Any]) -> bool:
    if operator.base == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    if operator.base == "repeat_interleave":
        return kwargs.get("output_size") is None
    return operator.base in _DATA_DEPENDENT


def predict(operator: Operator, args: Any, kwargs: dict[str, Any], on_cuda: bool) -> Layouts | Unknown:
    """For a call that changes its arguments, the layouts are those that it would give them."""
    if _depends_on_data(operator, args, kwargs):
        return Unknown.ASK
    if not operator.returns:
        return []
    if rule := (_RULES_ON_CUDA if on_cuda else _RULES_ON_ANY).get(operator.name):
        with contextlib.suppress(ValueError):
            return rule(*args, **kwargs)
    if operator.base in _DEVICE_DEPENDENT or (
        operator.base in _STATISTICS_DIFFER and args[0].dtype.itemsize < 4 and not on_cuda
    ):
        return Unknown.LEARN
    if (
        operator.base.endswith("loss_backward")
        and len({x.dtype for x in tensors_in(args) if x.is_floating_point()}) > 1
    ):
        return Unknown.LEARN  # their meta kernels promote otherwise
    ways: list[Callable[[], Layouts | Unknown]] = []
    if rule := _RULES.get(operator.name):
        ways.append(lambda: rule(*args, **kwargs))
    elif torch.Tag.pointwise in operator.overload.tags and not operator.outs:
        ways.append(lambda: _elementwise(operator, args, kwargs))
    if operator.base not in _NO_META:
        ways.append(lambda: _by_meta_kernel(operator, args, kwargs))
    with torch.no_grad(), internals.without_autocast():
        for way in ways:
            try:
                return way()
            except Exception:
                continue
    return Unknown.LEARN
