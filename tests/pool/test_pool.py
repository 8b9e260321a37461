"""Tasks, their results and their errors, while every lender stays."""

import collections
import concurrent.futures
import dataclasses
import gc
import importlib
import json
import re
import signal
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import neargpu
from neargpu.api import actions
from neargpu.environments.startup.neargpu_imports import after_import
from neargpu.pool.compare import difference
from neargpu.store.targets import resolve_target
from testbed.machine import until

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    values: object
    label: str = "kept"


def squares(gpu, count):
    return (gpu.xp.arange(count) ** 2).sum().item()


def test_results_come_in_order_and_the_report_counts_them(room, capsys):
    with room.pool(progress=True) as pool:
        assert pool.map(squares, range(60)) == [sum(each**2 for each in range(count)) for count in range(60)]
        assert pool.map(lambda gpu, a, b: a - b, iter([5, 7]), (1, 2)) == [4, 5] and pool.map(squares, []) == []
        assert pool.submit(lambda gpu, function, *, key: (function, key), 1, key=2).result() == (1, 2)
        assert [*pool.each(lambda gpu: gpu.peer).values()] == [room.den.name, room.attic.name]
        late = pool.submit(squares, 4)
    assert late.result(0) == 14
    report = json.loads(pool.report().to_json())
    assert [*pool.report()] == [*report]
    assert (report["version"], report["tasks"], report["ended"], report["failed"]) == (1, 66, 66, 0)
    assert [(each["alias"], each["peer"]) for each in report["devices"]] == [
        ("cuda:0", room.den.name),
        ("cuda:1", room.attic.name),
    ]
    assert sum(each["tasks"] for each in report["devices"]) == 66
    assert sum(each["report"]["waits"] for each in report["devices"]) == 61
    assert sum(each["share"] for each in report["devices"]) == pytest.approx(1)
    assert room.attic.name in str(pool.report()) and re.search(r"\[ +\] 0 of 60 on 2 devices", capsys.readouterr().err)
    with pytest.raises(neargpu.BadInput, match="closed"):
        pool.submit(squares, 1)


@pytest.mark.parametrize("count", [4, 30])
def test_a_slow_device_holds_up_only_the_task_that_it_has(room, count):
    others, began = threading.Semaphore(0), threading.Event()

    def task(gpu, _):
        if gpu.peer == room.den.name:
            began.set()
            assert all(others.acquire(timeout=20) for _ in range(count - 1))
        else:
            assert began.wait(20)
            others.release()

    with room.pool() as pool:
        pool.map(task, range(count))
        assert [each.tasks for each in pool.report().devices] == [1, count - 1]


def test_arrays_come_home_from_inside_containers_and_the_rest_is_untouched(room):
    lock, cycle = threading.Lock(), []
    cycle.append(cycle)

    def task(gpu):
        ones = gpu.xp.ones(2)
        return {"pair": Pair(ones, [ones * 2]), "record": Record(ones * 3), "lock": lock, "cycle": cycle}

    with room.pool() as pool:
        result = pool.submit(task).result()
    found = result["pair"].left, result["pair"].right[0], result["record"].values
    assert [(type(each), each.tolist()) for each in found] == [(np.ndarray, [n, n]) for n in (1, 2, 3)]
    assert result["lock"] is lock and result["cycle"] is cycle and result["record"].label == "kept"


def test_lazy_results_are_worked_out_inside_their_task(room):
    def steps(gpu):
        yield collections.deque([gpu.xp.ones(1)], 3)
        yield SimpleNamespace(counts=collections.defaultdict(list, lazy=map(gpu.xp.ones, [2])))

    async def later(gpu):
        pass

    with room.pool(room.den.name) as pool:
        result = pool.submit(steps)
        with pytest.raises(neargpu.BadInput, match="async def"):
            pool.submit(later).result()
    queue, space = result.result()
    assert (queue[0].tolist(), queue.maxlen) == ([1], 3)
    assert space.counts["lazy"][0].tolist() == [1, 1] and space.counts["other"] == []


