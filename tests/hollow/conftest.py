"""A lender whose GPU is hollow. Its workers run the newest PyTorch's CUDA build and CuPy, under the whole sandbox."""

import json
import os
import textwrap

import pytest

from testbed import environments
from testbed.hollow import Card
from testbed.hollow.lender import fit_card
from testbed.machine import NEARGPU
from testbed.patience import HANG_S

# Natively a few operators go to Triton, which needs a real driver.
QUIET = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "TORCH_DISABLE_NATIVE_JIT": "1"}
HASTY = environments.ROOT / "testbed" / "hasty"

# The broker asks after a worker whose program has paused, as one may on a busy machine. Its one answer is not counted.
COUNT_CLAIMS = """
import sys
if "serve" in sys.orig_argv:
    from neargpu.broker.budget import Budget
    from neargpu.broker.relay import Relay

    owed = []

    def noted(relay, note_work=Relay.note_work):
        had_answered = relay.memory_told.is_set()
        note_work(relay)
        if had_answered and not relay.memory_told.is_set():
            owed.append(relay)

    def counted(*args, claim=Budget.claim):
        if owed:
            owed.pop()
        else:
            with open({claims!r}, "a") as claims:
                claims.write(".")
        return claim(*args)

    Budget.claim, Relay.note_work = counted, noted
"""


class Bench:
    """Runs a program directly on one hollow card, or borrowing another."""

    def __init__(self, make_machine, python, **card):
        self.python, self.den, self.laptop = python, make_machine("den", start=False), make_machine("laptop")
        self.card = fit_card(self.den, python, **card)
        self.own_card = Card.make(self.laptop.home.with_suffix(".card"), str(python), **card)
        (counter := self.card.folder / "counter").mkdir()
        (counter / "sitecustomize.py").write_text(COUNT_CLAIMS.format(claims=str(self.card.folder / "claims")))
        self.den.variables["PYTHONPATH"] += f"{os.pathsep}{counter}"
        self.laptop.attach_to(self.den.start("--port", "0"), "cuda:0")

    def script(self, source):
        (path := self.laptop.home.with_suffix(".py")).write_text(textwrap.dedent(source))
        return path

    def directly(self, *command):
        path = os.pathsep.join(map(str, (self.own_card.folder, HASTY)))
        return self.laptop.spawn(self.python, *command, env=QUIET | {"PYTHONPATH": path})

    def borrowing(self, *command, cpu_wheel=False):
        python = () if cpu_wheel else ("--python", self.python)
        return self.laptop.spawn(*NEARGPU, "run", *python, *command, env=QUIET | {"PYTHONPATH": str(HASTY)})

    @staticmethod
    def output(process):
        out, errors = process.communicate(timeout=2 * HANG_S)
        assert process.returncode == 0, errors
        return out

    def printed(self, process):
        return json.loads(self.output(process).splitlines()[-1])

    def both(self, source, **how):
        """Return what a program prints as JSON: directly, and borrowing."""
        path = self.script(source)
        return [self.printed(each) for each in [self.directly(path), self.borrowing(path, **how)]]


@pytest.fixture(scope="session")
def bench(lasting_machine, cuda_python):
    return Bench(lasting_machine, cuda_python)


@pytest.fixture(scope="session")
def blank_bench(lasting_machine, cuda_python):
    """For programs that branch on values, or would spend most of their time compiling kernels."""
    return Bench(lasting_machine, cuda_python, blank=True)
