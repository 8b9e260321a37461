"""Steers libraries to their PyTorch code, where they would choose native CUDA code because it is installed."""

import dis
import functools
import importlib.util
import inspect
import logging
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch

from ....environments.startup.neargpu_imports import after_whole_import
from ....protocol.ops.torch_operations import refusal
from .. import internals, patches
from ..dispatch.refusals import PLAIN_PATH

_NATIVE = {
    *"apex causal_conv1d flash_attn flash_attn_3 flash_attn_interface liger_kernel mamba_ssm sageattention".split(),
    *("triton", "xformers"),
}


def _is_optional(frame: FrameType | None) -> bool:
    """Whether the code that is looking for a module can do without it: it only asks, or imports it in a `try`."""
    while frame is not None:
        code = frame.f_code
        if code is importlib.util.find_spec.__code__:
            return True
        if not frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib", "neargpu")):
            if any(entry.start <= frame.f_lasti < entry.end for entry in vars(dis.Bytecode(code))["exception_entries"]):
                return True
            if code.co_name != "<module>":
                return False
        frame = frame.f_back
    return False


def _hiding(finder: Any) -> Any:
    """A program that imports one of these come what may still gets it, and is stopped only if it launches a kernel."""

    def find_spec(cls: type, name: str, *args: Any, **kwargs: Any) -> Any:
        hidden = name in _NATIVE and _is_optional(inspect.currentframe())
        return None if hidden else finder.__func__(cls, name, *args, **kwargs)

    return classmethod(find_spec)


def _no_device_pointer(get_pointer: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def get_ptr(tensor: torch.Tensor | None) -> Any:
        if tensor is not None and tensor.is_cuda:
            raise refusal(f"This part of bitsandbytes is native code, which a borrowed GPU cannot run. {PLAIN_PATH}")
        return get_pointer(tensor)

    return get_ptr


def _never_paged(start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(start)
    def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        start(optimizer, *args, **kwargs)
        optimizer.is_paged = False

    return __init__


def _step_on_the_device() -> None:
    """Its 8-bit step for the CPU is plain PyTorch. Without this it would run here, on copies."""
    if step := vars(sys.modules["bitsandbytes.backends.cpu.ops"]).get("_optimizer_update_8bit_blockwise_cpu"):
        overload = internals.overload("optimizer_update_8bit_blockwise", "bitsandbytes")
        internals.override_outside(overload, step, "PrivateUse1")


def install() -> None:
    patches.wrap("importlib.machinery:PathFinder.find_spec", _hiding)
    logging.getLogger("torch.utils.flop_counter").setLevel(logging.ERROR)  # or it warns that Triton is missing
    native_kernels = "bitsandbytes.backends.cuda.ops"
    sys.modules.setdefault(native_kernels, ModuleType(native_kernels))
    patches.wrap(
        "bitsandbytes.cuda_specs:get_cuda_specs", lambda _: lambda: None
    )  # so it loads its library for the CPU
    patches.wrap("bitsandbytes.functional:get_ptr", _no_device_pointer)
    patches.wrap("bitsandbytes.optim.optimizer:Optimizer8bit.__init__", _never_paged)
    after_whole_import("bitsandbytes.backends.cpu.ops", _step_on_the_device)
