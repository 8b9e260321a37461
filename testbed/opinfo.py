"""Holds a borrowed device against this machine's CPU on PyTorch's own operator database, OpInfo.

    python -m testbed.opinfo [--dtype NAME]... [--device cuda:0] [--only NAME]...

Each entry is run on all of its samples: as a function, in place, and with out=, and then backward. An entry matches if
every one of those does. It is refused if any raises an error, and wrong if any gives another result.
"""

import argparse
import contextlib
import dataclasses
import random
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from .seeds import drawing_as_the_host

DTYPES = ["float32", "float64", "int64", "bool", "complex64", "bfloat16"]

# Their values are unspecified, so only shapes and dtypes are compared.
_UNSET = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# CUDA, too, takes these arguments only on the CPU.
ON_THE_CPU = {"tensor_split"}


class Verdict(NamedTuple):
    entry: str
    direction: str  # forward, backward
    outcome: str  # matches, refused, wrong
    detail: str = ""


def entries() -> list[Any]:
    with mock.patch("torch.cuda.is_available", return_value=False):  # or it starts this machine's own GPU
        from torch.testing._internal.common_methods_invocations import op_db

    return list(op_db)


def copied(value: Any, device: str, storages: dict[int, Any]) -> Any:
    """Copy a sample's argument, with its strides, its offset, and the memory that it shares with others."""
    import torch

    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return type(value)(copied(item, device, storages) for item in value)
    if isinstance(value, dict):
        return {name: device if name == "device" else copied(item, device, storages) for name, item in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
    storage = value.untyped_storage()
    if id(storage) not in storages:
        storages[id(storage)] = storage.clone().to(device=torch.device(device))
    copy = torch.empty(0, dtype=value.dtype, device=device)
    copy.set_(storages[id(storage)], value.storage_offset(), value.shape, value.stride())
    copy = copy.conj() if value.is_conj() else copy
    return (torch._neg_view(copy) if value.is_neg() else copy).requires_grad_(value.requires_grad)


def _flat(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list | tuple) else [value]


def variants(entry: Any, backward: bool) -> Iterator[Callable[..., Any]]:
    import torch

    def gradients(*args: Any, **kwargs: Any) -> Any:
        leaves = [each for each in _flat([args, list(kwargs.values())]) if getattr(each, "requires_grad", False)]
        results = [each for each in _flat(entry(*args, **kwargs)) if getattr(each, "requires_grad", False)]
        seeded = torch.Generator().manual_seed(0)
        weights = [torch.randn(each.shape, dtype=each.dtype, generator=seeded).to(each.device) for each in results]
        return torch.autograd.grad(results, leaves, weights, allow_unused=True) if results else ()

    def in_place(first: Any, *args: Any, **kwargs: Any) -> Any:
        entry.inplace_variant(first, *args, **kwargs)
        return first

    def with_out(shaped: bool) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            result = entry(*args, **kwargs)
            outs = [torch.zeros_like(each) if shaped else each.new_empty(0) for each in _flat(result)]
            entry(*args, **kwargs, out=outs[0] if isinstance(result, torch.Tensor) else tuple(outs))
            return outs

        return run

    if backward:
        yield gradients
        return
    yield entry
    if entry.inplace_variant:
        yield in_place
    if entry.supports_out:
        yield from map(with_out, (True, False))


def _computed(entry: Any, variant: Callable[..., Any], sample: Any, device: str) -> list[Any]:
    import torch

    storages: dict[int, Any] = {}
    first, kwargs = copied((sample.input, sample.kwargs), device, storages)
    if (options := kwargs.get("options")) and options.acc_policy == "auto":
        # Left to itself, linear_cross_entropy rounds in one way on "cpu" and in another on "cuda".
        pinned = {"acc_policy": "compact", "acc_dtype": options.acc_dtype or first.dtype}
        if options.chunking_method == "auto":
            pinned["chunking_method"] = None if options.batch_chunk_size else "aspect_ratio"
        kwargs["options"] = dataclasses.replace(options, **pinned)
    args = copied(sample.args, "cpu" if entry.name in ON_THE_CPU else device, storages)
    with drawing_as_the_host():
        torch.manual_seed(0)
        return _flat(variant(first, *args, **kwargs))


def _results(entry: Any, variant: Callable[..., Any], sample: Any, device: str, times: int = 1) -> list[Any]:
    import torch

    for _ in range(times):
        results = _computed(entry, variant, sample, device)
    return [each.detach().cpu() if isinstance(each, torch.Tensor) else each for each in results]


def _difference(entry: Any, found: list[Any], expected: list[Any], tolerance: dict[str, float]) -> str | None:
    import torch

    try:
        if entry.name in _UNSET or entry.name.startswith("resize_"):
            assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
        else:
            torch.testing.assert_close(found, expected, equal_nan=True, **tolerance)
    except AssertionError as error:
        return " ".join(str(error).split())[:200]
    return None


def judge(entry: Any, dtype: Any, backward: bool, most_samples: int | None = None) -> Verdict | None:
    """Return None where PyTorch's CPU cannot run the entry either."""
    import torch

    import neargpu

    if dtype not in (entry.supported_backward_dtypes if backward else entry.supported_dtypes)("cpu"):
        return None
    if backward and not (entry.supports_autograd and (dtype.is_floating_point or dtype.is_complex)):
        return None
    verdict = Verdict(entry.full_name, "backward" if backward else "forward", "matches")
    torch.manual_seed(0)
    with mock.patch("inspect.stack", return_value=[]):  # it looks through the whole stack for a test, at every sample
        samples = list(entry.sample_inputs("cpu", dtype, requires_grad=backward))
    if most_samples is not None:
        samples = random.Random(0).sample(samples, min(most_samples, len(samples)))
    # Another kind of device rounds in its own way, and has random numbers of its own.
    on_cpu = torch.cuda.get_device_name().startswith("CPU")
    tolerance = {} if on_cpu else {"rtol": 5e-2 if dtype == torch.bfloat16 else 2e-3, "atol": 2e-2}
    tried = False
    times = 3 if any(neargpu.report().cores.values()) else 1  # they take a call once Python has had it, twice at most
    for sample in samples:
        for variant in variants(entry, backward):
            try:
                expected = _results(entry, variant, sample, "cpu")
            except Exception:
                continue
            if not on_cpu and _is_random(entry):
                continue
            tried = True
            try:
                found = _results(entry, variant, sample, "cuda", times)
                torch.cuda.synchronize()
            except Exception as error:
                with contextlib.suppress(Exception):
                    torch.cuda.synchronize()
                verdict = verdict._replace(outcome="refused", detail=" ".join(str(error).split())[:200])
                continue
            if difference := _difference(entry, found, expected, tolerance):
                return verdict._replace(outcome="wrong", detail=f"{getattr(variant, '__name__', '')} {difference}")
    return verdict if tried else None


def _is_random(entry: Any) -> bool:
    code = getattr(entry.op, "__code__", None)
    return code is not None and "wrapper_set_seed" in code.co_names


def _sweep(database: list[Any], dtypes: list[str]) -> bool:
    import torch

    print(f"PyTorch {torch.__version__}, borrowing {torch.cuda.get_device_name()}.")
    rows, any_wrong = [], False
    for name in dtypes:
        for backward in (False, True):
            verdicts = [verdict for entry in database if (verdict := judge(entry, getattr(torch, name), backward))]
            for verdict in verdicts:
                if verdict.outcome != "matches":
                    print(
                        f"{verdict.outcome}: {verdict.entry} {name} {verdict.direction}: {verdict.detail}", flush=True
                    )
            if counts := Counter(verdict.outcome for verdict in verdicts):
                any_wrong |= bool(counts["wrong"])
                matches = f"{counts['matches']} of {len(verdicts)} ({counts['matches'] / len(verdicts):.1%})"
                rows.append(
                    f"| {name} | {verdicts[0].direction} | {matches} | {counts['refused']} | {counts['wrong']} |"
                )
    print("\n| dtype | | match | refused | wrong |\n|---|---|---|---|---|", *rows, sep="\n")
    return not any_wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="default: all")
    parser.add_argument("--device", default="cpu", help="the lender's device")
    parser.add_argument("--only", action="append", metavar="NAME", help="an entry's name")
    options = parser.parse_args()
    from .environments import use_cores
    from .machine import attached_pair

    warnings.simplefilter("ignore")
    use_cores(Path(sys.executable))
    with tempfile.TemporaryDirectory() as folder, attached_pair(Path(folder), options.device) as (_, laptop):
        database = [entry for entry in entries() if not options.only or entry.name in options.only]
        laptop.activate()
        sys.exit(not _sweep(database, options.dtype or DTYPES))


if __name__ == "__main__":
    main()
