"""What the pool needs of Dask's inner workings, and the plugin for clusters that exist already."""

import json
import sys
import threading
from pathlib import Path

import pytest

import neargpu
from neargpu.api import actions
from testbed.machine import until
from tests.pool.test_coming_and_going import kill_worker

WATCHED = """
import sys, threading, time, neargpu, psutil
assert not {"dask", "distributed", "torch"} & {*sys.modules}
reached = set()
sys.addaudithook(lambda event, args: event in ("socket.connect", "socket.sendto") and reached.add(args[1][0]))
threads = threading.active_count()
pool = neargpu.Pool()
assert pool.client.submit(sum, [1, 2]).result() == 3 and len(pool.client.nthreads()) == 2
print([each for each in psutil.Process().net_connections("all") if each.status == "LISTEN"], reached)
late = pool.submit(lambda gpu: time.sleep(0.3) or print(gpu.xp.ones(2).sum().item()))
"""


def test_a_pool_opens_no_port_reaches_only_lenders_and_finishes_quietly_at_exit(room):
    program = room.laptop.spawn(sys.executable, "-c", WATCHED)
    assert (*program.communicate(timeout=90), program.returncode) == ("[] {'127.0.0.1'}\n2.0\n", "", 0)


ENDS_EARLY = """
import os, threading, neargpu
pool = neargpu.Pool(activate=False)
def submit(numbers):
    for number in numbers:
        pool.submit(lambda gpu, number: os.write(1, b"%d " % gpu.xp.ones(number).sum().item()), number)
threading.Thread(target=lambda: threading.main_thread().join() or submit(range(10, 20))).start()
submit(range(10))
"""


def test_tasks_from_just_before_and_after_the_end_of_the_main_thread_all_run(room):
    program = room.laptop.spawn(sys.executable, "-c", ENDS_EARLY)
    out, errors = program.communicate(timeout=90)
    assert (sorted(map(int, out.split())), errors, program.returncode) == ([*range(20)], "", 0)


def test_a_program_that_uses_dask_itself_and_its_pool_leave_each_other_alone(room):
    import dask
    import distributed

    with dask.config.set({"distributed.worker.preload": ["raise SystemExit"]}), room.pool(room.den.name) as pool:
        assert pool.submit(lambda gpu: dask.delayed(abs)(-1).compute()).result(20) == 1
        with pytest.raises(ValueError, match="No clients"):
            distributed.default_client()
        with pool.client as client:
            assert client.compute(dask.delayed(abs)(-2)).result() == 2
        assert pool.submit(lambda gpu: 3).result(20) == pool.client.submit(abs, -3).result()


def test_work_can_come_from_another_pools_task_or_an_annotated_block(room):
    import dask

    with room.pool(room.den.name) as outer, room.pool(room.attic.name) as inner:
        assert outer.submit(lambda gpu: inner.map(lambda gpu, _: gpu.peer, [0])).result(20) == [room.attic.name]
        with dask.annotate(resources={"GPU": 1}):
            assert outer.submit(lambda gpu: 1).result(20) == 1


def test_a_task_that_dask_drops_fails(room):
    gate = threading.Event()
    with room.pool(room.den.name) as pool:
        first, second = pool.submit(lambda gpu: gate.wait(20)), pool.submit(lambda gpu: None)
        ticket, scheduler = pool._jobs.open[1].ticket, pool._cluster._dask.scheduler
        until(lambda: first.running() and ticket.key in scheduler.tasks)
        ticket.cancel()
        # Dask hears of it in its own time, and would run the task if the worker came free first.
        until(lambda: ticket.key not in scheduler.tasks)
        assert not any(ticket.key in worker.state.tasks for worker in pool._cluster._workers)
        gate.set()
        assert "Dask has dropped" in str(second.exception(20))


def test_without_dask_the_error_says_what_to_install(room, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(neargpu.SetupError, match=r"pip install .*distributed"):
        room.pool()


def test_the_advice_names_the_version_that_the_extra_does():
    from neargpu.pool.dask.needs import REQUIREMENT

    assert f"pool = {json.dumps([REQUIREMENT])}" in (Path(__file__).parents[2] / "pyproject.toml").read_text()


@pytest.mark.filterwarnings("ignore:Couldn't detect a suitable IP")
def test_a_cluster_of_processes_borrows_a_device_for_each_worker_and_outlives_a_lender(room):
    from distributed import Client, LocalCluster

    gpus = neargpu.DaskPlugin(grace=3)
    table = gpus.per_device(lambda gpu: gpu.xp.arange(10))

    def look_up(gpu, at):
        import cupy

        return gpu.peer, table(gpu)[at] + cupy.ones((), int), id(table(gpu))

    def on_each_worker():
        tasks = [client.submit(gpus.task(look_up), 3, workers=[name], pure=False) for name in (0, 1)]
        return client.gather(tasks)

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        with pytest.raises(neargpu.SetupError, match="register_plugin"):
            on_each_worker()
        client.register_plugin(gpus)
        first = on_each_worker()
        assert sorted(peer for peer, _, _ in first) == [room.attic.name, room.den.name] and first[0][1] == 4
        assert on_each_worker() == first
        kill_worker(room.attic)
        room.den.ask(actions.Unshare())
        assert [(peer, value) for peer, value, _ in on_each_worker()] == [(room.attic.name, 4)] * 2
        client.unregister_worker_plugin(gpus.name)
        until(lambda: not room.attic.ask(actions.GetStatus()).leases)
        client.register_plugin(gpus)
        room.attic.ask(actions.Unshare())
        with pytest.raises(neargpu.LenderLost, match="no lender for 3 s"):
            on_each_worker()


CLOSES_IN_MID_HEARTBEAT = """
import asyncio, neargpu, sys
from distributed import Client, Scheduler, Worker

async def main():
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with (
        Scheduler(**local) as scheduler,
        Worker(scheduler.address, nthreads=1, **local) as worker,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        await client.register_plugin(neargpu.DaskPlugin(activate=False))
        if sys.argv[1] == "unregistered":
            await client.unregister_worker_plugin("neargpu")
        asked, closed = asyncio.Event(), asyncio.Event()

        async def hold(**_):
            asked.set()
            await closed.wait()

        scheduler.handlers["heartbeat_worker"] = hold
        await asked.wait()
        await worker.close()
        closed.set()

asyncio.run(main())
"""


@pytest.mark.parametrize(("plugin", "complains"), [("registered", False), ("unregistered", True)])
def test_a_worker_with_the_plugin_closes_quietly_in_mid_heartbeat(room, plugin, complains):
    program = room.laptop.spawn(sys.executable, "-c", CLOSES_IN_MID_HEARTBEAT, plugin)
    _, errors = program.communicate(timeout=90)
    assert program.returncode == 0, errors
    assert ("Traceback" in errors, "during heartbeat" in errors) == (complains, complains), errors
