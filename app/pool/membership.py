"""One device's place in a pool, across however many leases."""

from dataclasses import dataclass, field

from ..client.gpu import Gpu
from ..client.lease.lease import Lease
from ..store.targets import Target


@dataclass(eq=False)
class Membership:
    """One lease, from when it joins until it leaves."""

    gpu: Gpu
    lease: Lease
    worker: str | None = None  # its address in Dask, while it takes work
    done: int = 0
    busy_s: float = 0.0

    @property
    def working(self) -> bool:
        return self.worker is not None and not self.lease.over

    @property
    def ready(self) -> bool:
        """Whether a task would get on: the lender is neither silent nor paused for its owner."""
        return self.working and self.lease.state == "borrowing"

    @property
    def lender(self) -> str:
        return self.lease.lender.id


@dataclass(eq=False)
class Member:
    index: int  # as in "cuda:0"
    target: Target
    memberships: list[Membership] = field(default_factory=list)
    wanted: bool = True
    twin: bool = False  # another seat has this device under another name, as only its lender could tell
    trouble: Exception | None = None  # why it is away
    lost: int = 0  # leases

    @property
    def present(self) -> Membership | None:
        return self.memberships[-1] if self.memberships and self.memberships[-1].working else None
