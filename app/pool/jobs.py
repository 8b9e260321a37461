"""What a pool owes its callers: each job's attempts, its second opinion, and its end."""

import contextlib
import functools
import itertools
import random
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ..client.gpu import Gpu
from ..errors import BadInput, CheckFailed, Error, Unsupported
from .compare import difference
from .membership import Membership
from .tasks import ATTEMPTS, gave_up, run_on

if TYPE_CHECKING:
    from .dask.cluster import Cluster

LEFT = object()  # the result of a job whose only device has left

_unforeseeable = random.SystemRandom()  # a lender must not know which tasks are repeated


class _Serving(threading.local):
    jobs: "Jobs | None" = None  # whose tasks this thread runs


_serving = _Serving()


class _Future(Future[Any]):
    """Refuses a wait from one of the same pool's tasks, which could last for ever."""

    def __init__(self, jobs: "Jobs") -> None:
        super().__init__()
        self._jobs = weakref.ref(jobs)

    def result(self, timeout: float | None = None) -> Any:
        if timeout is None and not (self.running() or self.done()) and (jobs := self._jobs()):
            jobs.refuse_a_task()
        return super().result(timeout)


@dataclass(eq=False)
class Job:
    number: int
    task: Callable[[Gpu], Any]
    only: Membership | None
    repeat: bool
    future: Future[Any]
    ticket: Any = None
    running: bool = False
    losses: int = 0
    unrepeated: bool = False  # for want of a second lender
    first: tuple[Membership, Any] | None = None  # a result that awaits a second lender's

    @property
    def pinned(self) -> bool:
        return self.only is not None or self.first is not None

    def suits(self, membership: Membership) -> bool:
        return self.only in (None, membership) and (self.first is None or self.first[0].lender != membership.lender)


