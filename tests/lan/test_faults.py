"""Processes that die or freeze, links that drop and disks that fill, between separate hosts.

A grace period of ten minutes shows that something does not wait for it. benchmarks/safety.py has the times.
"""

import contextlib
import signal
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import neargpu
from neargpu.api import actions
from neargpu.system import DEAD_PEER_S
from testbed.machine import NEARGPU, until
from testbed.workers import is_gone, keep_busy, worker_of

NEVER = 600

TRAINS = """
import torch

def losses():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(100):
        batch = torch.randn(256, 64).cuda()
        optimizer.zero_grad()
        loss = (model(batch) - batch[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        yield loss.detach()

for _ in range(2):
    print(*(loss.item().hex() for loss in list(losses())), flush=True)
    input()
"""


@pytest.fixture
def hosts(lan):
    den, laptop = lan.host("den"), lan.host("laptop").start()
    den.variables["OMP_NUM_THREADS"] = "1"
    laptop.attach_to(den.start())
    return den, laptop


def program(laptop, source, grace=NEVER):
    """Start a program, and wait until it has printed a line."""
    prelude = f"import neargpu, numpy\ngpu = neargpu.borrow(grace={grace})\n"
    process = laptop.spawn(sys.executable, "-c", prelude + textwrap.dedent(source))
    assert process.stdout.readline(), process.stderr.read()
    return process


def states(host):
    return [lease.state for lease in host.ask(actions.GetStatus()).leases]


def received(host):
    with host.inside():
        return int(Path("/proc/thread-self/net/dev").read_text().partition("eth0:")[2].split()[0])


def test_a_link_cut_in_mid_upload_until_both_ends_give_up_on_it_loses_nothing(hosts, capsys):
    den, laptop = hosts
    laptop.shape("1mbit", burst="6mb")  # the rest would take minutes, so the cut cannot come too late
    host = np.random.default_rng(0).integers(0, 2**40, 3_000_000)

    def cut():
        until(lambda: received(den) > 5e6)
        laptop.namespace.run("ip link set eth0 down")
        assert received(den) < host.nbytes
        until(lambda: [each.state for each in laptop.ask(actions.GetSnapshot()).activity] == ["reconnecting"])
        until(lambda: states(den) == ["reconnecting"])
        laptop.shape("10gbit")
        laptop.namespace.run("ip link set eth0 up")

    with laptop.borrow() as gpu, ThreadPoolExecutor(1) as other:
        total, cutting = gpu.xp.ones(len(host), int), other.submit(cut)
        total += gpu.xp.asarray(host)
        assert np.array_equal(total.get(), host + 1)
        cutting.result()
    assert capsys.readouterr().err.splitlines() == [
        "neargpu: den does not answer; reconnecting for up to 30 s.",
        "neargpu: den is back.",
    ]


def test_training_through_a_cut_and_a_new_address_ends_with_the_same_losses(hosts, tmp_path):
    pytest.importorskip("torch")
    den, laptop = hosts
    (script := tmp_path / "train.py").write_text(TRAINS)
    run = laptop.spawn(*NEARGPU, "run", script)
    undisturbed, before = run.stdout.readline(), received(den)
    laptop.shape("1mbit", burst="1500kb")  # the rest of its 6.5 MB of batches would take 40 s
    print(file=run.stdin, flush=True)
    until(lambda: received(den) > before + 1e6)
    laptop.namespace.run("ip address flush dev eth0")
    assert "reconnecting" in run.stderr.readline() and received(den) < before + 6e6
    laptop.shape("10gbit")
    laptop.namespace.run("ip address add 10.77.0.99/24 dev eth0")
    assert run.communicate("\n")[0] == undisturbed and len(set(undisturbed.split())) == 100
    assert run.returncode == 0 and len(den.ask(actions.GetLoans())) == 1


def test_a_link_that_stays_down_ends_the_lease_at_both_ends(hosts):
    den, laptop = hosts
    den.cli("share", "cpu", "--away", "12s")
    with laptop.borrow(grace=2) as gpu:
        worker, result = worker_of(den), gpu.xp.ones(1)
        laptop.namespace.run("ip link set eth0 down")
        with pytest.raises(neargpu.LenderLost, match="den has not answered"):
            result.get()
    until(lambda: is_gone(worker))
    assert "did not come back" in den.ask(actions.GetLoans())[0].outcome


def test_a_worker_that_is_killed_crashes_or_freezes_ends_only_its_lease(hosts):
    den, laptop = hosts
    faults = {signal.SIGKILL: r"stopped \(killed", signal.SIGSEGV: r"stopped \(SIGSEGV", signal.SIGSTOP: "frozen for"}
    with laptop.borrow() as other:
        for number, says in faults.items():
            with laptop.borrow(grace=1 if number == signal.SIGSTOP else NEVER) as gpu:
                worker, result = worker_of(den, gpu), keep_busy(gpu)
                worker.send_signal(number)
                with pytest.raises(neargpu.LenderLost, match=says):
                    result.get()
            until(lambda worker=worker: is_gone(worker))
            assert other.xp.ones(2).sum() == 2
        with laptop.borrow() as gpu, pytest.raises(neargpu.LenderLost, match="SIGSEGV"):
            threading.Timer(0.1, worker_of(den, gpu).send_signal, [signal.SIGSEGV]).start()
            for _ in range(10_000):  # frames are still arriving as it dies
                gpu.xp.asarray(np.ones(2**20))


