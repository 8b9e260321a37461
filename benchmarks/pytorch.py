"""PyTorch through NearGPU on loopback against the same work natively on the same device. Every result is checked.

    python -m benchmarks.pytorch [--device cuda:0] [SECTION ...]

It needs transformers, and distilbert/distilgpt2 in Hugging Face's cache.
"""

import argparse
import importlib.metadata
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from testbed.machine import NEARGPU, Machine, attached_pair

WORK = Path(__file__).with_name("pytorch_work.py")
SOAK_STEPS, SOAK_PARTS = 10_000, 10


class Section(NamedTuple):
    title: str
    steps: int  # in each round
    rounds: int
    target: float


SECTIONS = {
    "generation": Section("distilgpt2, a token", 1, 7, 1.15),
    "training": Section("distilgpt2, a training step", 2, 7, 1.15),
    "tiny generation": Section("6-layer GPT-2 at width 32, a token", 3, 11, 2.5),
    "tiny resnet": Section("ResNet-50 at widths 4 to 32, an image", 40, 11, 2.5),
    "tiny training": Section("6-layer GPT-2 at width 32, a training step", 10, 11, 5),
    "compiled resnet": Section("cr", 40, 11, 1.1),
    "compiled training": Section("ct", 10, 11, 1.1),
}


def ask(program: subprocess.Popen[str], name: str, count: int) -> Any:
    assert program.stdin and program.stdout and program.stderr
    print(json.dumps([name, count]), file=program.stdin, flush=True)
    return json.loads(program.stdout.readline() or sys.exit(program.stderr.read()))


def compare(native: subprocess.Popen[str], borrowed: subprocess.Popen[str], name: str) -> str:
    """The two take turns, so that whatever else the machine does slows both."""
    section, rounds = SECTIONS[name], []
    for _ in range(1 + section.rounds):
        here, there = ask(native, name, section.steps), ask(borrowed, name, section.steps)
        for expected, found in zip(here["results"], there["results"], strict=True):
            if found != expected and (isinstance(found, list) or not math.isclose(found, expected, rel_tol=1e-3)):
                sys.exit(f"{name}: NearGPU gave {found}, and the native run {expected}.")
        rounds.append((here["seconds"] * 1000, there["seconds"] * 1000, there["seconds"] / here["seconds"]))
    here_ms, there_ms, ratio = map(statistics.median, zip(*rounds[1:], strict=True))  # the first warms up
    verdict = "met" if ratio <= section.target else "**missed**"
    figures = f"{here_ms:.1f} ms | {there_ms:.1f} ms | {ratio:.2f} | {section.target} {verdict}"
    return f"| {section.title} | {figures} | {there['calls']:.0f} | {there['waits']:.2f} |"


def soak(lender: Machine, borrowed: subprocess.Popen[str]) -> None:
    print(f"\nResident MB over {SOAK_STEPS:,} training steps whose sequence length keeps changing:\n")
    print("| steps | program | broker | worker |\n|---|---|---|---|")
    for part in range(1, SOAK_PARTS + 1):
        losses = ask(borrowed, "soak", SOAK_STEPS // SOAK_PARTS)["results"]
        if not all(map(math.isfinite, losses)):
            sys.exit("soak: a loss is not finite.")
        assert lender.node
        (lease,) = lender.json("status")["leases"]
        sizes = [psutil.Process(pid).memory_info().rss / 1e6 for pid in (borrowed.pid, lender.node.pid, lease["pid"])]
        print(
            f"| {part * SOAK_STEPS // SOAK_PARTS:,} | " + " | ".join(f"{size:.0f}" for size in sizes) + " |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="the lender's device")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join([*SECTIONS, "soak"]))
    options = parser.parse_args()
    chosen = options.sections or [*SECTIONS, "soak"]
    if unknown := set(chosen) - {*SECTIONS, "soak"}:
        parser.error(f"there is no section {unknown.pop()}")
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as folder, attached_pair(Path(folder), options.device) as (lender, laptop):
        (device,) = lender.json("status")["shared"]
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers"))
        print(f"Lender: {device['name']}. {versions}; one thread each.\n")
        print("| step | native | NearGPU | ratio | target | calls | waits |\n|---|---|---|---|---|---|---|")
        native = laptop.spawn(sys.executable, "-P", WORK, options.device)
        borrowed = laptop.spawn(*NEARGPU, "run", "-P", WORK, "cuda")
        for name in SECTIONS:
            if name in chosen:
                print(compare(native, borrowed, name), flush=True)
        if "soak" in chosen:
            borrowed.communicate()
            soak(lender, laptop.spawn(*NEARGPU, "run", "-P", WORK, "cuda"))


if __name__ == "__main__":
    main()
