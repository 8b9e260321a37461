"""A Dask cluster inside this process, with no port, whose workers come and go.

A task here is only a job's number. Functions, arguments and results never pass through Dask, so nothing is copied,
and a worker that closes takes no result with it.
"""

import contextlib
import itertools
import logging
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dask
import distributed

from . import internals

_SETTINGS: dict[str, Any] = {
    "distributed.scheduler.worker-saturation": 1.0,  # a slow or silent lender holds up only the task that it has
    "distributed.scheduler.worker-ttl": None,  # a laptop may sleep
    "distributed.scheduler.idle-timeout": None,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.lifetime.duration": None,
    "distributed.worker.use-file-locking": False,  # the folder is this pool's alone
    # The user's settings for other clusters must not apply.
    "distributed.scheduler.preload": [],
    "distributed.worker.preload": [],
    "distributed.client.preload": [],
    "distributed.scheduler.contact-address": None,
    "distributed.comm.require-encryption": False,
    # Each of these would run for every worker, under the one GIL.
    "distributed.worker.profile.enabled": False,
    "distributed.diagnostics.nvml": False,
    "distributed.diagnostics.computations.nframes": 0,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
}
_LATER_S = 5.0  # than the pool's own tasks, those given straight to its client fail for want of a worker
_POLL_S = 0.02

_configuring = threading.Lock()


def _run(number: int) -> None:
    worker: Any = distributed.get_worker()
    # A task that uses Dask itself must not see this worker, or the pool would become the program's default cluster.
    if not internals.apart(worker.run_job, number):
        # Left running, a lost lender's worker would fail fastest, and so attract every retry.
        worker.take_tasks(False)
        raise distributed.Reschedule


@contextlib.contextmanager
def _only_errors_logged() -> Iterator[None]:
    """Dask's own switch is thrown back before its loop has stopped, and by the first of two pools to close."""

    def serious(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    with contextlib.ExitStack() as stack:
        for handler in logging.getLogger("distributed").handlers:
            handler.addFilter(serious)
            stack.callback(handler.removeFilter, serious)
        yield


class Cluster:
    def __init__(self, grace_s: float) -> None:
        internals.stay_off_the_network()
        warnings.filterwarnings("ignore", "Creating scratch directories is taking")  # on any busy machine
        self._keys = (f"{internals.PREFIX}-{number}" for number in itertools.count())
        self._keys_lock = threading.Lock()
        self._lock = threading.Lock()  # over workers that start or close
        self._workers: set[internals.Worker] = set()
        self._closed = False
        self._guest: Any = None
        with contextlib.ExitStack() as stack:
            stack.enter_context(_only_errors_logged())
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="neargpu-", ignore_cleanup_errors=True))
            self._settings = _SETTINGS | {
                "temporary-directory": folder,
                "distributed.scheduler.no-workers-timeout": f"{grace_s + _LATER_S}s",
            }
            options = {"protocol": "inproc", "dashboard": False, "dashboard_address": None}
            with self._configured():
                scheduler = {"cls": internals.Scheduler, "options": options}
                self._dask = distributed.SpecCluster(scheduler=scheduler)
                stack.callback(self._dask.close)
                self._client = distributed.Client(self._dask, set_as_default=False)
                stack.callback(self._client.close)
            self._closers = stack.pop_all()

    @contextlib.contextmanager
    def _configured(self) -> Iterator[None]:
        """Dask's settings are global. Two pools that overlapped here would leave theirs in place for good."""
        with _configuring, dask.config.set(self._settings):
            yield

    def guest(self) -> Any:
        """Return a client for the user, who may close it without dropping the pool's tasks."""
        with self._lock:
            if not self._closed and (self._guest is None or self._guest.status != "running"):
                with self._configured():
                    self._guest = distributed.Client(self._dask, set_as_default=False)
                self._closers.callback(self._guest.close)
            return self._guest or self._client

    def submit(self, numbers: Sequence[int], workers: list[str] | None = None) -> list[Any]:
        """Return a ticket for each job. Dask forgets a job when its ticket is dropped."""
        with self._keys_lock:
            keys = [*itertools.islice(self._keys, len(numbers))]
        priority = int(workers is not None)
        return list(internals.apart(self._client.map, _run, numbers, key=keys, workers=workers, priority=priority))

    def add_worker(
        self, name: str, prepare: Callable[[], object], run_job: Callable[[int], bool]
    ) -> internals.Worker | None:
        """`run_job` returns whether it is done with the job. There is no worker if the cluster has closed."""

        async def start() -> internals.Worker:
            worker = internals.Worker(
                self._dask.scheduler_address,
                name=name,
                nthreads=1,
                protocol="inproc",
                memory_limit=0,
                executor=internals.PreparingThreadPoolExecutor(1, prepare),
            )
            worker.run_job = run_job
            await worker
            return worker

        with self._lock:
            if self._closed:
                return None
            with self._configured():
                worker: internals.Worker = self._dask.sync(start)
            self._workers.add(worker)
            return worker

    def remove_worker(self, worker: internals.Worker, impatient: Callable[[], bool]) -> None:
        """First let its task end, or that would run in two places at once."""
        worker.take_tasks(False)
        while not (impatient() or self._closed):
            time.sleep(_POLL_S)
            if worker.idle:
                break
        with self._lock:
            self._close_worker(worker)

    def _close_worker(self, worker: internals.Worker) -> None:
        async def close() -> None:
            await self._dask.scheduler.remove_worker(worker.address, stimulus_id="left", expected=True, close=False)
            await worker.close(executor_wait=False)

        if worker in self._workers:
            self._workers.discard(worker)
            self._dask.sync(close)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in [*self._workers]:
                self._close_worker(worker)
            self._closers.close()
