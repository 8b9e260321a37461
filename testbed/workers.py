"""Workers for the tests to meddle with: without a broker, on a hollow GPU, or taken over by a borrower."""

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
from neargpu.api import actions
from neargpu.client.gpu import lease_of
from neargpu.protocol.worker_ipc import UNLIMITED, Grant
from neargpu.worker.budget import Budget

from .hollow.lender import fit_card
from .machine import Machine

_HERE = Path(__file__).parent


def lone_budget(limit: int = UNLIMITED) -> Budget:
    """A budget that no other lease shares."""
    return Budget(lambda claim: Grant(min(claim.wants, limit), limit, limit))


def worker_of(lender: Machine, gpu: neargpu.Gpu | None = None) -> psutil.Process:
    """Return that lease's worker, or the latest."""
    leases = [lease for lease in lender.ask(actions.GetStatus()).leases if gpu is None or lease.id == lease_of(gpu).id]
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
    """Call before the machine starts. It gains a hollow card, and a way into its workers.

    With `cuda_python`, those have the real CuPy, and with `pytorch` that too, which takes seconds more at each start.
    They compute nothing there. Without, the card's one engine is the stand-in in gpu/, which computes on the CPU.
    """

    def __init__(self, machine: Machine, cuda_python: Path | None = None, pytorch: bool = False) -> None:
        self.machine = machine
        self.card = fit_card(machine, cuda_python, blank=True)
        self.folder = shutil.copytree(_HERE / "intruder", machine.home.with_suffix(".rig"))
        if cuda_python and not pytorch:
            (self.folder / "torch").mkdir()
            for name in ("__init__.py", "version.py"):
                (self.folder / "torch" / name).write_text("__version__ = '0'")
        path = [self.card.folder, self.folder, *[_HERE / "gpu"] * (cuda_python is None)]
        machine.variables["PYTHONPATH"] = os.pathsep.join(map(str, path))

    def after_import(self, package: str, source: str) -> None:
        """Have its workers and probes run some Python as soon as they have imported a package."""
        with (self.folder / "sitecustomize.py").open("a") as startup:
            startup.write(f"if _IS_WORKER:\n    after_import({package!r}, lambda: exec({source!r}, {{}}))\n")

    @property
    def scratch(self) -> Path:
        return self.machine.home / "scratch" / self.machine.ask(actions.GetStatus()).pairings[0].id

    def intrude(self, gpu: neargpu.Gpu, source: str) -> Any:
        """Run Python inside a lease's worker, and return its `result`."""
        scratch = self.scratch
        (scratch / "act.py").write_text(textwrap.dedent(source))
        gpu.xp.bartlett(1).get()
        return json.loads((scratch / "result.json").read_text())


def echoes(gpu: neargpu.Gpu) -> bool:
    """Whether a lease still works, told with copies alone, which are real on a hollow GPU too."""
    return bool(gpu.xp.asarray([1, 2]).get().tolist() == [1, 2])
