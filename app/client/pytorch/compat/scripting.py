"""TorchScript, in which a few operators look for PyTorch's own CUDA back end, whatever is named "cuda"."""

from typing import Any

import torch

from .. import internals

# Each is replaced by what means the same on every machine, so a script that is saved here runs anywhere.
_BY_NAME = {
    "prim::is_cuda": """
        %device : Device = prim::device(%x)
        %kind : str = prim::type(%device)
        %cuda : str = prim::Constant[value="cuda"]()
        %result : bool = aten::eq(%kind, %cuda)
    """,
    "aten::cuda": """
        %cuda : str = prim::Constant[value="cuda"]()
        %device : Device = aten::device(%cuda)
        %none : NoneType = prim::Constant()
        %no : bool = prim::Constant[value=0]()
        %result : Tensor = aten::to(%x, %device, %none, %no, %no)
    """,
}


def _graph(body: str) -> str:
    lines = ["graph(%x : Tensor):", *map(str.strip, body.strip().splitlines()), "return (%result)"]
    return "\n  ".join(lines)


def _go_by_name(graph: Any) -> None:
    for operator, body in _BY_NAME.items():
        if graph.findNode(operator) is not None:
            internals.rewrite_graph(_graph(f"%result = {operator}(%x)"), _graph(body), graph)


def _to_low_precision(tensor: Any, on_cuda: bool, on_cpu: bool, cuda_dtype: Any, cpu_dtype: Any) -> Any:
    return tensor.to(cuda_dtype) if on_cuda and tensor.dtype == torch.float32 else tensor


def _to_full_precision(tensor: Any, on_cuda: bool, on_cpu: bool) -> Any:
    return tensor.float() if on_cuda and tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def install() -> None:
    internals.after_scripting(_go_by_name)
    for key in ("AutogradPrivateUse1", "PrivateUse1"):  # the casts that TorchScript puts in for autocast
        internals.register("_autocast_to_reduced_precision", _to_low_precision, key)
        internals.register("_autocast_to_full_precision", _to_full_precision, key)
