"""Workers for the tests to meddle with: without a broker, on a stand-in GPU, or taken over by a borrower."""

import contextlib
import errno
import json
import os
import shutil
import textwrap
from pathlib import Path
from typing import Any

import psutil

import neargpu
from neargpu.protocol import control as api
from neargpu.protocol.workers import UNLIMITED, Grant
from neargpu.worker.budget import Budget

from .machine import Machine

_HERE = Path(__file__).parent


def lone_budget(limit: int = UNLIMITED) -> Budget:
    """A budget that no other lease shares."""
    return Budget(lambda claim: Grant(min(claim.wants, limit), limit, limit))


def worker_of(lender: Machine, gpu: neargpu.Gpu | None = None) -> psutil.Process:
    """Return that lease's worker, or the latest."""
    leases = [lease for lease in lender.ask(api.GetStatus()).leases if gpu is None or lease.id == gpu._lease.id]
    return psutil.Process(leases[-1].pid)


def is_gone(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def keep_busy(gpu: neargpu.Gpu) -> Any:
    """Queue minutes of work."""
    a = gpu.xp.eye(1500)
    for _ in range(2000):
        a = a @ a
    return a


def without_landlock() -> dict[str, Any]:
    """Return options for starting a node that make its kernel look like one from before Landlock."""
    import pyseccomp

    calls = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    calls.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "landlock_create_ruleset")
    return {"preexec_fn": calls.load}


class Rig:
    """Call before the machine starts. It gains a stand-in GPU, and a way into its workers."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.folder = shutil.copytree(_HERE / "gpu", machine.home.with_suffix(".gpu"))
        self._processes = self.folder / "processes.json"
        self.report({})
        machine.variables["PYTHONPATH"] = os.pathsep.join(map(str, (_HERE / "intruder", _HERE / "driver", self.folder)))
        machine.variables["STAND_IN_PROCESSES"] = str(self._processes)

    def report(self, processes: dict[int, tuple[int, int]]) -> None:
        """Have the driver say that these processes hold so much memory, and cause so much load."""
        (fresh := self._processes.with_suffix(".new")).write_text(json.dumps(processes))
        fresh.replace(self._processes)

    @property
    def scratch(self) -> Path:
        return self.machine.home / "scratch" / self.machine.ask(api.GetStatus()).pairings[0].id

    def intrude(self, gpu: neargpu.Gpu, source: str) -> Any:
        """Run Python inside a lease's worker, and return its `result`."""
        scratch = self.scratch
        (scratch / "act.py").write_text(textwrap.dedent(source))
        gpu.xp.bartlett(1).get()
        return json.loads((scratch / "result.json").read_text())
