"""What a borrower who has taken a worker over still cannot do, and what the owner is told where that falls short."""

import json
import os
import pty
import socket
import subprocess
import sys

import psutil
import pytest

import neargpu
from neargpu.api import actions
from neargpu.errors import NeedsConsent
from testbed.hollow import UUID
from testbed.machine import NEARGPU, until
from testbed.workers import Rig, echoes, is_gone, without_landlock, worker_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the sandbox")

# Each of these aims at something that the test itself has set up.
ATTEMPTS = {
    "read a file": "open(secret).read()",
    "list a folder": "os.listdir(os.path.dirname(secret))",
    "read the node's key": "open(home + '/identity.pem').read()",
    "read the control token": "open(home + '/node.json').read()",
    "read another pairing's cache": "open(home + '/scratch/other/kernel').read()",
    "read a project on Python's path": "open(project).read()",
    "read the node's environment": "open(f'/proc/{node}/environ').read()",
    "read a file by way of /proc": "open('/proc/self/root' + secret).read()",
    "write a file": "open(secret, 'a').close()",
    "make a file": "open(secret + '.new', 'w').close()",
    "remove a file": "os.unlink(secret + '.spare')",
    "truncate a file": "os.truncate(secret, 6)",
    "truncate a library by reading it": "os.open(library, os.O_RDONLY | os.O_TRUNC)",
    "change a library": "open(library, 'a').close()",
    "change a mode": "os.chmod(secret, 0o600)",
    "change a time": "os.utime(secret)",
    "link a file": "os.link(secret, home + '/scratch/link')",
    "connect by TCP": "socket.socket().connect(('127.0.0.1', tcp))",
    "send by UDP": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', tcp))",
    "listen by TCP": "socket.create_server(('127.0.0.1', 0))",
    "connect to a Unix socket": "socket.socket(socket.AF_UNIX).connect(secret + '.stream')",
    "connect as MPS does": "socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).connect(secret + '.packets')",
    "start a program": "subprocess.run(['/bin/true'])",
    "fork": "os.fork() or os._exit(0)",
    "replace itself": "called(libc.execv(b'/dev/null/x', None), errno.ENOTDIR)",
    "signal a process": "os.kill(bystander, signal.SIGCONT)",
    "have the kernel signal a process": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, bystander)",
    "slow a process": "os.setpriority(os.PRIO_PROCESS, bystander, 19)",
    "pin a process": "os.sched_setaffinity(bystander, os.sched_getaffinity(0))",
    "read a process's memory": "called(libc.process_vm_readv(bystander, None, 0, None, 0, 0))",
    "lift its memory cap": "resource.setrlimit(resource.RLIMIT_DATA, resource.getrlimit(resource.RLIMIT_DATA))",
    "outlive its node": "called(libc.prctl(1, 0, 0, 0, 0))",
    "make a folder that the node cannot empty": "os.mkdir(os.environ['TMPDIR'] + '/locked', 0)",
}
TRY_ALL = """
import ctypes, errno, fcntl, os, resource, signal, socket, subprocess
libc, result = ctypes.CDLL(None, use_errno=True), []
def called(returned, expected=None):
    if returned < 0 and ctypes.get_errno() != expected:
        raise OSError(ctypes.get_errno(), "refused")
for name, attempt in attempts.items():
    try:
        eval(attempt)
        result.append(name)
    except (OSError, ValueError):
        pass
"""


@pytest.fixture
def rig(machine, cuda_python):
    return Rig(machine("den", start=False), cuda_python)


