"""The compiled cores. The other tests here also pass without them; these make sure of calls that they take."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import neargpu
from neargpu.protocol.addresses import Address
from testbed.machine import NEARGPU, until
from testbed.proxy import Proxy

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(os.environ.get("NEARGPU_CORES") == "off", reason="the cores are turned off")

OFTEN = 4  # Python forwards a call once or twice, and the lender's Python runs it once


@pytest.fixture
def in_python(cuda, monkeypatch):
    """The names of the calls that Python has forwarded."""
    from neargpu.client.pytorch.dispatch.generators import Generator
    from neargpu.client.pytorch.dispatch.remote_device import _FIRST_AHEAD, RemoteDevice

    torch.ones(1, device=cuda)
    # Python takes a call that must wait for a backlog. Earlier tests leave one behind, and slow ones lower its limit.
    remote = Generator.devices.remote()
    remote._ahead = remote._lane.ahead = _FIRST_AHEAD
    torch.cuda.synchronize()
    assert neargpu.report().cores == {"borrower": True, "lender": True}
    names, run = [], RemoteDevice.run
    monkeypatch.setattr(RemoteDevice, "run", lambda *args: names.append(args[1].name) or run(*args))
    return names


def test_a_training_step_that_repeats_needs_no_python_kernel_and_is_counted(cuda, in_python):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)).to(cuda)
    optimizer, x, counts = torch.optim.AdamW(model.parameters()), torch.randn(4, 1, 4, 4, device=cuda), []
    for _ in range(OFTEN + 1):
        in_python.clear()
        before = neargpu.report().ops
        with torch.autocast("cuda", torch.bfloat16):
            model(x).logsumexp(1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        counts.append(neargpu.report().ops - before)
    assert in_python == [] and counts[-1] == counts[-2] > 30


def test_numbers_offsets_and_settings_of_each_call_reach_the_lender(cuda, in_python):
    host = torch.arange(40)
    x = host.to(cuda)
    for number in (2, 3, -33, 127, 128, -129, 2**16, -(2**31) - 1, 2**40):
        at = number % 7
        assert (
            torch.add(x[at : at + 9], x[:9], alpha=number).tolist()
            == host[at : at + 9].add(host[:9], alpha=number).tolist()
        )
        assert (x * torch.tensor(number)).cpu().equal(host * number) and (x * (number / 3)).cpu().equal(
            host * (number / 3)
        )
    assert len(in_python) < 9
    try:
        torch.set_default_dtype(torch.float64)
        assert (x * 0.1).cpu().equal(host * 0.1) and torch.empty(3, device=cuda).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert (x * 0.1).dtype == torch.float32


def test_a_late_error_in_the_lenders_core_poisons_as_any_other(cuda, in_python, on_cpu_lender):
    if not on_cpu_lender:
        pytest.skip("an index out of range ends a lease on CUDA")
    x, index = torch.ones(3, device=cuda), torch.zeros(2, dtype=torch.long, device=cuda)
    for _ in range(OFTEN):
        picked = x.index_select(0, index) + 1
        x.index_add_(0, index, picked)
    index += 7
    picked, before = x.index_select(0, index) + 1, x.clone()
    with pytest.raises(IndexError, match=r"index_select of \(3,\), \(2,\) failed"):
        torch.cuda.synchronize()
    x.index_add_(0, index - 7, picked)
    for spoilt in (picked, x):
        with pytest.raises(neargpu.OperationFailed, match="index_select"):
            spoilt.cpu()
    assert x.copy_(before).add(1).tolist() == [162, 2, 2]


def test_memory_comes_back_while_the_program_sleeps_and_however_many_tensors_die(cuda, in_python):
    x = torch.ones(8, device=cuda)
    gc.collect()
    before = torch.cuda.memory_allocated()
    many = [x + 1 for _ in range(20_000)]
    assert torch.cuda.memory_allocated() >= before + 20_000 * 32
    del many
    assert torch.cuda.memory_allocated() == before


def test_threads_keep_their_own_order(cuda, in_python):
    together = threading.Barrier(4)

    def count(step):
        x = torch.zeros(2, device=cuda)
        together.wait()
        for turn in range(3000):
            x = (x + step) if turn % 2 else x.add_(step)
        return x.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(4))) == [[3000 * step] * 2 for step in range(4)]
    assert len(in_python) < 600


def test_what_the_core_has_written_goes_out_by_itself(cuda, in_python):
    from neargpu.client.pytorch.dispatch.generators import Generator

    x, lease = torch.ones(2, device=cuda), Generator.devices.remote().lease
    for _ in range(2):
        for _ in range(OFTEN):
            x = x + 1
        until(lambda: not (lease.lane.waiting or lease._batch) and lease._idle)


PROGRAM = """
    import os, sys, neargpu, torch

    def count(device, steps):
        x = torch.zeros(2, device=device)
        for _ in range(steps):
            x = x + 1
        return x

    first, second = count("cuda:0", 50), count("cuda:1", 70)
    with torch.cuda.device(1):
        assert [torch.zeros(2, device="cuda").device.index for _ in range(4)] == [1] * 4
    assert (first + second.to("cuda:0")).tolist() == [120, 120]
    try:
        first + second
    except RuntimeError as error:
        print("same device" in str(error))

    first = first + 1
    if not os.fork():
        try:
            first + 1
        except RuntimeError as error:
            print("forked" in str(error), flush=True)
        os._exit(0)
    os.wait()

    for turn in range(3):
        first = first + count("cuda:0", 3000)
        print("cut", flush=True)
        first = first + count("cuda:0", 3000)
        input()
    print(first.tolist(), neargpu.report().cores)
"""


def test_several_devices_a_fork_and_a_link_that_is_cut(machine, script):
    den, laptop = machine("den"), machine("laptop")
    laptop.attach_to(den)
    laptop.cli("attach", "local")
    proxy = Proxy(laptop, Address("127.0.0.1", den.json("status")["port"]))
    laptop.reach_lender_at(proxy.address)
    laptop.start()
    program = laptop.spawn(*NEARGPU, "run", script(PROGRAM))
    assert [program.stdout.readline() for _ in range(2)] == ["True\n"] * 2
    for _ in range(3):
        assert program.stdout.readline() == "cut\n"
        proxy.cut()
        print(file=program.stdin, flush=True)
    assert program.stdout.readline() == "[18051.0, 18051.0] {'borrower': True, 'lender': True}\n"
