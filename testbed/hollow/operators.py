"""The sweep's cases from PyTorch's operator database, OpInfo: each entry in every form, and with its wrong inputs."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from .. import opinfo
from .observe import Case

# Sparse tensors and run-time CUDA code are refused by design. meshgrid's samples come in no fixed order.
_LEFT_OUT = ("sparse", "jiterator", "meshgrid")


def _run(entry: Any, variant: Callable[..., Any], sample: Any, autocast: bool) -> Any:
    storages: dict[int, Any] = {}
    first, kwargs = opinfo.copied((sample.input, sample.kwargs), "cuda", storages)
    args = opinfo.copied(sample.args, "cpu" if entry.name in opinfo.ON_THE_CPU else "cuda", storages)
    with torch.autocast("cuda", enabled=autocast):
        return variant(first, *args, **kwargs)


def _samples(make: Callable[[], Any], most: int) -> list[tuple[int, Any]]:
    """They are made on the CPU, where values are right, and so indices are in range."""
    torch.default_generator.manual_seed(0)
    # PyTorch would read the source of the whole stack for each.
    with mock.patch("inspect.stack", lambda context=1: []), mock.patch("traceback.format_stack", list):
        samples = []
        with contextlib.suppress(Exception):  # the entry has none of this dtype
            samples = [*enumerate(make())]
    samples = [pair for pair in samples if "sparse" not in str(getattr(pair[1].input, "layout", ""))]
    return random.Random(0).sample(samples, min(most, len(samples)))


def _cases(entry: Any, kind: str, most: int) -> Iterator[Case]:
    if "ldl" in entry.name and kind == "complex64":  # MAGMA would wait for ever for a pivot that no kernel finds
        return
    if kind == "errors":
        for number, sample in _samples(lambda: [each.sample_input for each in entry.error_inputs("cpu")], 4 * most):
            yield f"#{number}", functools.partial(_run, entry, entry, sample, False)
        return
    dtype = torch.float16 if kind == "autocast" else getattr(torch, kind)
    differentiable = entry.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    for backward in (False, True) if differentiable else (False,):
        make = functools.partial(entry.sample_inputs, "cpu", dtype, requires_grad=backward)
        for number, sample in _samples(make, most):
            for at, variant in enumerate(opinfo.variants(entry, backward)):
                form = getattr(variant, "__name__", "call") + str(at or "")
                if not (form.startswith("in_place") and sample.broadcasts_input) and not (at and kind == "autocast"):
                    yield f"{form} #{number}", functools.partial(_run, entry, variant, sample, kind == "autocast")


def groups(kinds: list[str], most: int) -> dict[str, Callable[[], Iterator[Case]]]:
    """A kind is a dtype's name, "autocast" or "errors". `most` is the number of samples to take of each."""
    entries = [entry for entry in opinfo.entries() if not any(word in entry.full_name for word in _LEFT_OUT)]
    return {
        f"{entry.full_name} {kind}": functools.partial(_cases, entry, kind, most) for kind in kinds for entry in entries
    }
