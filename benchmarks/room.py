"""A room on the namespace LAN: how soon a freed place is taken, and what an idle member of a large group costs."""

from testbed.namespaces import leave_the_network

if __name__ == "__main__":
    leave_the_network()  # before NumPy starts its threads

import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from neargpu.api import actions
from neargpu.store.pairings import Pairings
from testbed.lan import Lan
from testbed.machine import until

from .table import judged, print_table

_HANDOVERS, _MEMBERS = 20, 50
_SETTLE_S, _IDLE_S = 30, 60

_TAKES_TURNS = """
import neargpu
while input() == "":
    with neargpu.borrow(wait=True) as gpu:
        print(gpu.xp.ones(3).sum().item())
        input()
"""


def _handovers(lan: Lan) -> Iterator[list[str]]:
    """Two people take turns, so the spare worker is always the other's, and each lease starts one."""
    den, *people = (lan.host(name).start() for name in ("den", "ann", "bob"))
    for person in people:
        person.attach_to(den)
    den.ask(actions.Share("cpu", leases="1"))

    programs = [person.spawn(sys.executable, "-uc", _TAKES_TURNS) for person in people]
    pipes = [(each.stdin, each.stdout) for each in programs if each.stdin and each.stdout]
    print(file=pipes[0][0], flush=True)
    pipes[0][1].readline()
    taken, computed = [], []
    for turn in range(_HANDOVERS):
        (holder, _), (waiter, results) = pipes[turn % 2], pipes[1 - turn % 2]
        print(file=waiter, flush=True)
        until(lambda: (room := den.ask(actions.GetStatus()).shared[0].room) and room.waiting)
        freed = time.time()
        print(file=holder, flush=True)
        assert results.readline() == "3.0\n"
        computed.append(time.time() - freed)
        taken.append(den.ask(actions.GetLoans(1))[0].started - freed)
    for title, seconds in (("its lease begins", taken), ("it has its first result", computed)):
        yield [title, f"{statistics.median(seconds):.3f}", judged(max(seconds), most=1, digits=3)]


def _idle_group(lan: Lan) -> Iterator[list[str]]:
    hosts = [lan.host(f"lab-{number}").start() for number in range(_MEMBERS)]
    hosts[0].ask(actions.CreateGroup("lab"))
    invitation = hosts[0].ask(actions.InviteToGroup())
    for host in hosts[1:]:
        host.ask(actions.JoinGroup(invitation))
    for host in hosts:
        host.ask(actions.Share("cpu"))
    until(lambda: all(len(Pairings.load(host.home).lenders) == _MEMBERS - 1 for host in hosts), 600)
    time.sleep(_SETTLE_S)
    nodes = [psutil.Process(host.ask(actions.GetStatus()).pid) for host in hosts]
    before, began = [sum(node.cpu_times()[:2]) for node in nodes], time.monotonic()
    time.sleep(_IDLE_S)
    used = [sum(node.cpu_times()[:2]) - first for node, first in zip(nodes, before, strict=True)]
    percent = [100 * each / (time.monotonic() - began) for each in used]
    in_sight = min(sum(peer.online for peer in host.ask(actions.GetSnapshot(False)).peers) for host in hosts)
    title = f"each sees {in_sight} others"
    yield [title, f"{statistics.median(percent):.2f}", judged(max(percent), most=2, digits=2)]


def main() -> None:
    sections = {"a freed place, until, s": _handovers, f"an idle lender among {_MEMBERS}, % of a core": _idle_group}
    for title, section in sections.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lan(Path(folder))) as lan:
            print_table([title, "median", "worst"], section(lan))


if __name__ == "__main__":
    main()
