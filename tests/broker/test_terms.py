"""The owner's terms: one memory budget, a number of programs, coming first, and the record of it all."""

import contextlib
import functools
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import pytest

import neargpu
from neargpu.api import actions
from neargpu.broker.budget import Budget
from neargpu.client.gpu import dispatcher_of
from neargpu.devices.cpu import Cpu, _Sample
from neargpu.devices.nvidia import NvidiaGpus
from neargpu.protocol.devices import Device
from neargpu.protocol.limits import CONTEXT_BYTES, MAX_GRACE_S, WORKER_HOST_BYTES
from neargpu.protocol.ops import services
from neargpu.protocol.terms import Terms
from neargpu.worker.budget import Budget as WorkerBudget
from testbed.hollow.card import FAULT
from testbed.machine import until
from testbed.workers import Rig, echoes, is_gone, worker_of

MB = 2**20
GPU = Device(id="cuda:0", name="", kind="cuda")

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and the sandbox")


def fits(gpu, megabytes):
    """Return an array of that size, or None."""
    with contextlib.suppress(neargpu.OutOfMemory):
        array = gpu.xp.ones(megabytes * MB, "uint8")
        gpu.synchronize()
        return [array]
    return None


@pytest.fixture
def rigged(machine, cuda_python):
    rig, laptop = Rig(machine("den", start=False), cuda_python), machine("laptop")
    laptop.attach_to(rig.machine.start("--port", "0"), "cuda:0")
    return rig, laptop


def test_one_budget_holds_across_leases_and_follows_the_owners_changes(pair):
    den, laptop = pair
    with laptop.borrow() as first, laptop.borrow(grace=MAX_GRACE_S) as second:  # closing does not wait for it
        den.ask(actions.Share("cpu", "100M"))
        held = fits(first, 60)
        with pytest.raises(neargpu.OutOfMemory, match=r"needs 60 MB. Of the 100 MB .* 6\d\.\d MB goes to other"):
            second.xp.ones(60 * MB, "uint8").get()
        assert fits(second, 30)
        den.ask(actions.Share("cpu", "20M"))
        second.synchronize()
        assert not fits(first, 10) and not fits(second, 10) and held[0][-1].item() == 1
        den.ask(actions.Share("cpu", "100M"))
        held.clear()
        first.synchronize()
        held = fits(second, 90)
        assert held
        second.close()
        until(lambda: fits(first, 90))


@linux
def test_a_temporary_past_the_cap_on_main_memory_is_out_of_memory_and_the_lease_goes_on(pair):
    den, laptop = pair
    den.ask(actions.Share("cpu", "64M"))
    with laptop.borrow() as gpu:
        one = gpu.xp.ones(1)
        copies = (WORKER_HOST_BYTES + 2**31 + 2**27 * os.cpu_count()) // 8
        with pytest.raises(neargpu.OutOfMemory, match="median"):
            gpu.xp.median(gpu.xp.broadcast_to(one, (copies,))).item()  # which sorts a copy
        assert gpu.xp.median(gpu.xp.broadcast_to(one, (1000,))) == 1


def test_contexts_and_caches_count_against_a_gpus_budget(rigged):
    rig, laptop = rigged
    with pytest.raises(neargpu.BadInput, match="context alone takes about 512 MB"):
        rig.machine.ask(actions.Share("cuda:0", "400M"))
    rig.machine.ask(actions.Share("cuda:0", "1000M"))  # the driver measures 256 MB for each context
    with laptop.borrow() as first, laptop.borrow() as second:
        with pytest.raises(neargpu.OutOfMemory, match="no room for a GPU context"), laptop.borrow():
            pass
        assert not fits(first, 500)
        held = fits(first, 300)
        assert held and not fits(second, 300)
        cap = rig.intrude(second, "import cupy; result = cupy.get_default_memory_pool().get_limit()")
        assert 0 < cap <= 188 * MB
        held.clear()  # into its pool's cache, which it empties once it is idle
        until(lambda: rig.machine.ask(actions.GetStatus()) and fits(second, 300))  # being watched is no work


