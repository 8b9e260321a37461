"""The test drive: on a real lease, times a wait, the link and a matmul here, and checks and times the device."""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from time import perf_counter

import numpy as np

from ...api.actions import PostTrial
from ...api.formatting import failure_words
from ...api.records import TEST_DRIVE, Trial
from ...control.client import Control
from ...errors import CheckFailed, Error, SetupError, StoreError, Unsupported
from ...protocol.devices import ARRAYS, WEBGPU
from ..exact.record import accuse, record_speed
from ..gpu import Gpu, lease_of
from ..opening import Needs, open_lease
from .challenge import Link, measure_speed
from .known_answers import check_known_answers
from .matrices import Matrices, Matrix

_WAITS, _WAITS_S = 500, 1.0  # whichever comes first
_TRANSFER_S = 0.6
_MATMUL_S = 0.2
_SIDES = (256, 512, 1024, 2048, 4096)
_LONG_ENOUGH_S = 0.05  # for one matmul here, or one block over the link
_COPIES = 8  # matrices on the device at once, with room to spare


def _timed(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def _each_s(work: Callable[[], object], finish: Callable[[], object], for_s: float) -> float:
    """Return the time that `work` takes, from the first run of repeats that lasts long enough."""
    repeats = 1
    while True:
        started = perf_counter()
        for _ in range(repeats):
            work()
        finish()
        elapsed = perf_counter() - started
        if elapsed > for_s / 2:
            return elapsed / repeats
        repeats = min(8 * repeats, int(repeats * for_s / elapsed) + 1)


def _random(side: int) -> Matrix:
    return np.random.default_rng(side).standard_normal((side, side), np.float32)


def _measure(gpu: Gpu, trial: Trial) -> Iterator[None]:
    """Fill in the trial, and pause after each figure."""
    there = Matrices(gpu)
    room = min(gpu.device.memory_limit or 2**62, gpu.device.memory_free or 2**62)
    sides = [side for side in _SIDES if _COPIES * 4 * side**2 <= room] or [_SIDES[0] // 2]

    there.upload(_random(sides[0]))  # starts the engine
    there.wait()
    deadline = perf_counter() + _WAITS_S
    timely = itertools.takewhile(lambda count: count < 5 or perf_counter() < deadline, range(_WAITS))
    waits = sorted(1000 * _timed(there.wait) for _ in timely)
    trial.round_trip_ms = 1000 * lease_of(gpu).meter.round_trip_s
    trial.wait_median_ms, trial.wait_p99_ms = statistics.median(waits), waits[int(0.99 * len(waits))]
    yield

    def send() -> None:
        there.upload(block)

    for side in sides:
        block = _random(side)
        if _each_s(send, there.wait, 0) > _LONG_ENOUGH_S:
            break
    trial.up_bytes_per_s = block.nbytes / _each_s(send, there.wait, _TRANSFER_S)
    yield
    returned = np.zeros_like(block)
    fetch = functools.partial(there.download, there.upload(block), returned)
    there.wait()
    down_s = _each_s(fetch, lambda: None, _TRANSFER_S)
    del fetch  # and with it the matrix on the device
    if not np.array_equal(returned, block):
        raise accuse(lease_of(gpu), "sent back other bytes than it was given")
    trial.down_bytes_per_s = block.nbytes / down_s
    yield

    def multiply_here() -> Matrix:
        return matrix @ matrix

    for side in (side for side in sides if side <= 2 * len(block)):
        matrix = _random(side)
        if min(_timed(multiply_here) for _ in range(2)) > _LONG_ENOUGH_S:
            break
    trial.matmul_size, trial.matmul_here_s = len(matrix), _each_s(multiply_here, lambda: None, _MATMUL_S)
    yield

    try:
        if {ARRAYS, WEBGPU}.isdisjoint(gpu.device.engines):
            raise Unsupported("Only PyTorch drives it, and that has no exact arithmetic.")
        trial.known_answers = check_known_answers(gpu)
    except (SetupError, Unsupported) as error:
        trial.known_answers, trial.no_known_answers = 0, str(error)
    yield
    link = Link(trial.round_trip_ms / 1000, trial.up_bytes_per_s, trial.down_bytes_per_s)
    speed = measure_speed(gpu, there, sides, room, link)
    trial.checked_flops, trial.challenge_size, trial.spot_checks, trial.doubt = speed
    try:
        flops_here = 2 * trial.matmul_size**3 / trial.matmul_here_s
        trial.warning = failure_words(record_speed(lease_of(gpu), speed.flops, speed.doubt, flops_here))
    except StoreError as error:
        trial.warning = f"The speed was not stored. {error}"
    yield


def test_drive(target: str | None) -> Iterator[Trial]:
    """Yield the trial once the lease is open, and with each new figure. A failed check is yielded, then raised."""
    failure = None
    with Gpu(open_lease(target, None, None, TEST_DRIVE, Needs(wakes=True))) as gpu:
        lease = lease_of(gpu)
        trial = Trial(peer_id=lease.lender.id, device=gpu.device.id, label=lease.label)
        yield trial
        try:
            for _ in _measure(gpu, trial):
                yield trial
        except CheckFailed as error:
            failure, trial.failure = error, str(error)
            lease_of(gpu).close(finish=False)
            yield trial
    with contextlib.suppress(Error):  # the panel sets a program's throughput against it
        Control()(PostTrial(trial), 1)
    if failure is not None:
        raise failure