class Jobs:
    def __init__(
        self, cluster: "Cluster", present: Callable[[], list[Membership]], repeat: float, tolerance: float
    ) -> None:
        self.total = self.ended = self.failed = 0
        self.repeated = self.unrepeated = 0
        self._cluster, self._present = cluster, present
        self._repeat, self._tolerance = repeat, tolerance
        self._open: dict[int, Job] = {}
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._closed = False

    @property
    def open(self) -> list[Job]:
        with self._lock:
            return [*self._open.values()]

    @property
    def waiting(self) -> bool:
        return bool(self._open)

    def add(self, tasks: Sequence[Callable[[Gpu], Any]], only: Membership | None = None) -> list[Job]:
        repeat = self._repeat if only is None else 0.0
        jobs = [
            Job(next(self._numbers), task, only, repeat > 0 and _unforeseeable.random() < repeat, _Future(self))
            for task in tasks
        ]
        try:
            self._enter(jobs, only)
        except BaseException:  # such as Ctrl-C. Nothing would ever run them, and `close` would wait
            self.abandon(jobs)
            raise
        return jobs

    def _enter(self, jobs: list[Job], only: Membership | None) -> None:
        with self._lock:
            if self._closed:
                raise BadInput("This pool is closed. Give it work inside its `with` block, or start another.")
            for job in jobs:
                self._open[job.number] = job
                self.total += 1
                job.future.add_done_callback(functools.partial(self._notice_cancel, job.number))
            if only is None and jobs:
                for job, ticket in zip(jobs, self._cluster.submit([job.number for job in jobs]), strict=True):
                    job.ticket = ticket
        for job in jobs if only else ():
            self._place(job)

    def refuse_a_task(self) -> None:
        if _serving.jobs is self:
            raise Unsupported("A task cannot wait for its own pool, whose devices are all taken. Do this outside it.")

    def run(self, membership: Membership, number: int) -> bool:
        """In a worker's thread. Return False to have Dask give the job to another worker."""
        with self._lock:
            job = self._open.get(number)
            if job is None or job.running or not job.suits(membership):  # Dask may repeat what it has lost track of
                return True
            if not membership.working:
                return False
            if not (job.future.running() or job.future.set_running_or_notify_cancel()):
                self._take_out(job)
                return True
            job.running = True
        started, _serving.jobs = perf_counter(), self
        try:
            result = run_on(membership.gpu, job.task)
        except BaseException as error:
            membership.busy_s += perf_counter() - started
            return self._on_failure(job, membership, error)
        membership.busy_s += perf_counter() - started
        membership.done += 1
        self._delivered(job, membership, result)
        return True

    def _on_failure(self, job: Job, membership: Membership, error: BaseException) -> bool:
        # A task may have wrapped the loss in an error of its own, so the lease is what tells.
        if membership.lease.over:
            job.losses += 1
            if job.losses < ATTEMPTS:
                job.running = False
                return False
            error = gave_up(error)
        with contextlib.suppress(Exception):
            error.add_note(f"The task ran on {membership.lease.label}.")
        self.end(job, error=error)
        return True

    def _delivered(self, job: Job, membership: Membership, result: Any) -> None:
        if not job.repeat:
            self.end(job, result)
        elif job.first is None:
            job.first, job.running = (membership, result), False
            self._place(job)
        else:
            self.repeated += 1
            self.end(job, job.first[1], self._disagreement(*job.first, membership, result))

    def _disagreement(self, one: Membership, first: Any, other: Membership, second: Any) -> Exception | None:
        try:
            found = difference(first, second, self._tolerance)
        except Exception as error:
            return BadInput(f"This task's results cannot be compared ({error}). Return arrays, numbers or text.")
        if found is None:
            return None
        return CheckFailed(
            f"{one.gpu.peer} and {other.gpu.peer} disagree on one task: {found}. One of them is wrong, unless the task "
            "draws unseeded random numbers or needs a larger tolerance. neargpu.verify and `neargpu bench` can tell."
        )

    def _place(self, job: Job) -> None:
        """Tell Dask which workers may run a job that not all may. With none, the job ends as it stands."""
        with self._lock:
            if job.running or job.number not in self._open:
                return
            at_hand = [
                membership for membership in self._present() if job.suits(membership) and (job.only or membership.ready)
            ]
            workers = [worker for membership in at_hand if (worker := membership.worker)]
            if workers:
                (job.ticket,) = self._cluster.submit([job.number], workers)
                return
            self.unrepeated += job.first is not None and not job.unrepeated
            job.unrepeated = job.first is not None
        self.end(job, LEFT if job.first is None else job.first[1])

    def someone_left(self) -> None:
        """Call it also when a lender stops being ready."""
        for job in self.open:
            if job.pinned:
                self._place(job)

    def end_dropped(self) -> None:
        """Nobody must wait for a job that Dask has given up. Looking costs time, so only while nothing runs."""
        jobs = self.open
        for job in () if any(job.running for job in jobs) else jobs:
            if getattr(job.ticket, "status", "") in ("error", "cancelled") and not job.running:
                self.end(
                    job, error=Error("Dask has dropped this task, as after pool.client.restart(). Submit it again.")
                )

    def end(self, job: Job, result: Any = None, error: BaseException | None = None) -> None:
        with self._lock:
            if not (self._take_out(job) and (job.future.running() or job.future.set_running_or_notify_cancel())):
                return
            self.failed += error is not None and not isinstance(error, CancelledError)
        if error is None:
            job.future.set_result(result)
        else:
            job.future.set_exception(error)

    def abandon(self, jobs: Sequence[Job]) -> None:
        """A task that has begun runs to its end, unheard."""
        for job in jobs:
            if not job.future.cancel():
                self.end(job, error=CancelledError())

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.abandon(self.open)

    def _notice_cancel(self, number: int, future: Future[Any]) -> None:
        if future.cancelled() and (job := self._open.get(number)):
            self.end(job)

    def _take_out(self, job: Job) -> bool:
        found = self._open.pop(job.number, None) is not None
        job.ticket = None
        self.ended += found
        return found