def test_a_device_is_in_the_pool_once_however_it_is_named(room, capsys):
    with room.pool(room.den.name, f"{room.den.name}/CPU", f"{room.den.name}/c pu", "cuda:0") as pool:
        assert len(pool.gpus) == len(pool.report().devices) == 1
    assert not capsys.readouterr().err
    assert resolve_target(room.laptop.home, room.attic.name) == resolve_target(room.laptop.home, "cuda:1")


def test_a_value_is_loaded_once_on_each_device_and_goes_with_its_owner(room):
    loaded = []
    with room.pool() as pool:
        table = pool.per_device(lambda gpu: loaded.append(gpu.peer) or gpu.xp.arange(1000))
        assert pool.map(lambda gpu, at, table=table: table(gpu)[at].item(), range(20)) == [*range(20)]
        pool.each(table)
        assert sorted(loaded) == [room.attic.name, room.den.name]
        assert [gpu.memory_used() for gpu in pool.gpus] == [8000, 8000]
        with pytest.raises(neargpu.BadInput, match=r"model\(gpu\)"):
            table(np.ones(3))
        del table
        until(lambda: gc.collect() is not None and [gpu.memory_used() for gpu in pool.gpus] == [0, 0])


def test_a_tasks_own_error_reaches_the_caller_once_with_what_had_finished(room):
    tried = []

    def task(gpu, number):
        tried.append(number)
        return 10 // (3 - number)

    with room.pool(room.attic.name.upper()) as pool:
        with pytest.raises(ZeroDivisionError) as caught:
            pool.map(task, range(400))
        assert caught.value.finished.items() >= {0: 3, 1: 5, 2: 10}.items() and 3 not in caught.value.finished
        assert room.attic.name in caught.value.__notes__[0] and "at item 3" in caught.value.__notes__[1]
        assert pool.map(squares, [3]) == [5] and tried.count(3) == 1 and len(tried) < 400
        with pytest.raises(SystemExit):
            pool.submit(lambda gpu: sys.exit(2)).result()
        with pytest.raises(neargpu.Unsupported, match="own pool"):
            pool.submit(lambda gpu: pool.map(squares, [1])).result()
        with pytest.raises(neargpu.Unsupported, match="own pool"):
            pool.submit(lambda gpu: pool.submit(squares, 1).result()).result(20)


def test_an_error_on_the_device_belongs_to_the_task_that_caused_it(room):
    def careless(gpu, error):
        gpu.xp.linalg.inv(gpu.xp.zeros((2, 2)))
        if error:
            raise error

    with room.pool(room.den.name) as pool:
        for error, seen in ((None, np.linalg.LinAlgError), (KeyError("own"), KeyError)):
            with pytest.raises(seen):
                pool.submit(careless, error).result()
            assert pool.submit(squares, 3).result() == 5
        answered = concurrent.futures.ThreadPoolExecutor(1)
        with answered, pytest.raises(np.linalg.LinAlgError):  # though another thread has waited on the lease since
            pool.submit(lambda gpu: careless(gpu, None) or answered.submit(gpu.synchronize).result()).result()
        broken = pool.per_device(lambda gpu: careless(gpu, None))
        for _ in range(2):
            with pytest.raises(np.linalg.LinAlgError):
                pool.each(broken)


def test_a_waiting_task_can_be_cancelled(room):
    gate, ran = threading.Event(), []
    with room.pool(room.den.name) as pool:
        first = pool.submit(lambda gpu: gate.wait(20))
        until(first.running)
        second = pool.submit(ran.append)
        assert second.cancel() and not first.cancel()
        assert concurrent.futures.wait([second], 20).done == {second}
        gate.set()
    assert first.result() is True and not ran


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals")
def test_ctrl_c_keeps_the_results_so_far_and_gives_the_devices_back(room):
    main, gate = threading.get_ident(), threading.Event()

    def task(gpu, number):
        if number == 5:
            signal.pthread_kill(main, signal.SIGINT)
            gate.wait(20)
        return number

    with pytest.raises(KeyboardInterrupt) as caught, room.pool(room.den.name) as pool:
        pool.map(task, range(100))
    until(lambda: not room.den.ask(actions.GetStatus()).leases)
    gate.set()
    assert caught.value.finished == {number: number for number in range(5)}


