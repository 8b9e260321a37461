"""Keeps a lease and a Dask worker for each of a pool's devices, as neighbours come and go."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from ..api.records import PoolShare
from ..client.gpu import Gpu
from ..client.lease.slot import Retry
from ..client.registry import Registry
from ..errors import Error, LenderLost
from ..protocol.limits import CONNECT_S
from ..store.targets import Target, identity
from .jobs import Jobs
from .membership import Member, Membership
from .per_device import forget_ended_leases
from .tasks import confine

if TYPE_CHECKING:
    from .dask.cluster import Cluster
    from .dask.internals import Worker

_LOOK_S = 0.1  # at the leases
_READ_S = 0.5  # the attachments


def _say(news: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        start = "\r" if sys.stderr.isatty() else ""  # over a progress bar
        sys.stderr.write(f"{start}neargpu: {news}\n")


class Members:
    def __init__(self, registry: Registry, wanted: Callable[[], list[Target]], grace_s: float) -> None:
        self.members: list[Member] = []  # in the order of "cuda"
        self._registry, self._wanted, self._grace_s = registry, wanted, grace_s
        self._firsts: dict[tuple[str, str], Member] = {}  # by lender and device
        self._threads: list[threading.Thread] = []
        self._closing = threading.Event()
        self._started = False

    def present(self) -> list[Membership]:
        return [membership for member in self.members if (membership := member.present)]

    def start(self, cluster: "Cluster", jobs: Jobs, share: Callable[[Membership], PoolShare]) -> None:
        """Return once every device has been tried. If none has joined, raise the reason."""
        self._cluster, self._jobs, self._share = cluster, jobs, share
        self._read_wanted()
        while not all(member.memberships or member.trouble or member.twin for member in self.members):
            self._closing.wait(_LOOK_S / 10)
        if not any(member.memberships for member in self.members):
            first = self.members[0].trouble
            raise (
                first if first and len(self.members) == 1 else LenderLost(f"No device can join the pool.{self._why()}")
            )
        self._started = True
        for member in self.members:
            if not (member.memberships or member.twin):
                _say(f"The pool starts without {member.target[0].name}. {member.trouble}")
        self._spawn(self._watch)

    def close(self) -> None:
        self._closing.set()
        deadline = monotonic() + CONNECT_S  # a thread that is still dialling gives its lease back by itself
        for thread in self._threads:
            thread.join(max(0.0, deadline - monotonic()))

    def _spawn(self, work: Callable[..., None], *args: object) -> None:
        thread = threading.Thread(target=work, args=args, name="neargpu-pool", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _read_wanted(self) -> None:
        wanted = {identity(target): target for target in self._wanted()}
        for member in self.members:
            target = wanted.pop(identity(member.target), None)
            member.target, member.wanted = target or member.target, target is not None
        for target in wanted.values():
            member = Member(self._registry.index_of(target), target)
            self.members = sorted([*self.members, member], key=lambda each: each.index)
            self._spawn(self._keep_leased, member)

    def _watch(self) -> None:
        read_at = served_at = monotonic()
        while not self._closing.wait(_LOOK_S):
            now, present = monotonic(), self.present()
            if now - read_at > _READ_S:
                read_at = now
                self._jobs.end_dropped()
                with contextlib.suppress(Error, OSError):  # a file that is being edited
                    self._read_wanted()
            # A lease that is reconnecting spends the same grace period, not one of its own.
            if not self._jobs.waiting or any(membership.lease.state != "reconnecting" for membership in present):
                served_at = now
            elif not present and now - served_at >= self._grace_s:
                self._give_up()

    def _give_up(self) -> None:
        jobs, why = self._jobs.open, self._why()
        if any(job.running or job.pinned for job in jobs):  # these are about to end by themselves
            return
        for job in jobs:
            message = f"No lender has been in the pool for {self._grace_s:.0f} s, so its work cannot go on.{why}"
            self._jobs.end(job, error=LenderLost(message))

    def _why(self) -> str:
        return "".join(f"\n  {member.trouble}" for member in self.members if member.trouble)

    def _keep_leased(self, member: Member) -> None:
        retry = Retry()
        while not (self._closing.is_set() or member.twin):
            if member.wanted and retry.take_turn(member.target):
                try:
                    self._serve(member)
                except Exception as error:
                    member.trouble = error
                retry.put_off(member.trouble)
            self._closing.wait(_LOOK_S)
        self._closing.wait()
        self._registry.slots[member.index].drop_unless_held()

    def _serve(self, member: Member) -> None:
        """Open a lease, and work with it until it is lost, detached or no longer needed."""
        slot = self._registry.slots[self._registry.index_of(member.target)]
        gpu = Gpu(lease := slot.hold(self._grace_s))
        membership, name = Membership(gpu, lease), lease.label
        joined, share = threading.Event(), functools.partial(self._share, membership)

        def run_job(number: int) -> bool:
            joined.wait()
            return self._jobs.run(membership, number)

        try:
            member.twin = (
                self._firsts.setdefault((membership.lender, gpu.device.uuid or gpu.device.id), member) is not member
            )
            if member.twin:
                return
            prepare = functools.partial(confine, self._registry, member.index)
            worker = self._cluster.add_worker(f"cuda:{member.index} {gpu.peer}", prepare, run_job)
            if worker is None:
                return
            lease.panel.pool_share = share
            membership.worker, member.trouble = worker.address, None
            member.memberships.append(membership)
            joined.set()
            if self._started:
                _say(f"{name} has joined the pool.")
            self._poll(member, membership, worker)
            membership.worker = None
            if not self._closing.is_set():
                member.lost += lease.over
                member.trouble = lease.ending or LenderLost(
                    f"{name} was detached", "Attach it again with `neargpu attach`."
                )
                _say(f"{name} has left the pool: {member.trouble.what}.")
                self._cluster.remove_worker(worker, self._closing.is_set)
                self._jobs.someone_left()
        finally:
            slot.release(lease)
            if membership in member.memberships:
                lease.panel.leave_pool(share)
            forget_ended_leases()

    def _poll(self, member: Member, membership: Membership, worker: "Worker") -> None:
        """Until the stay is to end, keep tasks from a lender that is silent or paused, if another is not."""
        was_taking = was_ready = True
        while not self._closing.wait(_LOOK_S) and member.wanted and membership.working:
            ready = membership.ready
            taking = ready or not any(other.ready for other in self.present())
            if taking != was_taking:
                worker.take_tasks(taking)
            if was_ready and not ready:
                self._jobs.someone_left()
            was_taking, was_ready = taking, ready
