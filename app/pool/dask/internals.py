"""Every use of a name that Dask does not document. tests/pool/test_dask.py fails when one of them changes."""

import contextvars
import logging
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import Any

import distributed
from distributed.comm.inproc import global_manager
from distributed.core import Status
from distributed.threadpoolexecutor import ThreadPoolExecutor
from distributed.utils import offload, set_thread_state

PREFIX = "neargpu"  # of the keys of a pool's tasks

_only_jobs = contextvars.ContextVar("only_jobs", default=False)


async def _offload_unless_only_jobs(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Python shuts Dask's thread for graphs down when the main thread ends, and a pool's last tasks would be lost."""
    return function(*args, **kwargs) if _only_jobs.get() else await offload(function, *args, **kwargs)


vars(distributed.scheduler)["offload"] = _offload_unless_only_jobs


def stay_off_the_network() -> None:
    """In-process addresses hold an IP address, which Dask would find by connecting a socket to a public one."""
    global_manager._ip = global_manager._ip or "127.0.0.1"


def apart(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it outside any Dask task or `dask.annotate` block that the calling thread is in."""
    with set_thread_state(key=None):
        return contextvars.Context().run(function, *args, **kwargs)


def excuse_last_heartbeat(worker: Any) -> None:
    """A closing worker beats on while its plugins end, then cuts off its own heartbeat and logs that as an error."""
    log = logging.getLogger("distributed.worker")

    def worth_logging(record: logging.LogRecord) -> bool:
        if worker.status == Status.closed:
            log.removeFilter(worth_logging)
            return True
        return not (record.funcName == "heartbeat" and record.exc_info and isinstance(record.exc_info[1], OSError))

    if worker.status == Status.closing:
        log.addFilter(worth_logging)


class Scheduler(distributed.Scheduler):
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Dask opens this port even with the dashboard off."""

    async def update_graph(self, **graph: Any) -> None:
        _only_jobs.set(all(str(key).startswith(f"{PREFIX}-") for key in graph["keys"]))
        await super().update_graph(**graph)

    def is_rootish(self, task: Any) -> bool:
        """Such tasks wait here until a worker is free. Dask would deal a short job out evenly, whatever the speeds."""
        return (task.prefix.name == PREFIX and not task.worker_restrictions) or bool(super().is_rootish(task))

    def _check_no_workers(self) -> None:
        """Fail only the tasks that were given straight to the client. The pool would never hear of its own."""
        self._refresh_no_workers_since()
        before = monotonic() - (self.no_workers_timeout or 0)
        stranded = [task for task, since in self.unrunnable.items() if since < before]
        if self._no_workers_since is not None and self._no_workers_since < before:
            stranded += self.queued
        following: dict[Any, Any] = {}
        theirs = [task for task in stranded if task.prefix.name != PREFIX]
        self._fail_tasks_after_no_workers_timeout(theirs, following, "no-lender")
        self.transitions(following, "no-lender")


class Worker(distributed.Worker):
    run_job: Callable[[int], bool]

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """As for the scheduler."""

    async def heartbeat(self) -> None:
        """Nothing here needs it, and one that is under way as the worker closes would print a traceback."""

    @property
    def idle(self) -> bool:
        return not self.state.executing_count

    def take_tasks(self, taking: bool) -> None:
        """From any thread. The scheduler hears of it before it hears how the current task ended."""
        before, after = (Status.paused, Status.running) if taking else (Status.running, Status.paused)

        def change() -> None:
            if self.status == before:  # type: ignore[has-type]
                self.status = after

        self.loop.add_callback(change)


class PreparingThreadPoolExecutor(ThreadPoolExecutor):
    """Calls `prepare` in the thread before each task. Dask knows a thread pool by the end of its class's name."""

    def __init__(self, threads: int, prepare: Callable[[], object]) -> None:
        super().__init__(threads, thread_name_prefix="neargpu-task")
        self._prepare = prepare
        super().submit(int)  # before Python 3.12.3, a thread cannot start once the main one has ended

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def run() -> Any:
            self._prepare()
            return function(*args, **kwargs)

        future: Future[Any] = super().submit(run)
        return future
