"""The leases that this node is serving: opening, resuming and ending them."""

import asyncio
import contextlib
import copy
import functools
import hmac
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

import psutil

from ..api import records
from ..errors import Error, LenderLost, SetupError, StoreError
from ..protocol.devices import Device
from ..protocol.lease import Open, Resume
from ..protocol.limits import MAX_ENDED_LEASES
from ..protocol.terms import Terms
from ..protocol.worker_ipc import UNLIMITED, Claim, Grant, Start
from ..store.loans import read_loans, record_loan
from ..store.pairings import Borrower
from ..store.scratch import overflows, remove_scratch
from ..store.settings import Settings
from .budget import Account, Budget
from .relay import Relay
from .streams import FrameStream
from .workers.process import WorkerConfig
from .workers.spares import Spares

_LAST_WORDS_S = 0.5
_MEMORY_S = 0.02  # for a worker that is not in a long call to say what it holds
_REPEAT_S, _MOST_REFUSALS = 60.0, 64  # that are recorded in that time
_DYING_S = 5.0  # a driver can keep a killed process for good

log = logging.getLogger(__name__)


class Runner(Protocol):
    """What does a lease's work: a worker, or the host of a model."""

    @property
    def process(self) -> psutil.Process | None: ...
    @property
    def idle_since(self) -> float | None: ...
    def set_paused(self, paused: bool) -> None: ...
    def kill(self) -> None: ...
    async def gone(self) -> None: ...
    async def cause_of_death(self) -> str: ...


W = TypeVar("W", bound=Runner)


@dataclass(eq=False)
class Lease:
    borrower: Borrower
    device: Device
    worker: Runner
    budget: Budget
    account: Account
    loan: records.Loan
    relay: Relay | None = None  # None while the worker starts
    ended: Error | None = None
    on_own_server: bool = False
    needs: int = 0  # the memory that its program said it would
    load: float | None = None  # per cent of the device, lately
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))
    started: float = field(default_factory=time.monotonic)

    @property
    def id(self) -> str:
        return self.loan.lease

    @property
    def program(self) -> str:
        return self.loan.model or self.loan.program or ""

    @property
    def away(self) -> bool:
        return self.relay is not None and self.relay.away_since is not None

    @property
    def yields(self) -> bool:
        """Whether it gives way at once to anyone who needs the room."""
        return self.away or self.worker.idle_since is not None

    @property
    def idle_s(self) -> float:
        return time.monotonic() - self.relay.worked_at if self.relay else 0.0

    @property
    def held(self) -> int:
        return self.account.charge

    @property
    def promised(self) -> int:
        return max(self.held, self.needs + self.account.overhead)