def test_what_the_driver_measures_is_charged_and_a_worker_that_lies_is_ended(rigged):
    rig, laptop = rigged
    rig.machine.ask(actions.Share("cuda:0", "2G"))
    with laptop.borrow() as liar, laptop.borrow() as honest:
        worker = worker_of(rig.machine, liar)
        rig.intrude(liar, f"import cupy; cupy.cuda.runtime.malloc({1500 * MB})")  # behind its pool's back
        until(lambda: dispatcher_of(honest).services.ask(services.MEMORY, services.Memory).free < 100 * MB)
        assert not fits(honest, 100)
        rig.intrude(liar, f"import cupy; cupy.cuda.runtime.malloc({2250 * MB})")
        until(lambda: is_gone(worker))
        with pytest.raises(neargpu.LenderLost, match=r"took 3\.9 GB of the GPU's memory"):
            liar.synchronize()
        until(lambda: fits(honest, 100))


def test_a_limit_reaches_a_worker_that_had_none_and_so_asked_nothing(rigged):
    rig, laptop = rigged
    with laptop.borrow() as first, laptop.borrow() as second:
        held = fits(first, 3000)
        assert until(lambda: rig.machine.ask(actions.GetStatus()).leases[0].memory_used) == 3000 * MB
        rig.machine.ask(actions.Share("cuda:0", "4G"))
        first.synchronize()
        assert held and not fits(first, 1000) and not fits(second, 1000) and fits(second, 300)
        rig.machine.ask(actions.Share("cuda:0", "none"))
        assert fits(second, 5000)


class Cache:
    """A pool that holds what it is told to, and keeps only what is live when it is emptied."""

    def __init__(self, share):
        self.held = self.limit = None
        self.account = share.open("den")
        self.budget = WorkerBudget(functools.partial(share.claim, self.account))
        self.empty_cache()
        self.budget.add_pool(self)

    def reserved(self):
        return self.held

    def cap(self, size):
        self.limit = size

    def empty_cache(self):
        self.held = self.budget.used

    def be_measured(self, libraries=0):
        self.account.note(CONTEXT_BYTES + libraries + self.held, 0, self.account.claims)


def test_an_allocators_own_growth_is_not_charged_twice_and_late_libraries_are_charged():
    pool = Cache(Budget(GPU, Terms(memory_limit=8192 * MB)))
    pool.budget.make_room(2048 * MB)
    pool.budget.used, pool.held = 2048 * MB, 6144 * MB
    pool.be_measured(libraries=100 * MB)
    pool.budget.tidy()
    pool.budget.make_room(5000 * MB)
    assert pool.limit == 8192 * MB - CONTEXT_BYTES - 100 * MB


def test_a_limit_set_on_a_running_lease_ends_nothing_and_binds_once_it_has_let_go():
    share = Budget(GPU, Terms())
    pool = Cache(share)
    pool.budget.make_room(1024 * MB)
    pool.budget.used, pool.held = 1024 * MB, 10_000 * MB
    pool.account.host = 5000 * MB
    share.set_terms(Terms(memory_limit=4096 * MB, host_memory_limit=100 * MB))
    assert not share.excess(pool.account)
    pool.be_measured()
    assert not share.excess(pool.account)
    pool.budget.heed()
    pool.budget.tidy()
    pool.be_measured()
    assert pool.limit == 4096 * MB - CONTEXT_BYTES
    pool.be_measured(libraries=5000 * MB)
    assert share.excess(pool.account)


