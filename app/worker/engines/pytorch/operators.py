"""Turns a template into a call of an allowed ATen operator on this engine's device."""

import re
from collections.abc import Callable
from typing import Any

import torch

from ....errors import Unsupported
from ....protocol.lease import Define
from ....protocol.ops.tensors import HOST, LIST, TENSOR
from ....protocol.ops.torch_operations import FUSED_ATTENTION, allowed, refusal
from ...engine import Run
from . import attention, vision
from .binding import Binding
from .internals import Kernel, find_kernel

# These find a bad index, an integer's division by zero, or a bad item of a list only when they get there.
_FAILS_HALF_WAY = re.compile(r"index|scatter|put|gather|take|embedding|div|remainder|fmod|bernoulli|foreach|fused")


def _tag(item: Any) -> int | None:
    return item[0] if isinstance(item, list) and item else None


def _contiguously(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch hands a borrower's group norm its tensors channels last, which not every GPU's kernel takes."""

    def run(*args: Any, **kwargs: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.dim() > 2]
        if tensors and all(each.is_cpu and each.is_contiguous(memory_format=torch.channels_last) for each in tensors):
            return function(*args, **kwargs)
        return function(*(arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)

    return run


def _counting_integers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give `histc` integers, as on CUDA. Mixture-of-experts models count their tokens so."""

    def run(values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not values.is_cpu or values.is_floating_point():
            return function(values, *args, **kwargs)
        return function(values.double(), *args, **kwargs).to(values.dtype)

    return run


class Operator:
    def __init__(self, define: Define, place: Any, lender: str) -> None:
        if not allowed(define.operation):
            raise refusal(f"It is not an operation that {lender} runs. Do this step on the CPU.")
        kernel = find_kernel(define.operation)
        if kernel is None:
            raise refusal(f"Its PyTorch {torch.__version__} lacks it. Install the same version on both machines.")
        arguments = kernel.schema.arguments
        given = dict(zip((argument.name for argument in arguments), define.args, strict=False)) | define.kwargs
        if len(define.args) > sum(not argument.kwarg_only for argument in arguments) or "device" in given:
            raise Unsupported("It has too many arguments, or names a device.")
        if (base := define.operation.partition(".")[0]) in FUSED_ATTENTION or "::" in base:
            names, checker = [argument.name for argument in arguments], vision if "::" in base else attention
            kernel = kernel._replace(function=checker.guarded(kernel.function, define.operation, names))
        self.function = kernel.function
        self._forced = {"device": place} if any(argument.name == "device" for argument in arguments) else {}
        self._define = define
        self._kernel = kernel
        written = [argument for argument in arguments if argument.is_write and argument.name in given]
        # An out= tensor without elements is there to be filled, and then counts as a result.
        filled = [each for each in written if each.is_out and _tag(given[each.name]) == TENSOR]
        filled = [each for each in filled if 0 in given[each.name][2]]
        self._kept = [each for each in written if each not in filled and _tag(given[each.name]) == TENSOR]
        self.returns_inputs = not filled and any(result.alias_info for result in kernel.schema.returns)
        adapted = "::" in base or base.startswith("native_group_norm") or base == "histc"
        self.plain = attention.is_fixed(define.operation, given) if base in FUSED_ATTENTION else not adapted
        self.checks_first = not _FAILS_HALF_WAY.search(define.operation)

    def bind(self, binding: Binding) -> Run:
        function, forced, args = self._with_numbers(self._kernel), self._forced, binding.args
        if self._define.operation.startswith("native_group_norm"):
            function = _contiguously(function)
        if self._define.operation == "histc":
            function = _counting_integers(function)
        if self._kept:
            function = self._in_the_same_layout(function)
        if self._define.kwargs:
            kwargs = binding.kwargs
            return lambda inputs, numbers: function(*args(inputs, numbers), **kwargs(inputs, numbers), **forced)
        if forced:
            return lambda inputs, numbers: function(*args(inputs, numbers), **forced)
        return lambda inputs, numbers: function(*args(inputs, numbers))

    def _with_numbers(self, kernel: Kernel) -> Callable[..., Any]:
        """PyTorch hands the borrower a number where it had wrapped one in a tensor. Few operators take that back."""
        positions = [
            position
            for position, (argument, item) in enumerate(zip(kernel.schema.arguments, self._define.args, strict=False))
            if str(argument.type) == "Tensor" and item is not None and _tag(item) not in (TENSOR, HOST, LIST)
        ]
        if kernel.takes_numbers or not positions:
            return kernel.function

        def function(*args: Any, **kwargs: Any) -> Any:
            values = list(args)
            other = next((value for value in args if isinstance(value, torch.Tensor)), 0)
            for position in positions:
                values[position] = torch.tensor(args[position], dtype=torch.result_type(other, args[position]))
            return kernel.function(*values, **kwargs)

        return function

    def _in_the_same_layout(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The borrower would never learn that an operator had resized a tensor, or marked it as conjugated."""
        names = [argument.name for argument in self._kernel.schema.arguments]
        positions = [names.index(each.name) for each in self._kept if not each.kwarg_only]
        keywords = [each.name for each in self._kept if each.kwarg_only]

        def checked(*args: Any, **kwargs: Any) -> Any:
            values, pairs = list(args), []
            for at in positions:
                values[at] = args[at].data
                pairs.append((args[at], values[at]))
            for name in keywords:
                pairs.append((kwargs[name], kwargs[name].data))
                kwargs[name] = pairs[-1][1]
            result = function(*values, **kwargs)
            for tensor, written in pairs:
                if written.shape != tensor.shape:
                    change = f"from {tuple(tensor.shape)} to {tuple(written.shape)}"
                    raise Unsupported(f"It would resize a tensor {change}. Pass one of that shape.")
                if written.is_conj() != tensor.is_conj() or written.stride() != tensor.stride():
                    tensor.copy_(written.clone())
            return result

        return checked
