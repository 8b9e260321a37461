"""Checks a PyTorch that is newer than the tested ones: the names that we replace, and then a few known answers."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F

from ...environments.interpreters import untested_refusal
from ..program import ABOUT_THE_LENDER
from . import patches


def check_names() -> None:
    if missing := patches.names_out_of_use():
        raise untested_refusal(torch.__version__, f"it no longer has torch.{missing[0]}")


def _views(x: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    x[1:, ::2].mul_(2)
    return x.mT.reshape(-1)[1:] + x.sum()


def _attention(x: torch.Tensor) -> torch.Tensor:
    heads = x.view(1, 1, 4, 8).requires_grad_()
    return torch.autograd.grad(F.scaled_dot_product_attention(heads, heads, heads).square().sum(), heads)[0]


def _autocast(x: torch.Tensor) -> torch.Tensor:
    with torch.autocast(x.device.type, torch.bfloat16):
        return x.round() @ x.round().mT


def _optimizer(x: torch.Tensor) -> torch.Tensor:
    weight = torch.nn.Parameter(x.clone())
    optimizer = torch.optim.Adam([weight], 0.5, foreach=True)
    (weight + 3).square().sum().backward()
    optimizer.step()
    return weight.detach()


_KNOWN_ANSWERS: dict[str, Callable[[Any], Any]] = {
    "views": _views,
    "indexing by a mask": lambda x: x[x > 0],
    "the gradient of attention": _attention,
    "autocast": _autocast,
    "an optimizer's step": _optimizer,
}


def _first_wrong(device: Any) -> str | None:
    values = torch.linspace(-1, 1, 32, dtype=torch.float32).view(4, 8)
    for name, work in _KNOWN_ANSWERS.items():
        try:
            found = work(values.to(device))
            if found.device != device:
                return f"{name}: the result is on {found.device}"
            torch.testing.assert_close(found.cpu(), work(values.clone()), rtol=1e-2, atol=1e-2)
        except ABOUT_THE_LENDER:
            raise
        except Exception as error:
            return f"{name}: {' '.join(str(error).split())[:200]}"
    return None


def check_answers(device: Any) -> None:
    """They draw no random numbers. A thread of their own is free of whatever modes the program is in."""
    with ThreadPoolExecutor(1) as thread:
        if wrong := thread.submit(_first_wrong, device).result():
            raise untested_refusal(torch.__version__, wrong)
