"""The ways in which programs name CUDA without the word being parsed: `.cuda()`, `.is_cuda` and the like."""

from collections.abc import Callable
from typing import Any

import torch

from .. import internals, patches
from ..dispatch.devices import Devices

Tensor = torch.Tensor

_LEGACY = {
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
    "Bool": torch.bool,
}


class _LegacyType(type):
    """`torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype
    is_cuda, is_sparse, layout = True, False, torch.strided

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return torch.empty(0, dtype=cls.dtype, device="cuda" if device is None else device).new(*args)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_cuda and value.dtype == cls.dtype


def _install_legacy_types() -> None:
    types: dict[object, _LegacyType] = {}
    for word, dtype in _LEGACY.items():
        kind = _LegacyType(f"{word}Tensor", (), {"dtype": dtype, "__module__": "torch.cuda"})
        types[kind] = types[f"torch.cuda.{word}Tensor"] = kind
        patches.replace(f"cuda.{word}Tensor", kind)
    convert, set_default, new, new_on_device = Tensor.type, torch.set_default_tensor_type, Tensor.__new__, False

    def to_type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
        if dtype not in types:
            return convert(tensor, dtype, non_blocking, **options)
        return tensor.to(tensor.device if tensor.is_cuda else "cuda", types[dtype].dtype)

    def set_default_type(kind: Any) -> None:
        nonlocal new_on_device
        new_on_device = kind in types
        torch.set_default_device("cuda" if new_on_device else None)
        if new_on_device:
            torch.set_default_dtype(types[kind].dtype)
        else:
            set_default(kind)

    def new_tensor(*args: Any, **options: Any) -> Any:  # torch.compile insists on this signature
        """What passes through a kernel in Python is a plain `Tensor` for good, so a subclass needs an alias of it."""
        kind, *given = args
        if given and isinstance(given[0], Tensor):
            return new(*args, **options)
        made = new(Tensor, *given, **options).to(torch.get_default_dtype())  # a pool's loader has its own
        made = made.cuda() if new_on_device else made
        return made if kind is Tensor else internals.as_subclass(kind, made)

    patches.replace("Tensor.type", to_type)
    patches.replace("Tensor.__new__", staticmethod(internals.hide_from_compiler(new_tensor)))
    patches.replace("set_default_tensor_type", set_default_type)


def _follow_the_current_device(devices: Devices) -> None:
    """In these, C++ reads a bare "cuda" as device 0, whichever is current."""

    def indexed(value: Any) -> Any:
        bare = isinstance(value, str | torch.device) and str(value) == "cuda"
        return torch.device("cuda", devices.current.index) if bare else value

    def wrap(original: Callable[..., Any], factory: str = "") -> Callable[..., Any]:
        def function(*args: Any, **kwargs: Any) -> Any:
            if factory and torch.overrides.has_torch_function((None,)):  # a mode, which may add a default device
                return torch.overrides.handle_torch_function(getattr(torch, factory), (), *args, **kwargs)
            if "device" in kwargs:
                kwargs["device"] = indexed(kwargs["device"])
            return original(*map(indexed, args), **kwargs)

        return function

    originals = {name: getattr(torch, name) for name in ("tensor", "as_tensor", "asarray")}
    for name, original in originals.items():
        patches.replace(name, wrap(original, name))
        internals.follow_default_device([original, getattr(torch, name)])
    patches.replace("Tensor.to", wrap(Tensor.to))
    internals.allow_on_lazy_parameters(Tensor.to)

    def beside(original: Callable[..., Any]) -> Callable[..., Any]:
        def make(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            device = tensor.device if kwargs.get("device") is None else indexed(kwargs["device"])
            if original is new_tensor:
                return original(tensor, *args, **kwargs | {"device": device})
            return original(tensor, *args, **kwargs).to(device)

        return make

    new_tensor = Tensor.new_tensor
    patches.replace("Tensor.new_tensor", beside(new_tensor))
    patches.replace("Tensor.new", beside(Tensor.new))


def install(devices: Devices) -> None:
    def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = None) -> torch.Tensor:
        index = devices.checked(internals.device_index(device))
        return tensor.to(torch.device("cuda", index), memory_format=memory_format or torch.preserve_format)

    patches.replace("Tensor.cuda", cuda)
    patches.replace("Tensor.is_cuda", property(lambda tensor: tensor.device.type == "cuda"))
    _install_legacy_types()
    if devices.count > 1:
        _follow_the_current_device(devices)
    else:
        devices.on_added.append(lambda index: _follow_the_current_device(devices) if index == 1 else None)
