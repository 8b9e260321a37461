"""What cuDNN does with recurrent layers here. It depends on PyTorch's version and on the GPU, so it is tried out."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def _with_cudnn() -> Iterator[None]:
    """A borrower asks only while it has cuDNN on, but its settings travel with its operators."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, True
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def weight_places(
    place: Any, dtype: torch.dtype, mode: str, sizes: list[int], bias: bool, both_ways: bool
) -> list[int]:
    """Return the size of the one buffer in which cuDNN wants a network's weights, and then each one's offset in it.

    It is empty if cuDNN does not take this network.
    """
    inputs, hidden, layers, projected = sizes
    options: dict[str, Any] = {"bidirectional": both_ways, "proj_size": projected, "dtype": dtype}
    with _with_cudnn():  # made on the meta device, so that it draws no random numbers
        network = torch.nn.RNNBase(mode, inputs, hidden, layers, bias, device="meta", **options).to_empty(device=place)
    weights = [*network.parameters()]
    if len({weight.untyped_storage().data_ptr() for weight in weights}) > 1:
        return []
    return [weights[0].untyped_storage().nbytes() // dtype.itemsize, *(int(each.storage_offset()) for each in weights)]


def autocast_dtype(place: Any, low: torch.dtype) -> str:
    """Name the dtype in which recurrent layers compute under autocast to `low`."""
    one = torch.zeros(1, 1, 1, device=place)
    with _with_cudnn(), torch.autocast(place.type, low):
        output, _ = torch.rnn_tanh(one, one, [one[0], one[0].clone()], False, 1, 0.0, False, False, False)
    return str(output.dtype).removeprefix("torch.")
