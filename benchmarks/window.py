"""What the window costs: its start, its stalls, its idle load and its memory. It needs Linux, iproute2 and Xvfb.

python -m benchmarks.window [--minutes N] [SECTION ...]
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from testbed.namespaces import leave_the_network

if __name__ == "__main__":
    leave_the_network()

import psutil

from neargpu.api import actions, records
from neargpu.ui.usage import SPAN_S
from testbed.crowd import ROOT, gather
from testbed.lan import Host, Lan
from testbed.machine import until

from .link import MB, VERDICTS, Row

_IDLE_S = 30
_FULL_S = SPAN_S + 10  # until the owner's plots, which are the longest, are full
_UPLOAD = """
import neargpu, numpy
with neargpu.borrow() as gpu:
    assert gpu.xp.asarray(numpy.ones(10**9, numpy.uint8))[::1000].sum().item() == 10**6
"""
_PRINTS = """
import itertools, neargpu
gpu = neargpu.borrow()
for step in itertools.count():
    print("step", step, gpu.xp.ones(9).sum().item() if step % 1000 == 0 else "of a program that never stops printing")
"""
_WORK = """
import neargpu, numpy, time
with neargpu.borrow() as gpu:
    for _ in range(200):
        gpu.xp.asarray(numpy.ones(50_000)).sum().item()
        time.sleep(0.05)
