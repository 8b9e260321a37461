"""Watches the workers from outside, trusting none: what they hold, whether they run, and whether the owner is back."""

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

from ..devices.inventory import Inventory
from ..errors import LenderLost
from ..protocol.limits import HANG_UP_S, MAX_GRACE_S, MAX_SCRATCH_BYTES, MAX_WORKER_THREADS
from ..sizes import format_size
from ..store.scratch import overflows
from ..system.restraints import HostMemory, cap_host_memory, host_memory
from .caches import Caches
from .leases import Lease, Leases
from .shares import Shares
from .workers.child import Child

_ROUND_S = 0.5
_STRIKES = 3  # rounds in a row, so that a figure caught in mid-change ends nothing
_SCRATCH_ROUNDS = 10
_OWNER_GONE_S = 5.0  # of quiet before lending goes on, so that a loading screen does not let it back in
_PER_CORE = 64 * 2**20  # mapped but hardly used: a thread's stack, and its BLAS buffer

log = logging.getLogger(__name__)


class _Sample(NamedTuple):
    host: HostMemory
    threads: int
    stopped: bool
    cpu_percent: float  # of all cores, since the sample before


def _sample(process: psutil.Process | None) -> _Sample | None:
    if process is None:
        return None
    with contextlib.suppress(psutil.Error, OSError), process.oneshot():
        host = host_memory(process.pid) or HostMemory(resident := process.memory_info().rss, resident)
        load = process.cpu_percent() / (os.cpu_count() or 1)
        return _Sample(host, process.num_threads(), process.status() == psutil.STATUS_STOPPED, load)
    return None


def _cap(pid: int, seen: HostMemory, allowance: int) -> None:
    with contextlib.suppress(OSError):
        cap_host_memory(pid, allowance + max(0, seen.mapped - seen.used) + _PER_CORE * (os.cpu_count() or 1))


