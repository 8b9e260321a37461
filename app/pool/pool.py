"""`neargpu.Pool`: ordinary functions, each run on whichever borrowed device is free."""

import atexit
import concurrent.futures
import contextlib
import functools
import numbers
import queue
import secrets
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from time import perf_counter
from types import TracebackType
from typing import Any, Self, TypeVar

from ..api.formatting import duration
from ..api.records import PoolShare
from ..client.gpu import Gpu
from ..client.lease.progress import Line, bar
from ..client.opening import parse_grace
from ..errors import BadInput
from ..system import after_fork
from ..text import counted
from .choice import choose
from .dask.needs import require_dask
from .jobs import LEFT, Job, Jobs
from .members import Members
from .membership import Membership
from .per_device import PerDevice
from .report import DeviceReport, PoolReport
from .tasks import ATTEMPTS, gave_up

T = TypeVar("T")

_REDRAW_S = 0.1
_BAR_AFTER_S = 0.5

_open: set["Pool"] = set()


class Pool:
    """Every attached device, or `targets`, with a thread of this process for each.

    A task is a function whose first argument is its `Gpu`. In it, "cuda" and CuPy mean that device too, unless
    `activate` is False. Work waits for `grace` seconds when no lender is left. A share `repeat` of the tasks runs again
    on a second lender, and floats in the two results may differ by `tolerance` times the largest in their array.
    """

    def __init__(
        self,
        *targets: str,
        grace: float | None = None,
        repeat: float = 0.0,
        tolerance: float = 1e-3,
        progress: bool | None = None,
        activate: bool = True,
    ) -> None:
        grace_s = parse_grace(grace)
        for name, share in (("repeat", repeat), ("tolerance", tolerance)):
            if not (isinstance(share, numbers.Real) and 0 <= float(share) <= 1):
                raise BadInput(f"{name}={share!r} is not a fraction. Give a number from 0 to 1.")
        require_dask()
        from .dask.cluster import Cluster

        registry, wanted = choose(targets, activate)
        self._progress = progress
        self._id = secrets.token_hex(8)
        self._started, self._ended = perf_counter(), 0.0
        self._cluster = Cluster(grace_s)
        self._members = Members(registry, wanted, grace_s)
        self._jobs = Jobs(self._cluster, self._members.present, float(repeat), float(tolerance))
        _open.add(self)
        atexit.unregister(_close_all)
        atexit.register(_close_all)  # after Dask's handlers, so that it runs before them
        try:
            self._members.start(self._cluster, self._jobs, self._share)
        except BaseException:
            self.close(wait=False)
            raise

    @property
    def gpus(self) -> list[Gpu]:
        """The devices that are in the pool now."""
        return [membership.gpu for membership in self._members.present()]

    @property
    def client(self) -> Any:
        """The `distributed.Client` of the pool's cluster. In its tasks too, "cuda" is the worker's device."""
        return self._cluster.guest()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Start `function(gpu, *args, **kwargs)` on the next free device."""
        return self._jobs.add([_task(function, args, kwargs)])[0].future

    def map(self, function: Callable[..., T], items: Iterable[Any], /, *more: Iterable[Any]) -> list[T]:
        """Return `function(gpu, item)` for each item, in order. Further iterables give further arguments.

        If it raises, for whatever reason, the error's `finished` holds the results so far, by position.
        """
        self._jobs.refuse_a_task()
        _task(function, (), {})  # so that a wrong function is refused with no items too
        jobs = self._jobs.add([_task(function, args, {}) for args in zip(items, *more, strict=False)])
        try:
            self._await(jobs, shown=self._progress is not False)
        except BaseException as error:
            _tell_of_the_rest(error, [job.future for job in jobs])
            raise
        return [job.future.result() for job in jobs]

    def each(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> dict[Gpu, T]:
        """Run `function(gpu, *args, **kwargs)` once on every device. Those that leave meanwhile are left out."""
        self._jobs.refuse_a_task()
        task, attempts = _task(function, args, kwargs), 0
        while True:
            if not (memberships := self._members.present()):
                self._await(self._jobs.add([lambda gpu: None]), shown=False)  # it waits for a lender, or fails
                continue
            jobs = [job for membership in memberships for job in self._jobs.add([task], membership)]
            self._await(jobs, shown=False)
            results = {membership.gpu: job.future.result() for membership, job in zip(memberships, jobs, strict=True)}
            if found := {gpu: result for gpu, result in results.items() if result is not LEFT}:
                return found
            attempts += 1
            if attempts >= ATTEMPTS and (ending := memberships[-1].lease.ending):
                raise gave_up(ending)

    @staticmethod
    def per_device(loader: Callable[[Gpu], T]) -> Callable[[Gpu], T]:
        """Return a function for tasks to call with their `gpu`. It gives what `loader(gpu)` made, once, there."""
        return PerDevice(loader)

    def report(self) -> PoolReport:
        jobs, members = self._jobs, self._members.members
        done = sum(membership.done for member in members for membership in member.memberships)
        return PoolReport(
            wall_s=(self._ended or perf_counter()) - self._started,
            tasks=jobs.total,
            ended=jobs.ended,
            failed=jobs.failed,
            repeated=jobs.repeated,
            unrepeated=jobs.unrepeated,
            devices=[DeviceReport.of(member, done) for member in members if not member.twin],
        )

    def close(self, wait: bool = True) -> None:
        """Give the devices back: after all tasks have ended, or without `wait` at once."""
        if self not in _open:
            return
        self._jobs.refuse_a_task()
        try:
            while wait and (jobs := self._jobs.open):
                concurrent.futures.wait([jobs[-1].future], _REDRAW_S)
        finally:
            _open.discard(self)
            self._ended = perf_counter()
            self._jobs.close()
            self._members.close()
            self._cluster.close()

    def _share(self, membership: Membership) -> PoolShare:
        return PoolShare(self._id, membership.done, membership.busy_s, self._jobs.total, self._jobs.ended)

    def _await(self, jobs: Sequence[Job], shown: bool) -> None:
        """Wait for all, and raise the first error. The others are then abandoned."""
        ended: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        line, began, done = Line(anywhere=bool(self._progress)), perf_counter(), 0
        draw_at = began + (0 if self._progress else _BAR_AFTER_S)
        try:
            for job in jobs:
                job.future.add_done_callback(ended.put)
            while done < len(jobs):
                if shown and (now := perf_counter()) >= draw_at:
                    draw_at = now + _REDRAW_S
                    left = f", {duration((now - began) * (len(jobs) / done - 1))} left" if done else ""
                    on = counted(len(self.gpus), "device")
                    line.draw(f"neargpu: {bar(done, len(jobs))} {done:,} of {len(jobs):,} on {on}{left}")
                try:
                    future = ended.get(timeout=_REDRAW_S)
                except queue.Empty:
                    continue
                future.result()
                done += 1
        except BaseException:
            self._jobs.abandon(jobs)
            raise
        finally:
            if line.width:
                line.draw("")
        if missed := sum(job.unrepeated for job in jobs):
            print(f"neargpu: {counted(missed, 'task')} could not be repeated, with no second lender.", file=sys.stderr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self.close(wait=kind is None)

    def __repr__(self) -> str:
        return f"<neargpu.Pool of {counted(len(self.gpus), 'device')}>"


def _task(function: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[Gpu], T]:
    if not callable(function):
        raise BadInput(f"A task is a function of (gpu, …), and this is a {type(function).__name__}. Give it first.")
    return functools.partial(_call, function, args, kwargs)


def _call(function: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any], gpu: Gpu) -> T:
    return function(gpu, *args, **kwargs)


def _tell_of_the_rest(error: BaseException, futures: list[Future[Any]]) -> None:
    ended = {at: future for at, future in enumerate(futures) if future.done() and not future.cancelled()}
    finished = {at: future.result() for at, future in ended.items() if future.exception() is None}
    culprit = next((f"It came at item {at}. " for at, future in ended.items() if future.exception() is error), "")
    with contextlib.suppress(Exception):  # an error may be frozen
        error.finished = finished  # type: ignore[attr-defined]
        error.add_note(f"{culprit}{len(finished):,} of {len(futures):,} results are in this error's `finished`.")


def _close_all() -> None:
    for pool in [*_open]:
        pool.close(wait=not hasattr(sys, "last_value"))


after_fork(_open.clear)
