"""Lets the workers of an existing Dask cluster borrow GPUs, each with its own machine's pairings."""

import asyncio
import contextlib
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ...client.gpu import Gpu, lease_of
from ...client.lease.slot import Retry
from ...client.opening import parse_grace
from ...errors import Error, LenderLost, SetupError
from ..choice import choose
from ..per_device import PerDevice, forget_ended_leases
from ..tasks import ATTEMPTS, confine, gave_up, run_on
from .needs import require_dask

require_dask()

import distributed  # noqa: E402

from . import internals  # noqa: E402

T = TypeVar("T")

_POLL_S = 0.25


class _Borrower:
    """One worker's device. When that is lost it takes the next that answers, since the worker has other work too."""

    def __init__(self, targets: Sequence[str], turn: int, grace_s: float, activate: bool) -> None:
        self._registry, self._wanted = choose(targets, activate)
        self._turn, self._grace_s = turn, grace_s
        self._index = 0
        self._gpu: Gpu | None = None
        self._retries: dict[int, Retry] = defaultdict(Retry)  # by the device's number
        self._troubles: dict[int, Error] = {}
        self._lost_at: float | None = None
        self._closed = False
        self._lock = threading.Lock()

    def prepare(self) -> Gpu | None:
        """Make "cuda" mean this worker's device in the calling thread, and return it if it has one."""
        with self._lock:
            if self._gpu is not None and lease_of(self._gpu).over:
                self._let_go()
            if self._gpu is None and not self._closed:
                self._borrow()
            confine(self._registry, self._index)
            return self._gpu

    def _borrow(self) -> None:
        self._lost_at, wanted = self._lost_at or time.monotonic(), []
        with contextlib.suppress(Error):
            wanted = self._wanted()
        for step in range(len(wanted)):
            index = self._registry.index_of(target := wanted[(self._turn + step) % len(wanted)])
            if self._retries[index].take_turn(target):
                try:
                    lease = self._registry.slots[index].hold(self._grace_s)
                except Error as error:
                    self._troubles[index] = error
                    self._retries[index].put_off(error)
                else:
                    self._index, self._gpu, self._lost_at, self._troubles = index, Gpu(lease), None, {}
                    return

    def _let_go(self) -> None:
        gpu, self._gpu = self._gpu, None
        if gpu is not None:
            self._retries[self._index].put_off(lease_of(gpu).ending)
            self._registry.slots[self._index].release(lease_of(gpu))
            forget_ended_leases()

    def run(self, task: Callable[[Gpu], T]) -> T:
        losses = 0
        while True:
            while (gpu := self.prepare()) is None:
                if time.monotonic() - (self._lost_at or time.monotonic()) >= self._grace_s:
                    why = "".join(f"\n  {trouble}" for trouble in [*self._troubles.values()])
                    raise LenderLost(f"This Dask worker has had no lender for {self._grace_s:.0f} s.{why}")
                time.sleep(_POLL_S)
            try:
                result: T = run_on(gpu, task)
            except Exception as error:
                losses += 1
                if not lease_of(gpu).over:
                    raise
                if losses >= ATTEMPTS:
                    raise gave_up(error) from None
            else:
                return result

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._let_go()


class DaskPlugin(distributed.WorkerPlugin):
    """Give it to `client.register_plugin`. The workers take the attached devices, or `targets`, in turn."""

    name = "neargpu"

    def __init__(self, *targets: str, grace: float | None = None, activate: bool = True) -> None:
        self._targets, self._grace_s, self._activate = targets, parse_grace(grace), activate

    async def setup(self, worker: Any) -> None:
        await worker.scheduler.set_metadata(keys=[self.name, str(worker.name)], value=True)
        turn = [*await worker.scheduler.get_metadata(keys=[self.name])].index(str(worker.name))
        self.borrower = await asyncio.to_thread(_Borrower, self._targets, turn, self._grace_s, self._activate)
        self._executor = worker.executors["default"]
        worker.executors["default"] = internals.PreparingThreadPoolExecutor(
            worker.state.nthreads, self.borrower.prepare
        )

    async def teardown(self, worker: Any) -> None:
        if hasattr(self, "borrower"):
            internals.excuse_last_heartbeat(worker)
            ours, worker.executors["default"] = worker.executors["default"], self._executor
            ours.shutdown(wait=False)
            await asyncio.to_thread(self.borrower.close)

    @staticmethod
    def task(function: Callable[..., T]) -> Callable[..., T]:
        """Turn `function(gpu, …)` into a Dask task that survives a lost lender, and returns its result on the host."""
        return functools.update_wrapper(functools.partial(_run, function), function, updated=())

    @staticmethod
    def per_device(loader: Callable[[Gpu], T]) -> Callable[[Gpu], T]:
        """As for a pool."""
        return PerDevice(loader)


def _run(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    plugin = distributed.get_worker().plugins.get(DaskPlugin.name)
    if not isinstance(plugin, DaskPlugin):
        raise SetupError("This Dask worker borrows no GPU. Call client.register_plugin(neargpu.DaskPlugin()) first.")
    return plugin.borrower.run(lambda gpu: function(gpu, *args, **kwargs))
