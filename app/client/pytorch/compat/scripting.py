"""TorchScript, in which a few operators look for PyTorch's own CUDA back end, whatever is named "cuda"."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import internals, patches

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


def _to_low_precision(
    tensor: torch.Tensor, on_cuda: bool, on_cpu: bool, cuda_dtype: Any, cpu_dtype: Any
) -> torch.Tensor:
    return tensor.to(cuda_dtype) if on_cuda and tensor.dtype == torch.float32 else tensor


def _to_full_precision(tensor: torch.Tensor, on_cuda: bool, on_cpu: bool) -> torch.Tensor:
    return tensor.float() if on_cuda and tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _rewrite_scripts() -> None:
    """Rewrite each graph that is compiled or loaded, before anything runs or inlines it."""
    nesting, rewritten = threading.local(), set[str]()

    def sweep(unit: Any) -> None:
        seen = rewritten if unit is internals.python_scripts else set()
        for function in unit.get_functions():
            if function.qualified_name not in seen:
                seen.add(function.qualified_name)
                _go_by_name(function.graph)

    def sweeping(define: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            nesting.depth = (outer := getattr(nesting, "depth", 0)) + 1
            try:
                result = define(*args, **kwargs)
            finally:
                nesting.depth = outer
            if isinstance(args[0], internals.CompilationUnit):
                sweep(args[0])
            elif not outer:  # a graph that is still being compiled cannot be looked at
                sweep(internals.python_scripts)
            return result

        return run

    start, define = internals.CompilationUnit.__init__, internals.CompilationUnit.define

    # These two find a script's free names in their caller's frame, which is now one further up.
    def start_unit(unit: Any, lang: str = "", _frames_up: int = 0) -> None:
        start(unit, lang, _frames_up + 1)
        sweep(unit)

    def define_in_unit(unit: Any, src: str, rcb: Any = None, _frames_up: int = 0) -> None:
        define(unit, src, rcb, _frames_up + 1)
        sweep(unit)

    patches.replace_all({"_C.CompilationUnit.__init__": start_unit, "_C.CompilationUnit.define": define_in_unit})
    for target in patches.TABLE[patches.DEFINE_SCRIPTS].split():
        patches.replace(target, sweeping(getattr(*patches.locate(target))))
    sweep(internals.python_scripts)


def install() -> None:
    _rewrite_scripts()
    # The tracer records only the parts of these, which the lender would otherwise get whole.
    for name in ("convolution", "lstm_cell", "gru_cell"):
        parts = internals.decomposition(internals.overload(name), explicit=name == "convolution")
        internals.override(name, parts, "Tracer")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):  # the casts that TorchScript puts in for autocast
        internals.register("_autocast_to_reduced_precision", _to_low_precision, key)
        internals.register("_autocast_to_full_precision", _to_full_precision, key)
