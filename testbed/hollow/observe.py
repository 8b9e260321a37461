"""One side of a sweep: runs cases on "cuda", and notes all that does not depend on values. sweep.py starts it."""

import argparse
import faulthandler
import fnmatch
import json
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .card import Card

_HUNG_S = 120  # for one case. Code that waits for a value which no kernel writes never ends

Case = tuple[str, Callable[[], Any]]


def _described(value: Any) -> Iterator[list[str]]:
    """Yield what each result is, its strides, and what those would be without gaps between its elements."""
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _described(item)
    elif hasattr(value, "stride"):
        outline = sys.modules["torch"].empty_strided(value.shape, value.stride(), device="meta")
        yield [f"{value.device.type} {value.dtype} {[*value.shape]}", _strides(outline), _strides(outline.clone())]
    else:
        yield [repr(value), "", ""]


def _strides(tensor: Any) -> str:
    """That of a dimension with one element means nothing."""
    strides = [stride if size > 1 else "*" for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return str(strides) if tensor.numel() else ""


def _observed(card: Card, work: Callable[[], Any]) -> dict[str, Any]:
    import torch

    try:
        with card.traced() as launched:
            results = [*_described(work())]
            torch.cuda.synchronize()
    except Exception as error:
        first = error
        try:
            torch.cuda.synchronize()
        except Exception as earlier:  # a lender's, which came late
            first = earlier
        kinds = [kind.__name__ for kind in type(first).__mro__]
        return {"error": kinds, "message": " ".join(str(first).split())[:300]}
    return {"results": results, "launched": launched}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("card", type=Path)
    parser.add_argument(
        "record", type=Path, help="what it holds already is passed over, so a run goes on after a crash"
    )
    parser.add_argument("plan", type=json.loads)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    import torch

    from . import models, operators

    plan, card = options.plan, Card(options.card)
    groups = models.groups() if plan["models"] else {}
    if plan["kinds"]:
        by_entry = operators.groups(plan["kinds"], plan["samples"])
        groups |= {name: cases for name, cases in by_entry.items() if not zlib.crc32(name.encode()) % plan["one_in"]}
    with options.record.open("a+") as record:
        record.seek(0)
        begun = {json.loads(line)["group"] for line in record}
        for group, cases in groups.items():
            if group in begun or not any(fnmatch.fnmatch(group, pattern) for pattern in plan["only"] or ["*"]):
                continue
            torch.ones(1, device="cuda").item()  # which ends this run, if the last case ended its lease
            for name, work in cases():
                print(json.dumps({"group": group, "case": name}), file=record, flush=True)  # in case it crashes
                faulthandler.dump_traceback_later(_HUNG_S, exit=True)
                print(json.dumps({"group": group, "case": name, **_observed(card, work)}), file=record, flush=True)


if __name__ == "__main__":
    main()
