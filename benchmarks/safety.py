"""How soon faults are acted on, and whether a lender stays flat over a thousand leases. Linux only."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from testbed.namespaces import leave_the_network

if __name__ == "__main__":
    leave_the_network()  # before any import starts a thread

import psutil

import neargpu
from neargpu.api import actions
from neargpu.protocol.limits import DEFAULT_GRACE_S
from neargpu.protocol.terms import GAPS
from testbed.lan import Host, Lan
from testbed.machine import until
from testbed.workers import is_gone, keep_busy, worker_of

from .link import VERDICTS, Row, check, timed

TRIES = 5
BORROWERS = 8
HOLDS = "import neargpu; gpu = neargpu.borrow(); a = gpu.xp.ones(2**27); gpu.synchronize(); print(flush=True); input()"

# One lease in ten is left to the lender to clear up: its process is killed, or its worker meets nonsense.
BORROWS = """
import os, sys, time, neargpu
from neargpu.client.gpu import lease_of
from neargpu.client.lease.commands import metered
from neargpu.client.lease.lease import Lease
from neargpu.protocol.lease import Call

def borrow():
    while True:
        try:
            return neargpu.borrow()
        except neargpu.Busy:  # the lease that was killed has not been cleared yet
            time.sleep(0.1)

for line in sys.stdin:
    for number in range(int(line)):
        if number % 20 == 9:
            if not os.fork():
                borrow().xp.ones(2**20).sum().item()
                os._exit(0)
            os.wait()
            continue
        with borrow() as gpu:
            a = gpu.xp.full(2**18, number)
            assert (a + a).get().sum() == number * 2**19
            if number % 20 == 19:
                try:
                    metered(Lease._ask)(lease_of(gpu), Call(4000, [], [], 0))
                except neargpu.Error:
                    pass
    print("done", flush=True)