@pytest.mark.parametrize("limit", [None, 8192 * MB])
def test_where_the_driver_would_spill_into_main_memory_a_pool_stays_below_what_is_free(monkeypatch, limit):
    clock, free = [0.0], [3072 * MB]
    monkeypatch.setattr("neargpu.worker.budget.monotonic", lambda: clock[0])
    monkeypatch.setattr(Cache, "free", lambda self: free[0], raising=False)
    monkeypatch.setattr("platform.release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    monkeypatch.setattr("sys.platform", "linux")
    pool = Cache(Budget(GPU, Terms(memory_limit=limit)))
    assert pool.limit == 2816 * MB
    for held, free[0], cap in ((2048 * MB, 100 * MB, 2048 * MB), (1024 * MB, 4096 * MB, 4864 * MB)):
        pool.held, clock[0] = held, clock[0] + 1
        pool.budget.settle()
        assert pool.limit == cap


def test_a_gpu_whose_memory_is_main_memory_has_the_cpus_default_limit(monkeypatch):
    spark, cpu = Device(id="cuda:0", name="NVIDIA GB10", kind="cuda"), Device(id="cpu", name="CPU", kind="cpu")
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    card = Device(id="cuda:0", name="NVIDIA GH200", kind="cuda", memory_total=96 * 2**30)
    assert Budget(spark, Terms()).limit == Budget(cpu, Terms()).limit < Budget(card, Terms()).limit
    assert Budget(spark, Terms(memory_limit=2**40)).limit == 2**40


def test_memory_that_one_lease_has_just_freed_is_the_next_ones_at_once(pair):
    den, laptop = pair
    den.ask(actions.Share("cpu", "4G"))
    with laptop.borrow() as first:
        held = first.xp.zeros(4000 * MB, "uint8")  # never touched, so it takes no real memory
        first.synchronize()
        with laptop.borrow() as second:
            del held
            first.synchronize()
            assert second.xp.zeros(4000 * MB, "uint8")[-1] == 0


def test_a_gpus_workers_share_one_allowance_of_main_memory():
    budget = Budget(GPU, Terms(host_memory_limit=4096 * MB))
    first, second = budget.open("den"), budget.open("den")
    first.host = WORKER_HOST_BYTES + 3072 * MB
    assert budget.host_allowance(second) == WORKER_HOST_BYTES + 1024 * MB and not budget.excess(first)
    second.host = WORKER_HOST_BYTES + 2048 * MB
    assert budget.excess(second) == "3 GB of main memory"


def test_an_error_that_cannot_be_cleared_ends_that_lease_alone_with_its_cause(rigged):
    rig, laptop = rigged
    with laptop.borrow() as gpu, laptop.borrow() as other:
        with pytest.raises(neargpu.OperationFailed, match="invalid device ordinal"):
            rig.intrude(gpu, "import cupy; cupy.cuda.runtime.setDevice(7)")
        with pytest.raises(
            neargpu.LenderLost, match=r"cannot be cleared \(cudaErrorAssert: device-side assert.*--sync"
        ):
            gpu.xp.asarray(list(FAULT), "uint8").get()
        assert echoes(other)


def test_one_program_too_many_hears_busy_and_the_record_says_who_borrowed(pair):
    den, laptop = pair
    assert "2 programs at a time" in den.cli("share", "cpu", "--leases", " 2")
    with laptop.borrow() as first:
        with laptop.borrow() as second:
            worker_of(den, first).suspend()  # and nobody queues behind it
            with pytest.raises(neargpu.Busy, match=r"is busy: .* its owner allows 2 at a time"), laptop.borrow():
                pass
            assert second.xp.ones(2).sum() == 2
        with laptop.borrow():
            den.node.kill()
            den.node.wait()
    with (den.home / "loans.jsonl").open("a") as record:
        record.write('\n{"version": 1, "lease": "cut sh')
    loans = den.json("log")
    assert [loan["outcome"] for loan in loans] == [
        "Its end was not recorded",
        "The borrower closed this lease",
        "Its end was not recorded",
    ]
    assert {(loan["peer"], loan["device"]) for loan in loans} == {(laptop.name, "cpu")}
    assert loans[2]["started"] < loans[1]["started"] < loans[1]["ended"] < loans[0]["started"]
    assert len(den.cli("log", "-n", "2").splitlines()) == 3
    assert den.json("status")["shared"][0]["terms"]["leases"] == 2


@pytest.mark.parametrize(
    ("terms", "says"),
    [
        ({"leases": "0"}, "from 1 to 64"),
        ({"leases": "many"}, "not a number of programs"),
        ({"host_memory": "1G"}, "only main memory"),
        ({"compute": "50%"}, "Only NVIDIA's MPS"),
        ({"compute": "150"}, "from 1 to 100"),
    ],
)
def test_terms_that_cannot_hold_are_refused_and_change_nothing(laptop, terms, says):
    before = [device.terms for device in laptop.lender.ask(actions.GetGpus())]
    with pytest.raises(neargpu.BadInput, match=says):
        laptop.lender.ask(actions.Share("cpu", "1G", **terms))
    assert [device.terms for device in laptop.lender.ask(actions.GetGpus())] == before


def test_lending_pauses_while_the_owner_uses_the_gpu_and_then_goes_on(rigged, capsys):
    rig, laptop = rigged
    den = rig.machine
    assert "paused while you use it" in den.cli("share", "cuda:0", "--pause")
    with laptop.borrow(grace=0) as gpu, ThreadPoolExecutor(1) as other:
        worker = worker_of(den)
        rig.card.pretend({worker.pid: (0, 99), os.getpid(): (0, 3)})  # the borrower's own work, and a desktop
        with pytest.raises(TimeoutError):
            until(lambda: den.ask(actions.GetStatus()).shared[0].paused, timeout=1.5)
        rig.card.pretend({os.getpid(): (0, 80)})
        until(lambda: worker.status() == psutil.STATUS_STOPPED)
        echo = other.submit(echoes, gpu)
        with pytest.raises(neargpu.Busy, match="its owner is using"), laptop.borrow():
            pass
        until(lambda: [each.state for each in laptop.ask(actions.GetSnapshot()).activity] == ["paused"])
        assert den.ask(actions.GetStatus()).leases[0].state == "paused" and not echo.done()
        rig.card.pretend({})
        assert echo.result()
    assert f"The owner of {den.name} is using the device" in capsys.readouterr().err


@linux
def test_under_mps_the_owner_is_told_and_the_limits_are_passed_on(machine, cuda_python, tmp_path):
    rig, laptop, pipes = Rig(machine("den", start=False), cuda_python), machine("laptop"), tmp_path / "pipes"
    den = rig.machine
    den.variables["CUDA_MPS_PIPE_DIRECTORY"] = str(pipes)
    pipes.mkdir()
    daemon = den.spawn(shutil.copy(shutil.which("cat"), pipes / "nvidia-cuda-mps-control"))
    (pipes / "nvidia-cuda-mps-control.pid").write_text(f"{daemon.pid}\n")
    assert "MPS is running" in den.start("--port", "0").attempt("share", "cuda:0").stderr
    laptop.attach_to(den, "cuda:0")
    den.cli("share", "cuda:0", "--compute", "40", "%", "--memory", "2", "GB")

    def passed():
        with laptop.borrow():
            return {name: value for name, value in worker_of(den).environ().items() if "MPS" in name}

    assert passed() == {
        "CUDA_MPS_PIPE_DIRECTORY": str(pipes),
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=2048M",
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "40",
    }
    daemon.communicate()
    until(lambda: not den.ask(actions.GetGpus())[0].mps)
    assert passed() == {} and den.ask(actions.GetGpus())[0].sandbox.gaps == []


def test_on_the_cpu_the_owners_load_leaves_out_our_own_processes(monkeypatch):
    class Process(NamedTuple):
        pid: int
        cpu_times: object

    cpu, moments = Cpu(), iter([(0, 0), (1, 10), (2, 20)])
    monkeypatch.setattr("neargpu.devices.cpu._sample", lambda: _Sample(0, *next(moments)))
    loads = [cpu.load_beside([Process(1, lambda used=used: (used, 0))]) for used in (0, 9, 12)]
    assert loads == [0, 0, 60]


@pytest.mark.gpu
def test_a_real_gpu_stays_within_its_budget_as_its_driver_measures_it(machine):
    den, laptop = machine("den"), machine("laptop")
    laptop.attach_to(den, "cuda:0")
    den.ask(actions.Share("cuda:0", "4G"))
    gpus = NvidiaGpus()
    before, held = gpus.read()[0].memory_used, []
    with laptop.borrow() as first, laptop.borrow() as second:
        for gpu in (first, second) * 20:
            held += fits(gpu, 200) or []
        assert 10 <= len(held) <= 20 and gpus.read()[0].memory_used - before <= (4096 + 256) * MB
        held.clear()
        until(lambda: fits(second, 1800))