"""


class Probed:
    """A window that has drawn what its node knows."""

    def __init__(self, machine: Host) -> None:
        started = time.perf_counter()
        self.process = machine.spawn(sys.executable, "-m", "benchmarks.window_probe", cwd=ROOT, stderr=None)
        self._read()
        self.up_s = time.perf_counter() - started
        self.ask("page Nearby")

    def _read(self) -> dict[str, Any]:
        assert self.process.stdout is not None
        return json.loads(self.process.stdout.readline())

    def ask(self, command: str = "state") -> dict[str, Any]:
        print(command, file=self.process.stdin, flush=True)
        return self._read()

    def close(self) -> None:
        self.process.communicate()


@dataclass
class Bench:
    lan: Lan
    lender: Host
    laptop: Host
    minutes: float

    def window(self) -> contextlib.closing[Probed]:
        return contextlib.closing(Probed(self.laptop))

    def run(self, program: str) -> None:
        if self.laptop.spawn(sys.executable, "-c", program, stderr=None).wait():
            raise SystemExit("The borrowing program failed.")


def load(*pids: int) -> list[float]:
    """Return the per cent of one core that each process takes over a quiet stretch."""
    processes = [psutil.Process(pid) for pid in pids]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(_IDLE_S)
    return [100 * (sum(each.cpu_times()[:2]) - then) / _IDLE_S for each, then in zip(processes, before, strict=True)]


def stall_row(what: str, window: Probed) -> Row:
    longest_ms = 1000 * window.ask()["longest_s"]
    return f"Longest stall {what}", f"{longest_ms:.0f} ms", "50 ms", longest_ms <= 50


def start(bench: Bench) -> Iterator[Row]:
    bench.laptop.stop()
    times = []
    for _ in range(5):
        with bench.window() as window:
            times.append(window.up_s)
    bench.laptop.start()
    figure = f"{statistics.median(times):.2f} s (worst of 5: {max(times):.2f} s)"
    yield "Launch until the window is drawn, with no node running", figure, "2 s", max(times) <= 2


def idle(bench: Bench) -> Iterator[Row]:
    nodes = [host.ask(actions.GetStatus()).pid for host in (bench.lender, bench.laptop)]
    time.sleep(10)
    lender, laptop = load(*nodes)
    yield "Idle node that shares, with a neighbour", f"{lender:.2f}% of a core", "1%", lender < 1
    yield "Idle node that has attached", f"{laptop:.2f}% of a core", "1%", laptop < 1
    with bench.window() as window:
        time.sleep(records.HISTORY_S)  # until the plots are full
        shown, lender, laptop = load(window.process.pid, *nodes)
        window.ask("page My GPUs")
        (own,) = load(window.process.pid)
    yield "Idle window, plotting its own device", f"{own:.2f}% of a core", "3%", own < 3
    yield "Idle window, plotting a neighbour", f"{shown:.2f}% of a core", "3%", shown < 3
    yield "… its node meanwhile", f"{laptop:.2f}% of a core", "1%", laptop < 1
    yield "… that neighbour's node", f"{lender:.2f}% of a core", "1%", lender < 1


def upload(bench: Bench) -> Iterator[Row]:
    with bench.window() as window:
        until(lambda: window.ask()["refreshes"] > 2)
        window.ask("tick")
        bench.run(_UPLOAD)
        until(lambda: "last ran" in window.ask()["panel"])
        yield stall_row("while 1 GB goes up at 1 Gbit/s", window)


def crowd(bench: Bench) -> Iterator[Row]:
    with contextlib.closing(bench.lan.host("lab")) as lab, bench.window() as window:
        additions = gather(lab, 49)
        window.ask("tick")
        for addition in additions:
            bench.laptop.ask(addition)
        until(lambda: window.ask()["lines"] == 50)
        for _ in range(records.HISTORY_S + 10):
            time.sleep(1)
            window.ask("scroll")
        yield stall_row("as 50 neighbours arrive, and for 70 s of scrolling", window)
        for addition in additions:
            bench.laptop.ask(actions.ForgetAddress(addition.address))


def flood(bench: Bench) -> Iterator[Row]:
    with bench.window() as window:
        window.ask(f"run {json.dumps(_PRINTS)}")
        until(lambda: window.ask()["output"] > 1000)
        window.ask("tick")
        time.sleep(_IDLE_S)
        yield stall_row("while a run prints without pause", window)


def long_run(bench: Bench) -> Iterator[Row]:
    with bench.window() as window:
        window.ask(f"run {json.dumps(_PRINTS)}")
        readings = []
        for seconds in (_FULL_S, 60 * bench.minutes):
            time.sleep(seconds)
            readings.append(psutil.Process(window.process.pid).memory_info().rss / MB)
        if not window.ask()["running"]:
            raise SystemExit("The run failed.")
    then, now = readings
    what = f"Window's memory over {bench.minutes:g} more minutes of that run"
    yield what, f"{then:.1f} to {now:.1f} MB", "2% more", now <= 1.02 * then


def memory(bench: Bench) -> Iterator[Row]:
    with bench.window() as window:
        window.ask("hurry")
        processes = [psutil.Process(pid) for pid in (window.process.pid, bench.laptop.ask(actions.GetStatus()).pid)]
        readings = []
        for seconds in (_FULL_S, 60 * bench.minutes):
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                bench.run(_WORK)
            readings.append([window.ask()["refreshes"], *(each.memory_info().rss / MB for each in processes)])
    (first, *before), (last, *after) = readings
    for what, then, now in zip(
        (f"Window's memory over {last - first:,} refreshes", "… its node's"), before, after, strict=True
    ):
        yield what, f"{then:.1f} to {now:.1f} MB", "2% more", now <= 1.02 * then


SECTIONS = {section.__name__: section for section in (start, idle, upload, crowd, flood, long_run, memory)}


def add_screen(host: Host) -> None:
    """Its only socket is an abstract one, which belongs to the host's namespace and so cannot clash with a desktop."""
    quiet = ("-nolisten", "tcp", "-nolisten", "unix", "-noreset")
    server = host.spawn("Xvfb", "-displayfd", "1", "-screen", "0", "1440x900x24", *quiet)
    assert server.stdout is not None
    host.variables |= {"DISPLAY": f":{server.stdout.readline().strip()}", "QT_QPA_PLATFORM": "xcb"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--minutes", type=float, default=5, help="how long each section on memory runs")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()}; choose from {', '.join(SECTIONS)}")
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lan(Path(folder))) as lan:
        bench = Bench(lan, lan.host("den").start(), lan.host("laptop").start(), options.minutes)
        bench.laptop.attach_to(bench.lender)
        bench.laptop.shape("1gbit")
        add_screen(bench.laptop)
        print("| what | measured | target | |\n|---|---|---|---|")
        for name in options.sections or SECTIONS:
            for what, figure, target, met in SECTIONS[name](bench):
                print(f"| {what} | {figure} | {target} | {VERDICTS[met]} |", flush=True)


if __name__ == "__main__":
    main()
