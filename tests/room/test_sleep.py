"""Machines that sleep, are woken, or are kept awake; and a cable with no router."""

import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from neargpu.api import actions
from neargpu.link import clock
from neargpu.store.pairings import Pairings
from testbed.machine import NEARGPU, until
from testbed.workers import Rig

TRAINS = """
import torch

def train(pause_at):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1)).cuda()
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for step in range(100):
        if step == pause_at:
            print(flush=True)
        batch = torch.randn(256, 64).cuda()
        optimizer.zero_grad()
        loss = (model(batch) - batch[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
    print(*losses, flush=True)

train(None), input(), train(10)
"""

# A desktop's side of what wakepy asks for.
DESKTOP = """
from jeepney import MessageType, new_method_return
from jeepney.bus_messages import message_bus
from jeepney.io.blocking import open_dbus_connection

bus = open_dbus_connection()
bus.send_and_get_reply(message_bus.RequestName("org.gnome.SessionManager"))
print("ready", flush=True)
while True:
    if (call := bus.receive()).header.message_type is MessageType.method_call:
        print(name := call.header.fields[3], flush=True)
        bus.send(new_method_return(call, *(("u", (1,)) if name == "Inhibit" else ())))
"""


def fall_asleep(host, *programs):
    for each in (host.node, *programs):
        each.send_signal(signal.SIGSTOP)
    host.namespace.run("ip link set eth0 down")


def leases(host):
    return host.ask(actions.GetStatus()).leases


def test_training_goes_through_a_two_minute_sleep_with_the_same_losses(lan, tmp_path):
    pytest.importorskip("torch")
    den, laptop = lan.host("den"), lan.host("laptop").start()
    den.variables["OMP_NUM_THREADS"] = "1"
    laptop.attach_to(den.start())
    (script := tmp_path / "train.py").write_text(TRAINS)
    run = laptop.spawn(*NEARGPU, "run", script)
    undisturbed = run.stdout.readline()
    laptop.shape("2mbit", burst="1mb")  # the rest of its batches would take 20 s, so it sleeps in mid-training
    print(file=run.stdin, flush=True)
    run.stdout.readline()
    fall_asleep(laptop, run)
    with pytest.raises(TimeoutError):
        until(lambda: not leases(den), 120)
    assert den.ask(actions.GetStatus()).shared[0].room.users[0].away
    for each in (laptop.node, run):
        each.send_signal(signal.SIGCONT)
    assert "reconnecting" in run.stderr.readline()  # its network comes back after it
    laptop.shape("10gbit")
    laptop.namespace.run("ip link set eth0 up")
    assert run.communicate()[0] == undisturbed and len(set(undisturbed.split())) == 100
    assert run.returncode == 0 and len(den.ask(actions.GetLoans())) == 1


def test_a_grace_period_that_is_running_stands_still_during_a_sleep(lan, program):
    den, laptop = lan.host("den").start(), lan.host("laptop").start()
    laptop.attach_to(den)
    run = program(
        laptop, "neargpu.activate(grace=12); import cupy; a = cupy.ones(3); print(a.sum()); input(); print(a.sum())"
    )
    run.stdout.readline()
    laptop.namespace.run("ip link set eth0 down")
    print(file=run.stdin, flush=True)
    assert "for up to 12 s" in run.stderr.readline()
    run.send_signal(signal.SIGSTOP)
    with pytest.raises(psutil.TimeoutExpired):
        psutil.Process(run.pid).wait(13)
    run.send_signal(signal.SIGCONT)
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(2)
    laptop.namespace.run("ip link set eth0 up")
    assert run.communicate()[0] == "3.0\n"


def test_the_awake_clock_counts_short_steps_whole_and_a_long_gap_as_one_step(monkeypatch):
    now, readings = clock._latest[0], []
    monkeypatch.setattr(clock, "_latest", (now, 0.0))
    for later in (0.25, 1.25, 601.25):
        monkeypatch.setattr(clock, "time", type("Time", (), {"monotonic": staticmethod(lambda at=now + later: at)}))
        readings.append(clock.awake_s())
    assert readings == pytest.approx([0.25, 1.25, 2.75])


def test_a_vanished_borrower_gives_way_only_to_one_who_needs_its_place_or_its_memory(lan, program):
    den, laptop, other = (lan.host(name).start() for name in ("den", "laptop", "other"))
    for each in (laptop, other):
        each.attach_to(den)
    den.cli("share", "cpu", "--leases", "3", "--memory", "300M")
    source = "a = neargpu.borrow().xp.ones(100 * 2**20, 'uint8'); print(a[0].item()); input(); a[0].item()"
    sleepers = [program(laptop, source) for _ in range(2)]
    assert [each.stdout.readline() for each in sleepers] == ["1\n"] * 2
    fall_asleep(laptop, *sleepers)
    until(lambda: [each.state for each in leases(den)] == ["reconnecting"] * 2)
    with other.borrow() as first:
        assert first.xp.ones(10 * 2**20, "uint8")[0] == 1 and len(leases(den)) == 3
        with other.borrow():
            assert [each.peer for each in leases(den)] == ["laptop", "other", "other"]
        assert first.xp.ones(250 * 2**20, "uint8")[0] == 1 and {each.peer for each in leases(den)} == {"other"}
    laptop.namespace.run("ip link set eth0 up")
    for each in sleepers:
        each.send_signal(signal.SIGCONT)
        assert "place to another program while this machine was away" in each.communicate("\n")[1]


