"""One device, across however many leases."""

import logging
import math
import threading
from collections.abc import Callable
from time import monotonic

from ...errors import EndedByOwner, Error, IdentityChanged, LenderLost, NotPaired, VersionMismatch
from ...link.news import say
from ...store.targets import Target
from .lease import Lease

_HANDLES_IN_FLIGHT = 1 << 16  # more than a call that is still under way on a closed lease can take
_FIRST_RETRY_S, _LAST_RETRY_S = 0.25, 4.0
_RARE_RETRY_S = 60.0  # for a refusal that needs a person, and that the lender counts against this machine

log = logging.getLogger(__name__)


class DeviceSlot:
    """Opens a lease at the device's first use, and another for a holder that finds it over."""

    def __init__(
        self,
        target: Target,
        open_lease: Callable[[Target, float | None, str | None, bool], Lease],
        on_dropped: Callable[[], None],
    ) -> None:
        """`open_lease` is also given the grace period, the engine, and whether it is for the program itself."""
        self.target = target
        self.lease: Lease | None = None
        self.lock = threading.RLock()  # its own, so that devices open side by side
        self._open_lease, self._on_dropped = open_lease, on_dropped
        self._holders = self._used_handles = 0
        self._last_end: Error | None = None

    def use(self, engine: str) -> Lease:
        """Return the lease for the program itself, which never lets go. If it was lost, borrow again."""
        with self.lock:
            if (lease := self.lease) is None:
                return self.hold(None, engine, own=True)
            if type(lost := lease.ending) is not LenderLost:  # one that the owner has ended stays so
                return lease
            try:
                lease = self.hold(None, engine, own=True)
            except Error as error:
                raise LenderLost(lease.gone().what, f"{lost.advice} Not yet: {error}") from None
            say(f"Borrowing {lease.label} anew. All from before is gone: {lost.what}.")
            return lease

    def hold(self, grace: float | None, engine: str | None = None, own: bool = False) -> Lease:
        """Return a lease that is not over, and keep it open until `release`."""
        with self.lock:
            if self.lease is None or self.lease.over:
                lease = self._open_lease(self.target, grace, engine, own)
                self._drop()
                lease.next_handle += self._used_handles  # so that an earlier lease's tensor passes for no other
                self.lease, lease.earlier_end = lease, self._last_end
            self._holders += 1
            return self.lease

    def release(self, lease: Lease) -> None:
        with self.lock:
            if self.lease is lease:
                self._holders -= 1
                if lease.over:
                    lease.close(finish=False)  # it stays, so that what still uses it is told why it ended
                else:
                    self.drop_unless_held()

    def drop_unless_held(self) -> None:
        """Give the lease up if nobody holds it, so that the next use opens another."""
        with self.lock:
            if not self._holders:
                self._drop()

    def _drop(self) -> None:
        if (lease := self.lease) is not None:
            self.lease, self._holders = None, 0
            lease.close(finish=False)
            self._used_handles = lease.next_handle + _HANDLES_IN_FLIGHT
            self._last_end = lease.ending and Error(lease.ending.what)  # a traceback would hold the lease
            self._on_dropped()


class Retry:
    """Says when one holder may next try for a slot's lease."""

    def __init__(self) -> None:
        self._pause_s, self._tried_at, self._due_at, self._token = _FIRST_RETRY_S, 0.0, 0.0, b""

    def take_turn(self, target: Target) -> bool:
        """Return whether to try now. A new pairing is tried at once."""
        if self._due_at == math.inf or (monotonic() < self._due_at and target[0].token == self._token):
            return False
        self._tried_at, self._token = monotonic(), target[0].token
        return True

    def put_off(self, cause: BaseException | None) -> None:
        """Note why the last try failed, or why its lease ended."""
        lasted = monotonic() - self._tried_at > _RARE_RETRY_S
        self._pause_s = pause_s = _FIRST_RETRY_S if lasted else min(2 * self._pause_s, _LAST_RETRY_S)
        if isinstance(cause, EndedByOwner):
            pause_s = math.inf
        elif isinstance(cause, NotPaired | IdentityChanged | VersionMismatch):
            pause_s = _RARE_RETRY_S
        self._due_at = monotonic() + pause_s
        log.debug("The next try for a lease is in %.1f s. %s", pause_s, cause)
