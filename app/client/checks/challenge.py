"""Times work that a lender cannot do beforehand and dare not skip, which gives a lower bound on a device's speed.

The lender holds two matrices of whole numbers, so small that float32 gets their product exactly in any order, and too
long for TF32. In each round it is sent fresh signs for the rows of the right one, multiplies, and keeps the largest
entry of each row: a sum could be had without the product. The clock runs from the first signs to the digest of all
those maxima. Only then are they downloaded, and rows drawn at random are computed again here.
"""

import hashlib
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ...exact.freivalds import is_product_of_whole, whole_matrices
from ..exact.record import accuse
from ..gpu import Gpu, lease_of
from .matrices import Kept, Matrices, Matrix

SPOT_CHECKS = 459  # catch a lender that gets 1% of the rows wrong, 99 times in 100

_GLANCE = 16  # spot checks of a run whose time does not become the speed
_SENT_ROWS = 256  # of the left matrix. The rest are copies with other signs, which spares the link
_MOST_ENTRIES = 2**24  # in one matrix, which any WebGPU device can bind
_MOST_ROUNDS = 128
_RUNS, _RUN_S, _LONGEST_RUN_S = 3, 0.15, 1.0
_RUN_TRIPS = 40  # a run lasts this many round trips, since it includes two
_ROUNDS_IN_A_RUN = 10  # matrices grow while so many rounds would fit
_UPLOAD_S, _DOWNLOAD_S = 0.7, 0.1  # of the link's time, for one matrix and for one run's maxima
_MARGIN = 8  # between a lender's account of its time and ours


class Link(NamedTuple):
    round_trip_s: float
    up_bytes_per_s: float
    down_bytes_per_s: float


class Run(NamedTuple):
    signs: Matrix  # a row for each round
    maxima: Matrix
    seconds: float  # by this machine's clock
    claimed_s: float  # of the device's time, by the lender's account when it said that the work was done

    @property
    def flops(self) -> float:
        return float(2 * self.maxima.size * self.signs.shape[1] ** 2 / self.seconds)


class Speed(NamedTuple):
    flops: float
    side: int
    spot_checks: int
    doubt: str | None


def _signs(rows: int, columns: int) -> Matrix:
    return np.random.default_rng().integers(0, 2, (rows, columns), np.int8).astype(np.float32) * 2 - 1


