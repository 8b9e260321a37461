"""Stands in for a function of PyTorch's that cannot work on a borrowed device, and says what to do."""

from collections.abc import Callable
from typing import Any, NoReturn

from ....protocol.ops.torch_operations import refusal

PLAIN_PATH = "Use the library's plain PyTorch path, or do this step on the CPU."


def refusing(message: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(message)

    return refuse
