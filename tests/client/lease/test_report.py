"""The report's parts, against truths that the test sets up. Speed itself is the benchmark's business."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from neargpu.api import actions
from neargpu.client.gpu import lease_of
from neargpu.client.lease.meter import Meter
from neargpu.protocol.addresses import Address
from neargpu.protocol.lease import Reply
from testbed.machine import until
from testbed.proxy import Proxy
from tests.client.lease.test_lease import worker_of


def test_counts_and_wait_sites(laptop):
    with laptop.borrow() as gpu:
        a = gpu.xp.asarray(np.ones(100_000)) * 2
        for _ in range(3):
            a[:10].get(), (line := sys._getframe().f_lineno)
        report = gpu.report()
    assert (report.ops, report.waits, report.bytes_up, report.bytes_down) == (5, 3, 800_000, 240)
    assert [(site.site.rpartition("test_")[2], site.waits) for site in report.wait_sites] == [(f"report.py:{line}", 3)]
    assert list(report["seconds"]) == "startup script dispatch transfer network lender device outage".split()
    assert dict(report.seconds) == report["seconds"] and "device" in report.seconds and "ops" in report
    assert report.overhead == pytest.approx(1 - (report.seconds.script + report.seconds.device) / report.wall_s)


@pytest.mark.calm
def test_the_parts_add_up_to_a_stopwatch_and_each_lands_in_its_place(pair):
    started = time.perf_counter()
    with pair[1].borrow() as gpu:
        opened = time.perf_counter()
        time.sleep(0.3)
        slept = time.perf_counter()
        gpu.xp.sort(gpu.xp.random.rand(10_000_000))
        gpu.synchronize()
        finished, report = time.perf_counter(), gpu.report()
    assert sum(report.seconds.values()) == pytest.approx(finished - started, abs=0.03)
    assert report.seconds.startup == pytest.approx(opened - started, abs=0.05)
    assert report.seconds.script == pytest.approx(slept - opened, abs=0.05)
    assert report.seconds.device == pytest.approx(finished - slept, rel=0.15)
    assert report.device_busy_s == pytest.approx(finished - slept, rel=0.15)


@pytest.mark.calm
def test_work_that_overlaps_the_script_is_busy_time_and_not_waiting(pair):
    lender, laptop = pair
    with laptop.borrow() as gpu:
        worker = worker_of(lender)
        gpu.xp.sort(gpu.xp.random.rand(10_000_000))
        until(lambda: worker.cpu_percent(0.1) > 20)
        until(lambda: worker.cpu_percent(0.2) == 0)
        gpu.synchronize()
        report = gpu.report()
    assert report.seconds.device < 0.05 * report.device_busy_s


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals")
@pytest.mark.calm
def test_failed_and_interrupted_work_is_still_the_devices(pair):
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pair[1].borrow() as gpu:
        singular = gpu.xp.linalg.inv(gpu.xp.zeros((3000, 3000)))
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        for error in (KeyboardInterrupt, np.linalg.LinAlgError):
            with pytest.raises(error):
                singular.get()
        seconds = gpu.report().seconds
    signal.signal(signal.SIGUSR1, previous)
    assert seconds.lender + seconds.network + seconds.transfer < 0.15 * seconds.device


@pytest.mark.calm
def test_waits_that_overlap_count_once(pair):
    lender, laptop = pair
    with laptop.borrow() as gpu, ThreadPoolExecutor(4) as threads:
        worker = worker_of(lender)
        worker.suspend()
        threading.Timer(0.5, worker.resume).start()
        started = time.perf_counter()
        list(threads.map(lambda _: gpu.synchronize(), range(4)))
        elapsed, meter = time.perf_counter() - started, lease_of(gpu).meter
        assert meter.inside_s - meter.blocked.startup <= elapsed
        assert gpu.report().seconds.lender == pytest.approx(elapsed, rel=0.15)


@pytest.mark.calm
def test_network_through_a_proxy_that_adds_ten_milliseconds(pair):
    lender, laptop = pair
    laptop.reach_lender_at(Proxy(laptop, Address("127.0.0.1", lender.ask(actions.GetStatus()).port), 0.010).address)
    with laptop.borrow() as gpu:
        started = time.perf_counter()
        for number in range(100):
            assert (gpu.xp.asarray(number) + 1).item() == number + 1
        elapsed, report = time.perf_counter() - started, gpu.report()
    # The delay is a lower bound on the truth, and the stopwatch an upper one however busy this machine is.
    assert 100 * 0.010 <= report.seconds.network <= elapsed
    assert report.seconds.network > 0.85 * elapsed and report.seconds.transfer == 0


@pytest.mark.calm
def test_transfer_on_a_link_shaped_to_100_megabits(lan):
    lender, laptop = lan.host("den").start(), lan.host("laptop").start()
    laptop.attach_to(lender)
    for host in (lender, laptop):
        host.shape("100mbit", burst="32kb")
    with laptop.borrow() as gpu:
        for size in (1_000_000, 12_000_000):  # one fits the socket's buffer, one overflows the window
            assert gpu.xp.asarray(np.ones(size, np.uint8)).get().sum() == size
        report = gpu.report()
    assert report.seconds.transfer == pytest.approx(26e6 * 8 / 100e6, rel=0.15)
    assert report.seconds.network < 0.05 * report.seconds.transfer


def test_time_blocked_behind_a_busy_device_is_not_called_transfer():
    meter = Meter(0.0)
    meter.opened("device", 0.001)
    meter.book_sending(2.0, stalled_s=1.5)
    meter.book_wait(0.001, 0.0, 0.0, Reply(1, device_total_s=1.2))
    assert (meter.blocked.transfer, meter.blocked.device, meter.blocked.lender) == pytest.approx((0.5, 1.2, 0.3))


def test_an_outage_is_left_out_until_the_call_that_waited_through_it_has_ended(monkeypatch):
    now = 0.0
    monkeypatch.setattr("neargpu.client.lease.meter.perf_counter", lambda: now)
    meter = Meter(now)
    for calls in range(2):
        now += 3
        meter.enter()
        for _ in range(2):
            now += 5
            meter.book_outage(5)
            seconds = meter.report().seconds
            assert (seconds.script, seconds.outage) == (3 * (calls + 1), 10 * calls)
        meter.leave()
        seconds = meter.report().seconds
        assert (seconds.script, seconds.outage) == (3 * (calls + 1), 10 * (calls + 1))


def test_a_programs_figures_reach_its_node(pair):
    laptop = pair[1]
    with laptop.borrow() as gpu:
        gpu.xp.asarray(np.ones(1_000_000)).sum().get()
        until(lambda: any(each.running and each.report.waits for each in laptop.ask(actions.GetSnapshot()).activity))
    (activity,) = laptop.ask(actions.GetSnapshot()).activity
    assert (activity.running, activity.report.bytes_up) == (False, 8_000_000)
    until(lambda: max(each.bytes_up for each in laptop.ask(actions.GetSnapshot()).activity[0].traffic) > 1e6)
