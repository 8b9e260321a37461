"""What each process's processor spends on a step with little or no arithmetic: the time that would hold a fast GPU up.

The contenders take turns in short rounds, and each figure is the median of its ratios to the native run's.
"""

import contextlib
import ctypes
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from testbed import environments, hollow
from testbed.hollow.lender import fit_card
from testbed.machine import NEARGPU, Machine

from .stage import ROOT, Program, ask
from .table import judged, print_table

_WORK = ROOT / "benchmarks" / "pytorch_work.py"
_WARM_UP, _ROUNDS = 4, 15


class Row(NamedTuple):
    title: str
    steps: int  # in each round
    most: tuple[float | None, ...]  # wall, borrower and worker with the cores, then the same in Python


_TINY, _WIDE = (1.6, 1.3, 0.75, None, 2.2, 1.3), (None, 1.4, 1.4, None, 2.5, 2.5)
ON_THE_CPU = {
    "tiny generation": Row("Tiny GPT-2, a token", 1, _TINY),
    "tiny resnet": Row("Tiny ResNet-50, an image", 15, _TINY),
    "tiny training": Row("Tiny GPT-2, a training step", 5, _TINY),
    "new generation": Row("Tiny GPT-2, a token at a new length", 1, (None, 1.6, *[None] * 4)),
    "compiled resnet": Row("Tiny ResNet-50, compiled", 15, (1.3, *[None] * 5)),
    "compiled training": Row("Tiny GPT-2 training, compiled", 5, (1.3, *[None] * 5)),
}
ON_THE_HOLLOW_GPU = {
    "llama generation": Row("Llama 1B, a token", 1, _WIDE),
    "wide gpt2": Row("GPT-2, a training step", 4, _WIDE),
    "wide resnet": Row("ResNet-50, a training step", 4, _WIDE),
}


def _cpu_s(pid: int) -> float:
    """psutil would count in ticks of 10 ms."""
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock := ctypes.c_int()))
    return time.clock_gettime(clock.value)


def _row(native: Program, pairs: list[tuple[Program, Machine]], name: str, row: Row, checked: bool) -> list[str]:
    ratios, native_s = [list[list[float]]() for _ in pairs], []
    pids: dict[Machine, list[int]] = {}  # the program's, the worker's and the broker's
    for turn in range(-_WARM_UP, _ROUNDS):
        plain = ask(native, name, row.steps)
        native_s.append(plain["seconds"])
        for (program, lender), found in zip(pairs, ratios, strict=True):
            if turn == 0:
                pids[lender] = [program.pid, lender.json("status")["leases"][-1]["pid"], lender.node.pid]
            before = [*map(_cpu_s, pids[lender])] if turn >= 0 else []
            answer = ask(program, name, row.steps)
            if checked and answer["results"] != plain["results"]:
                sys.exit(f"{name}: NearGPU gave {answer['results']}, and the native run {plain['results']}.")
            if turn >= 0:
                spent = [(_cpu_s(pid) - then) / answer["units"] for pid, then in zip(pids[lender], before, strict=True)]
                found.append([answer["seconds"] / plain["seconds"], *(each / plain["cpu"] for each in spent)])
    cells, most = [row.title, f"{statistics.median(native_s[_WARM_UP:]) * 1000:.1f}"], iter(row.most)
    for found in ratios:
        *held, broker = map(statistics.median, zip(*found, strict=True))
        cells += [*(judged(each, most=next(most)) for each in held), f"{broker:.2f}"]
    return cells


@contextlib.contextmanager
def _contenders(folder: Path, python: Path, on_hollow: bool) -> Iterator[tuple[Program, list[tuple[Program, Machine]]]]:
    with contextlib.ExitStack() as stack:

        def machine(name: str, cores: str = "off") -> Machine:
            made = stack.enter_context(contextlib.closing(Machine(name, folder / name)))
            made.variables |= {"NEARGPU_CORES": cores, "TORCH_DISABLE_NATIVE_JIT": "1"}
            return made

        def start(on: Machine, *command: str | Path) -> Program:
            with on.home.with_suffix(".errors").open("a") as errors:
                return on.spawn(*command, cwd=ROOT, stderr=errors)

        folder.mkdir()
        pairs, own = [], machine("own")
        for way, cores in (("compiled", str(environments.cores(python))), ("python", "off")):
            lender, laptop = machine(f"{way}-lender", cores), machine(f"{way}-laptop", cores)
            if on_hollow:
                fit_card(lender, python)
            laptop.start().attach_to(lender.start("--port", "0"), "cuda:0" if on_hollow else "cpu")
            pairs.append((start(laptop, *NEARGPU, "run", "--python", python, "-P", _WORK, "cuda"), lender))
        if on_hollow:
            fit_card(own, python)
        yield start(own, python, "-P", _WORK, "cuda" if on_hollow else "cpu"), pairs


def _table(folder: Path, title: str, rows: dict[str, Row], python: Path) -> None:
    header = [title, "native, ms", "wall", "borrower", "worker", "broker"]
    header += [f"in Python: {header[2]}", *header[3:]]
    with _contenders(folder, python, rows is ON_THE_HOLLOW_GPU) as (native, pairs):
        print_table(header, (_row(native, pairs, name, rows[name], rows is ON_THE_CPU) for name in rows))


def on_the_cpu(folder: Path) -> None:
    _table(folder / "cpu", "a CPU lender, times native", ON_THE_CPU, Path(sys.executable))


def on_the_hollow_gpu(folder: Path) -> None:
    cuda = environments.torch_folder(environments.NEWEST)
    if hollow.unsupported() or not environments.is_ready(cuda):
        print("The hollow GPU is not set up. On Linux, `tests/run --setup` does that.\n")
    else:
        _table(folder / "hollow", "the hollow GPU, times direct use", ON_THE_HOLLOW_GPU, environments.python_of(cuda))
