"""What an owner can do short of ending work at once, and how a program hears of it."""

import datetime
import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import neargpu
from neargpu.api import actions
from neargpu.protocol.terms import Terms
from neargpu.store.choices import Choices
from testbed.machine import until
from testbed.workers import keep_busy, worker_of


def shares(den):
    return den.ask(actions.GetStatus()).shared


def test_a_program_saves_on_notice_by_asking_or_by_callback_and_sharing_then_stops(pair, program, tmp_path):
    den, laptop = pair
    source = f"""
        import numpy, threading
        gpu, called = neargpu.borrow(), threading.Event()
        count, fixed = gpu.xp.zeros(1), gpu.xp.arange(3)

        @neargpu.on_notice
        def save(notice):
            numpy.save({str(tmp_path / "called")!r}, fixed.get())
            called.set()

        print(neargpu.notice(), gpu.notice())
        steps = 0
        while not (notice := neargpu.notice()):
            count += 1
            steps += 1
            gpu.synchronize()
        print(count.item() == steps, 240 < notice.seconds <= 300, notice.peer, called.wait(60))
    """
    run = program(laptop, source)
    assert run.stdout.readline() == "None None\n"
    assert "with its unit" in den.attempt("unshare", "--after", "5").stderr and not shares(den)[0].room.closed
    assert "or in 5 min" in den.cli("unshare", "--after", "5", "min")
    out, errors = run.communicate()
    assert out == f"True True {den.name} True\n" and errors.count("ends this lease in") == 1
    assert np.load(tmp_path / "called.npy").tolist() == [0, 1, 2]
    until(lambda: den.ask(actions.GetStatus()).port is None)


def test_a_notice_can_be_withdrawn_and_otherwise_ends_the_lease_at_its_time(pair):
    den, laptop = pair
    with laptop.borrow() as gpu:
        den.cli("unshare", "cpu", "--after", "1h")
        until(gpu.notice)
        assert 3500 < den.json("status")["leases"][0]["notice_s"] <= 3600 and ", ends in " in den.cli("status")
        assert Choices.load(den.home).shares == []  # a restart would not bring it back
        den.cli("share", "cpu")
        until(lambda: not gpu.notice())
        assert len(Choices.load(den.home).shares) == 1
        den.ask(actions.Unshare(after_s=1))
        until(lambda: not shares(den))
        with pytest.raises(neargpu.LenderLost, match="stopped sharing"):
            gpu.synchronize()


def test_draining_admits_nobody_new_and_stops_when_the_work_is_done(pair):
    den, laptop = pair
    with laptop.borrow() as gpu:
        assert "admits nobody new" in den.cli("unshare", "--drain")
        with pytest.raises(neargpu.Busy, match="about to take"), laptop.borrow():
            pass
        with pytest.raises(neargpu.NotShared), laptop.borrow(wait=True):
            pass
        assert gpu.xp.ones(2).sum() == 2 and gpu.notice() is None and shares(den)
    until(lambda: den.ask(actions.GetStatus()).port is None)
    den.cli("share", "cpu")
    assert "Stopped sharing" in den.cli("unshare", "--drain")


def test_an_idle_lease_stays_until_someone_waits_is_warned_and_makes_way_even_if_it_saves(pair, machine, program):
    (den, ann), bob = pair, machine("bob")
    bob.attach_to(den)
    assert "idle for up to 2 s" in den.cli("share", "cpu", "--leases", "2", "--idle", "2", "s")
    source = """
        held = (gpu := neargpu.borrow()).xp.ones(3)
        neargpu.on_notice(lambda notice: print("saved", held.get().sum(), notice.idle))
        print(), input(), held.get()
    """
    with ann.borrow() as busy:
        keep_busy(busy)  # in one long call, it sends nothing either
        idle = program(ann, source)
        idle.stdout.readline()
        until(lambda: den.ask(actions.GetStatus()).leases[1].idle_s > 3)
        assert [each.notice_s for each in den.ask(actions.GetStatus()).leases] == [None, None]
        with bob.borrow(wait=True) as gpu:
            assert gpu.xp.ones(2).sum() == 2 and busy.notice() is None
        out, errors = idle.communicate("\n")
        assert out == "saved 3.0 True\n" and "because it has been idle for 2 s" in errors
        assert "LenderLost" in errors and "its place was needed" in errors
        den.cli("end", den.ask(actions.GetStatus()).leases[0].id)
        with pytest.raises(neargpu.LenderLost, match="owner"):
            busy.synchronize()


def test_outside_lending_hours_programs_get_notice_and_new_ones_wait(pair, program):
    den, laptop = pair
    later = "-".join(f"{datetime.datetime.now() + datetime.timedelta(hours=hours):%H:%M}" for hours in (3, 4))
    with laptop.borrow() as gpu:
        assert f"only {later}" in den.cli("share", "cpu", "--hours", later)
        assert 240 < until(gpu.notice).seconds <= 300 and later in gpu.notice().reason
        with pytest.raises(neargpu.Busy, match=f"lent only {later}"), laptop.borrow():
            pass
        waiting = program(laptop, "print(neargpu.borrow(wait=True).peer)")
        assert "number 1 in the queue" in (line := waiting.stderr.readline()) and f"lent only {later}" in line
        den.cli("share", "cpu", "--hours", "always")
        assert waiting.communicate()[0] == f"{den.name}\n"
        until(lambda: not gpu.notice())
    for option, value in (("--hours", "nights"), ("--idle", "0"), ("--away", "15"), ("--away", "long")):
        assert den.attempt("share", "cpu", option, value).returncode == 1
    assert shares(den)[0].terms == Terms()


@pytest.mark.calm  # the other parts of the suite run at that priority themselves
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's priorities")
def test_every_thread_of_a_worker_comes_after_the_owners_programs(pair):
    den, laptop = pair
    with laptop.borrow() as gpu:
        assert gpu.xp.ones(2).sum() == 2
        worker = worker_of(den)
        assert min(os.getpriority(os.PRIO_PROCESS, each.id) for each in worker.threads()) > psutil.Process().nice()
        if (session := Path(f"/proc/{worker.pid}/autogroup")).exists():
            until(lambda: session.read_text().endswith("nice 10\n"))
