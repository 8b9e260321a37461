"""These tests run with NearGPU active in the test process itself. Those that need a process of their own use `run`."""

import json
import math
import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # sums come out the same on both sides, and two cores are enough
HASTY = {"PYTHONPATH": str(Path(__file__).parents[3] / "testbed" / "hasty")}


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def borrower(request, lasting_machine):
    lender, laptop = lasting_machine("lender", start=False), lasting_machine("borrower")
    if python := os.environ.get("NEARGPU_TEST_LENDER_PYTHON"):  # to try another version of torch there
        lender.home.mkdir(parents=True)
        (lender.home / "settings.json").write_text(json.dumps({"worker_python": python}))
    lender.variables |= ONE_THREAD
    laptop.variables |= ONE_THREAD
    laptop.attach_to(lender.start("--port", "0"), request.param)
    laptop.variables |= HASTY
    laptop.lender, laptop.device = lender, request.param
    return laptop


@pytest.fixture(scope="session")
def cuda(borrower):
    torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"):
        borrower.activate()
    # Other tests in this process look at the real CuPy.
    sys.meta_path[:] = [finder for finder in sys.meta_path if "cupy" not in getattr(finder, "packages", ())]
    with pytest.MonkeyPatch.context() as patch:
        # Or a busy machine would pass for a slow device, and add waits to those that tests count.
        patch.setattr("neargpu.client.pytorch.dispatch.remote_device._BACKLOG_S", math.inf)
        yield torch.device("cuda", 0)


@pytest.fixture
def arrays_too():
    pythons = {sys.executable, os.environ.get("NEARGPU_TEST_LENDER_PYTHON", sys.executable)}
    if any(
        subprocess.check_output([each, "-c", "import numpy; print(numpy.__version__)"])[:2] == b"1." for each in pythons
    ):
        pytest.skip("needs NumPy 2 for the arrays engine, and this environment tries PyTorch on NumPy 1")


@pytest.fixture
def on_cpu_lender(borrower):
    return borrower.device == "cpu"


@pytest.fixture
def script(tmp_path):
    def write(source, name="job.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return tmp_path / name

    return write


@pytest.fixture
def natively(borrower):
    """Run a script in a process that never imports NearGPU, on the lender's device."""

    def run(path, *args):
        done = subprocess.run(
            [sys.executable, path, *args], env=os.environ | ONE_THREAD | HASTY, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