def test_a_sleeping_lender_is_shown_so_and_is_woken_by_command_and_by_a_run(lan, job):
    den, laptop = lan.host("den").start(), lan.host("laptop").start()
    laptop.attach_to(den)
    with den.inside():
        own = next(each.address for each in psutil.net_if_addrs()["eth0"] if each.family == psutil.AF_LINK)
        card = socket.socket(
            socket.AF_PACKET, socket.SOCK_RAW, socket.htons(0x0800)
        )  # which hears it while all else sleeps
    until(lambda: Pairings.load(laptop.home).lenders[0].hardware)

    def sleep_until_woken():
        while not card.recv(2000).endswith(b"\xff" * 6 + bytes.fromhex(own.replace(":", "")) * 16):
            pass
        den.drop_nothing()
        den.node.send_signal(signal.SIGCONT)

    def by_a_run(*options):
        out, errors = job(laptop, *options).communicate("\n")
        return out == "den 6\n" and "waking" in errors

    with card, ThreadPoolExecutor(1) as firmware:
        for wake in (lambda: laptop.cli("wake") == "den is awake.\n", by_a_run, lambda: by_a_run("--on", "any")):
            den.node.send_signal(signal.SIGSTOP)
            den.drop("iif eth0")
            until(lambda: laptop.peer("den").asleep)
            assert "asleep" in (table := laptop.cli("peers")) and "`neargpu wake den`" in table
            card.setblocking(False)
            with pytest.raises(BlockingIOError):
                while True:
                    card.recv(2000)
            card.settimeout(120)
            woken = firmware.submit(sleep_until_woken)
            assert wake()
            woken.result()
            until(lambda: laptop.peer("den").online)
    den.cli("unshare")
    until(lambda: "not sharing" in (laptop.peer("den").problem or "") and not laptop.peer("den").asleep)
    laptop.namespace.run(
        "ip address flush dev eth0",
        "ip address add 10.78.0.2/24 dev eth0",
        "ip route add default dev eth0 via 10.78.0.1",
    )
    assert "another network" in laptop.attempt("wake", "den").stderr


@pytest.mark.skipif(not shutil.which("dbus-daemon"), reason="needs dbus")
def test_both_machines_ask_their_desktops_to_stay_awake_while_there_is_work(machine):
    desktops, hosts = [], [machine(name, start=False) for name in ("den", "laptop")]
    for host in hosts:
        bus = host.spawn("dbus-daemon", "--session", "--nofork", "--print-address")
        host.variables["DBUS_SESSION_BUS_ADDRESS"] = bus.stdout.readline().strip()
        desktops.append(host.spawn(sys.executable, "-c", DESKTOP))
        assert desktops[-1].stdout.readline() == "ready\n"
        host.start("--port", "0")
    hosts[1].attach_to(hosts[0])
    with hosts[1].borrow() as gpu:
        assert gpu.xp.ones(2).sum() == 2
        assert [each.stdout.readline() for each in desktops] == ["Inhibit\n"] * 2
    assert [each.stdout.readline() for each in desktops] == ["Uninhibit\n"] * 2


def test_two_machines_with_only_link_local_addresses_find_each_other_pair_and_compute(lan, job):
    den, laptop, other = (lan.host(name, plugged=False) for name in ("den", "laptop", "other"))
    for host, interface in ((den, "eth0"), (laptop, "usb3"), (other, "eth1")):
        lan.plug(host, interface, None, bridge="cable")
    lan.plug(other, "wlan0", "10.77.1.3", bridge="cafe")
    for host in (den, laptop, other):
        host.start()
    den.cli("share", "cpu")
    for host in (laptop, other):
        until(lambda host=host: (peer := host.peer("den")) and peer.online)
    assert laptop.peer("den").address.startswith("fe80:") and laptop.peer("den").interface == "usb3"
    laptop.cli("attach", den.cli("invite"))
    assert job(laptop).communicate("\n")[0] == "den 6\n"
    other.cli("pair", "--mutual", den.cli("invite", "--mutual"))
    other.cli("share", "cpu")
    for borrower, lender in ((other, den), (den, other)):
        with borrower.borrow(lender.name) as gpu:
            assert gpu.xp.ones(2).sum() == 2
    laptop.stop()
    with laptop.borrow() as gpu:
        assert gpu.xp.ones(2).sum() == 2


def test_on_a_gpu_with_no_limit_a_vanished_borrower_stays_until_its_memory_is_needed(lan, program, cuda_python):
    rig, laptop, other = Rig(lan.host("den"), cuda_python), lan.host("laptop").start(), lan.host("other").start()
    den = rig.machine.start()
    for each in (laptop, other):
        each.attach_to(den, "cuda:0")
    half = den.ask(actions.GetStatus()).shared[0].memory_total // 2
    sleeper = program(
        laptop, f"a = (gpu := neargpu.borrow()).xp.empty({half}, 'uint8'); print(gpu.memory_used()); input()"
    )
    with other.borrow() as gpu:
        assert int(sleeper.stdout.readline()) == half
        fall_asleep(laptop, sleeper)
        until(lambda: any(each.away for each in den.ask(actions.GetStatus()).shared[0].room.users))
        noticed_s = leases(den)[0].idle_s
        until(lambda: leases(den)[0].idle_s > noticed_s + 3)  # the node has looked again since
        held = [gpu.xp.empty(half // 4, "uint8")]
        assert gpu.memory_used() == half // 4 and len(leases(den)) == 2
        held.append(gpu.xp.empty(half, "uint8"))
        assert gpu.memory_used() == half + half // 4 and len(leases(den)) == 1
