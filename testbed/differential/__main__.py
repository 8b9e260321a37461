"""Runs random programs natively and on a CPU lender, and prints each in which a value or an error's line differs.

python -m testbed.differential [tensors|arrays]... [--programs N] [--first SEED]
"""

import argparse
import importlib
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import msgspec

from . import programs

LIBRARIES = ("tensors", "arrays")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # so that sums come out the same on both sides


def _write(library: Any, seeds: range) -> None:
    for seed in seeds:
        sys.stdout.buffer.write(msgspec.json.encode(programs.write(library, seed)) + b"\n")


def _compare(library: Any) -> None:
    count = lines = errors = different = 0
    for program in map(msgspec.json.Decoder(programs.Program).decode, sys.stdin.buffer):
        count, lines = count + 1, lines + len(program.lines)
        errors += sum(line.error is not None for line in program.lines)
        if difference := programs.compare(library, program):
            different += 1
            print(difference, end="\n\n", flush=True)
    print(f"{different:,} of {count:,} programs differ. Of their {lines:,} lines, {errors:,} are refused natively.")
    sys.exit(bool(different))


def run(borrower: Any, library: str, first: int, count: int) -> tuple[bool, str]:
    """Return whether all the programs agree, and what was printed. The native process never imports NearGPU."""
    own, root = ["-m", "testbed.differential", library], Path(__file__).parents[2]
    writing = [sys.executable, *own, "--side", "native", "--first", str(first), "--programs", str(count)]
    with subprocess.Popen(writing, stdout=subprocess.PIPE, env=os.environ | ONE_THREAD, cwd=root) as native:
        comparing = [sys.executable, "-m", "neargpu", "run", *own, "--side", "borrowed"]
        borrowed = borrower.spawn(*comparing, env=ONE_THREAD, stdin=native.stdout, cwd=root)
        printed, errors = borrowed.communicate()
    return borrowed.returncode == native.returncode == 0, printed if "programs differ" in printed else printed + errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libraries", nargs="*", metavar="tensors|arrays", default=LIBRARIES)
    parser.add_argument("--programs", type=int, default=2000, help="for each library")
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--side", choices=("native", "borrowed"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        warnings.simplefilter("ignore")
        logging.disable()  # the compiler logs each mistake that it meets
        library = importlib.import_module(f"testbed.differential.{options.libraries[0]}")
        seeds = range(options.first, options.first + options.programs)
        return _write(library, seeds) if options.side == "native" else _compare(library)
    from ..environments import use_cores
    from ..machine import attached_pair

    os.environ.update(ONE_THREAD)
    use_cores(Path(sys.executable))
    with tempfile.TemporaryDirectory() as folder, attached_pair(Path(folder), "cpu") as (_, laptop):
        agreed = True
        for library in options.libraries:
            same, printed = run(laptop, library, options.first, options.programs)
            print(f"# {library}\n{printed}", end="", flush=True)
            agreed &= same
    sys.exit(not agreed)


if __name__ == "__main__":
    main()
