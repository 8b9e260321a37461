"""Keeps every test off the real network, and provides real nodes to test against."""

import gc
import importlib.util
import ipaddress
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from testbed.vulkan import LAVAPIPE, NO_VULKAN

ISOLATED = False
if sys.platform == "linux":
    from testbed.namespaces import leave_the_network

    try:
        leave_the_network()  # first of all, since it needs a process with one thread
        ISOLATED = True
    except OSError:
        pass

# Where namespaces are not to be had, these two hold the line.
os.environ["NEARGPU_INTERFACE"] = "127.0.0.1"


def refuse_outside_addresses(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
        if host != "localhost" and not ipaddress.ip_address(host).is_loopback:
            raise RuntimeError(f"A test tried to reach {host}.")


if not ISOLATED:
    sys.addaudithook(refuse_outside_addresses)

# A shell starts background jobs with Ctrl-C ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

STRAY_HOME = tempfile.TemporaryDirectory()
os.environ["NEARGPU_HOME"] = STRAY_HOME.name  # never the developer's own
# Each of a thousand processes would otherwise load every certificate authority, and spin a thread for each core.
os.environ["SSL_CERT_FILE"] = str(Path(__file__).parent / "compatibility/0.1.0/den/identity.pem")  # a throwaway
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A node sees WebGPU's adapters only where a test asks for them, so that the others find the same devices anywhere.
os.environ.update(NO_VULKAN)
os.environ["NEARGPU_CONDA_CHANNEL"] = Path(STRAY_HOME.name, "none").as_uri()
os.environ["QT_QPA_PLATFORM"] = "offscreen"
os.environ["DBUS_SESSION_BUS_ADDRESS"] = "disabled:"  # no notification reaches the developer's desktop
for variable in ("DISPLAY", "WAYLAND_DISPLAY"):
    os.environ.pop(variable, None)

import psutil  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from neargpu.api.actions import ChangePreferences  # noqa: E402
from neargpu.system.priority import lower_priority  # noqa: E402
from testbed import environments, models  # noqa: E402
from testbed.effort import THOROUGH  # noqa: E402
from testbed.forks import Forks  # noqa: E402
from testbed.hollow import unsupported  # noqa: E402
from testbed.hollow.lender import fit_card  # noqa: E402
from testbed.machine import Machine  # noqa: E402
from testbed.packages import Index  # noqa: E402

# `tests/run` has built the cores. No test's home builds its own.
os.environ.setdefault("NEARGPU_CORES", str(environments.CORES))

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

TRY_QT = [sys.executable, "-c", "from PySide6.QtWidgets import QApplication; QApplication([])"]
HAS_QT = importlib.util.find_spec("pytestqt") and not subprocess.run(TRY_QT, capture_output=True).returncode
pytest_plugins = ["pytestqt.plugin"] if HAS_QT else []

NUMBERS = itertools.count()


def pytest_configure(config):
    config.isolated = ISOLATED
    if os.environ.get("NEARGPU_TEST_CROWDED"):  # workers yield to all else, and would get next to nothing
        lower_priority(psutil.Process())
    config.add_cleanup(gc.unfreeze)  # or Triton reports what is frozen as leaked
    if sys.platform == "linux" and not THOROUGH:
        Machine.forks = Forks()
        config.add_cleanup(Machine.forks.close)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is loaded now stays, and each full garbage collection would look through all of it again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.fixture
def qt():
    if not HAS_QT:
        pytest.skip("Qt cannot start here")


@pytest.fixture
def isolated():
    if not ISOLATED:
        pytest.skip("needs Linux network namespaces")


def machines(folder):
    made = []

    def make(name, start=True):
        machine = Machine(f"{name}-{next(NUMBERS)}", folder / f"{name}{len(made)}")
        made.append(machine)
        return machine.start("--port", "0") if start else machine

    yield make
    for machine in made:
        machine.close()
    for machine in made:
        check_logs(machine)


def check_logs(machine):
    for log in (machine.log, machine.home / "node.log"):
        if log.exists():
            text = log.read_text()
            assert "Traceback" not in text and "never retrieved" not in text, text


@pytest.fixture
def machine(tmp_path):
    """Makes machines on loopback. No node may log a traceback."""
    yield from machines(tmp_path)


@pytest.fixture
def pair(machine):
    """A lender and a borrower of this test's own, attached."""
    lender, laptop = machine("den"), machine("laptop")
    laptop.attach_to(lender)
    return lender, laptop


@pytest.fixture(scope="session")
def lasting_machine(tmp_path_factory):
    yield from machines(tmp_path_factory.mktemp("lasting"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def laptop(request, lasting_machine):
    """An attached borrower that tests share. Under `-m gpu` its lender lends a real GPU."""
    lender, laptop = lasting_machine("lender"), lasting_machine("borrower")
    laptop.attach_to(lender, request.param)
    laptop.lender = lender
    return laptop


@pytest.fixture(scope="module")
def gpu(laptop):
    with laptop.borrow() as gpu:
        yield gpu


@pytest.fixture(scope="session")
def lavapipe():
    """The variables under which a node finds Mesa's software adapter, and no other."""
    if not (LAVAPIPE and importlib.util.find_spec("wgpu")):
        pytest.skip("needs wgpu and mesa-vulkan-drivers")
    return LAVAPIPE


@pytest.fixture(scope="session")
def webgpu_laptop(lavapipe, lasting_machine):
    """A borrower that tests share, attached to a software adapter."""
    lender, laptop = lasting_machine("lender", start=False), lasting_machine("borrower")
    lender.variables |= lavapipe
    laptop.attach_to(lender.start("--port", "0"), "webgpu:0")
    laptop.lender = lender
    return laptop


@pytest.fixture(scope="session")
def hollow():
    if lacking := unsupported():
        pytest.skip(f"a hollow GPU {lacking}")


@pytest.fixture(scope="session")
def cuda_python(hollow):
    """The Python that has the newest PyTorch's CUDA build, and CuPy."""
    folder = environments.torch_folder(environments.NEWEST)
    if not environments.is_ready(folder):
        pytest.skip("needs the CUDA environment that `tests/run` sets up")
    return environments.python_of(folder)


@pytest.fixture
def lan(isolated, tmp_path):
    if not (shutil.which("ip") and shutil.which("tc") and shutil.which("nft")):
        pytest.skip("needs iproute2 and nftables")
    from testbed.lan import Lan

    lan = Lan(tmp_path)
    yield lan
    lan.close()
    for host in lan.hosts:
        check_logs(host)


@pytest.fixture
def index():
    with Index() as index:
        yield index


@pytest.fixture
def bare_gpu(machine, hollow, numpy_only, index):
    """A machine with a hollow card, whose worker has no engine for it, and whose pip asks `index`."""
    den = machine("den", start=False)
    fit_card(den).pretend({os.getpid(): (3 * 2**30, 61)})
    den.variables |= index.variables
    den.start("--port", "0").ask(ChangePreferences(worker_python=str(numpy_only)))
    return den


@pytest.fixture(scope="session")
def numpy_only(tmp_path_factory):
    """An environment of this Python version that has NumPy and nothing else."""
    import numpy

    folder = tmp_path_factory.mktemp("numpy-only")
    venv.create(folder, symlinks=sys.platform != "win32")
    (packages,) = folder.glob("**/site-packages")
    for part in Path(numpy.__file__).parents[1].glob("numpy*"):
        shutil.copytree(part, packages / part.name)
    return folder


@pytest.fixture(scope="session")
def gguf():
    """The folder with toy.gguf, and that toy in parts."""
    if not (environments.is_ready(environments.GGUF) and environments.is_ready(environments.LLAMA)):
        pytest.skip("needs llama.cpp and the models, which `tests/run` sets up")
    return environments.GGUF


@pytest.fixture(scope="session")
def smol(gguf):
    if not (gguf / "smol.gguf").exists():
        pytest.skip(models.NO_CHAT)
    return gguf / "smol.gguf"