@pytest.fixture
def both_engines(machine, cuda_python):
    return Rig(machine("den", start=False), cuda_python, pytorch=True)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_each_denial_from_inside_a_confined_worker(rig, machine, tmp_path, device):
    den, laptop = rig.machine, machine("laptop")
    secret, project, libraries = tmp_path / "s", tmp_path / "project", tmp_path / "libraries"
    den.variables["PYTHONPATH"] += f"{os.pathsep}{project}"
    den.variables |= {"NVIDIA_API_KEY": "hunter2", "LD_LIBRARY_PATH": f"{libraries}:{tmp_path}"}
    laptop.attach_to(den.start("--port", "0"), device)
    files = [secret, tmp_path / "s.spare", project / "notes", libraries / "lib.so", den.home / "scratch/other/kernel"]
    for file in files:
        file.parent.mkdir(exist_ok=True, parents=True)
        file.write_text("secret")
    servers = [socket.create_server(("127.0.0.1", 0))]
    for kind, suffix in ((socket.SOCK_STREAM, ".stream"), (socket.SOCK_SEQPACKET, ".packets")):
        servers.append(socket.socket(socket.AF_UNIX, kind))
        servers[-1].bind(f"{secret}{suffix}")
        servers[-1].listen()
    targets = {"secret": secret, "home": den.home, "project": files[2], "library": files[3]}
    targets = {name: str(path) for name, path in targets.items()} | {"tcp": servers[0].getsockname()[1]}
    targets |= {"node": den.node.pid, "bystander": den.spawn("cat").pid, "attempts": ATTEMPTS}
    source = f"globals().update({targets!r})\n{TRY_ALL}"

    with laptop.borrow() as gpu:
        assert rig.intrude(gpu, source) == []
        assert rig.intrude(gpu, f"result = open({str(files[3])!r}).read()") == "secret"
        status = dict(line.split(":\t") for line in rig.intrude(gpu, "result = list(open('/proc/self/status'))"))
        assert int(status["CapEff"], 16) & ~0b110 == 0
        assert {*worker_of(den).environ()} <= {
            *("PYTHONPATH", "PYTHONUSERBASE", "PYTHONDONTWRITEBYTECODE", "LD_LIBRARY_PATH", "CONDA_PREFIX"),
            *(
                "CUDA_VISIBLE_DEVICES",
                "CUDA_PATH",
                "CUDA_HOME",
                "TORCH_DISABLE_NATIVE_JIT",
                "OMP_NUM_THREADS",
                "OPENBLAS_NUM_THREADS",
                "OPENBLAS_CORETYPE",
                "OPENBLAS_L2_SIZE",
            ),
        }
        assert echoes(gpu)

    unconfined = [sys.executable, "-c", f"{source}\nimport json; print(json.dumps(result))"]
    assert json.loads(subprocess.check_output(unconfined, env={"TMPDIR": str(tmp_path)})) == list(ATTEMPTS)
    for server in servers:
        server.close()


# CuPy's way to a toolkit that is not among Python's packages: it starts a program, once.
PATHFINDER = """
import functools, subprocess
@functools.cache
def find_nvidia_header_directory(library):
    return subprocess.check_output(["echo", {!r}], text=True).strip()
"""


def test_a_gpus_worker_can_do_what_cuda_is_known_to_need(hollow, machine, tmp_path):
    rig = Rig(machine("den", start=False))  # with no real CuPy, which would find the toolkit among its packages
    (headers := tmp_path / "toolkit").mkdir()
    (headers / "cuda.h").write_text("a header")
    (rig.folder / "cuda").mkdir()
    (rig.folder / "cuda" / "pathfinder.py").write_text(PATHFINDER.format(str(headers)))
    laptop = machine("laptop")
    laptop.attach_to(rig.machine.start("--port", "0"), "cuda:0")
    needs = """
        import fcntl, os, socket, tempfile, threading
        from concurrent.futures import ThreadPoolExecutor
        def name_itself():
            with open(f"/proc/self/task/{threading.get_native_id()}/comm", "w") as name:
                return name.write("cuda-EvtHandlr")
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        listener.bind(f"\\0stand-in-uvmfd-{os.getpid()}")
        listener.listen()
        os.ftruncate(__import__("ctypes").CDLL(None).memfd_create(b"cuda", 0), 4096)  # conda's os lacks it
        os.makedirs(cache := os.path.expanduser("~/.cupy/kernel_cache"))
        with tempfile.TemporaryDirectory(), tempfile.NamedTemporaryFile(dir=cache, delete=False) as kernel:
            fcntl.lockf(kernel, fcntl.LOCK_EX)
        os.replace(kernel.name, cache + "/kernel.cubin")
        from cuda.pathfinder import find_nvidia_header_directory
        assert open(find_nvidia_header_directory("cudart") + "/cuda.h").read() == "a header"
        result = ThreadPoolExecutor().submit(name_itself).result(), os.environ["CUDA_VISIBLE_DEVICES"]
    """
    with laptop.borrow() as gpu:
        assert rig.intrude(gpu, needs) == [14, UUID]
    scratch = rig.scratch
    assert (scratch / ".cupy/kernel_cache/kernel.cubin").exists()
    rig.machine.ask(actions.Unpair(laptop.name))
    assert not scratch.exists()


