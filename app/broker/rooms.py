"""What room each shared device has, who waits for it, and who gives way."""

import asyncio
import contextlib
import datetime
import hmac
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..errors import Busy, NotShared
from ..protocol.devices import Device, Room, User
from ..protocol.lease import Open, Standing
from ..protocol.limits import MAX_LEASES, MAX_LISTED, MAX_WAITING, MAX_WAITING_EACH, QUEUE_POLL_S
from ..protocol.terms import Terms
from ..protocol.times import format_hours, open_for_s
from ..protocol.worker_ipc import UNLIMITED
from ..sizes import format_size
from ..store.pairings import Borrower
from ..text import counted
from .budget import Budget, context_bytes
from .leases import Lease, Leases
from .shares import Shares
from .streams import drop
from .turns import Queue, Ticket, Vacancy

_ABSENT_S = 3 * QUEUE_POLL_S  # without asking, a borrower keeps its place but is passed over
_SETTLE_S = 3.0  # for a driver's free memory to show that a lease has ended
_SCRATCH = 16  # this part of a GPU with no limit is left for temporaries, which nobody claims


@dataclass(eq=False, kw_only=True)
class Waiter(Ticket):
    borrower: Borrower
    program: str
    connection: asyncio.BaseTransport | None = None  # its place lasts as long as this
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    heard_at: float = field(default_factory=time.monotonic)
    told: Standing | None = None
    displaces: bool = False
    places: dict[str, Standing] = field(default_factory=dict)  # by UUID, as of the latest deal
    could_displace: set[str] = field(default_factory=set)  # on these devices


