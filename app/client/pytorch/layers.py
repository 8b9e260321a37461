"""Sends attention, normalisation and recurrent layers whole, so that the lender can use its fast kernels.

PyTorch would take these apart here, by this device's abilities. Their backward pass runs from a tape on the lender.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import internals
from .arguments import tensors_in
from .devices import Devices
from .kernels import Kernel, forwarding
from .layout import like
from .link import Link
from .operators import Operator

_RECURRENT = [f"{cell}.{form}" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]
_WHOLE = ["scaled_dot_product_attention", "batch_norm", "rms_norm", "linear", "lstm_cell", "gru_cell", *_RECURRENT]
_READ_THEIR_OUTPUT = {"scaled_dot_product_attention", *_RECURRENT}  # in the backward pass

_BACKWARD = Operator("tape.backward")


class _Taped(torch.autograd.Function):
    """`run` returns the results and then the token. `leaves` are the inputs that need gradients."""

    @staticmethod
    def forward(ctx: Any, link: Link, run: Callable[[], list[Any]], saves: Any, *leaves: Any) -> Any:
        *results, token = run()
        others, saves_output = saves
        ctx.link, ctx.leaves = link, len(leaves)
        ctx.token = None if internals.saved_tensors_keep_their_storage() else token
        ctx.set_materialize_grads(False)
        # Saved so that autograd frees the tape in time, and notices if what the tape reads is changed in place.
        ctx.save_for_backward(token, *leaves, *others, *results[:saves_output])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        token, *saved = ctx.saved_tensors
        link, leaves = ctx.link, saved[: ctx.leaves]
        args = token if ctx.token is None else ctx.token, gradients
        layouts = [like(leaf) for leaf in leaves]
        if not torch.is_grad_enabled():
            return None, None, None, *link.call_as(_BACKWARD, args, layouts, (False,))
        given = [gradient for gradient in gradients if gradient is not None]
        wanted = True, *(gradient.requires_grad for gradient in given)
        run = functools.partial(link.call_as, _BACKWARD, args, layouts, wanted)
        more = [gradient for gradient in given if gradient.requires_grad]
        return None, None, None, *_Taped.apply(link, run, ((), False), *leaves, *more)


def _with_autograd(devices: Devices, operator: Operator, plain: Kernel) -> Kernel:
    in_parts = internals.decomposition(operator.overload)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not internals.is_plain_call(keys):
            return in_parts(*args, **kwargs)
        if not torch.is_grad_enabled():
            return plain(*args, **kwargs)
        tensors = list(tensors_in(args))
        wanted = tuple(tensor.requires_grad for tensor in tensors)
        if not any(wanted):
            return plain(*args, **kwargs)
        if operator.name == "linear":  # its parts are the very kernels that it would use
            return in_parts(*args, **kwargs)
        link = devices.only or devices.link_for(operator.name, args, kwargs)
        run = functools.partial(link.lease.within, link.run, operator, args, kwargs, wanted)
        saves = [tensor for tensor in tensors if not tensor.requires_grad], operator.name in _READ_THEIR_OUTPUT
        results = _Taped.apply(link, run, saves, *(tensor for tensor in tensors if tensor.requires_grad))
        return results[0] if len(results) == 1 else results

    return kernel


class _WantsNested(Exception):
    pass


def _refuse_nested(*args: Any, **kwargs: Any) -> Any:
    raise _WantsNested("Strided nested tensors do not work on a borrowed GPU. Use padding and a mask.")


class _EncoderForward:
    """In inference, TransformerEncoder turns a padded batch into a nested tensor. This gives the same without one."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward

    def __get__(self, encoder: Any, kind: type) -> Any:
        weight = None if encoder is None else next(encoder.parameters(), None)
        if weight is None or not weight.is_cuda or torch.compiler.is_compiling():
            return self._forward.__get__(encoder, kind)

        @functools.wraps(self._forward)
        def forward(
            encoder: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
        ) -> Any:
            try:
                return self._forward(encoder, src, mask, src_key_padding_mask, is_causal)
            except _WantsNested:
                for layer in encoder.layers:
                    src = layer(src, src_key_padding_mask=src_key_padding_mask)
                src = src.masked_fill(src_key_padding_mask.bool().unsqueeze(-1), 0)
                return src if encoder.norm is None else encoder.norm(src)

        return forward.__get__(encoder, kind)


def install(devices: Devices) -> dict[str, Kernel]:
    """Return the kernels for below autograd."""
    kernels: dict[str, Kernel] = {
        "_nested_tensor_from_mask": _refuse_nested,
        "_nested_tensor_from_mask_left_aligned": lambda source, mask: bool((mask[:, 1:] <= mask[:, :-1]).all()),
    }
    for name in _WHOLE:
        operator = Operator(name, internals.overload(name))
        plain = kernels[name] = forwarding(devices, operator)
        internals.register(name, _with_autograd(devices, operator, plain), "AutogradPrivateUse1", with_keys=True)
    torch.nn.TransformerEncoder.forward = _EncoderForward(torch.nn.TransformerEncoder.forward)
    # Otherwise nn.LSTM has this machine's cuDNN lay out its weights.
    internals.replace("backends.cudnn.is_acceptable", lambda tensor: False)
    return kernels