class Challenge:
    """Two matrices on the device. Call `set_rows` before `run`."""

    def __init__(self, gpu: Gpu, there: Matrices, side: int) -> None:
        self._gpu, self._there = gpu, there
        self._left, self._right = whole_matrices(min(side, _SENT_ROWS), side, side)
        self._sent, self._kept_right = there.upload(self._left), there.upload(self._right)
        self._kept_left: Kept | None = None
        self._copy_signs = _signs(0, side)

    def check_whole_product(self) -> None:
        found = self._there.download(self._there.matmul(self._sent, self._kept_right))
        if not is_product_of_whole(self._left, self._right, found):
            raise accuse(lease_of(self._gpu), "multiplied two matrices wrongly")

    def set_rows(self, rows: int) -> None:
        there, (sent_rows, side) = self._there, self._left.shape
        self._kept_left = None  # first, so that both are never on the device
        self._copy_signs = _signs(rows // sent_rows, side)
        self._kept_left = there.join([there.scale(self._sent, signs[None]) for signs in self._copy_signs])

    def run(self, rounds: int, spot_checks: int = _GLANCE) -> Run:
        there, signs, parts = self._there, _signs(rounds, len(self._right)), []
        assert self._kept_left is not None
        before = there.wait()
        started = perf_counter()
        for column in signs[..., None]:
            parts.append(there.row_maxima(there.matmul(self._kept_left, there.scale(self._kept_right, column))))
        kept = there.join(parts)
        done = there.wait()
        promised = there.digest(kept)
        seconds = perf_counter() - started
        maxima = there.download(kept).reshape(rounds, -1)
        if hashlib.sha256(maxima.data).digest() != promised:
            raise accuse(lease_of(self._gpu), "sent other results than those that it had vouched for")
        claimed_s = max(done.busy_total_s - before.busy_total_s, done.device_total_s - before.device_total_s)
        self.spot_check(run := Run(signs, maxima, seconds, claimed_s), spot_checks)
        return run

    def spot_check(self, run: Run, count: int) -> None:
        drawn = np.random.default_rng().choice(run.maxima.size, min(count, run.maxima.size), replace=False)
        rounds, rows = np.unravel_index(drawn, run.maxima.shape)
        copies, originals = np.divmod(rows, len(self._left))
        left = self._left[originals] * self._copy_signs[copies] * run.signs[rounds]
        if not np.array_equal((left @ self._right).max(1), run.maxima[rounds, rows]):
            raise accuse(lease_of(self._gpu), "gave wrong answers to timed work")


def doubt_about(runs: list[Run], link: Link) -> str | None:
    """It is no proof: a stalled link, a loaded machine or a pause for the owner would look the same, if it lasted."""

    def share(run: Run) -> float:
        waited_s = run.seconds - 2 * link.round_trip_s - run.signs.nbytes / link.up_bytes_per_s
        return max(run.claimed_s, 0) / waited_s if waited_s > 0 else 1

    most = max(map(share, runs))
    if most * _MARGIN >= 1:
        return None
    words = "under 1%" if most < 0.01 else f"only {most:.0%}"
    return f"reported {words} of the time that its work took, {len(runs)} times running"


def _shapes(sides: list[int], room: int, link: Link) -> Iterator[tuple[int, int]]:
    """Yield ever more work for one round, as sides and rows. Where the link holds the side back, the rows grow."""

    def fits(side: int, rows: int) -> bool:
        # Both matrices, the signed one and the product, and half as much again for an allocator's rounding.
        return rows * side <= _MOST_ENTRIES and 6 * side * (2 * side + 2 * rows + _SENT_ROWS) <= room

    side = sides[0]
    yield side, side
    for larger in sides[1:]:
        if 4 * larger**2 <= _UPLOAD_S * link.up_bytes_per_s and fits(larger, larger):
            yield (side := larger), side
    yield from ((side, rows) for rows in (4 * side, 16 * side) if fits(side, rows))


def measure_speed(gpu: Gpu, there: Matrices, sides: list[int], room: int, link: Link) -> Speed:
    """Raise CheckFailed if any result is wrong."""
    run_s = min(max(_RUN_S, _RUN_TRIPS * link.round_trip_s), _LONGEST_RUN_S)

    def round_s(run: Run) -> float:
        return max(run.seconds - 2 * link.round_trip_s, run.seconds / 100) / len(run.signs)

    held_side = 0
    challenge: Any = None
    for side, rows in _shapes(sides, room, link):
        if side != held_side:
            challenge = None  # so that its matrices go first
            challenge, held_side = Challenge(gpu, there, side), side
            challenge.check_whole_product()
        challenge.set_rows(rows)
        # The first try may compile kernels, and any may meet a hiccup.
        if all((each_s := round_s(challenge.run(1))) > run_s / _ROUNDS_IN_A_RUN for _ in range(3)):
            break
    # The maxima are on the device twice while they are joined.
    most = max(1, min(_MOST_ROUNDS, int(_DOWNLOAD_S * link.down_bytes_per_s) // (4 * rows), room // (64 * rows)))
    rounds = 0
    while True:
        rounds = min(most, max(rounds + 1, round(run_s / each_s)))
        each_s = round_s(first := challenge.run(rounds))
        if first.seconds > run_s / 2 or rounds == most:
            break
    runs = [first, *(challenge.run(rounds) for _ in range(_RUNS - 1))]
    fastest = max(runs, key=lambda run: run.flops)
    challenge.spot_check(fastest, SPOT_CHECKS)
    return Speed(fastest.flops, side, min(SPOT_CHECKS, fastest.maxima.size), doubt_about(runs, link))