class WorkerMonitor:
    def __init__(self, home: Path, leases: Leases, shares: Shares, inventory: Inventory, caches: Caches) -> None:
        self.paused: dict[str, float] = {}  # by UUID: when the owner was last seen using it
        self._home = home
        self._leases = leases
        self._shares = shares
        self._inventory = inventory
        self._caches = caches
        self._strikes: Counter[Lease] = Counter()
        self._frozen_since: dict[Lease, float] = {}
        self._wanted = asyncio.Event()
        leases.on_open = self._admit

    def wake(self) -> None:
        self._wanted.set()

    async def run(self) -> None:
        rounds = 0
        while True:
            self._wanted.clear()
            await self._mind_the_owner()
            if not (self._leases.running or any(terms.pause_for_owner for terms in self._shares.terms.values())):
                self._strikes, self._frozen_since = Counter(), {}
                await self._wanted.wait()
                continue
            await self._inspect([lease for lease in self._leases.running if lease.relay])
            if (rounds := rounds + 1) % _SCRATCH_ROUNDS == 0:
                await self._inspect_scratch()
            await asyncio.sleep(_ROUND_S)

    async def _admit(self, lease: Lease) -> None:
        """Its engines have started and hold no array yet, so what the driver measures now is its context."""
        self.wake()
        await self._measure([lease])
        lease.account.context = lease.account.measured or lease.account.context

    async def _measure(self, leases: list[Lease]) -> dict[Lease, _Sample]:
        def read() -> tuple[list[_Sample | None], dict[str | None, dict[int, int]]]:
            uuids = {lease.device.uuid for lease in leases if lease.device.kind == "cuda"}
            held = {uuid: self._inventory.memory_by_process(uuid or "") for uuid in uuids}
            loads.update({uuid: self._inventory.load_by_process(uuid or "") for uuid in uuids})
            return [*map(_sample, processes)], held

        loads: dict[str | None, dict[int, int] | None] = {}
        claims, processes = [lease.account.claims for lease in leases], [lease.worker.process for lease in leases]
        found, held = await asyncio.to_thread(read)
        samples = {}
        for lease, process, sample, before in zip(leases, processes, found, claims, strict=True):
            lease.account.cap_host = lambda allowance: None  # a model's process may have ended, and its id passed on
            if process and sample and lease.ended is None:
                pid, samples[lease] = process.pid, sample
                lease.account.note(held.get(lease.device.uuid, {}).get(pid, 0), sample.host.used, before)
                lease.account.cap_host = functools.partial(_cap, pid, sample.host)
                on_gpu = None if (each := loads.get(lease.device.uuid)) is None else each.get(pid, 0)
                lease.load = on_gpu if lease.device.is_gpu else sample.cpu_percent
        for lease in samples:
            lease.account.cap_host(lease.budget.host_allowance(lease.account))
        return samples

    async def _inspect(self, leases: list[Lease]) -> None:
        samples, now = await self._measure(leases) if leases else {}, time.monotonic()
        excesses = {
            lease: f"{sample.threads:,} threads"
            if sample.threads > MAX_WORKER_THREADS
            else lease.budget.excess(lease.account)
            for lease, sample in samples.items()
        }
        self._strikes = Counter({lease: self._strikes[lease] + 1 for lease, excess in excesses.items() if excess})
        if guilty := [lease for lease, strikes in self._strikes.items() if strikes >= _STRIKES]:
            worst = max(guilty, key=lambda lease: lease.account.measured + lease.account.host)
            advice = "Use a smaller model or context." if worst.loan.model else "Use smaller arrays."
            self._end(worst, f"its worker took {excesses[worst]}, past the owner's limit", advice)
            self._strikes = Counter()  # the others may have been over only because of it
        self._frozen_since = {
            lease: self._frozen_since.get(lease, now)
            for lease, sample in samples.items()
            if sample.stopped and lease.relay and not lease.relay.paused
        }
        for lease in leases:
            if relay := lease.relay:
                if (frozen_s := now - self._frozen_since.get(lease, now)) > max(relay.grace_s, HANG_UP_S):
                    self._end(lease, f"its worker has been frozen for {frozen_s:.0f} s", "Borrow again.")
                elif relay.connected and relay.silent_s > MAX_GRACE_S:
                    self._end(lease, "the program was stopped for an hour", "Borrow again.")

    async def _inspect_scratch(self) -> None:
        names = {lease.borrower.id for lease in self._leases.running}
        await self._caches.trim(names)
        for name in names:
            if await asyncio.to_thread(overflows, self._home, name):
                for lease in self._leases.running:
                    if lease.borrower.id == name:
                        self._end(lease, f"its files passed {format_size(MAX_SCRATCH_BYTES)}", "Borrow again.")

    def _end(self, lease: Lease, why: str, advice: str) -> None:
        self._leases.end_one(lease, LenderLost(f"{self._leases.lender} ended the lease, because {why}", advice))

    async def _mind_the_owner(self) -> None:
        before = set(self.paused)
        for uuid in [uuid for uuid, terms in self._shares.terms.items() if terms.pause_for_owner]:
            workers = [child.process for child in Child.living]
            if await asyncio.to_thread(self._inventory.owner_uses, uuid, workers):
                self.paused[uuid] = time.monotonic()
        self.paused = {
            uuid: seen
            for uuid, seen in self.paused.items()
            if time.monotonic() - seen < _OWNER_GONE_S and (terms := self._shares.terms.get(uuid))
            if terms.pause_for_owner
        }
        if before != set(self.paused):
            log.info("Lending %s.", "is paused while you use the device" if set(self.paused) - before else "goes on")
        for lease in self._leases.running:
            if lease.relay and lease.relay.paused != (paused := lease.device.uuid in self.paused):
                lease.worker.set_paused(paused)
                lease.relay.set_paused(paused)
            if lease.device.uuid in self.paused:
                self._leases.unload_idle(lease.budget)
