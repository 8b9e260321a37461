"""The sections of benchmarks/speed.py that have no rival: starting, overlapping, predicting, and staying flat."""

import json
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil

import neargpu
from neargpu.api import actions
from testbed.machine import NEARGPU

from .link import MB, check, timed
from .stage import TITLES, Stage, ask
from .table import judged

Rows = Iterator[list[str]]

_SPARE_S = 8  # for the next spare worker to load PyTorch
_FIRST_TENSOR = """
import time, torch
started = time.perf_counter()
assert torch.ones(2, device="cuda").sum().item() == 2
print(time.perf_counter() - started)
"""


def starts(stages: list[Stage]) -> Rows:
    stage = stages[0]

    def first_array() -> float:
        time.sleep(_SPARE_S / 2)
        started = time.perf_counter()
        with stage.laptop.borrow() as gpu:
            check(gpu.xp.ones(2).sum() == 2)
            return time.perf_counter() - started

    def first_tensor() -> float:
        time.sleep(_SPARE_S / 2)  # the program's own imports take as long again
        return float(stage.laptop.spawn(*NEARGPU, "run", "-c", _FIRST_TENSOR).communicate()[0])

    for title, once in (("`borrow()` to first result", first_array), ('First result on `"cuda"`', first_tensor)):
        cold_s, *warm = (once() for _ in range(4))
        yield [
            f"{title}, warm; worst of 3",
            f"{max(warm):.3f} s (first: {cold_s:.2f} s)",
            f"{judged(max(warm), most=0.3)} s",
        ]
    stage = stages[min(1, len(stages) - 1)]
    stage.lender.ask(actions.ClearCache())
    runs = []
    for _ in range(2):
        program = stage.borrowed_pytorch()
        ask(program, "tiny resnet", 1)  # the imports
        before, started = ask(program, "tiny resnet", 1)["sent"], time.perf_counter()
        answer = ask(program, "generation", 1)
        runs.append(
            (answer["sent"] - before, time.perf_counter() - started - answer["seconds"] * answer["units"], answer)
        )
        program.communicate()
    check(runs[0][2]["results"] == runs[1][2]["results"])
    figure = " then ".join(f"{sent / MB:,.1f} MB in {seconds:.1f} s" for sent, seconds, _ in runs)
    yield [
        f"Loading distilgpt2 twice, {TITLES[stage.link]}",
        figure,
        f"{judged(100 * runs[1][0] / runs[0][0], most=2)}% of the bytes",
    ]


def _waiting(gpu: neargpu.Gpu) -> None:
    x = gpu.xp.eye(64)
    for _ in range(400):
        check((x @ x).sum().item() == 64)


def _moving(gpu: neargpu.Gpu) -> None:
    for number in range(5):
        check((gpu.xp.asarray(np.full(MB, number, np.float64)) + 1).get()[-1] == number + 1)


def _pipeline(gpu: neargpu.Gpu, uploads: bool = True, computes: bool = True) -> None:
    """Batches of 25 MB, each with about as much work as a gigabit takes to bring the next, and no wait between."""
    host, total = np.ones((6250, 1000), np.float32), gpu.xp.zeros(())
    weights, batch = gpu.xp.ones((1000, 1500), np.float32), gpu.xp.ones(host.shape, np.float32)
    for _ in range(8):
        batch = gpu.xp.asarray(host) if uploads else batch
        total += (batch @ weights if computes else batch * 1)[0, 0]
    check(total.item() == 8 * (1000 if computes else 1))


def overlap(stages: list[Stage]) -> Rows:
    for stage in (stage for stage in stages if stage.link == "gigabit"):
        with stage.laptop.borrow() as gpu:
            parts = (True, False), (False, True), (True, True)
            rounds = [[timed(lambda part=part, gpu=gpu: _pipeline(gpu, *part)) for part in parts] for _ in range(3)]
        up_s, work_s, both_s = map(statistics.median, zip(*rounds, strict=True))
        figure = f"{both_s:.2f} s; alone, {up_s:.2f} s and {work_s:.2f} s"
        yield [
            "Uploading 8 batches while computing on them, 1 Gbit/s",
            figure,
            f"{both_s / (up_s + work_s):.2f} of the sum",
        ]


def model(stages: list[Stage]) -> Rows:
    """Each program is recorded on the first link and predicted for the others, as `neargpu bench` has measured them."""

    def run(stage: Stage, program: Callable[[neargpu.Gpu], None]) -> neargpu.Report:
        time.sleep(3)  # so that each finds a spare worker
        with stage.laptop.borrow() as gpu:
            program(gpu)
            return gpu.report()

    programs = {"400 waits": _waiting, "40 MB each way": _moving, "batches during compute": _pipeline}
    for stage in stages[1:]:
        trial = json.loads(stage.laptop.cli("bench", "--json"))
        link = trial["round_trip_ms"] / 1000, trial["up_bytes_per_s"], trial["down_bytes_per_s"]
        for title, program in programs.items():
            recorded, measured_s = run(stages[0], program), run(stage, program).wall_s
            predicted_s = recorded.predict(*link)
            figure = f"{predicted_s:.2f} s against {measured_s:.2f} s, from {recorded.wall_s:.2f} s"
            off = judged(100 * abs(predicted_s / measured_s - 1), most=20, digits=1)
            yield [f"Predicted for {TITLES[stage.link]}: {title}", figure, f"{off}% off"]


def flatness(stages: list[Stage]) -> Rows:
    stage = stages[0]
    programs = {name: stage.borrowed_pytorch() for name in ("few tensors", "many tensors", "large tensors")}
    rounds = [[ask(program, name, 5)["seconds"] * 1000 for name, program in programs.items()] for _ in range(12)][1:]
    for at, title in ((1, "100,000 live tensors, against 10,000"), (2, "tensors ten times the size")):
        figure = " against ".join(f"{statistics.median(each[which] for each in rounds):.0f} µs" for which in (at, 0))
        yield [f"A call with {title}", figure, f"{statistics.median(each[at] / each[0] for each in rounds):.2f}"]
    for program in programs.values():
        program.communicate()

    young, old = stage.borrowed_pytorch(), stage.borrowed_pytorch()
    ask(young, "few tensors", 100), ask(old, "few tensors", 1000)
    rounds = [[ask(program, "few tensors", 3)["seconds"] * 1000 for program in (old, young)] for _ in range(11)]
    figure = " against ".join(f"{statistics.median(each):.0f} µs" for each in zip(*rounds, strict=True))
    ratio = statistics.median(late / early for late, early in rounds)
    yield ["A call after a million others, against 100,000", figure, f"{ratio:.2f}"]
    young.communicate(), old.communicate()


def memory(stages: list[Stage]) -> Rows:
    program, marks = stages[0].borrowed_pytorch(), []
    for count in (1250, 8750):  # by the first mark it has met every length
        ask(program, "changing", count)
        status = stages[0].lender.ask(actions.GetStatus())
        marks.append(
            [psutil.Process(pid).memory_info().rss / MB for pid in (program.pid, status.pid, status.leases[-1].pid)]
        )
    title = "Memory of the program, the broker and the worker, from 1,250 to 10,000 training steps of changing length"
    figure = ", ".join(f"{before:.0f} to {after:.0f} MB" for before, after in zip(*marks, strict=True))
    yield [title, figure, f"{sum(marks[1]) / sum(marks[0]):.2f}"]
    program.communicate()


SECTIONS = {section.__name__: section for section in (starts, overlap, model, flatness, memory)}
