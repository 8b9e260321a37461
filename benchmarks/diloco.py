"""Trains the language model of examples/diloco.py in several ways, on two lenders at 100 Mbit/s. It needs Linux.

python -m benchmarks.diloco [--device cuda:0] [--seed N] [--steps N] [--rate R] [WAY ...]
"""

import argparse
import contextlib
import json
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import psutil

import neargpu
from neargpu.sizes import format_size

from .stage import ROOT
from .table import judged, print_table

BATCH, LOCAL_STEPS = 32, 50
OUTER = {"outer_lr": 1.0, "outer_momentum": 0.5}
LENDERS = "den", "lab"


class Way(NamedTuple):
    title: str
    rate: float  # features.md tells how these were chosen
    lenders: int = 2
    batch: int = BATCH
    local_steps: int = LOCAL_STEPS
    options: tuple[tuple[str, Any], ...] = tuple(OUTER.items())


_ALONE = ("outer_lr", 1.0), ("outer_momentum", 0.0)  # with these and one lender, the outer step changes nothing
WAYS = {
    "parallel": Way("data parallel", 8e-3, local_steps=1),
    "diloco": Way("DiLoCo", 6e-3),
    "int8": Way("DiLoCo, int8", 6e-3, options=(*OUTER.items(), ("int8", True))),
    "alone": Way("one lender, both batches", 8e-3, 1, 2 * BATCH, sys.maxsize, _ALONE),
    "half": Way("one lender, its own batch", 6e-3, 1, BATCH, sys.maxsize, _ALONE),
}


def on_the_wire() -> int:
    counters = psutil.net_io_counters(pernic=True)["eth0"]
    return counters.bytes_sent + counters.bytes_recv


def train(way: Way, options: argparse.Namespace) -> dict[str, Any]:
    """On the borrower."""
    import torch

    from examples import diloco as example

    torch.manual_seed(options.seed)
    model, (data, held_out) = example.LanguageModel(), example.texts()
    with neargpu.Pool(*LENDERS[: way.lenders]) as pool:
        pool.each(lambda gpu: torch.ones(1, device="cuda").item())  # the lenders' PyTorch loads before the clock starts
        wire, started = on_the_wire(), perf_counter()
        training = neargpu.DiLoCo(
            pool,
            model,
            data,
            example.next_character_loss,
            batch_size=way.batch,
            optimizer=example.adamw(options.rate or way.rate),
            scheduler=example.warm_then_cool(options.steps),
            clip=1.0,
            seed=options.seed,
            **dict(way.options),
        )
        rounds = training.train(options.steps, way.local_steps)
        seconds, wire = perf_counter() - started, on_the_wire() - wire
    if any(len(each.devices) != way.lenders for each in rounds):
        sys.exit(f"A lender missed a round of {way.title}, so the comparison does not hold.")
    with torch.no_grad():
        loss = example.next_character_loss(model, held_out).item()
    return {
        "loss": loss,
        "sync": sum(each.sync_bytes for each in rounds),
        "all": sum(each.all_bytes for each in rounds),
        "wire": wire,
        "seconds": seconds,
        "sync_s": sum(each.sync_s for each in rounds),
    }


def rows(laptop: Any, names: list[str]) -> Iterator[list[str]]:
    command = sys.executable, "-m", "benchmarks.diloco", "--borrow", *sys.argv[1:]
    program, baseline = laptop.spawn(*command, cwd=ROOT, stderr=None), None
    for name in names:
        found = json.loads(program.stdout.readline() or sys.exit(f"{WAYS[name].title} failed."))
        above = fewer = ""
        if name == "parallel":
            baseline = found
        elif baseline:
            percent = 100 * (found["loss"] / baseline["loss"] - 1)
            above = f"{percent:.2f}"
            if WAYS[name].lenders > 1:
                above, fewer = judged(percent, most=3), judged(baseline["sync"] / found["sync"], least=50)
        sync, every, wire = (format_size(found[key]) for key in ("sync", "all", "wire"))
        times = f"{found['seconds']:.0f} ({found['sync_s']:.1f})"
        yield [WAYS[name].title, f"{found['loss']:.4f}", above, sync, fewer, every, wire, times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ways", nargs="*", metavar="WAY", help=", ".join(WAYS))
    parser.add_argument("--device", default="cpu", help="the lenders' device")
    parser.add_argument("--seed", type=int, default=1, help="the rates were chosen on seed 0")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--rate", type=float, help="a learning rate in place of each way's own")
    parser.add_argument("--borrow", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.ways) - set(WAYS):
        parser.error(f"there is no way {unknown.pop()}")
    names = [name for name in WAYS if name in (options.ways or WAYS)]
    if options.borrow:
        neargpu.activate()
        for name in names:
            print(json.dumps(train(WAYS[name], options)), flush=True)
        return

    from testbed.lan import Lan
    from testbed.namespaces import leave_the_network

    leave_the_network()
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lan(Path(folder))) as lan:
        laptop, *lenders = hosts = [lan.host(name) for name in ("laptop", *LENDERS)]
        for host in hosts:
            host.shape("100mbit", burst="32kb")
            host.start()
        for lender in lenders:
            laptop.attach_to(lender, options.device)
        lent = lenders[0].json("status")["shared"][0]["name"]
        print(f"Lenders: {lent}. Python {platform.python_version()}; {options.steps:,} steps, seed {options.seed}.\n")
        header = "way|held-out loss|% above|to synchronise|times fewer|with batches|on the wire|seconds (synchronising)"
        print_table(header.split("|"), rows(laptop, names))


if __name__ == "__main__":
    main()
