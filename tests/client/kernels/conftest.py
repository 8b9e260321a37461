"""A lender whose stand-in GPU compiles kernels with NVRTC and runs them on the CPU; under `-m gpu`, a real one."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from neargpu.api import actions
from neargpu.client.gpu import dispatcher_of
from neargpu.client.kernels import kernel_classes
from testbed.workers import Rig


@pytest.fixture(scope="session")
def toolchain():
    pytest.importorskip("cupy")
    from testbed.gpu import toolchain

    try:
        toolchain.nvrtc("")
    except (RuntimeError, ImportError) as error:
        pytest.skip(f"needs NVRTC and CUDA's headers: {error}")
    return toolchain


@pytest.fixture(scope="session", params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def borrower(request, lasting_machine):
    den, laptop = lasting_machine("den", start=False), lasting_machine("laptop")
    if request.param == "stand-in":
        request.getfixturevalue("toolchain"), request.getfixturevalue("hollow")
        if sys.platform != "linux" or not shutil.which("g++"):
            pytest.skip("needs Linux and g++")
        den.spawn(sys.executable, "-m", "testbed.gpu.toolchain", den.home, cwd=Path(__file__).parents[3], stderr=None)
        Rig(den)
    laptop.attach_to(den.start("--port", "0"), "cuda:0")
    laptop.lender = den
    laptop.permit = lambda allowed: den.ask(actions.PermitKernels(laptop.name, allowed))
    laptop.permit(True)
    return laptop


@pytest.fixture(scope="module")
def gpu(borrower):
    with borrower.borrow() as gpu:
        yield gpu


@pytest.fixture(scope="module")
def cp(gpu):
    return SimpleNamespace(**kernel_classes(lambda: dispatcher_of(gpu)), asarray=gpu.xp.asarray, zeros=gpu.xp.zeros)