class Leases:
    def __init__(
        self, settings: Settings, home: Path, name_in_commands: Callable[[Borrower], str], recorded: bool = True
    ) -> None:
        self._settings, self._recorded = settings, recorded
        self.on_open: Callable[[Lease], Coroutine[None, None, None]] | None = None  # before its first call
        self.spares = Spares()
        self.changed = asyncio.Event()  # a lease has begun or ended, or someone has asked for one
        self._home = home
        self._name_in_commands = name_in_commands
        self._open: dict[str, Lease] = {}
        self._ended: dict[str, tuple[bytes, Error]] = {}
        self._budgets: dict[str | None, Budget] = {}  # by UUID
        self._disk = ThreadPoolExecutor(1, "neargpu-loans")  # the event loop relays every frame, and must not wait
        self._chores: set[asyncio.Task[None]] = set()
        self._refused: dict[tuple[str, str], float] = {}

    @property
    def lender(self) -> str:
        return self._settings.shown_name

    @property
    def running(self) -> list[Lease]:
        return list(self._open.values())

    def set_terms(self, device: Device, terms: Terms) -> Budget:
        """Set a device's terms, for the leases that are open too."""
        budget = self._budgets.get(device.uuid) or self._budgets.setdefault(device.uuid, Budget(device, terms))
        if terms != budget.terms:
            budget.set_terms(terms)
            for lease in self._open.values():
                if lease.relay and lease.budget is budget:
                    lease.relay.announce_terms()
        return budget

    def pass_on_grants(self) -> None:
        """Tell each running worker what its borrower may do now."""
        for lease in self._open.values():
            self._pass_on_grant(lease)

    def _pass_on_grant(self, lease: Lease) -> None:
        if lease.relay is not None:
            lease.relay.permit_kernels(lease.borrower.kernels, self._name_in_commands(lease.borrower))

    async def listed(self) -> list[records.Lease]:
        relays = [lease.relay for lease in self._open.values() if lease.relay]
        for relay in relays:
            relay.ask_memory()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_MEMORY_S):
                for relay in relays:
                    await relay.memory_told.wait()
        return [_shown(lease) for lease in self._open.values()]

    async def open(
        self, config: WorkerConfig, start: Start, terms: Terms, borrower: Borrower, request: Open
    ) -> tuple[Lease, Relay]:
        device = start.device
        if (budget := self.set_terms(device, terms)).limit == UNLIMITED:  # its worker will take memory without asking
            self.unload_idle(budget)
        lease, worker = self.begin(
            device, terms, borrower, lambda: self.spares.take(device.uuid or "", config, start.engines), request
        )
        return await self.serve(lease, worker.ready(start, functools.partial(self._claim, lease)), request.grace_s)

    async def serve(self, lease: Lease, starting: Awaitable[FrameStream], grace_s: float) -> tuple[Lease, Relay]:
        """Wait for a lease that has just begun to be ready, and put a relay in front of it."""
        terms = lease.budget.terms
        try:
            stream = await starting
            lease.relay = Relay(stream, self.lender, grace_s, functools.partial(self.end_one, lease))
            lease.relay.kept_s = lambda: lease.budget.terms.away_s
            stream.on_lost = lambda _: self._chore(self._report_crash(lease))
            self._pass_on_grant(lease)
            if lease.budget.terms != terms:  # the owner changed them while it started
                lease.relay.announce_terms()
            if lease.ended is not None:
                lease.relay.close(lease.ended)
            elif self.on_open is not None:
                await self.on_open(lease)
        except BaseException as error:
            reason = lease.ended
            self.end_one(lease, error if isinstance(error, Error) else LenderLost("The worker did not start."))
            if reason is not None and isinstance(error, Error):
                raise reason from None
            raise
        if lease.ended is not None:
            raise lease.ended
        lease.relay.start()
        log.info("%s is borrowing %s (lease %s).", lease.borrower.name, lease.device.name, lease.id)
        return lease, lease.relay

    def begin(
        self, device: Device, terms: Terms, borrower: Borrower, start: Callable[[], W], request: Open | None = None
    ) -> tuple[Lease, W]:
        budget = self.set_terms(device, terms)
        if not budget.has_room_for_a_context():
            self.make_way(budget, 1)
        account = budget.open(self.lender)
        try:
            worker = start()
        except OSError as error:
            budget.accounts.discard(account)
            raise SetupError(f"{self.lender} cannot start a worker: {error.strerror}. Tell its owner.") from None
        loan = records.Loan(secrets.token_hex(6), borrower.name, borrower.id, device.id, device.name, time.time())
        lease = self._open[loan.lease] = Lease(borrower, device, worker, budget, account, loan)
        if request is not None:
            loan.program, lease.needs = request.program or None, request.memory
        self._record(loan)
        self.changed.set()
        return lease, worker

    async def _claim(self, lease: Lease, claim: Claim) -> Grant:
        budget, account = lease.budget, lease.account
        while not lease.away and 0 < budget.shortfall(account, claim) <= self.yielding_bytes(budget):
            self.make_way(budget, 1)
            await self.ended()
        return budget.claim(account, claim)

    def name_model(self, lease: Lease, name: str) -> None:
        lease.loan.model = name
        self._record(lease.loan)

    def yielding_bytes(self, budget: Budget, only_models: bool = False) -> int:
        return sum(each.held for each in self.yielding(budget) if each.worker.idle_since is not None or not only_models)

    def yielding(self, budget: Budget | None) -> list[Lease]:
        """List those on a device, or on any, that give way: idle models before vanished borrowers, the oldest first."""

        def order(lease: Lease) -> tuple[bool, float]:
            since = lease.worker.idle_since or (lease.relay and lease.relay.away_since)
            return lease.worker.idle_since is None, since or 0

        return sorted(
            (each for each in self._open.values() if each.yields and budget in (None, each.budget)), key=order
        )

    def make_way(self, budget: Budget | None, most: int) -> int:
        """End that many of those, and return how many there were."""
        vanished = f"{self.lender} gave this lease's place to another program while this machine was away"
        for lease in (leases := self.yielding(budget)[:most]):
            what = (
                vanished if lease.worker.idle_since is None else f"{self.lender} unloaded the idle model to make room"
            )
            self.end_one(lease, LenderLost(what, "Borrow again."))
            lease.budget.accounts.discard(lease.account)
            if lease.budget.spare is not None:
                lease.budget.spare += lease.held
        return len(leases)

    def unload_idle(self, budget: Budget) -> None:
        self.make_way(budget, sum(each.worker.idle_since is not None for each in self.yielding(budget)))

    def resume(self, borrower: Borrower | None, resume: Resume) -> tuple[Lease, Relay]:
        secret, reason = self._ended.get(resume.lease, (b"", None))
        if reason is not None and hmac.compare_digest(secret, resume.secret):
            raise copy.copy(reason)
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
        log.debug("Lease %s resumes after frame %d.", lease.id, resume.received)
        return lease, lease.relay

    def end(self, which: Callable[[Lease], bool], why: Callable[[Lease], LenderLost]) -> int:
        """End some leases, and return how many there were."""
        chosen = [lease for lease in self._open.values() if which(lease)]
        for lease in chosen:
            self.end_one(lease, why(lease))
        return len(chosen)

    async def ended(self) -> None:
        """Wait until the workers of the leases that have ended are gone."""
        if self._chores:
            await asyncio.wait(self._chores, timeout=_DYING_S)
        await self.spares.gone()

    def end_one(self, lease: Lease, reason: Error) -> None:
        if self._open.pop(lease.id, None) is None:
            return
        lease.worker.kill()
        lease.ended = reason
        self._ended[lease.id] = (lease.secret, copy.copy(reason))  # a traceback would hold the whole lease
        if len(self._ended) > MAX_ENDED_LEASES:
            del self._ended[next(iter(self._ended))]
        self._chore(self._clear_up(lease))
        if lease.relay is not None and (link := lease.relay.close(reason)):
            self._chore(_give_time(link.closed))
        self.changed.set()
        lease.loan.ended, lease.loan.outcome = time.time(), reason.what[:200]
        self._record(lease.loan)
        log.info("Lease %s of %s is over. %s.", lease.id, lease.borrower.name, lease.loan.outcome)

    def turn_away(self, peer: str, peer_id: str, device: Device | None, program: str, reason: Error) -> None:
        """Record a refusal. One that a program keeps running into is recorded once a minute."""
        now, what = time.monotonic(), reason.what[:200]
        self._refused = {key: at for key, at in self._refused.items() if now - at < _REPEAT_S}
        if (key := (peer_id or peer, what)) not in self._refused and len(self._refused) < _MOST_REFUSALS:
            self._refused[key] = now
            where = (device.id, device.name) if device else ("", "")
            loan = records.Loan(secrets.token_hex(6), peer, peer_id, *where, time.time(), outcome=what)
            loan.program, loan.turned_away = program or None, True
            self._record(loan)

    def _record(self, loan: records.Loan) -> None:
        def write(loan: records.Loan) -> None:
            try:
                record_loan(self._home, loan)
            except StoreError as error:
                log.warning("A lease is missing from the record. %s", error)

        if self._recorded:
            self._disk.submit(write, copy.copy(loan))

    async def loans(self, count: int | None, turned_away: bool, since: float = 0.0) -> list[records.Loan]:
        running = set(self._open)
        loans = await asyncio.wrap_future(self._disk.submit(read_loans, self._home))
        if turned_away:
            loans += await asyncio.wrap_future(self._disk.submit(read_loans, self._home, True))
            loans.sort(key=lambda loan: -loan.started)
        loans = [each for each in loans if each.lease in running or (each.ended or each.started) >= since][:count]
        for loan in loans:
            if loan.outcome is None and loan.lease not in running:
                loan.outcome = "Its end was not recorded"
        return loans

    async def _clear_up(self, lease: Lease) -> None:
        await lease.worker.gone()
        lease.budget.accounts.discard(lease.account)
        name = lease.borrower.id
        # Emptied well before the limit, so that an honest cache never ends a lease.
        full = await asyncio.to_thread(overflows, self._home, name, 0.5)
        if full and all(other.borrower.id != name for other in self._open.values()):
            self.spares.keep_only({*map(str, self._budgets)}, without=name)
            await asyncio.to_thread(remove_scratch, self._home, name)

    async def _report_crash(self, lease: Lease) -> None:
        cause = await lease.worker.cause_of_death()
        what = f"The worker on {self.lender} {cause}, so this lease and its arrays are gone"
        self.end_one(lease, LenderLost(what, "Borrow again; if it recurs, try smaller arrays."))

    def _chore(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)


def _shown(lease: Lease) -> records.Lease:
    relay = lease.relay
    told = relay.memory_used if relay else None
    most = (lease.device.memory_total or UNLIMITED) if lease.account.unmetered else lease.account.granted
    return records.Lease(
        id=lease.id,
        peer=lease.borrower.name,
        device=lease.device.id,
        pid=process.pid if (process := lease.worker.process) else None,
        age_s=round(time.monotonic() - lease.started, 1),
        connected=relay is None or relay.connected,
        memory_used=None if told is None or process is None else min(told, most),
        state=relay.state if relay else "borrowing",
        model=lease.loan.model,
        program=lease.loan.program,
        idle_s=round(lease.idle_s, 1),
        notice_s=round(max(0.0, relay.notice.at - time.monotonic()), 1) if relay and relay.notice else None,
        peer_id=lease.borrower.id,
        load=lease.load,
        memory_taken=(lease.account.measured if lease.device.is_gpu else lease.account.host) or None,
        bytes_moved=relay.bytes_moved if relay else 0,
    )


async def _give_time(closed: asyncio.Event) -> None:
    """Let a borrower read why its lease ended before the port closes."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LAST_WORDS_S):
            await closed.wait()