def test_a_frozen_node_is_waited_for_and_a_killed_one_takes_even_a_frozen_worker_with_it(hosts):
    den, laptop = hosts
    node = psutil.Process(den.node.pid)
    with laptop.borrow(grace=NEVER) as gpu, laptop.borrow(grace=1) as impatient:
        worker = worker_of(den, gpu)
        node.suspend()
        with pytest.raises(neargpu.LenderLost, match="den has not answered"):
            impatient.synchronize()
        node.resume()
        assert gpu.xp.ones(2).sum() == 2
        worker.suspend()
        node.kill()
        with pytest.raises(neargpu.LenderLost, match="stopped sharing or shut down"):
            gpu.synchronize()
    until(lambda: is_gone(worker))


def test_a_frozen_borrower_keeps_its_lease_and_a_killed_one_does_not(hosts):
    den, laptop = hosts
    holds = "a = gpu.xp.ones(3); gpu.synchronize(); print(flush=True); input(); print(a.sum().item())"
    frozen, killed_frozen, killed = program(laptop, holds, grace=1), program(laptop, holds), program(laptop, holds)
    workers = [psutil.Process(lease.pid) for lease in den.ask(actions.GetStatus()).leases]
    killed.kill()
    for each in (frozen, killed_frozen):
        each.send_signal(signal.SIGSTOP)
    until(lambda: states(den) == ["silent"] * 2)
    with pytest.raises(TimeoutError):  # for longer than a dead link would last
        until(lambda: states(den) != ["silent"] * 2, DEAD_PEER_S - 2)
    killed_frozen.kill()
    until(lambda: sum(map(is_gone, workers)) == 2)
    frozen.send_signal(signal.SIGCONT)
    assert frozen.communicate("\n") == ("3.0\n", "")


def test_ctrl_c_ends_a_wait_an_upload_a_download_a_reconnection_and_an_opening(hosts):
    den, laptop = hosts
    source = """
        host, held = numpy.ones(2**24), gpu.xp.ones(2**24)
        waits = [gpu.synchronize, lambda: gpu.xp.asarray(host), held.get, gpu.synchronize, neargpu.borrow]
        print(gpu.memory_used(), flush=True)
        for wait in waits:
            input()
            try:
                print(flush=True)
                wait()
            except KeyboardInterrupt:
                print("interrupted", flush=True)
            input()
            print(held.sum().item(), flush=True)
    """
    run, worker, node = program(laptop, source), worker_of(den), psutil.Process(den.node.pid)

    def slowed(host):
        return lambda: host.shape("8mbit"), lambda: host.shape("10gbit")

    down, up = (lambda state=state: laptop.namespace.run(f"ip link set eth0 {state}") for state in ("down", "up"))
    obstacles = [(worker.suspend, worker.resume), slowed(laptop), slowed(den), (down, up), (node.suspend, node.resume)]
    for hinder, clear in obstacles:
        hinder()
        print(file=run.stdin, flush=True)
        run.stdout.readline()
        with pytest.raises(psutil.TimeoutExpired):
            psutil.Process(run.pid).wait(0.3)
        assert hinder is not down or "reconnecting" in run.stderr.readline()
        run.send_signal(signal.SIGINT)
        assert run.stdout.readline() == "interrupted\n"
        clear()
        print(file=run.stdin, flush=True)
        assert float(run.stdout.readline()) == 2**24


def test_a_full_disk_loses_no_setting_and_never_keeps_the_owner_from_the_gpu(lan, tmp_path):
    den, laptop, disk = lan.host("den"), lan.host("laptop").start(), tmp_path / "disk"
    disk.mkdir()
    mount = den.spawn("unshare", "--mount", "sh", "-c", f"mount -t tmpfs -o size=256k none {disk} && echo && cat")
    assert mount.stdout.readline(), mount.stderr.read()
    den.home = Path(f"/proc/{mount.pid}/root{disk}")
    den.variables["NEARGPU_HOME"] = str(den.home)
    laptop.attach_to(den.start())
    with laptop.borrow() as gpu:
        before = {path.name: path.read_bytes() for path in den.home.glob("*.json")}
        with contextlib.suppress(OSError):
            (den.home / "filler").write_bytes(bytes(2**20))
        for change in (actions.ChangePreferences(name="attic"), actions.Share("cpu", "1G"), actions.Invite()):
            with pytest.raises(neargpu.Error, match=r"No space left on device. Nothing was changed"):
                den.ask(change)
        status = den.ask(actions.GetStatus())
        assert (status.name, status.shared[0].memory_limit, gpu.xp.ones(2).sum()) == ("den", None, 2)
        for change in (actions.Unpair("laptop"), actions.Unshare()):
            with pytest.raises(neargpu.Error, match=r"only until NearGPU restarts.*No space left"):
                den.ask(change)
            with pytest.raises(neargpu.LenderLost):
                gpu.synchronize()
    assert den.ask(actions.GetStatus()).port is None
    assert {path.name: path.read_bytes() for path in den.home.glob("*.json")} == before
    (den.home / "filler").unlink()
    for change in (actions.Unpair("laptop"), actions.Unshare(), actions.ChangePreferences(name="attic")):
        den.ask(change)
    den.stop()
    status = den.start().ask(actions.GetStatus(settled=True))
    assert status.shared == status.pairings == [] and not list(den.home.glob(".*"))
    den.stop()