def test_tasks_that_ctrl_c_kept_from_dask_are_not_waited_for(room, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with room.pool(room.den.name) as pool:
        monkeypatch.setattr(pool._cluster, "submit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            pool.map(squares, range(3))
        assert pool.report().ended == 3


def product(gpu, seed):
    a = gpu.xp.asarray(np.random.default_rng(seed).random((8, 8), np.float32))
    return {"product": a @ a}


def test_repeated_tasks_run_on_a_second_lender_and_expose_a_wrong_one(room):
    peers = collections.defaultdict(list)
    with room.pool(repeat=1) as pool:
        pool.map(lambda gpu, seed: peers[seed].append(gpu.peer) or product(gpu, seed), range(10))
        assert all(sorted(each) == [room.attic.name, room.den.name] for each in peers.values())
        assert (pool.report().repeated, pool.report().unrepeated) == (10, 0)
        room.cheat.flip_bit(element=9, bit=22)
        with pytest.raises(neargpu.CheckFailed, match=r"disagree on one task: result\['product'\]\[1, 1\] is"):
            pool.map(product, [0])


def test_only_the_chosen_share_is_repeated_and_a_lone_lender_is_owned_up_to(room, capsys):
    with room.pool(repeat=0.25) as pool:
        pool.map(lambda gpu, number: number, range(200))
        assert 15 < pool.report().repeated < 90  # beyond these once in a billion runs
    with room.pool(room.den.name, repeat=1) as pool:
        assert pool.map(squares, [3, 4]) == [5, 14]
        assert (pool.report().repeated, pool.report().unrepeated) == (0, 2)
    assert "2 tasks could not be repeated" in capsys.readouterr().err


class Plain:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    ("first", "second", "found"),
    [
        (np.array([100.0, 0.0]), np.array([100.05, 0.05]), None),
        (np.array([100.0, 0.0]), np.array([100.0, 0.2]), "result[1] is 0.0 and 0.2"),
        (np.array([1.0, 1.0]), np.array([2.0, 1e30]), "result[0] is 1.0 and 2.0"),
        (np.array([np.nan, np.inf]), np.array([np.nan, np.inf]), None),
        (1.0, float("nan"), "result is 1.0 and nan"),
        (np.array([10**6]), np.array([10**6 + 1]), "result[0] is 1000000 and 1000001"),
        (np.zeros(0), np.zeros(0), None),
        (np.zeros(2), np.zeros(1), "result is float64 of shape (2,), and float64 of shape (1,)"),
        ([1, "a"], [1, "b"], "result[1] is 'a' and 'b'"),
        ([1], [1, 2], "result has other parts, or another length"),
        (Record(1.0), Record(1.0001), None),
        (Plain(1), Plain(1), None),
        (SimpleNamespace(a=collections.deque([1.0])), SimpleNamespace(a=collections.deque([1.0001])), None),
        (Plain(1), Plain(None), "result.value is a int and a NoneType"),
    ],
)
def test_how_two_results_are_compared(first, second, found):
    assert difference(first, second, 1e-3) == found


@pytest.mark.parametrize(
    ("targets", "options", "words"),
    [
        ((), {"repeat": 10}, "from 0 to 1"),
        ((), {"tolerance": "tight"}, "from 0 to 1"),
        ((), {"grace": -1}, "grace period"),
        ((["a", "b"],), {}, "argument of its own"),
        (("nobody",), {}, "not paired"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(room, targets, options, words):
    with pytest.raises(neargpu.Error, match=words):
        room.pool(*targets, **options)


def test_a_thread_that_holds_a_package_which_then_replaces_itself_finds_its_names(tmp_path, monkeypatch):
    """transformers does that, and two tasks may import it at once."""
    source = "import sys, types\nsys.modules[__name__] = types.SimpleNamespace(first=sys.modules[__name__], late=7)"
    (tmp_path / "self_replacing.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    after_import("self_replacing", lambda: None)
    assert importlib.import_module("self_replacing").first.late == 7
