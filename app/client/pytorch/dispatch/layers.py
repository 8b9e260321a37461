"""Sends attention, normalisation, recurrent layers and a few others whole, so that the lender picks their kernels.

PyTorch would take these apart here, by this device's abilities. Their backward pass runs from a tape on the lender,
unless fused.py can do without.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ....protocol.limits import MAX_HOST_VALUES
from ....protocol.ops.tensors import Service
from ....protocol.ops.torch_operations import FOURIER, refusal
from .. import internals
from .arguments import tensors_in
from .devices import Devices
from .fused import without_tape
from .kernels import Kernel, forwarding
from .layout import Place, like, places_of
from .operators import READ_THEIR_OUTPUT, RECURRENT, Operator
from .remote_device import RemoteDevice

_HALF = (torch.float16, torch.bfloat16, torch.complex32)


def _is_plain_linear(source: torch.Tensor, *_: Any) -> bool:
    """For any other input, PyTorch picks its product by whether the weight needs gradients, which only we know."""
    return bool(source.dim() < 3 or source.is_contiguous())


def _has_few_targets(scores: torch.Tensor, targets: torch.Tensor, *_: Any) -> bool:
    return bool(not targets.is_cpu or targets.numel() <= MAX_HOST_VALUES)


# Each with the calls that go whole, if not all of them do. For the others PyTorch's parts are the same on every device.
_WHOLE: dict[str, Callable[..., bool] | None] = {
    **dict.fromkeys(["scaled_dot_product_attention", "batch_norm", "rms_norm", "lstm_cell", "gru_cell", *RECURRENT]),
    "linear": _is_plain_linear,
    "group_norm": lambda source, *_: not source.is_contiguous(),
    **dict.fromkeys(["ctc_loss.IntList", "ctc_loss.Tensor"], _has_few_targets),
    **dict.fromkeys(FOURIER, lambda source, *_: source.dtype in _HALF),
}


def _with_tensors(values: Any, tensors: Iterator[Any]) -> list[Any]:
    """Put other tensors in the places of a call's own."""
    return [
        next(tensors)
        if isinstance(value, torch.Tensor) or value is torch.Tensor
        else _with_tensors(value, tensors)
        if isinstance(value, list)
        else value
        for value in values
    ]


class _Repeatable:
    """A layer's call without its tensors, so that it can be made again with those that autograd has saved."""

    def __init__(self, operator: Operator, args: Any, kwargs: dict[str, Any], wanted: tuple[bool, ...]) -> None:
        self.operator, self.wanted = operator, wanted
        self._args, self._kwargs = _with_tensors(args, iter([torch.Tensor] * len(wanted))), kwargs

    @property
    def draws(self) -> bool:
        named = self.operator.named(tuple(self._args), self._kwargs)
        return bool(named.get("dropout_p") or (named.get("dropout") and named.get("train")))

    def __call__(self, function: Callable[..., Any], tensors: Any, again: bool) -> Any:
        named = self.operator.named(tuple(_with_tensors(self._args, iter(tensors))), {})
        for name in self.operator.changed(named) if again else ():  # running statistics move only once
            named[name] = None if named[name] is None else named[name].clone()
        return function(*named.values(), **self._kwargs)


class _Taped(torch.autograd.Function):
    """`run` returns the results and then the token. `call` is None for a backward pass that is taped in its turn."""

    @staticmethod
    def forward(
        ctx: Any, remote: RemoteDevice, run: Callable[[], list[Any]], call: _Repeatable | None, *tensors: Any
    ) -> Any:
        *results, token = run()
        ctx.remote, ctx.call, ctx.backward_pass = remote, call, token.backward_pass
        ctx.token = None if internals.saved_tensors_keep_their_storage() else token
        ctx.places = places_of(tensors) if call and internals.is_plain_context() else None
        ctx.set_materialize_grads(False)
        read = results[:1] if call and call.operator.name in READ_THEIR_OUTPUT else []
        # Saved so that autograd frees the tape in time, and notices if what the tape reads is changed in place.
        ctx.save_for_backward(token, *tensors, *read)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        token, *tensors = ctx.saved_tensors
        remote, wanted = ctx.remote, ctx.needs_input_grad[3:]
        if ctx.places is not None:
            ctx.places = _follow_data(remote, token, ctx.places, tensors[: len(wanted)])
        leaves = [tensor for tensor, want in zip(tensors, wanted, strict=False) if want]
        given = [gradient for gradient in gradients if gradient is not None]
        args, layouts = (token if ctx.token is None else ctx.token, gradients), tuple(map(like, leaves))
        if not all(map(internals.has_storage, given)):
            found = _backward_in_parts(ctx.call, tensors[: len(wanted)], gradients)
        elif torch.is_grad_enabled():
            taped = True, *(gradient.requires_grad for gradient in given)
            run = functools.partial(remote.run, ctx.backward_pass, args, {}, taped, layouts)
            found = _taped(remote, run, None, *leaves, *(each for each in given if each.requires_grad))
        else:
            found = remote.run(ctx.backward_pass, args, {}, (False,), layouts)
        in_order = iter(found)
        return None, None, None, *(next(in_order) if want else None for want in wanted)


_taped: Callable[..., Any] = _Taped.apply


