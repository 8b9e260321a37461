"""Checks a PyTorch that is newer than the tested ones, by using each private name and getting a few known answers."""

import torch

from ....protocol.ops.tensors import Settings
from . import tapes
from .internals import apply_settings, assert_on_device, find_kernel, negative_view

_USUAL = Settings(
    *("float32", False, False, True, True, True, True, False, [], True, False, False, False),
    *([True, True], [True, True], "none", "tf32", "tf32"),
)


def self_check() -> None:
    """Raise an error that names what failed. A borrower sends its own settings before its first call."""
    apply_settings(_USUAL, torch.float32)
    add, values = find_kernel("add.Tensor"), torch.tensor([1.0, 2.0])
    if add is None or not add.takes_numbers or find_kernel("view") is not None:
        raise ValueError("torch.ops.aten no longer describes its operators as it did")
    (squares,), tape = tapes.forward(torch.square, [values], [True])
    (slopes,), _ = tapes.backward(tape, [torch.ones(2)], [False, False])
    answers = {
        "aten::add": (add.function(values, 1), [2, 3]),
        "torch._neg_view": (negative_view(values).clone(), [-1, -2]),
        "a tape's result": (squares, [1, 4]),
        "a tape's gradient": (slopes, [2, 4]),
    }
    for name, (found, right) in answers.items():
        if found.tolist() != right:
            raise ArithmeticError(f"{name} is {found.tolist()}, and should be {right}")
    assert_on_device(values[0] > 0, "torch._assert_async fails on what is true")