class Rooms:
    """Its devices are those that are on offer, as they are lent."""

    def __init__(self, leases: Leases, shares: Shares) -> None:
        self.queue = Queue[Waiter]()
        self._leases, self._shares = leases, shares
        self._most: dict[str, tuple[float, int]] = {}  # the latest high mark of each device's capacity, and when
        self._free: dict[str, tuple[float, int | None]] = {}  # the reading that each budget's spare began with
        self._dealt = asyncio.Event()

    def on(self, device: Device) -> list[Lease]:
        return [lease for lease in self._leases.running if lease.device.uuid == device.uuid]

    def closed(self, device: Device) -> str | None:
        """Say why nobody is let in now."""
        hours = device.terms.hours if device.terms else []
        if device.uuid in self._shares.closing:
            return f"its owner is about to take its {device.name} back"
        if not open_for_s(hours, datetime.datetime.now()):
            return f"its {device.name} is lent only {format_hours(hours)}"
        return f"its owner is using its {device.name}" if device.paused else None

    def _budget(self, device: Device) -> Budget:
        return self._leases.set_terms(device, self._shares.terms.get(device.uuid or "") or Terms())

    def most_memory(self, device: Device) -> int | None:
        """Return what one program could have, with the device to itself."""
        least = min(self._budget(device).limit, device.memory_total or UNLIMITED)
        return None if least == UNLIMITED else max(0, least - context_bytes(device))

    def _capacity(self, device: Device) -> int | None:
        """Return the memory that all borrowers together could have, beside what the owner uses."""
        held = sum(lease.held for lease in self.on(device))
        beside = None if device.memory_free is None else device.memory_free + held
        least = min(each for each in (self._budget(device).limit, device.memory_total, beside) if each is not None)
        return None if least == UNLIMITED else least

    def vacancy(self, device: Device, without: Callable[[Lease], bool] = lambda lease: lease.yields) -> Vacancy:
        uuid, context, now = device.uuid or "", context_bytes(device), time.monotonic()
        staying, turns = [lease for lease in self.on(device) if not without(lease)], self.queue.turns(uuid)
        holders = [lease.borrower.person for lease in staying] + [each.person for each in turns]
        elsewhere = sum(not without(lease) for lease in self._leases.running) - len(staying)
        vacancy = Vacancy(min(self._budget(device).terms.leases, MAX_LEASES - elsewhere), holders, overhead=context)
        if (capacity := self._capacity(device)) is not None:
            at, most = self._most.get(uuid, (-math.inf, 0))
            if capacity >= most or now - at > _SETTLE_S:
                self._most[uuid] = now, (most := capacity)
            promised = sum(lease.promised for lease in staying) + sum(each.memory + context for each in turns)
            vacancy.memory, vacancy.most_memory = max(0, capacity - promised - context), max(0, most - context)
        return vacancy

    def shown(self, devices: list[Device]) -> list[Device]:
        most = MAX_LISTED // max(1, len(devices))
        for device in devices:
            vacancy, closed = self.vacancy(device), self.closed(device)
            waiting = self.queue.order(device.uuid or "")
            users = [User(each.borrower.name, each.program, each.away) for each in self.on(device)]
            users += [User(each.borrower.name, each.program) for each in self.queue.turns(device.uuid or "")]
            device.room = Room(
                places=vacancy.places,
                free_places=vacancy.free_places,
                memory=vacancy.memory,
                most_memory=self.most_memory(device),
                waiting=len(waiting),
                users=users[:most],
                queue=[User(each.borrower.name, each.program) for each in waiting[: max(0, most - len(users))]],
                closed=closed,
            )
            device.has_room = vacancy.fits(1) and not closed
        return devices

    def deal(self, devices: list[Device]) -> None:
        """Drop those who have gone, and give out what is free, the best device first."""
        now, lent = time.monotonic(), {device.uuid for device in devices}
        for waiter in self.queue.tickets.copy():
            if (waiter.connection and waiter.connection.is_closing()) or waiter.turn not in (None, *lent):
                self.dismiss(waiter)
            elif now - waiter.heard_at > _ABSENT_S:
                waiter.devices = []
        for device in sorted(devices, key=lambda each: each.rank, reverse=True):
            if self.queue.tickets and not self.closed(device):
                for waiter in self.queue.deal(device.uuid or "", self.vacancy(device)):
                    waiter.heard_at = now
        for waiter in self.queue.tickets:
            waiter.places = {}
        for device in devices if self.queue.tickets else ():
            uuid, closed = device.uuid or "", self.closed(device)
            for position, waiter in enumerate(self.queue.order(uuid), 1):
                waiter.places[uuid] = Standing(uuid, device.name, position, None, closed, uuid in waiter.could_displace)
        self._dealt.set()
        self._dealt = asyncio.Event()

    def dismiss(self, waiter: Waiter) -> None:
        self.queue.tickets.remove(waiter)
        if waiter.connection is not None:
            drop(waiter.connection)

    def watch_memory(self, device: Device) -> None:
        """A GPU with no limit is not metered. While a vanished borrower holds part of it, growth must be noticed."""
        budget, free, now = self._budget(device), device.memory_free, time.monotonic()
        if free is None or budget.limit < UNLIMITED or not any(lease.away for lease in self.on(device)):
            budget.spare = None
            return
        at, before = self._free.get(uuid := device.uuid or "", (now, None))
        if begins := budget.spare is None:
            for relay in filter(None, (lease.relay for lease in self.on(device))):
                relay.announce_terms()
        if begins or free != before or now - at > _SETTLE_S:  # an old reading lacks what has been claimed since
            self._free[uuid], budget.spare = (now, free), max(0, free - (device.memory_total or 0) // _SCRATCH)

    async def wait(
        self, borrower: Borrower, request: Open, connection: asyncio.BaseTransport, fitting: list[Device]
    ) -> Standing:
        """Take or keep a place in the queue for any of these devices. Answer when it has changed, or in a while."""
        waiter = next((each for each in self.queue.tickets if each.connection is connection), None)
        if waiter is None:
            own = sum(each.person == borrower.person for each in self.queue.tickets)
            if len(self.queue.tickets) >= MAX_WAITING or own >= MAX_WAITING_EACH:
                raise Busy(f"The queue on {self._leases.lender} is as long as it may be. Try again later.")
            needs = max(1, request.memory)  # so that it also waits for room for its context
            waiter = Waiter(borrower.person, [], needs, borrower=borrower, program=request.program)
            waiter.connection = connection
            self.queue.tickets.append(waiter)
        if waiter.turn is None:
            wanted, before = [device.uuid or "" for device in fitting], waiter.devices
            waiter.devices, waiter.heard_at = wanted, time.monotonic()
            waiter.displaces = request.waits and request.displaces
            if wanted != before:
                self._leases.changed.set()
                await self._dealt.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(QUEUE_POLL_S):
                while self._standing(waiter, fitting) == waiter.told:
                    await self._dealt.wait()
        waiter.told = self._standing(waiter, fitting)
        return waiter.told

    def _standing(self, waiter: Waiter, fitting: list[Device]) -> Standing:
        for device in fitting:
            if waiter.turn == device.uuid:
                return Standing(device.uuid or "", device.name, 0, waiter.secret)
        if not (waiter.places and waiter in self.queue.tickets):
            raise NotShared(f"{self._leases.lender} no longer offers that device. Choose another.")
        return min(waiter.places.values(), key=lambda one: (bool(one.closed), not one.could_displace, one.position))

    def admit(self, borrower: Borrower, device: Device, request: Open) -> None:
        """Raise `Busy` unless it is this borrower's turn, and else clear the room for a lease that begins at once."""
        uuid, lender = device.uuid or "", self._leases.lender
        turns = (each for each in self.queue.turns(uuid) if each.borrower.id == borrower.id)
        ticket = next((each for each in turns if hmac.compare_digest(each.secret, request.ticket or b"")), None)
        if ticket is not None:
            self.dismiss(ticket)
        if closed := self.closed(device):
            if ticket is not None:
                self.queue.make_up_for(ticket)
            raise Busy(f"{lender} is busy: {closed}", "Try again later, or queue with --wait.")
        if ticket is None:
            ticket = Waiter(borrower.person, [uuid], request.memory, borrower=borrower, program=request.program)
            self.queue.tickets.append(ticket)
            self.queue.deal(uuid, self.vacancy(device))
            self.dismiss(ticket)
        vacancy = self.vacancy(device)
        if ticket.turn is None or not vacancy.free_places:  # a borrower that had vanished may be back
            self.queue.make_up_for(ticket)
            raise self.busy(device, request.memory)
        self._clear(device, vacancy, max(1, request.memory))

    def _clear(self, device: Device, vacancy: Vacancy, memory: int) -> None:
        """End as few as will do of the leases that give way."""
        budget, staying = self._budget(device), self._leases.yielding(self._budget(device))

        def with_those() -> Vacancy:
            return self.vacancy(device, without=lambda lease: lease in gone)

        gone: list[Lease] = []
        while staying and not (with_those().fits(memory) if vacancy.fits(memory) else with_those().free_places):
            gone.append(staying.pop(0))
        self._leases.make_way(budget, len(gone))
        if len(self._leases.running) >= MAX_LEASES:
            self._leases.make_way(None, 1)

    def busy(self, device: Device, memory: int) -> Busy:
        why = self.closed(device) or self._why_busy(device, self.vacancy(device), memory)
        return Busy(f"{self._leases.lender} is busy: {why}", "Try again when one has finished, or queue with --wait.")

    def _why_busy(self, device: Device, vacancy: Vacancy, memory: int) -> str:
        allowed = self._budget(device).terms.leases
        if len(vacancy.holders) >= allowed:
            count = counted(len(vacancy.holders), "program")
            return f"its {device.name} has {count}, and its owner allows {allowed} at a time"
        if not vacancy.free_places:
            return f"it is already serving {MAX_LEASES} programs"
        if not vacancy.fits(memory):
            return f"its {device.name} has {format_size(vacancy.memory or 0)} free, not {format_size(memory)}"
        return f"its {device.name} has a queue of {counted(len(self.queue.order(device.uuid or '')), 'program')}"
