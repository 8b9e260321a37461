"""The numbered devices that "cuda" stands for, their leases, and each thread's current one."""

import functools
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..errors import LenderLost
from ..link.channel import ARRAYS_LOST, Loss
from ..store.files import home
from ..store.local import LocalPort
from ..store.pairings import Lender, Pairings
from ..store.targets import Target, identity
from ..system import after_fork
from .lease.lease import Lease
from .lease.meter import Meter
from .lease.slot import DeviceSlot
from .opening import Needs, open_lease

_LOSS = Loss(ARRAYS_LOST.what, "", "Old tensors and arrays go on raising this. New ones work once it is back.")


def _own_again(lender: Lender) -> Lender:
    """This machine's own devices have a new port and token at each start of its node."""
    own = LocalPort.load(home()).lender
    return own if own and own.fingerprint == lender.fingerprint else lender


class Current(threading.local):
    """A thread's current device. PyTorch and CuPy share it, as they share CUDA's."""

    index = 0
    confined = False  # the thread serves a pool, so what would reach every device reaches only its own


class Registry:
    def __init__(self, targets: list[Target], named: bool = False) -> None:
        self.slots: list[DeviceSlot] = []  # a pool adds more
        self.named = [*targets] if named else []  # what the program asked for, if not all that is attached
        self.anywhere: set[int] = set()  # the numbers of those that stand for any device
        self.meters: list[Meter] = []  # of past leases too
        self.current = Current()
        self.on_added: list[Callable[[int], object]] = []
        self.on_dropped: list[Callable[[int], object]] = []
        self.before_move: list[Callable[[Any], None]] = []  # each is given a PyTorch module that goes to a device
        self.started = perf_counter()
        self.forked = False
        self._adding = threading.Lock()
        for target in targets:
            self._add(target)
        after_fork(self._note_fork)

    @property
    def targets(self) -> list[Target]:
        return [slot.target for slot in self.slots]

    def lease(self, index: int, engine: str) -> Lease:
        """Return the lease that PyTorch and CuPy share. It opens with the engine of whichever asks first."""
        with (slot := self.slots[index]).lock:
            if slot.lease is not None and self.current.confined:  # the pool borrows again, and repeats the task
                return slot.lease
            if self.current.confined and index == self.current.index:
                raise LenderLost("This task's device has left its pool, or the pool has closed.")
            return slot.use(engine)

    def index_of(self, target: Target) -> int:
        """Return a device's number, which it gets now if it is new. Its lender's addresses are brought up to date."""
        with self._adding:
            for index, slot in enumerate(self.slots):
                if identity(slot.target) == identity(target):
                    slot.target = target
                    return index
            return self._add(target)

    def _add(self, target: Target) -> int:
        index = len(self.slots)
        dropped = functools.partial(self._tell, self.on_dropped, index)
        self.slots.append(DeviceSlot(target, functools.partial(self._open, index), dropped))
        self._tell(self.on_added, index)
        return index

    def _open(self, index: int, target: Target, grace: float | None, engine: str | None, own: bool) -> Lease:
        needs = Needs.given()._replace(anywhere=index in self.anywhere, loss=_LOSS) if own else Needs()
        if self.slots[index].lease is not None:  # its lender may have come back at another address, or paired again
            target = Pairings.load(home()).lender(target[0].fingerprint) or _own_again(target[0]), target[1]
        self.meters.append((lease := open_lease(target, grace, engine, None, needs)).meter)
        if needs.anywhere:
            self.slots[index].target = lease.lender, lease.device.uuid
        return lease

    @staticmethod
    def _tell(listeners: list[Callable[[int], object]], index: int) -> None:
        for listener in listeners:
            listener(index)

    def _note_fork(self) -> None:
        self.forked, self._adding = any(slot.lease for slot in self.slots), threading.Lock()
        for slot in self.slots:
            slot.lock = threading.RLock()