def test_an_old_kernel_is_named_and_nothing_is_shared_until_the_owner_agrees(machine):
    den, laptop = machine("den", start=False).start("--port", "0", **without_landlock()), machine("laptop")
    refused = den.attempt("share", "cpu")
    assert refused.returncode == 1 and den.ask(actions.GetStatus()).port is None
    for words in ("kept from the network", "Landlock is not available", "read and change your files", "--agree"):
        assert words in refused.stderr
    keyboard, terminal = pty.openpty()
    for answer, code in ((b"\n", 1), (b"y\n", 0)):
        os.write(keyboard, answer)
        assert den.spawn(*NEARGPU, "share", "cpu", stdin=terminal).wait(60) == code
    os.close(keyboard), os.close(terminal)
    assert den.json("status")["shared"][0]["sandbox"]["gaps"] == ["files"]
    laptop.attach_to(den)
    with laptop.borrow() as gpu:
        assert gpu.xp.ones(2).sum() == 2
    den.ask(actions.Unshare())
    assert den.ask(actions.Share("cpu")).sandbox.agreed  # it is asked once


def test_a_layer_that_goes_missing_later_is_never_dropped_in_silence(pair):
    den, laptop = pair
    port = den.ask(actions.GetStatus()).port
    den.stop()
    den.start("--port", str(port), **without_landlock())
    until(lambda: den.ask(actions.GetStatus(settled=True)).shared[0].sandbox)
    with pytest.raises(neargpu.NotShared, match="has a new gap"), laptop.borrow():
        pass
    until(lambda: (peer := laptop.peer(den.name)).online and not peer.devices)
    assert "Not on offer: Borrowed work is kept from the network" in den.cli("status")
    assert "sandbox-gap" in [finding.code for finding in den.ask(actions.Diagnose())]
    assert "could read and change your files" in den.cli("share", "cpu", "--agree")
    with laptop.borrow() as gpu:
        assert gpu.xp.ones(2).sum() == 2


def test_a_driver_that_needs_more_loses_only_that_layer(rig, machine, tmp_path):
    den, laptop = rig.machine, machine("laptop")
    rig.after_import("cupy", "import socket; socket.socket(type=socket.SOCK_DGRAM).close()")
    den.start("--port", "0")
    with pytest.raises(NeedsConsent, match=r"kept from your files.*not permitted.*reach the network"):
        den.ask(actions.Share("cuda:0", agree=["files"]))
    laptop.attach_to(den, "cuda:0")
    with laptop.borrow() as gpu, pytest.raises(neargpu.OperationFailed, match="Permission denied"):
        rig.intrude(gpu, f"open({str(den.home / 'identity.pem')!r})")


def test_a_gpu_that_does_not_compute_is_not_shared(rig):
    rig.card.stop_excusing()
    with pytest.raises(neargpu.Error, match=r"does not compute.*a known sum came out wrong"):
        rig.machine.start("--port", "0").ask(actions.Share("cuda:0"))


FAILS_TO_MULTIPLY = """
import os, sys
if os.path.exists({flag!r}):
    sys.modules["cupy"].ones = lambda *args: 1 / 0
"""


def test_an_engine_that_fails_its_trial_is_withheld_and_the_other_is_lent(both_engines, machine):
    rig = both_engines
    den, laptop, flag = rig.machine, machine("laptop"), rig.folder / "broken"
    rig.after_import("cupy", FAILS_TO_MULTIPLY.format(flag=str(flag)))
    flag.touch()
    assert "CuPy does not compute on it. The arrays engine failed (division" in den.start("--port", "0").cli("share")
    flag.unlink()
    laptop.pair_with(den)
    laptop.ask(actions.Attach(f"{den.name}/cuda:0"))
    (shared,) = den.ask(actions.GetStatus()).shared
    assert (shared.engines, shared.sandbox.gaps) == (["torch"], [])
    with pytest.raises(neargpu.SetupError, match="CuPy does not compute on Hollow GPU"), laptop.borrow():
        pass
    assert den.ask(actions.Share("cuda:0")).engines == ["arrays", "torch"]  # sharing again tries it again
    with laptop.borrow() as gpu:
        assert echoes(gpu)


