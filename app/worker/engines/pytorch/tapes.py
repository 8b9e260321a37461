"""Keeps the autograd graph of a whole layer, so that its backward pass runs the device's own fast kernels.

The borrower holds a one-byte tensor for each tape, and the tape goes when that is freed. A backward pass can be taped
in its turn, which gives higher derivatives wherever the device's kernels have them.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch


class Tape(NamedTuple):
    inputs: list[Any]  # every tensor among the arguments, in order
    leaves: list[torch.Tensor]
    edges: list[Any]  # to each output that has a gradient, or None. The output itself may be freed long before
    saved: list[Any]  # for its backward pass

    def unseen_bytes(self) -> int:
        """Count the memory that it holds besides what has handles."""
        storages = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in self.saved)}
        return sum(storage.nbytes() for storage in storages.values() if not hasattr(storage, "has_handle"))


def _noting(saved: list[Any], inputs: list[Any]) -> Any:
    """An input is saved itself, as without hooks, so that the backward pass follows a change of its `.data`."""

    def pack(tensor: torch.Tensor) -> Any:
        is_input = any(tensor is each for each in inputs)
        saved.append(tensor if is_input else tensor.detach())  # with its history, an output would keep itself alive
        return saved[-1]

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


def _with_leaves(values: list[Any], wanted: Iterator[bool], inputs: list[Any]) -> list[Any]:
    """`.data` has a version counter of its own. The borrower's autograd is what notices changes in place."""
    taken = []
    for value in values:
        if isinstance(value, list):
            value = _with_leaves(value, wanted, inputs)
        elif isinstance(value, torch.Tensor):
            value = value.data.requires_grad_(next(wanted))
            inputs.append(value)
        taken.append(value)
    return taken


def _taped(inputs: list[Any], outputs: list[torch.Tensor], saved: list[Any]) -> tuple[list[Any], Tape]:
    edges = [torch.autograd.graph.get_gradient_edge(output) if output.requires_grad else None for output in outputs]
    leaves = [each for each in inputs if each.requires_grad]
    return [output.data for output in outputs], Tape(inputs, leaves, edges, saved)


def forward(function: Callable[..., Any], args: list[Any], wanted: list[bool]) -> tuple[list[Any], Tape]:
    inputs: list[Any] = []
    args = _with_leaves(args, iter(wanted), inputs)
    saved: list[Any] = []
    with torch.enable_grad(), _noting(saved, inputs):
        result = function(*args)
    return _taped(inputs, [result] if isinstance(result, torch.Tensor) else list(result), saved)


def backward(tape: Tape, gradients: list[Any], wanted: list[bool]) -> tuple[list[Any], Tape]:
    """Return the gradients of the tape's leaves, and their own tape, which is empty unless `wanted[0]` asks for it."""
    again, inputs = wanted[0], list(tape.leaves)
    gradients = _with_leaves(gradients, iter(wanted[1:]), inputs)
    pairs = [pair for pair in zip(tape.edges, gradients, strict=True) if pair[0] is not None and pair[1] is not None]
    if not pairs:
        return _taped(inputs, [torch.zeros_like(leaf) for leaf in tape.leaves], [])
    edges, gradients = map(list, zip(*pairs, strict=True))
    saved: list[Any] = []
    with torch.set_grad_enabled(again), _noting(saved, inputs):
        found = torch.autograd.grad(edges, tape.leaves, gradients, True, again, materialize_grads=True)
    return _taped(inputs, list(found), saved)
