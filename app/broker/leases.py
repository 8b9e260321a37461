"""The leases that this node is serving: opening, resuming and ending them."""

import asyncio
import contextlib
import hmac
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field

from ..protocol import control
from ..protocol.devices import Device
from ..protocol.errors import Busy, Error, LenderLost, SetupError
from ..protocol.lease import Open, Resume
from ..protocol.limits import MAX_ENDED_LEASES, MAX_LEASES
from ..store.pairings import Borrower
from .relay import Relay
from .workers import Interpreter, Worker

_LAST_WORDS_S = 0.5
_MEMORY_S = 0.02  # for a worker that is not in a long call to say what it holds

log = logging.getLogger(__name__)


@dataclass
class Lease:
    borrower: Borrower
    device: Device
    worker: Worker
    relay: Relay | None = None  # None while the worker starts
    ended: Error | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))
    started: float = field(default_factory=time.monotonic)


class Leases:
    def __init__(self, lender: str) -> None:
        self.lender = lender
        self._open: dict[str, Lease] = {}
        self._ended: dict[str, tuple[bytes, Error]] = {}
        self._chores: set[asyncio.Task[None]] = set()

    async def listed(self) -> list[control.Lease]:
        relays = [lease.relay for lease in self._open.values() if lease.relay]
        for relay in relays:
            relay.ask_memory()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_MEMORY_S):
                for relay in relays:
                    await relay.memory_told.wait()
        now = time.monotonic()
        return [
            control.Lease(
                id=lease.id,
                peer=lease.borrower.name,
                device=lease.device.id,
                pid=lease.worker.pid,
                age_s=round(now - lease.started, 1),
                connected=lease.relay is None or lease.relay.connected,
                memory_used=lease.relay.memory_used if lease.relay else None,
            )
            for lease in self._open.values()
        ]

    async def open(
        self, interpreter: Interpreter, borrower: Borrower, device: Device, request: Open
    ) -> tuple[Lease, Relay]:
        if len(self._open) >= MAX_LEASES:
            raise Busy(f"{self.lender} is already serving {MAX_LEASES} programs. Try again when one has finished.")
        try:
            lease = Lease(borrower, device, Worker(interpreter, self.lender, device, request.engines))
        except OSError as error:
            raise SetupError(f"{self.lender} cannot start a worker: {error.strerror}. Tell its owner.") from None
        self._open[lease.id] = lease
        try:
            stream = await lease.worker.ready()
        except BaseException:
            reason = lease.ended
            self._end(lease, LenderLost("The worker did not start."))
            if reason is not None:
                raise reason from None
            raise
        if lease.ended is not None:
            stream.transport.abort()
            raise lease.ended
        lease.relay = Relay(stream, self.lender, request.grace_s, lambda reason: self._end(lease, reason))
        stream.on_lost = lambda _: self._chore(self._report_crash(lease))
        log.info("%s is borrowing %s (lease %s).", borrower.name, device.name, lease.id)
        return lease, lease.relay

    def resume(self, borrower: Borrower | None, resume: Resume) -> tuple[Lease, Relay]:
        secret, reason = self._ended.get(resume.lease, (b"", None))
        if reason is not None and hmac.compare_digest(secret, resume.secret):
            raise reason.with_traceback(None)
        lease = self._open.get(resume.lease)
        if not (
            lease
            and lease.relay
            and borrower
            and lease.borrower.id == borrower.id
            and hmac.compare_digest(lease.secret, resume.secret)
        ):
            raise LenderLost(f"{self.lender} has restarted, so this lease and its arrays are gone. Borrow again.")
        lease.relay.check_resume(resume.received)
        return lease, lease.relay

    async def end(self, which: Callable[[Lease], bool], why: Callable[[Lease], str]) -> int:
        """End some leases, wait until their workers have gone, and return how many there were."""
        chosen = [lease for lease in self._open.values() if which(lease)]
        for lease in chosen:
            self._end(lease, LenderLost(why(lease)))
        if self._chores:
            await asyncio.wait(self._chores)
        return len(chosen)

    def _end(self, lease: Lease, reason: Error) -> None:
        if self._open.pop(lease.id, None) is None:
            return
        lease.ended = reason
        self._ended[lease.id] = (lease.secret, reason)
        if len(self._ended) > MAX_ENDED_LEASES:
            del self._ended[next(iter(self._ended))]
        self._chore(lease.worker.kill())
        if lease.relay is not None and (link := lease.relay.close(reason)):
            self._chore(_give_time(link.closed))
        log.info("Lease %s of %s is over. %s", lease.id, lease.borrower.name, str(reason).partition(". ")[0])

    async def _report_crash(self, lease: Lease) -> None:
        code: int | str = "unknown"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1.0):
                code = await lease.worker.exit_code()
        self._end(
            lease,
            LenderLost(
                f"The worker on {self.lender} stopped (exit code {code}), so this lease and its arrays are gone. "
                "Borrow again; if it recurs, that machine may be out of memory."
            ),
        )

    def _chore(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)


async def _give_time(closed: asyncio.Event) -> None:
    """Let a borrower read why its lease ended before the port closes."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LAST_WORDS_S):
            await closed.wait()
