"""Keeps a program from computing anywhere but on the lender, or handing a made-up pointer to code that reads it."""

import functools
import importlib.machinery
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from ....errors import Unsupported, blended
from ....protocol.ops.torch_operations import refusal
from .. import internals, patches
from ..dispatch.arguments import tensors_in
from ..dispatch.refusals import PLAIN_PATH, refusing


def _hide_local_gpus() -> None:
    for path in ("backends.mps", "mps", "xpu"):
        patches.replace(f"{path}.is_available", lambda: False)
    for path in ("mps", "xpu"):
        patches.replace(f"{path}.device_count", lambda: 0)
    local = 'This program asked for this machine\'s own {} device while NearGPU is active. Use "cuda" instead.'
    stale = "This CUDA device or tensor was made before neargpu.activate(). Make it again, or activate earlier."
    for key, message in (("MPS", local.format("mps")), ("XPU", local.format("xpu")), ("CUDA", stale)):
        for name in ("empty.memory_format", "empty_strided"):
            internals.override(name, refusing(message), key)


def _keep_pointers_in() -> None:
    export = torch.Tensor.__dlpack__

    def no_interface(tensor: torch.Tensor) -> Any:
        raise blended(Unsupported, "AttributeError", "This tensor's memory is on another machine. Use .cpu() first.")

    def dlpack(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.is_cuda:
            raise refusal("DLPack cannot export memory that is on another machine. Use .cpu() first.")
        return export(tensor, *args, **kwargs)

    unshared = "Processes cannot share a borrowed GPU's memory. Pass tensor.cpu(), and move it in the other."
    patches.replace("Tensor.__cuda_array_interface__", property(no_interface))
    patches.replace("Tensor.__dlpack__", dlpack)
    patches.replace("UntypedStorage._share_cuda_", refusing(unshared))


def _refuse_launch(kernel: Any, grid: Any) -> Any:
    name = getattr(kernel, "__name__", None) or getattr(getattr(kernel, "fn", None), "__name__", "")
    raise refusal(f"The Triton kernel {name} cannot run on a borrowed GPU. {PLAIN_PATH}")


def _fence_extension(module: ModuleType) -> None:
    """A CUDA extension that checks nothing would launch no kernel, and leave its outputs as they were."""
    path = getattr(module, "__file__", None)
    if not path or module.__name__.partition(".")[0] == "torch":
        return
    functions = {
        name: value
        for name, value in list(vars(module).items())
        if type(value) is BuiltinFunctionType and "torch.Tensor" in (value.__doc__ or "")
    }
    if not functions:
        return
    with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
        if binary.find(b"LaunchKernel") < 0:
            return

    def fenced(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(tensor.is_cuda for tensor in tensors_in([*args, *kwargs.values()])):
                raise refusal(f"{name} is a compiled CUDA extension, which cannot run on a borrowed GPU. {PLAIN_PATH}")
            return function(*args, **kwargs)

        return call

    for name, function in functions.items():
        setattr(module, name, fenced(f"{module.__name__}.{name}", function))


def _fence_extensions() -> None:
    loader = importlib.machinery.ExtensionFileLoader
    execute = loader.exec_module

    def exec_module(self: Any, module: ModuleType) -> None:
        execute(self, module)
        _fence_extension(module)

    patches.put("importlib.machinery:ExtensionFileLoader.exec_module", exec_module)
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and isinstance(vars(module).get("__loader__"), loader):
            _fence_extension(module)


def install() -> None:
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or transformers fetches CUDA kernels
    _hide_local_gpus()
    _keep_pointers_in()
    _fence_extensions()
    patches.wrap("torch.utils._triton:has_triton", lambda _: functools.cache(lambda *_, **__: False))
    patches.wrap("triton.runtime.jit:KernelInterface.__getitem__", lambda _: _refuse_launch)
