"""What the borrower needs to know of an operator in order to forward it."""

import re
from collections.abc import Hashable
from typing import Any

from ....protocol.ops.tensors import Service
from .. import internals

# Their numbers set the result's shape, so those belong in the template.
_SHAPED_BY_NUMBERS = re.compile(r"arange|range|upsample")

# These read global settings, by the families of internals.SETTINGS, and may take much more memory than their results.
_TUNED = {
    "all": re.compile(r"attention|transformer|lstm|gru|rnn|tape"),
    "matmul": re.compile(r"mm(_|$)|mv_?$|dot|(^|tri)linear|linalg|cholesky|dist"),
    "convolution": re.compile(r"convolution"),
    "cudnn": re.compile(r"batch_norm|ctc"),
}

# CUDA waits for these as well, and programs catch their errors on the spot.
_CHECKED = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "cholesky", "cholesky_inverse", "linalg_eig"}
_CHECKED |= {"ctc_loss"}

RECURRENT = [f"{cell}.{form}" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]
READ_THEIR_OUTPUT = {"scaled_dot_product_attention", *RECURRENT}  # in the backward pass

_RUNNING = {"running_mean", "running_var"}  # changed in training, though no schema says so


class Operator:
    """An ATen operator or, with no schema, one of the engine's services."""

    def __init__(self, name: str, overload: Any = None, moves: bool = False) -> None:
        self.name = name
        self.base = name.partition(".")[0]
        self.overload = overload
        self.moves = moves  # it only allocates, copies or converts
        self.tuned = next((family for family, names in _TUNED.items() if names.search(self.base)), "")
        self.waits = self.base in _CHECKED
        self.takes_lists = name.startswith(("_foreach_", "_fused_ad", "_fused_sgd", "_amp_foreach"))
        self.names: list[str] = []
        self.writes: set[str] = set()
        self.outs: list[str] = []
        self.returns: list[Any] = []
        self.varying: frozenset[type] = frozenset({int, float})
        if overload is None:
            return
        schema = internals.schema_of(overload)
        arguments = schema.arguments
        self.names = [argument.name for argument in arguments]
        self.writes = {argument.name for argument in arguments if argument.is_write}
        self.outs = [argument.name for argument in arguments if argument.is_out]
        self.returns = schema.returns
        if _SHAPED_BY_NUMBERS.search(self.base):
            self.varying = frozenset()
        elif any("int" in str(argument.real_type).lower() for argument in arguments):
            self.varying = frozenset({float})

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names or map(str, range(len(args))), args, strict=False)) | kwargs

    def changed(self, named: dict[str, Any]) -> set[str]:
        return self.writes | _RUNNING if named.get("training") else self.writes

    @property
    def in_place(self) -> bool:
        return not self.outs and all(result.alias_info for result in self.returns)


class Backward(Operator):
    """The backward pass from the tape of one signature of a whole layer."""

    def __init__(self, family: Hashable | None, forward_scratch: int) -> None:
        super().__init__(Service.TAPE_BACKWARD)
        self.family = family  # of the forward call, as in orders.py
        self.forward_scratch = forward_scratch
