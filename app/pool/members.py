"""Keeps a lease and a Dask worker for each of a pool's devices, as neighbours come and go."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from ..api.records import PoolShare
from ..client.gpu import Gpu
from ..client.lease.slot import Retry
from ..client.registry import Registry
from ..errors import Error, LenderLost
from ..protocol.limits import CONNECT_S
from ..store.targets import Target, identity
from .jobs import Jobs
from .membership import Seat, Stay
from .per_device import forget_ended_leases
from .tasks import confine

if TYPE_CHECKING:
    from .dask.cluster import Cluster
    from .dask.internals import Worker

_LOOK_S = 0.1  # at the leases
_READ_S = 0.5  # the attachments


def _say(news: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        start = "\r" if sys.stderr.isatty() else ""  # over a progress bar
        sys.stderr.write(f"{start}neargpu: {news}\n")


class Roster:
    def __init__(self, registry: Registry, wanted: Callable[[], list[Target]], grace_s: float) -> None:
        self.seats: list[Seat] = []  # in the order of "cuda"
        self._registry, self._wanted, self._grace_s = registry, wanted, grace_s
        self._firsts: dict[tuple[str, str], Seat] = {}  # by lender and device
        self._threads: list[threading.Thread] = []
        self._closing = threading.Event()
        self._started = False

    def present(self) -> list[Stay]:
        return [stay for seat in self.seats if (stay := seat.present)]

    def start(self, cluster: "Cluster", jobs: Jobs, share: Callable[[Stay], PoolShare]) -> None:
        """Return once every device has been tried. If none has joined, raise the reason."""
        self._cluster, self._jobs, self._share = cluster, jobs, share
        self._read_wanted()
        while not all(seat.stays or seat.trouble or seat.twin for seat in self.seats):
            self._closing.wait(_LOOK_S / 10)
        if not any(seat.stays for seat in self.seats):
            first = self.seats[0].trouble
            raise first if first and len(self.seats) == 1 else LenderLost(f"No device can join the pool.{self._why()}")
        self._started = True
        for seat in self.seats:
            if not (seat.stays or seat.twin):
                _say(f"The pool starts without {seat.target[0].name}. {seat.trouble}")
        self._spawn(self._watch)

    def close(self) -> None:
        self._closing.set()
        deadline = monotonic() + CONNECT_S  # a thread that is still dialling gives its lease back by itself
        for thread in self._threads:
            thread.join(max(0.0, deadline - monotonic()))

    def _spawn(self, work: Callable[..., None], *args: object) -> None:
        thread = threading.Thread(target=work, args=args, name="neargpu-pool", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _read_wanted(self) -> None:
        wanted = {identity(target): target for target in self._wanted()}
        for seat in self.seats:
            target = wanted.pop(identity(seat.target), None)
            seat.target, seat.wanted = target or seat.target, target is not None
        for target in wanted.values():
            seat = Seat(self._registry.index_of(target), target)
            self.seats = sorted([*self.seats, seat], key=lambda each: each.index)
            self._spawn(self._keep, seat)

    def _watch(self) -> None:
        read_at = served_at = monotonic()
        while not self._closing.wait(_LOOK_S):
            now, present = monotonic(), self.present()
            if now - read_at > _READ_S:
                read_at = now
                self._jobs.end_dropped()
                with contextlib.suppress(Error, OSError):  # a file that is being edited
                    self._read_wanted()
            # A lease that is reconnecting spends the same grace period, not one of its own.
            if not self._jobs.waiting or any(stay.gpu.lease.state != "reconnecting" for stay in present):
                served_at = now
            elif not present and now - served_at >= self._grace_s:
                self._give_up()

    def _give_up(self) -> None:
        jobs, why = self._jobs.open, self._why()
        if any(job.running or job.choosy for job in jobs):  # these are about to end by themselves
            return
        for job in jobs:
            message = f"No lender has been in the pool for {self._grace_s:.0f} s, so its work cannot go on.{why}"
            self._jobs.end(job, error=LenderLost(message))

    def _why(self) -> str:
        return "".join(f"\n  {seat.trouble}" for seat in self.seats if seat.trouble)

    def _keep(self, seat: Seat) -> None:
        retry = Retry()
        while not (self._closing.is_set() or seat.twin):
            if seat.wanted and retry.take_turn(seat.target):
                try:
                    self._stay(seat)
                except Exception as error:
                    seat.trouble = error
                retry.put_off(seat.trouble)
            self._closing.wait(_LOOK_S)
        self._closing.wait()
        self._registry.slots[seat.index].drop_unless_held()

    def _stay(self, seat: Seat) -> None:
        """Open a lease, and work with it until it is lost, detached or no longer needed."""
        slot = self._registry.slots[self._registry.index_of(seat.target)]
        gpu = Gpu(lease := slot.hold(self._grace_s))
        stay, name = Stay(gpu), lease.label
        joined, share = threading.Event(), functools.partial(self._share, stay)

        def run_job(number: int) -> bool:
            joined.wait()
            return self._jobs.run(stay, number)

        try:
            seat.twin = self._firsts.setdefault((stay.lender, gpu.device.uuid or gpu.device.id), seat) is not seat
            if seat.twin:
                return
            prepare = functools.partial(confine, self._registry, seat.index)
            worker = self._cluster.add_worker(f"cuda:{seat.index} {gpu.peer}", prepare, run_job)
            if worker is None:
                return
            lease.panel.pool_share = share
            stay.worker, seat.trouble = worker.address, None
            seat.stays.append(stay)
            joined.set()
            if self._started:
                _say(f"{name} has joined the pool.")
            self._tend(seat, stay, worker)
            stay.worker = None
            if not self._closing.is_set():
                seat.lost += lease.over
                seat.trouble = lease.ending or LenderLost(
                    f"{name} was detached", "Attach it again with `neargpu attach`."
                )
                _say(f"{name} has left the pool: {seat.trouble.what}.")
                self._cluster.remove_worker(worker, self._closing.is_set)
                self._jobs.someone_left()
        finally:
            slot.release(lease)
            if stay in seat.stays:
                lease.panel.leave_pool(share)
            forget_ended_leases()

    def _tend(self, seat: Seat, stay: Stay, worker: "Worker") -> None:
        """Until the stay is to end, keep tasks from a lender that is silent or paused, if another is not."""
        was_taking = was_ready = True
        while not self._closing.wait(_LOOK_S) and seat.wanted and stay.working:
            ready = stay.ready
            taking = ready or not any(other.ready for other in self.present())
            if taking != was_taking:
                worker.take_tasks(taking)
            if was_ready and not ready:
                self._jobs.someone_left()
            was_taking, was_ready = taking, ready
