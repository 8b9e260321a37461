"""TorchScript, in which a few operators look for PyTorch's own CUDA back end, whatever is named "cuda"."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import internals, patches

_COPY = "_neargpu_copy"  # what runs in a script's place, or False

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


def _go_by_name(graph: Any) -> bool:
    """Return whether that changed it."""
    found = [operator for operator in _BY_NAME if graph.findNode(operator) is not None]
    for operator in found:
        internals.rewrite_graph(_graph(f"%result = {operator}(%x)"), _graph(_BY_NAME[operator]), graph)
    return bool(found)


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


def _rewrite_earlier_scripts() -> None:
    """One that was loaded before activation is on no list, and one that has run keeps the graph that it had then."""
    late = {each.graph for each in internals.python_scripts.get_functions() if _go_by_name(each.graph)}

    def rewritten_late(script: Any) -> bool:
        with contextlib.suppress(RuntimeError):  # a method written in C++ has no graph
            if _go_by_name(script.inlined_graph):
                internals.inline_calls(script.graph)
                _go_by_name(script.graph)
                late.add(script.graph)
            return script.graph in late
        return False

    def calling(call: Callable[..., Any]) -> Any:
        @functools.wraps(call)
        def run(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _COPY not in (kept := vars(script)):
                kept[_COPY] = rewritten_late(script) and internals.script_from_graph("copy", script.graph.copy())
            if not (copy := kept[_COPY]):
                return call(script, *args, **kwargs)
            args = (script.owner, *args) if isinstance(script, torch.ScriptMethod) else args
            left = script.schema.arguments[len(args) :]
            return copy(*args, **{each.name: each.default_value for each in left if each.has_default_value()} | kwargs)

        return internals.hide_from_compiler(run)

    def freezing(freeze: Callable[..., Any]) -> Callable[..., Any]:
        def run(module: Any, *args: Any, **kwargs: Any) -> Any:
            for method in internals.script_methods(module):
                rewritten_late(method)
            return freeze(module, *args, **kwargs)

        return run

    patches.wrap("_C.ScriptFunction.__call__", calling)
    patches.wrap("_C.ScriptMethod.__call__", calling)
    patches.wrap("_C._freeze_module", freezing)


def install() -> None:
    _rewrite_scripts()
    _rewrite_earlier_scripts()
    # The tracer records only the parts of these, which the lender would otherwise get whole.
    for name in ("convolution", "lstm_cell", "gru_cell"):
        parts = internals.decomposition(internals.overload(name), explicit=name == "convolution")
        internals.override(name, parts, "Tracer")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):  # the casts that TorchScript puts in for autocast
        internals.register("_autocast_to_reduced_precision", _to_low_precision, key)
        internals.register("_autocast_to_full_precision", _to_full_precision, key)
