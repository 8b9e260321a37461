"""Errors, threads, interruptions and faults, on real leases."""

import gc
import multiprocessing
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import neargpu
from neargpu.api import actions
from neargpu.client.gpu import lease_of
from neargpu.link.channel import Channel
from neargpu.protocol.addresses import Address
from neargpu.protocol.limits import CONNECT_S, MAX_GRACE_S, SILENCE_S
from neargpu.protocol.ops.operations import OPERATIONS, _parse
from neargpu.store.pairings import Pairings
from testbed.machine import until
from testbed.proxy import Proxy
from testbed.workers import Rig, is_gone, keep_busy, worker_of

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals and fork")


def singular(gpu):
    return gpu.xp.linalg.inv(gpu.xp.zeros((2, 2)))


def test_an_error_surfaces_at_the_next_wait_and_names_its_call(gpu):
    good, _ = gpu.xp.ones(2), singular(gpu)
    with pytest.raises(neargpu.OperationFailed, match=rf"linalg\.inv of \(2, 2\) failed on {gpu.peer}") as raised:
        good.get()
    assert isinstance(raised.value, np.linalg.LinAlgError)
    assert good.tolist() == [1, 1]


def test_poison_reaches_results_targets_and_their_views_and_frees_still_apply(gpu):
    before, whole = gpu.memory_used(), gpu.xp.ones((4, 2))
    earlier_view, earlier_copy = whole.T, whole.copy()
    result = singular(gpu) + 1
    whole[:2] += result
    for poisoned in (result, result, whole, earlier_view, whole[3] * 2):
        with pytest.raises(np.linalg.LinAlgError, match=r"linalg\.inv"):
            poisoned.get()
    assert earlier_copy.sum() == 8
    del whole, earlier_view, earlier_copy, result, poisoned
    gc.collect()  # tracebacks hold the arrays
    assert gpu.memory_used() <= before


def test_an_error_reaches_the_thread_that_caused_it(gpu):
    with ThreadPoolExecutor(1) as other:
        other.submit(singular, gpu).result()
        gpu.synchronize()
        assert isinstance(other.submit(gpu.synchronize).exception(), np.linalg.LinAlgError)


def test_an_error_that_no_wait_met_is_raised_when_the_lease_closes(laptop):
    with pytest.raises(np.linalg.LinAlgError), laptop.borrow() as gpu:
        kept = gpu.xp.ones(1)
        singular(gpu)
    with pytest.raises(neargpu.Error, match="lease is closed"):
        kept.get()


def test_another_threads_error_is_raised_when_the_lease_closes(laptop):
    with pytest.raises(np.linalg.LinAlgError), laptop.borrow() as gpu, ThreadPoolExecutor(1) as other:
        other.submit(singular, gpu).result()
        gpu.synchronize()


@posix
def test_an_interrupted_wait_loses_no_error_and_leaks_no_result(pair):
    (lender, laptop), main = pair, threading.get_ident()

    def is_waiting():
        stack = traceback.walk_stack(sys._current_frames()[main])
        return any(frame.f_code is Channel.receive.__code__ for frame, _ in stack)

    def interrupted(wait):
        worker.suspend()
        threading.Thread(target=lambda: until(is_waiting) and signal.pthread_kill(main, signal.SIGUSR1)).start()
        with pytest.raises(KeyboardInterrupt):
            wait()
        worker.resume()

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with laptop.borrow() as gpu:
        worker, mask = worker_of(lender), gpu.xp.ones(1000, bool)
        interrupted(mask.nonzero)
        assert gpu.memory_used() == 1000
        singular(gpu)
        interrupted(gpu.synchronize)
        with pytest.raises(np.linalg.LinAlgError):
            gpu.synchronize()
    signal.signal(signal.SIGUSR1, previous)


def test_a_stale_address_that_refuses_does_not_cut_the_grace_period_short(pair):
    lender, laptop = pair
    laptop.stop()
    with Pairings.edit(laptop.home) as pairings:
        pairings.lenders[0].addresses.append(Address("127.0.0.1", 1))
    with laptop.borrow() as gpu:
        one, node = gpu.xp.ones(1), psutil.Process(lender.node.pid)
        node.suspend()
        threading.Timer(SILENCE_S + CONNECT_S + 3, node.resume).start()  # past the first failed attempt to resume
        assert one.item() == 1