"""


def _worst(what: str, once: Callable[[], float], target_s: float | None) -> Row:
    seconds = [once() for _ in range(TRIES)]
    figure = f"{statistics.median(seconds):.2f} s (worst of {TRIES}: {max(seconds):.2f} s)"
    return what, figure, f"{target_s:.0f} s" if target_s else "", target_s and max(seconds) <= target_s


def faults(lan: Lan, den: Host, device: str) -> Iterator[Row]:
    laptop = lan.host("laptop").start()
    laptop.attach_to(den, device)

    def in_mid_call(act: Callable[[], object], repair: Callable[[], object]) -> float:
        with contextlib.suppress(neargpu.LenderLost), laptop.borrow() as gpu:
            held, worker = gpu.xp.ones(2**27), worker_of(den)
            gpu.synchronize()
            idle_s, _ = sum(worker.cpu_times()[:2]), keep_busy(gpu)
            until(lambda: sum(worker.cpu_times()[:2]) > idle_s + 0.2 or device != "cpu")
            seconds = timed(lambda: (act(), until(lambda: is_gone(worker))))
            held.get()
            check(False)
        repair()
        return seconds

    def share() -> None:
        den.ask(actions.Share(device, agree=[*GAPS]))

    def killed_borrower() -> float:
        program = laptop.spawn(sys.executable, "-c", HOLDS)
        assert program.stdout is not None and program.stdout.readline()
        worker = worker_of(den)
        return timed(lambda: (program.kill(), until(lambda: is_gone(worker))))

    def busy() -> float:
        started = time.perf_counter()
        with contextlib.suppress(neargpu.Busy), laptop.borrow():
            check(False)
        return time.perf_counter() - started

    unshare, unpair = (lambda: den.ask(actions.Unshare())), (lambda: den.ask(actions.Unpair("laptop")))
    yield _worst("Taking it back, until a busy worker with 1 GB is gone", lambda: in_mid_call(unshare, share), 1)
    yield _worst("Unpairing, likewise", lambda: in_mid_call(unpair, lambda: laptop.attach_to(den, device)), 1)
    yield _worst("Killing the borrower, until its worker is gone", killed_borrower, 2)
    den.ask(actions.Share(device, leases="1"))
    with laptop.borrow():
        yield _worst("One program too many, until it hears busy", busy, None)
    yield from _outages(den, laptop)


def _outages(den: Host, laptop: Host) -> Iterator[Row]:
    def cut(seconds: float) -> subprocess.Popen[str]:
        laptop.namespace.run("ip link set eth0 down")
        return laptop.spawn("sh", "-c", f"sleep {seconds}; ip link set eth0 up")

    with laptop.borrow() as gpu:
        a, outage_s = gpu.xp.ones(3), DEFAULT_GRACE_S - 0.5
        gpu.synchronize()
        cut(outage_s)
        late_s = timed(lambda: check(a.sum().item() == 3)) - outage_s
        yield f"A link that is down for {outage_s} s", f"goes on {late_s:.1f} s after it is back", "resumed", True
        worker, started = worker_of(den), time.perf_counter()
        mending = cut(2 * DEFAULT_GRACE_S)
        with contextlib.suppress(neargpu.LenderLost):
            check(a.sum().item() is None)
        lost_s = time.perf_counter() - started
        until(lambda: is_gone(worker))
        figure = f"LenderLost at {lost_s:.0f} s, worker gone by {time.perf_counter() - started:.0f} s"
        yield "A link that stays down", figure, f"after {DEFAULT_GRACE_S:.0f} s", lost_s >= DEFAULT_GRACE_S
    mending.wait()


def soak(lan: Lan, den: Host, device: str, leases: int) -> Iterator[Row]:
    hosts = [lan.host(f"borrower-{number}").start() for number in range(BORROWERS)]
    for host in hosts:
        host.attach_to(den, device)
    den.ask(actions.Share(device, "1G" if device == "cpu" else None, leases=str(BORROWERS)))
    programs: list[Any] = [host.spawn(sys.executable, "-c", BORROWS) for host in hosts]
    node, before = psutil.Process(den.ask(actions.GetStatus()).pid), len(den.ask(actions.GetLoans()))

    def after(each: int) -> dict[str, float]:
        for program in programs:
            print(each, file=program.stdin, flush=True)
        for program in programs:
            check(program.stdout.readline() == "done\n")
        until(lambda: not den.ask(actions.GetStatus()).leases)
        time.sleep(4)  # closed connections linger, so that their last words are read, and a spare worker starts
        return {
            "Lender's node, MB": node.memory_info().rss / 1e6,
            "… its descriptors": node.num_fds(),
            "… its threads": node.num_threads(),
            "… its child processes": len(node.children()),
            "A borrowing program, MB": psutil.Process(programs[0].pid).memory_info().rss / 1e6,
            "… its descriptors ": psutil.Process(programs[0].pid).num_fds(),
        }

    rounds = [after(leases // BORROWERS // 5) for _ in range(6)]  # the first warms up
    check(len(den.ask(actions.GetLoans())) - before == 6 * (leases // BORROWERS // 5) * BORROWERS)
    for what in rounds[0]:
        figures = [each[what] for each in rounds]
        flat = figures[-1] <= max(figures[:3]) * (1.05 if "MB" in what else 1)  # pools of threads fill up first
        yield what.strip(), ", ".join(f"{figure:.{'MB' in what:d}f}" for figure in figures), "flat", flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=["faults", "soak"], help="both by default")
    parser.add_argument("--device", default="cpu", help="the lender's device")
    parser.add_argument("--leases", type=int, default=1000, help="in the soak, after a fifth as many to warm up")
    options = parser.parse_args()
    sections = {"faults": faults, "soak": lambda *given: soak(*given, options.leases)}
    print("| what | measured | target | |\n|---|---|---|---|")
    for name in [options.section] if options.section else sections:
        with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lan(Path(folder))) as lan:
            den = lan.host("den").start()
            for what, figure, target, met in sections[name](lan, den, options.device):
                print(f"| {what} | {figure} | {target} | {VERDICTS[met]} |", flush=True)
            check("Traceback" not in den.log.read_text())


if __name__ == "__main__":
    main()
