"""Lenders that leave, come back, or are attached while a pool works."""

import contextlib
import json
import sys
import threading
from pathlib import Path

import psutil
import pytest

import neargpu
from neargpu.api import actions
from neargpu.pool.tasks import ATTEMPTS
from testbed.machine import NEARGPU, until

PROGRAMS = Path(__file__).with_name("programs")


def kill_worker(lender):
    (lease,) = lender.ask(actions.GetStatus()).leases
    psutil.Process(lease.pid).kill()
    until(lambda: lease.id not in [each.id for each in lender.ask(actions.GetStatus()).leases])


def peers(pool):
    return [gpu.peer for gpu in pool.gpus]


def statuses(dask_scheduler):
    return [worker.status.name for worker in dask_scheduler.workers.values()]


def test_two_hundred_tasks_on_a_lan_while_one_lender_is_killed_and_another_joins(dask, lan):
    laptop, *lenders, newcomer = (lan.host(name).start() for name in ("laptop", "den", "attic", "shed", "porch"))
    for lender in lenders:
        laptop.attach_to(lender)
    program = laptop.spawn(*NEARGPU, "run", PROGRAMS / "two_hundred.py")
    assert program.stdout.readline() == "den is in the middle of a task\n", program.communicate()[1]
    for process in [psutil.Process(lenders[0].node.pid), *psutil.Process(lenders[0].node.pid).children(True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    laptop.attach_to(newcomer)
    out, errors = program.communicate("\n", timeout=90)
    results, report = json.loads(out)
    assert results == [sum(each**2 for each in range(count)) for count in range(200)], errors
    devices = {each["peer"]: each for each in report["devices"]}
    assert [(name, each["lost"]) for name, each in devices.items()] == [
        ("den", 1),
        ("attic", 0),
        ("shed", 0),
        ("porch", 0),
    ]
    assert sum(each["tasks"] for each in devices.values()) == 200 and all(each["tasks"] for each in devices.values())
    assert "on den has left the pool" in errors and "on porch has joined the pool" in errors
    assert "Traceback" not in errors and "distributed" not in errors and program.returncode == 0


def test_a_lender_that_comes_back_joins_in_and_loads_again(room):
    loaded = []
    with room.pool() as pool:
        table = pool.per_device(lambda gpu: loaded.append(gpu.peer) or gpu.xp.arange(5))
        pool.each(table)
        room.den.ask(actions.Unshare())
        until(lambda: peers(pool) == [room.attic.name])
        assert [gpu.peer for gpu in pool.each(table)] == [room.attic.name]
        room.share(room.den)
        until(lambda: len(pool.gpus) == 2)
        assert [*pool.each(lambda gpu: table(gpu).sum().item()).values()] == [10, 10]
        assert sorted(loaded) == [room.attic.name, room.den.name, room.den.name]
        assert [(each.lost, each.present) for each in pool.report().devices] == [(1, True), (0, True)]


@pytest.mark.parametrize("manner", ["passes it on", "wraps it", "hides it"])
def test_a_task_that_loses_its_lender_runs_again_however_it_treats_the_error(room, manner):
    attempts = []

    def task(gpu):
        attempts.append(gpu)
        if len(attempts) == 1:
            kill_worker(room.den)
        try:
            return gpu.xp.ones(3).sum().item()
        except neargpu.LenderLost as error:
            if manner != "hides it":
                raise error if manner == "passes it on" else RuntimeError("wrapped") from None

    with room.pool(room.den.name) as pool:
        assert pool.submit(task).result() == 3 and len(set(attempts)) == 2


def test_a_task_that_ends_every_lease_is_not_tried_for_ever(room):
    attempts = []

    def deadly(gpu):
        attempts.append(gpu)
        kill_worker(room.den if gpu.peer == room.den.name else room.attic)
        gpu.synchronize()

    with room.pool() as pool:
        with pytest.raises(neargpu.LenderLost, match="not tried again"):
            pool.submit(deadly).result()
        assert len(attempts) == ATTEMPTS and pool.submit(lambda gpu: gpu.xp.ones(2).sum().item()).result() == 2


def test_with_no_lender_left_the_job_fails_and_keeps_what_had_finished(room):
    def task(gpu, number):
        if number == 7:
            room.den.ask(actions.Unshare())
        return gpu.xp.asarray(number).item()

    with room.pool(room.den.name, grace=3) as pool:
        with pytest.raises(
            neargpu.LenderLost, match=f"(?s)No lender has been in the pool for 3 s.*{room.den.name}"
        ) as lost:
            pool.map(task, range(50))
        assert lost.value.finished == {number: number for number in range(7)}
        with pytest.raises(neargpu.LenderLost):
            pool.each(task, 1)
        room.share(room.den)
        until(lambda: pool.gpus)
        assert pool.map(task, [8, 9]) == [8, 9]


def test_waiting_tasks_outlast_dasks_patience_and_the_clients_own_do_not(room, monkeypatch):
    monkeypatch.setattr("neargpu.pool.dask.cluster._LATER_S", 0.1)
    gate = threading.Event()
    with room.pool(room.den.name, grace=0) as pool:
        first, second = pool.submit(lambda gpu: gate.wait(60)), pool.submit(lambda gpu: gpu.peer)
        until(first.running)  # which keeps the pool from giving up
        room.den.ask(actions.Unshare())
        # Until Dask has heard, it would put the task behind the one that is running.
        until(lambda: [each["status"] for each in pool.client.scheduler_info()["workers"].values()] in ([], ["paused"]))
        assert not pool.gpus
        assert "NoWorker" in repr(pool.client.submit(abs, -1).exception(20))
        room.share(room.den)
        monkeypatch.setattr(pool._members, "_grace_s", 60)
        gate.set()
        assert first.result(60) and second.result(60) == room.den.name


@pytest.mark.skipif(sys.platform == "win32", reason="suspends a node")
def test_a_silent_lender_gets_no_task_and_no_repeat_until_it_answers(room):
    node = psutil.Process(room.den.node.pid)
    with room.pool(grace=600, repeat=1) as pool:
        node.suspend()
        try:
            until(lambda: {"paused", "running"} == {*pool.client.run_on_scheduler(statuses)})
            assert pool.map(lambda gpu, _: gpu.peer, range(6)) == [room.attic.name] * 6
        finally:
            node.resume()
        assert pool.report().unrepeated == 6 and len(pool.each(lambda gpu: None)) == 2


def test_a_lender_lost_during_each_or_a_repeat_is_left_out(room):
    def task(gpu):
        if gpu.peer == room.den.name:
            room.den.ask(actions.Unshare())
        return gpu.xp.ones(2).sum().item()

    with room.pool(repeat=1) as pool:
        assert {gpu.peer: result for gpu, result in pool.each(task).items()} == {room.attic.name: 2}
        room.share(room.den)
        until(lambda: len(pool.gpus) == 2)
        assert pool.map(lambda gpu, _: task(gpu), range(4)) == [2] * 4
        assert (pool.report().repeated, pool.report().unrepeated) == (0, 4)


def test_a_pool_starts_with_those_that_answer_and_says_why_none_does(room, capsys):
    room.den.ask(actions.Unshare())
    with room.pool() as pool:
        assert peers(pool) == [room.attic.name] and f"{room.den.name} has not joined" in str(pool.report())
    assert f"starts without {room.den.name}" in capsys.readouterr().err
    room.attic.ask(actions.Unshare())
    with pytest.raises(neargpu.LenderLost, match=f"(?s){room.den.name} is not sharing.*{room.attic.name} is not"):
        room.pool()


def test_a_detached_device_finishes_its_task_and_leaves(room):
    gate = threading.Event()
    with room.pool() as pool:
        tasks = [pool.submit(lambda gpu: gate.wait(20) and gpu.xp.ones(2).sum().item()) for _ in range(2)]
        until(lambda: all(task.running() for task in tasks))
        room.laptop.ask(actions.Detach(room.den.name))
        until(lambda: peers(pool) == [room.attic.name])
        gate.set()
        assert [task.result() for task in tasks] == [2, 2]
        until(lambda: not room.den.ask(actions.GetStatus()).leases)
        assert [(each.tasks, each.lost) for each in pool.report().devices] == [(1, 0), (1, 0)]


def test_a_lease_that_its_owner_ends_is_not_opened_again(room):
    with room.pool() as pool:
        room.den.ask(actions.EndLease(room.den.ask(actions.GetStatus()).leases[0].id))
        for _ in range(2):  # the other has time to come back twice
            before = pool.gpus[-1]
            kill_worker(room.attic)
            until(lambda before=before: before not in pool.gpus and room.attic.name in peers(pool))
        assert peers(pool) == [room.attic.name] and not room.den.ask(actions.GetStatus()).leases


def test_cuda_and_cupy_follow_each_tasks_device_as_lenders_come_and_go(room):
    pytest.importorskip("torch")
    room.laptop.ask(actions.Detach(room.attic.name))
    program = room.laptop.spawn(sys.executable, PROGRAMS / "on_cuda.py")
    for line, deed in (
        ("attach\n", lambda: room.laptop.ask(actions.Attach(room.attic.name))),
        ("kill\n", lambda: kill_worker(room.den)),
    ):
        assert program.stdout.readline() == line, program.communicate()[1]
        deed()
    out, errors = program.communicate(timeout=100)
    assert (out, program.returncode) == ("done\n", 0), errors