def test_an_operation_that_only_the_borrower_knows_is_refused_by_the_lender(laptop, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "save", _parse("save", "other", "file @arr"))
    with laptop.borrow() as gpu:
        with pytest.raises(neargpu.Unsupported, match=f"save is not an operation.*Update NearGPU on {gpu.peer}"):
            gpu.xp.save("stolen", gpu.xp.ones(1))
        assert gpu.xp.ones(3).sum() == 3


def test_threads_stay_ordered_and_right(gpu):
    shared = gpu.xp.zeros(4)

    def work(number):
        own = gpu.xp.asarray(np.full(3000, number))
        for step in range(300):
            own = own + 1
            gpu.xp.add(shared, 1, out=shared)
            if step % 50 == 0:
                assert own.get()[-1] == number + step + 1
        return int(own[0])

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(8))) == [number + 300 for number in range(8)]
    assert shared.tolist() == [2400] * 4


def test_calls_do_not_wait_even_for_a_frozen_worker_and_go_out_unprompted(pair):
    lender, laptop = pair
    with laptop.borrow() as gpu:
        worker = worker_of(lender)
        worker.suspend()
        x = gpu.xp.zeros((2, 3))
        for _ in range(5000):
            x = (x + 1).T
        assert (x.shape, x.dtype) == ((2, 3), np.float64)
        worker.resume()
        assert x.min() == 5000
        before, held = worker.memory_info().rss, [gpu.xp.ones(2**25)]
        until(lambda: worker.memory_info().rss > before + 2**27)
        held.clear()
        until(lambda: worker.memory_info().rss < before + 2**27)


def test_the_owners_memory_limit_holds_and_the_lease_goes_on(pair):
    lender, borrower = pair
    lender.cli("share", "cpu", "--memory", "64 MB")
    with borrower.borrow() as gpu:
        held = gpu.xp.ones(5 * 2**20)
        for too_much in (lambda: held + 1, lambda: gpu.xp.asarray(np.ones(2**22)), lambda: held[::-1][held > 0]):
            with pytest.raises(neargpu.OutOfMemory, match=lender.name) as raised:
                too_much().get()
            assert isinstance(raised.value, MemoryError)
        assert gpu.xp.broadcast_to(held, (9, len(held)))[8].sum() == len(held)
        chained = gpu.xp.zeros(2**20)
        for _ in range(200):  # each result is freed before the next but one is made
            chained = chained + 1
        assert chained[0] == 200


@posix
def test_interruptions_at_any_moment_lose_and_repeat_nothing(gpu):
    def interrupt(*_):
        raise KeyboardInterrupt

    counter, host, random = gpu.xp.zeros(1, int), np.arange(400_000), np.random.default_rng(0)
    previous = signal.signal(signal.SIGUSR1, interrupt)
    main, done = threading.get_ident(), 0
    try:
        for _ in range(150):
            timer = threading.Timer(random.uniform(0, 0.02), signal.pthread_kill, (main, signal.SIGUSR1))
            try:
                timer.start()
                for _ in range(10_000):
                    for _ in range(150):
                        counter += 1
                        done += 1
                    assert np.array_equal(gpu.xp.asarray(host).get(), host)
            except KeyboardInterrupt:
                pass
            else:
                pytest.fail("the interruption was swallowed")
            applied = counter.item()
            assert applied in (done, done + 1)  # the interrupted call itself may or may not have counted
            done = applied
    finally:
        signal.signal(signal.SIGUSR1, previous)


@posix
def test_interruptions_leak_no_temporary(gpu):
    def churn():
        for _ in range(1_000_000):
            (a + 1) * 2

    a, random = gpu.xp.ones(8), np.random.default_rng(0)
    previous, before = signal.signal(signal.SIGUSR1, signal.default_int_handler), gpu.memory_used()
    try:
        for _ in range(200):
            timer = threading.Timer(
                random.uniform(0, 0.001), signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)
            )
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                churn()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    gc.collect()
    assert gpu.memory_used() <= before


