"""Holds a borrowed hollow GPU against direct use of another, in shapes, dtypes, strides and errors.

    python -m testbed.hollow.sweep [--torch VERSION] [--kind KIND]... [--only PATTERN]... [--launches]

It runs small models, and PyTorch's operator database. The exit code is 1 if anything differs that known.py does not
list.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from .. import environments
from ..machine import NEARGPU, Machine
from ..namespaces import leave_the_network
from .build import build_cuda
from .card import Card
from .known import reason_for
from .lender import fit_card

KINDS = ["float32", "float16", "bfloat16", "complex64", "int64", "bool", "autocast", "errors"]
AGREEING = ("same", "both fail", "crashes directly")

_TRANSFERS = ("upload", "download", "wait")
_VARIABLES = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "TORCH_DISABLE_NATIVE_JIT": "1"}  # there is no Triton here


@dataclass
class Plan:
    models: bool = True
    kinds: list[str] = field(default_factory=lambda: [*KINDS])
    samples: int = 3  # of each entry
    one_in: int = 1  # entries
    only: list[str] = field(default_factory=list)


class Verdict(NamedTuple):
    name: str
    outcome: str  # one of AGREEING, or: result, strides, gaps, other error, refused, accepted, crashes
    detail: str = ""
    launched: tuple[Counter[str], Counter[str]] | None = None  # directly, and borrowed


def _record(
    start: Callable[[list[Any]], "subprocess.Popen[Any]"], card: Card, path: Path, plan: Plan
) -> dict[str, Any]:
    path.touch()
    while True:
        before = path.stat().st_size
        process = start(["-m", "testbed.hollow.observe", card.folder, path, json.dumps(asdict(plan))])
        errors = process.communicate()[1]
        if not process.returncode:
            return {f"{seen['group']} {seen['case']}".strip(): seen for seen in map(json.loads, path.open())}
        if path.stat().st_size == before:
            raise RuntimeError(errors)


def judge(name: str, direct: dict[str, Any], borrowed: dict[str, Any]) -> Verdict:
    if not {"error", "results"} & direct.keys():  # a value that no kernel wrote can do that
        return Verdict(name, "crashes directly")
    if not {"error", "results"} & borrowed.keys():
        return Verdict(name, "crashes")
    if "error" in direct and "error" in borrowed:
        if direct["error"][0] in borrowed["error"]:
            return Verdict(name, "both fail")
        return Verdict(name, "other error", f"{direct['error'][0]}: {direct['message']} -> {borrowed['message']}")
    if "error" in direct or "error" in borrowed:
        return Verdict(name, "accepted" if "error" in direct else "refused", (direct | borrowed)["message"])
    pairs = [*zip_longest(direct["results"], borrowed["results"], fillvalue=["nothing", "", ""])]
    for outcome, part in (("result", 0), ("strides", 2), ("gaps", 1)):
        for at, (ours, theirs) in enumerate(pairs):
            if ours[part] != theirs[part]:
                return Verdict(name, outcome, f"result {at}: {' '.join(ours[:2])} -> {' '.join(theirs[:2])}")
    return Verdict(name, "same", launched=(Counter(direct["launched"]), Counter(borrowed["launched"])))


def sweep(python: Path, folder: Path, plan: Plan, records: Path | None = None) -> list[Verdict]:
    """The program, the lender's workers and direct use all run in `python`."""
    own = Card.make(folder / "direct", str(python), blank=True)
    with contextlib.ExitStack() as stack:
        den, laptop = (stack.enter_context(contextlib.closing(Machine(each, folder / each))) for each in ("den", "pc"))
        lent = fit_card(den, python, blank=True)
        laptop.start().attach_to(den.start("--port", "0"), "cuda:0")
        how = {"cwd": environments.ROOT, "env": _VARIABLES}

        def directly(words: list[Any]) -> Any:
            return laptop.spawn(python, *words, **how | {"env": _VARIABLES | own.variables})

        def borrowing(words: list[Any]) -> Any:
            return laptop.spawn(*NEARGPU, "run", "--python", python, *words, **how)

        paths = [(records or folder) / f"{side}.jsonl" for side in ("direct", "borrowed")]
        with ThreadPoolExecutor() as sides:
            direct, borrowed = sides.map(_record, (directly, borrowing), (own, lent), paths, (plan, plan))
    crashed = {seen["group"] for seen in borrowed.values() if not {"error", "results"} & seen.keys()}
    missed = {name for name, seen in direct.items() if name not in borrowed and seen["group"] in crashed}
    return [judge(name, seen, borrowed.get(name, {})) for name, seen in direct.items() if name not in missed]


def unexplained(verdicts: list[Verdict]) -> list[Verdict]:
    return [each for each in verdicts if each.outcome not in AGREEING and not reason_for(each.name, each.outcome)]


def _other_launches(verdict: Verdict) -> str | None:
    if verdict.launched is None:
        return None
    direct, borrowed = (Counter({k: n for k, n in side.items() if k not in _TRANSFERS}) for side in verdict.launched)
    changes = [
        (sign, *each) for sign, more in (("-", direct - borrowed), ("+", borrowed - direct)) for each in more.items()
    ]
    if not changes:
        return None
    names = subprocess.check_output(["c++filt", "-p", *(name for _, name, _ in changes)], text=True).splitlines()
    listed = [
        f"{sign}{count} {name.replace('at::native::', '')[:110]}"
        for (sign, _, count), name in zip(changes, names, strict=True)
    ]
    return f"{direct.total()} -> {borrowed.total()}: {'; '.join(listed[:6])}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch", default=environments.NEWEST, choices=environments.TORCH_VERSIONS)
    parser.add_argument("--kind", action="append", choices=["models", *KINDS], help="default: all")
    parser.add_argument("--only", action="append", default=[], metavar="PATTERN", help="such as 'fft.*'")
    parser.add_argument("--samples", type=int, default=Plan.samples, help="of each entry; default: %(default)s")
    parser.add_argument("--launches", action="store_true", help="also list the cases that launch other kernels")
    parser.add_argument("--records", type=Path, metavar="FOLDER", help="keep them there, and go on from what they hold")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    python = environments.python_of(environments.torch_environment(options.torch))
    kinds = options.kind or ["models", *KINDS]
    plan = Plan("models" in kinds, [kind for kind in kinds if kind != "models"], options.samples, only=options.only)
    environments.use_cores(python)
    build_cuda(str(python))  # while there is a network for its headers
    with tempfile.TemporaryDirectory() as folder:
        leave_the_network()
        os.environ["NEARGPU_INTERFACE"] = "127.0.0.1"
        verdicts = sweep(python, Path(folder), plan, options.records)
    for verdict in unexplained(verdicts):
        print(f"{verdict.outcome}: {verdict.name}: {verdict.detail}")
    for verdict in verdicts if options.launches else ():
        if change := _other_launches(verdict):
            print(f"launches: {verdict.name}: {change}")
    tally = Counter(
        each.outcome if each.outcome in AGREEING else reason_for(each.name, each.outcome) or "not explained"
        for each in verdicts
    )
    print(f"\nPyTorch {options.torch}, {len(verdicts):,} cases:")
    for outcome, count in tally.most_common():
        print(f"{count:>8,}  {outcome}")
    sys.exit(bool(unexplained(verdicts)) or not verdicts)


if __name__ == "__main__":
    main()