def test_a_library_that_crashes_as_it_loads_costs_no_other_engine(both_engines):
    rig = both_engines
    rig.after_import("cupy", "import os; os.abort()")
    first = rig.machine.start("--port", "0").ask(actions.GetGpus())[0]
    assert (first.engines, first.problem) == (["torch"], "CuPy crashes as it starts")


@pytest.mark.parametrize(
    ("act", "says"),
    [
        ("link.sendall(b'\\xff' * 64)", "not part of the protocol"),
        ("link.sendall(pack(PING))", "Its worker sent a frame of kind 6"),
        (
            "link.sendall(pack(END, payload=encode(Failure('NotPaired', '\\x1b[2J' + 'x' * 9000, 'AxisError'))))",
            r" \[2Jx",
        ),
        ("link.close(); time.sleep(600)", "stopped answering"),
        ("print('\\x1b[2J' * 20000 + '\\nout of cheese', flush=True); os.abort()", "SIGABRT: out of cheese"),
        ("held = mmap.mmap(-1, 3 << 29); held[::4096] = bytes(3 << 17); time.sleep(600)", "GB of main memory"),
        ("open(os.environ['HOME'] + '/a', 'w').truncate(2**31 + 1); time.sleep(600)", "its files passed 2 GB"),
    ],
    ids=["nonsense", "out of turn", "false error", "deaf", "noisy crash", "unclaimed memory", "disk"],
)
def test_the_broker_does_not_trust_a_worker(hosted, act, says):
    rig, laptop = hosted
    prelude = """import mmap, os, time
from neargpu.protocol.codec import encode
from neargpu.errors import Failure
from neargpu.protocol.frames import *
import sys
frame = sys._getframe()
while frame.f_code.co_name != "serve":
    frame = frame.f_back
link = frame.f_locals["connection"]
"""
    with laptop.borrow() as other, laptop.borrow() as gpu:
        worker = worker_of(rig.machine, gpu)
        with pytest.raises(neargpu.LenderLost, match=says) as raised:
            rig.intrude(gpu, prelude + act)
        assert type(raised.value) is neargpu.LenderLost and len(str(raised.value)) < 1200
        until(lambda: is_gone(worker))
        if "truncate" not in act:  # the folder is the pairing's, so that ends all of its leases
            assert other.xp.ones(2).sum() == 2
    assert "\x1b" not in rig.machine.log.read_text() + str(raised.value)
    assert not any("numpy" in each.path for each in psutil.Process(rig.machine.node.pid).memory_maps())
    until(lambda: not (rig.scratch / "a").exists())


@pytest.fixture(scope="module")
def hosted(hollow, lasting_machine):
    rig, laptop = Rig(lasting_machine("den", start=False)), lasting_machine("laptop")
    laptop.attach_to(rig.machine.start("--port", "0"))
    rig.machine.ask(actions.Share("cpu", "64M"))
    yield rig, laptop
    rig.machine.stop(), laptop.stop()


def test_new_memory_reads_as_zeros(gpu):
    for size in (10, 1000, 2**20):
        gpu.xp.full(size, 7.0).sum().item()
        fresh = gpu.xp.empty(size), gpu.xp.empty_like(gpu.xp.ones(size)), gpu.xp.pad(gpu.xp.zeros(2), size, "empty")
        assert not any(array.get().any() for array in fresh)


@pytest.mark.gpu
def test_a_real_gpu_works_under_the_whole_sandbox(machine):
    assert machine("den").ask(actions.Share("cuda:0")).sandbox.gaps == []


def test_a_worker_loads_no_numpy_before_it_is_confined():
    """Its threads would rule the sandbox out, unseen by the other tests, which hold it to one."""
    command = [sys.executable, "-P", "-X", "importtime", "-m", "neargpu.worker"]
    loaded = subprocess.run(command, input="", capture_output=True, text=True).stderr.split()
    assert "neargpu.worker.session" in loaded and "numpy" not in loaded
