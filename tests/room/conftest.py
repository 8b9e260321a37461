import sys
import textwrap

import pytest

from neargpu.api import actions
from testbed.machine import NEARGPU

# It holds its device until it is given a line.
JOB = """
import sys, neargpu
with neargpu.borrow() as gpu:
    print(gpu.peer, int(gpu.xp.arange(int(sys.argv[1])).sum()), flush=True)
    input()
"""


@pytest.fixture
def job(tmp_path):
    (path := tmp_path / "job.py").write_text(JOB)
    return lambda machine, *options, size=4: machine.spawn(*NEARGPU, "run", *options, path, str(size))


@pytest.fixture
def program():
    return lambda machine, source: machine.spawn(sys.executable, "-uc", f"import neargpu\n{textwrap.dedent(source)}")


@pytest.fixture
def room():
    return lambda lender: lender.ask(actions.GetStatus()).shared[0].room