def _follow_data(
    remote: RemoteDevice, token: torch.Tensor, before: list[Place], tensors: list[torch.Tensor]
) -> list[Place]:
    """PyTorch differentiates with what a saved tensor holds now, even if its `.data` has been replaced."""
    if (now := places_of(tensors)) != before:
        for position, tensor in enumerate(tensors):
            if now[position] != before[position]:
                remote.tell(Service.TAPE_SET_DATA, token, position, tensor)
    return now


def _backward_in_parts(call: _Repeatable | None, tensors: list[torch.Tensor], gradients: Any) -> Any:
    """A tape cannot take the batched gradients of `vmap`."""
    if call is None or call.draws:
        raise refusal("Batched gradients cannot pass through this layer on a borrowed GPU. Set vectorize=False.")
    higher = torch.is_grad_enabled()
    with torch.enable_grad():
        apart = [tensor.view_as(tensor) for tensor in tensors]  # one tensor may stand in two places
        results = tensors_in([call(internals.decomposition(call.operator.overload), apart, again=True)])
    outputs, given = zip(*(pair for pair in zip(results, gradients, strict=True) if pair[1] is not None), strict=True)
    leaves = [tensor for tensor, want in zip(apart, call.wanted, strict=True) if want]
    return torch.autograd.grad(outputs, leaves, given, create_graph=higher, allow_unused=True)


def _checkpointed(call: _Repeatable, tensors: list[torch.Tensor]) -> Any:
    """Hooks such as `save_on_cpu` make copies that a tape would not read. So it is made anew from those, if needed."""
    from torch.utils.checkpoint import checkpoint

    runs: list[None] = []

    def run(*tensors: Any) -> Any:
        runs.append(None)
        return call(call.operator.overload, tensors, again=len(runs) > 1)

    return checkpoint(run, *tensors, use_reentrant=False, preserve_rng_state=call.draws)


def _without_autograd(devices: Devices, operator: Operator) -> Kernel:
    whole, in_parts = forwarding(devices, operator), internals.decomposition(operator.overload)
    if (goes_whole := _WHOLE[operator.name]) is None:
        return whole
    return lambda *args, **kwargs: (whole if goes_whole(*args) else in_parts)(*args, **kwargs)


def _into_out(name: str) -> Kernel:
    """Return the kernel for the out= form of a transform."""
    transform, in_parts = internals.overload(name), internals.decomposition(internals.overload(f"{name}.out"))

    def kernel(source: torch.Tensor, *args: Any, out: torch.Tensor, **kwargs: Any) -> Any:
        if source.dtype not in _HALF or (torch.is_grad_enabled() and source.requires_grad):
            return in_parts(source, *args, **kwargs, out=out)
        result = transform(source, *args, **kwargs)
        return (
            out.set_(result) if not out.numel() and out.dtype == result.dtype else out.resize_as_(result).copy_(result)
        )

    return kernel


def _with_autograd(devices: Devices, operator: Operator) -> Kernel:
    plain, in_parts = forwarding(devices, operator), internals.decomposition(operator.overload)
    goes_whole = _WHOLE[operator.name]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not internals.is_plain_call(keys) or (goes_whole and not goes_whole(*args)):
            return in_parts(*args, **kwargs)
        if not torch.is_grad_enabled():
            return plain(*args, **kwargs)
        tensors = list(tensors_in(args))
        wanted = tuple(tensor.requires_grad for tensor in tensors)
        if not any(wanted):
            return plain(*args, **kwargs)
        if operator.name == "linear":  # its parts are the very kernels that it would use
            return in_parts(*args, **kwargs)
        remote = devices.only or devices.remote_for(operator.name, args, kwargs)
        if (result := without_tape(remote, operator, args, kwargs)) is not None:
            return result
        call = _Repeatable(operator, args, kwargs, wanted)
        if not internals.saved_tensors_keep_their_storage():
            return _checkpointed(call, tensors)
        run = functools.partial(remote.run, operator, args, kwargs, wanted)
        results = _taped(remote, run, call, *tensors)
        return results[0] if len(results) == 1 else results

    return kernel


# When recurrent layers are taken apart, PyTorch expects a GPU to have these cells. The last result is a workspace.


def _lstm_cell(inputs: Any, hidden: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = inputs + hidden if input_bias is None else inputs + hidden + input_bias + hidden_bias
    admit, forget, news, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * news.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs: Any, hidden: Any, state: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    reset, update, news = zip(inputs.chunk(3, 1), hidden.chunk(3, 1), strict=True)
    fresh = (news[0] + torch.add(*reset).sigmoid() * news[1]).tanh()
    return fresh + torch.add(*update).sigmoid() * (state - fresh), hidden


def install(devices: Devices) -> dict[str, Kernel]:
    """Return the kernels for below autograd."""
    kernels: dict[str, Kernel] = {"_thnn_fused_lstm_cell": _lstm_cell, "_thnn_fused_gru_cell": _gru_cell}
    kernels |= {f"{name}.out": _into_out(name) for name in FOURIER}
    for name, kernel in kernels.items():
        internals.register(name, kernel, "AutogradPrivateUse1")
    for name in _WHOLE:
        operator = Operator(name, internals.overload(name))
        kernels[name] = _without_autograd(devices, operator)
        internals.register(name, _with_autograd(devices, operator), "AutogradPrivateUse1", with_keys=True)
    return kernels