def test_a_lease_outlives_connections_cut_in_mid_transfer(pair):
    lender, laptop = pair
    proxy = Proxy(laptop, Address("127.0.0.1", lender.ask(actions.GetStatus()).port))
    laptop.reach_lender_at(proxy.address)
    host = np.arange(3_000_000)

    def cut_repeatedly():
        channel = lease_of(gpu)._channel
        for turn in range(25):
            time.sleep(0.04)
            before = channel._connection
            proxy.cut()
            time.sleep(turn / 5000)
            proxy.cut()  # while it connects again
            # A lender gives up on a borrower that has hung up and stays away.
            until(lambda before=before: channel._connection is not before or channel.lost)

    with laptop.borrow() as gpu, ThreadPoolExecutor(1) as other:
        total, rounds, cutting = gpu.xp.zeros_like(gpu.xp.asarray(host)), 0, other.submit(cut_repeatedly)
        while not cutting.done():
            total += gpu.xp.asarray(host)
            rounds += 1
            assert np.array_equal(total.get(), host * rounds)
        assert len(lender.ask(actions.GetStatus()).leases) == 1


@pytest.mark.parametrize(
    ("event", "says"),
    [
        (lambda lender: lender.cli("unshare"), "stopped sharing its CPU"),
        (lambda lender: lender.cli("quit"), "shut NearGPU down"),
        (lambda lender: lender.cli("end", lender.json("status")["leases"][0]["id"]), "ended this lease"),
        (lambda lender: lender.cli("unpair", lender.json("status")["leases"][0]["peer"]), "no longer paired"),
        (lambda lender: lender.node.kill(), "stopped sharing or shut down"),
    ],
    ids=["unshare", "quit", "end", "unpair", "node killed"],
)
def test_a_lender_that_goes_away_in_mid_call_raises_lender_lost_and_leaves_no_worker(pair, event, says):
    lender, laptop = pair
    with laptop.borrow(grace=MAX_GRACE_S) as gpu, ThreadPoolExecutor(1) as other:  # neither end waits for it
        worker, result = worker_of(lender), keep_busy(gpu)
        happening = other.submit(event, lender)
        for _ in range(2):
            with pytest.raises(neargpu.LenderLost, match=says) as raised:
                result.get()
        happening.result()
    assert lender.name in str(raised.value)
    until(lambda: is_gone(worker))


@posix
def test_a_call_far_longer_than_the_grace_period_is_not_a_dead_lender(hollow, machine, capsys):
    rig, laptop = Rig(machine("den", start=False)), machine("laptop")
    laptop.attach_to(rig.machine.start("--port", "0"))
    with laptop.borrow(grace=0) as gpu:  # the call holds the GIL, as some kernels do
        assert rig.intrude(gpu, "import ctypes; result = ctypes.PyDLL(None).sleep(4)") == 0
    assert capsys.readouterr().err == ""


def test_unpairing_on_the_borrower_ends_its_leases_and_the_lenders_record(pair):
    lender, laptop = pair
    with laptop.borrow() as gpu:
        laptop.cli("unpair", lender.name.upper())
        with pytest.raises(neargpu.LenderLost, match="no longer paired"):
            gpu.synchronize()
    assert lender.json("status")["pairings"] == laptop.json("status")["pairings"] == []
    assert laptop.json("status")["attached"] == []


@posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_and_leaves_the_parents_lease_alone(gpu):
    a = gpu.xp.zeros(1)
    a += 1  # still queued at the fork
    context = multiprocessing.get_context("fork")
    errors = context.SimpleQueue()

    def child():
        try:
            a.get()
        except neargpu.Error as error:
            errors.put(error)
        gpu.close()

    process = context.Process(target=child)
    process.start()
    assert "forked process" in str(errors.get())
    process.join()
    assert (process.exitcode, a.item()) == (0, 1)


def test_errors_keep_their_types_between_processes(gpu):
    with pytest.raises(neargpu.Error) as raised:
        singular(gpu).get()
    queue = multiprocessing.SimpleQueue()
    queue.put(raised.value)
    assert type(queue.get()) is type(raised.value)
