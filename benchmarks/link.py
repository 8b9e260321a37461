"""What the link costs, between two hosts on a LAN of network namespaces. Every result is checked.

python -m benchmarks.link [--device cuda:0] [--loopback] [SECTION ...]
"""

import argparse
import contextlib
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from testbed.namespaces import leave_the_network

if __name__ == "__main__" and "--loopback" not in sys.argv:
    leave_the_network()  # before NumPy starts its threads

import numpy as np

import neargpu
from neargpu.api import actions
from neargpu.protocol.addresses import Address
from neargpu.protocol.terms import GAPS
from testbed.lan import Host, Lan
from testbed.machine import Machine, until
from testbed.proxy import Proxy

from .floor import RawTls, start_server

MB = 1_000_000
VERDICTS = {True: "met", False: "**missed**", None: ""}

Row = tuple[str, str, str, bool | None]  # what, figure, target, met


@dataclass
class Bench:
    lender: Machine
    laptop: Machine
    device: str
    floor_port: int

    @contextlib.contextmanager
    def both(self, floor_at: Address | None = None) -> Iterator[tuple[neargpu.Gpu, RawTls]]:
        address = floor_at or Address(self.lender.address, self.floor_port)
        with self.laptop.borrow() as gpu, contextlib.closing(RawTls(address.port, address.host)) as floor:
            yield gpu, floor

    @contextlib.contextmanager
    def shaped(self, rate: str, burst: str) -> Iterator[None]:
        hosts = [host for host in (self.lender, self.laptop) if isinstance(host, Host)]
        for host in hosts:
            host.shape(rate, burst=burst)
        yield
        for host in hosts:
            host.namespace.run("tc qdisc delete dev eth0 root")

    @contextlib.contextmanager
    def delayed(self, round_trip_s: float) -> Iterator[Address]:
        """Send leases through a delaying proxy, and yield the address of one for raw TLS."""
        direct, floor = Address(self.lender.address), Address(self.lender.address, self.floor_port)
        self.laptop.reach_lender_at(Proxy(self.laptop, direct, round_trip_s).address)
        yield Proxy(self.laptop, floor, round_trip_s).address
        self.laptop.reach_lender_at(direct)
        self.laptop.start()


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def check(right: object) -> None:
    if not right:
        sys.exit("A result was wrong.")


def noise(size: int) -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).integers(0, 2**32, size // 4, np.uint32)


def discovery(bench: Bench) -> Iterator[Row]:
    stranger = bench.laptop

    def share_until_seen() -> None:
        bench.lender.ask(actions.Share(bench.device, agree=[*GAPS]))
        until(lambda: (peer := stranger.peer(bench.lender.name)) and peer.devices and peer.rtt_ms)

    times = []
    for _ in range(5):
        bench.lender.ask(actions.Unshare())
        until(lambda: not stranger.peer(bench.lender.name))
        time.sleep(1.5)  # let the goodbye's repeats pass
        times.append(timed(share_until_seen))
    yield "Share until an unpaired neighbour lists it, worst of 5", f"{max(times):.2f} s", "2 s", max(times) <= 2


def _kilobytes(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def memory(bench: Bench) -> Iterator[Row]:
    """Peak resident memory, as the kernel records it, less the array itself where a process holds it."""
    host = noise(1000 * MB)
    back = np.ones_like(host)
    with bench.laptop.borrow() as gpu:
        status = bench.lender.ask(actions.GetStatus())
        pids = {"program": os.getpid(), "broker": status.pid, "worker": status.leases[-1].pid}
        before = {name: _kilobytes(pid, "VmRSS") for name, pid in pids.items()}
        for pid in pids.values():
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        gpu.xp.asarray(host).get(out=back)
        extra = {name: (_kilobytes(pid, "VmHWM") - before[name]) * 1024 / MB for name, pid in pids.items()}
        extra["worker"] -= host.nbytes / MB if gpu.device.kind == "cpu" else 0
    check(np.array_equal(back, host))
    figure = ", ".join(f"{name} {size:.0f} MB" for name, size in extra.items())
    yield "Extra memory while 1 GB goes up and down", figure, "32 MB each", max(extra.values()) <= 32


def _judge(what: str, part: str, gpu: neargpu.Gpu, truth_s: float, stopwatch_s: float) -> Iterator[Row]:
    report = gpu.report()
    error = report.seconds[part] / truth_s - 1
    yield (
        f"Report's {part} {what}",
        f"{report.seconds[part]:.3f} s against {truth_s:.3f} s ({error:+.1%})",
        "15%",
        abs(error) <= 0.15,
    )
    gap = sum(report.seconds.values()) / stopwatch_s - 1
    yield "  its parts, against a stopwatch", f"{gap:+.2%}", "1%", abs(gap) <= 0.01


def report(bench: Bench) -> Iterator[Row]:
    """The truth is raw TLS moving the same bytes, or making the same round trips, over the same link."""
    host = noise(4 * MB)
    with bench.shaped("100mbit", "32kb"):
        with bench.both() as (_, floor):
            truth_s = sum(floor.exchange(host.nbytes, host.nbytes) for _ in range(5))
        started = time.perf_counter()
        with bench.laptop.borrow() as gpu:
            for _ in range(5):
                check(np.array_equal((gpu.xp.asarray(host) + 1).get(), host + 1))
                time.sleep(0.05)
            yield from _judge("at 100 Mbit/s", "transfer", gpu, truth_s, time.perf_counter() - started)

    with bench.delayed(0.010) as floor_at:
        with bench.both(floor_at) as (_, floor):
            truth_s = sum(floor.exchange() for _ in range(200))
        started = time.perf_counter()
        with bench.laptop.borrow() as gpu:
            a = gpu.xp.ones((200, 200))
            for _ in range(200):
                check(float((a @ a).max()) == 200)
            yield from _judge("through 10 ms", "network", gpu, truth_s, time.perf_counter() - started)


SECTIONS = {section.__name__: section for section in (discovery, memory, report)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="the lender's device")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--loopback", action="store_true", help="need no namespaces, and skip the shaped links")
    options = parser.parse_args()
    possible = [name for name in SECTIONS if not (options.loopback and name == "report")]
    if unknown := set(options.sections) - set(possible):
        parser.error(f"there is no section {unknown.pop()}; choose from {', '.join(possible)}")
    with contextlib.ExitStack() as stack:
        folder, names = Path(stack.enter_context(tempfile.TemporaryDirectory())), ("lender", "laptop")
        if options.loopback:
            lender, laptop = (stack.enter_context(contextlib.closing(Machine(name, folder / name))) for name in names)
        else:
            lender, laptop = map(stack.enter_context(contextlib.closing(Lan(folder))).host, names)
        shared = lender.start().ask(actions.Share(options.device, agree=[*GAPS]))
        laptop.start()
        bench = Bench(lender, laptop, options.device, start_server(lender, lender.address))
        print(f"Lender: {shared.name}. Python {platform.python_version()}, NumPy {np.__version__}.\n")
        print("| what | measured | target | |\n|---|---|---|---|")
        for name, section in SECTIONS.items():
            if section is memory:  # discovery comes first, while the two are strangers
                laptop.attach_to(lender, options.device)
            if name in (options.sections or possible):
                for what, figure, target, met in section(bench):
                    print(f"| {what} | {figure} | {target} | {VERDICTS[met]} |", flush=True)


if __name__ == "__main__":
    main()
