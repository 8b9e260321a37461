"""The worker's part of its share's memory budget, which the broker keeps for all of that share's leases.

Memory is claimed before it is used, with a little to spare so that most calls ask nothing, and handed back when it is
freed. A GPU's allocators also hold temporaries and caches. Under a limit, those are claimed too, each allocator is
capped at what the others leave, and a worker that falls idle empties them. A GPU with no limit is granted whole, and
its worker asks again only when the broker asks after it.

Windows' driver does not refuse what the card has no room for: it takes the owner's main memory, and the work crawls.
So there the allocators are also capped a little below what is free, limit or not.
"""

import sys
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from ..errors import OutOfMemory
from ..protocol.worker_ipc import UNLIMITED, Claim, Grant
from ..sizes import format_size
from ..system.wsl import under_wsl

_IDLE_S = 1.0
_MOST_SPARE = 16 * 2**20
_FRESH_S = 0.05  # for which the caps are trusted
_HEADROOM = 256 * 2**20  # of a card that would spill: for the desktop, and for what libraries load late


class Pool(Protocol):
    """A caching allocator."""

    def reserved(self) -> int: ...
    def free(self) -> int | None: ...  # on its whole device, if it can tell
    def cap(self, size: int | None) -> None: ...
    def empty_cache(self) -> None: ...


class Budget:
    def __init__(self, claim: Callable[[Claim], Grant]) -> None:
        self.pools: list[Pool] = []
        self.used = 0  # by live arrays
        self.granted, self.allowed, self.limit = claim(Claim(0, 0, 0))
        self._unmetered = self.granted == UNLIMITED
        self.tidy_at: float | None = None  # when, if no work has come by then, the pools' caches are to be emptied
        self._claim = claim
        self._asked_at = 0.0
        self._capped = False
        self._peak = 0
        self._own_limit = UNLIMITED
        self._spills = sys.platform == "win32" or under_wsl()

    @property
    def _spare(self) -> int:
        return min(_MOST_SPARE, self.limit // 64)

    def add_pool(self, pool: Pool) -> None:
        self.pools.append(pool)
        self.refresh()

    def make_room(self, size: int) -> None:
        """Claim `size` more bytes, which would pass what is granted, or raise OutOfMemory."""
        if self.used + size > self._own_limit:
            raise OutOfMemory(
                f"It needs {format_size(size)}. This program holds {format_size(self.used)}, and has limited itself to "
                f"{format_size(self._own_limit)}. Free some arrays, or raise the memory pool's limit."
            )
        if not (self._ask(self.used + size) or (self.empty_caches() and self._ask(self.used + size))):
            others = self.limit - self.allowed
            rest = f", and {format_size(others)} goes to other programs or the driver" if others else ""
            raise OutOfMemory(
                f"It needs {format_size(size)}. Of the {format_size(self.limit)} that the owner lends, this program "
                f"holds {format_size(self.used)}{rest}. Free some arrays, or use smaller ones."
            )

    def hold_to(self, size: int) -> None:
        """Set a limit of the borrower's own on its live arrays."""
        self._own_limit = size
        self.refresh()

    def settle(self) -> None:
        """Bring the claim and the caps up to date, between batches."""
        if self._capped:
            self.tidy_at = monotonic() + _IDLE_S
            if monotonic() - self._asked_at > _FRESH_S:
                self.refresh()
        elif self._spills and self.pools:
            if monotonic() - self._asked_at > _FRESH_S:
                self.refresh()
        elif not self._unmetered and self.used + 2 * self._spare < self.granted:
            self.refresh()

    def heed(self) -> None:
        """Claim anew when the broker asks after us, as it does when the owner has changed the limit."""
        if self.pools or self._unmetered:
            self._unmetered = False
            self.refresh()

    def refresh(self) -> None:
        if not self._ask(self.used):  # two leases grew into the same room at once
            self.tidy()

    def tidy(self) -> None:
        if self.empty_caches():
            self._ask(self.used)
        self.tidy_at = None

    def empty_caches(self) -> bool:
        self._peak = max(self._peak, sum(pool.reserved() for pool in self.pools))
        for pool in self.pools:
            pool.empty_cache()
        return bool(self.pools)

    def _ask(self, live: int) -> bool:
        if self._unmetered:
            self.granted = self._own_limit
            if self._spills:
                self._asked_at = monotonic()
                self._cap([pool.reserved() for pool in self.pools])
            return True
        reserved = [pool.reserved() for pool in self.pools]
        needs = min(max(live, sum(reserved) if self._capped else 0), UNLIMITED)
        claim, self._peak = Claim(needs, needs + self._spare, max(self._peak, sum(reserved))), sum(reserved)
        self.granted, self.allowed, self.limit = self._claim(claim)
        self._asked_at, limited, self._unmetered = monotonic(), self.limit < UNLIMITED, self.granted == UNLIMITED
        if limited or self._capped or self._spills:
            self._cap(reserved)
        if limited and self.pools and not self._capped:
            self.tidy_at = self._asked_at + _IDLE_S
        self._capped = limited and bool(self.pools)
        enough, self.granted = self.granted >= needs, min(self.granted, self._own_limit)
        return enough

    def _cap(self, reserved: list[int]) -> None:
        """Let each pool grow by as much as is left to all of them."""
        left = [self.allowed - sum(reserved)] if self.limit < UNLIMITED else []
        if self._spills:
            left += [max(0, free - _HEADROOM) for pool in self.pools if (free := pool.free()) is not None]
        for pool, own in zip(self.pools, reserved, strict=True):
            pool.cap(max(1, own + min(left)) if left else None)
