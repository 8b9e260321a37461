"""In inference, nn.TransformerEncoder turns a padded batch into a nested tensor. This gives the same without one."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ....errors import Unsupported
from .. import patches


class _WantsNested(Unsupported):
    pass


def _refuse_nested(*args: Any, **kwargs: Any) -> Any:
    raise _WantsNested("Strided nested tensors do not work on a borrowed GPU. Use padding and a mask.")


def _without_nesting(original: Any) -> Callable[..., Any]:
    wants_nested = _WantsNested

    def forward(encoder: Any, src: Any, mask: Any, src_key_padding_mask: Any, is_causal: Any) -> Any:
        try:
            return original(encoder, src, mask, src_key_padding_mask, is_causal)
        except wants_nested:
            for layer in encoder.layers:
                src = layer(src, src_key_padding_mask=src_key_padding_mask)
            src = src.masked_fill(src_key_padding_mask.bool().unsqueeze(-1), 0)
            return src if encoder.norm is None else encoder.norm(src)

    # TorchScript compiles the original's source, and looks its names up in this function's globals.
    twin = FunctionType(forward.__code__, original.__globals__, None, original.__defaults__, forward.__closure__)
    return functools.wraps(original)(twin)


def install() -> dict[str, Callable[..., Any]]:
    """Return the kernels that it needs."""
    patches.wrap("nn.TransformerEncoder.forward", _without_nesting)
    return {
        "_nested_tensor_from_mask": _refuse_nested,
        "_nested_tensor_from_mask_left_aligned": lambda source, mask: bool((mask[:, 1:] <= mask[:, :-1]).all()),
    }
