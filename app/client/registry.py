"""The numbered devices that "cuda" stands for, their leases, and each thread's current one."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from time import perf_counter

from ..errors import LenderLost
from ..store.targets import Target, identity
from ..system import after_fork
from .gpu import Gpu, open_gpu
from .lease.lease import Lease
from .lease.meter import Meter

_HANDLES_IN_FLIGHT = 1 << 16  # more than a call that is still under way on a closed lease can take


class Current(threading.local):
    """PyTorch and CuPy share it, as they share CUDA's."""

    index = 0
    confined = False  # the thread serves a pool, so what would reach every device reaches only its own


class Borrowed:
    """Each device gets its lease when it is first used. A pool adds devices, and replaces leases that were lost."""

    def __init__(self, targets: list[Target], named: bool = False) -> None:
        self.targets = targets
        self.named = [*targets] if named else []  # what the program asked for, if not all that is attached
        self.gpus: dict[int, Gpu] = {}
        self.meters: list[Meter] = []  # of past leases too
        self.current = Current()
        self.on_added: list[Callable[[int], object]] = []
        self.on_dropped: list[Callable[[int], object]] = []
        self.started = perf_counter()
        self.forked = False
        self.locks: dict[int, threading.RLock] = defaultdict(threading.RLock)  # so that devices open side by side
        self._adding = threading.Lock()
        self._holders = Counter[int]()
        self._first_handles: dict[int, int] = {}
        after_fork(self._note_fork)

    def gpu(self, index: int, engine: str) -> Gpu:
        """PyTorch and CuPy share a device's lease. It opens with the engine of whichever asks first."""
        with self.locks[index]:
            if index not in self.gpus:
                if self.current.confined and index == self.current.index:
                    raise LenderLost("This task's device has left its pool, or the pool has closed.")
                self._open(index, None, engine)
                self._holders[index] += 1  # the program itself, which never lets go
            return self.gpus[index]

    def lease(self, index: int, engine: str) -> Lease:
        return self.gpu(index, engine)._lease

    def index_of(self, target: Target) -> int:
        """Return a device's number, which it gets now if it is new. Its lender's addresses are brought up to date."""
        with self._adding:
            known = [identity(each) for each in self.targets]
            if identity(target) in known:
                index = known.index(identity(target))
                self.targets[index] = target
                return index
            self.targets.append(target)
            for notify in self.on_added:
                notify(len(known))
            return len(known)

    def hold(self, index: int, grace: float | None) -> Gpu:
        """Return the device with a lease that is not over, and keep that open until `release`."""
        with self.locks[index]:
            if index not in self.gpus or self.gpus[index]._lease.over:
                self._open(index, grace, None)
            self._holders[index] += 1
            return self.gpus[index]

    def release(self, index: int, gpu: Gpu) -> None:
        with self.locks[index]:
            if self.gpus.get(index) is gpu:
                self._holders[index] -= 1
                if gpu._lease.over:
                    gpu._close(finish=False)  # it stays, so that what still uses it is told why it ended
                elif not self._holders[index]:
                    self._drop(index)

    def forget_loss(self, index: int) -> None:
        """If the device's lease is over and nobody holds it, let the next use of "cuda" open another."""
        with self.locks[index]:
            if index in self.gpus and not self._holders[index]:
                self._drop(index)

    def _open(self, index: int, grace: float | None, engine: str | None) -> None:
        gpu = open_gpu(self.targets[index], grace, engine)
        self._drop(index)
        # A tensor of an earlier lease must be unknown to this one, and never pass for another tensor.
        gpu._lease.next_handle += self._first_handles.get(index, 0)
        self.gpus[index] = gpu
        self.meters.append(gpu._lease.meter)

    def _drop(self, index: int) -> None:
        if (gpu := self.gpus.pop(index, None)) is not None:
            gpu._close(finish=False)
            self._first_handles[index] = gpu._lease.next_handle + _HANDLES_IN_FLIGHT
            del self._holders[index]
            for notify in self.on_dropped:
                notify(index)

    def _note_fork(self) -> None:
        self.forked, self.locks, self._adding = bool(self.gpus), defaultdict(threading.RLock), threading.Lock()
