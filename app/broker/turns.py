"""Whose turn it is. No I/O and no clock: places that are free go in, and tickets that get them come out.

Each device goes round by person: whoever last had a turn on it the longest ago is next, with their oldest ticket. The
next in line is not overtaken while it waits for memory that borrowers hold, so a large job starts too.
"""

import itertools
from dataclasses import dataclass, field
from typing import Generic, TypeVar


@dataclass(eq=False)
class Ticket:
    person: str
    devices: list[str]  # any of which will do
    memory: int = 0
    turn: str | None = None  # the device on which a place is kept for it


@dataclass
class Vacancy:
    places: int
    holders: list[str] = field(default_factory=list)  # the person of each lease and turn
    memory: int | None = None  # for one more. None if that is not known
    most_memory: int | None = None  # once all the holders had gone
    overhead: int = 0  # that each takes beside its own

    @property
    def free_places(self) -> int:
        return max(0, self.places - len(self.holders))

    def fits(self, memory: int) -> bool:
        return self.free_places > 0 and (self.memory is None or memory <= self.memory)

    def could_fit(self, memory: int) -> bool:
        return self.most_memory is None or memory <= self.most_memory


T = TypeVar("T", bound=Ticket)


class Queue(Generic[T]):
    def __init__(self) -> None:
        self.tickets: list[T] = []  # by arrival
        self._served: dict[tuple[str, str], int] = {}  # by device and person
        self._count = itertools.count(1)

    def turns(self, device: str) -> list[T]:
        return [ticket for ticket in self.tickets if ticket.turn == device]

    def order(self, device: str) -> list[T]:
        """List those that wait for a device, as they would be served."""
        by_person: dict[str, list[T]] = {}
        for ticket in self.tickets:
            if ticket.turn is None and device in ticket.devices:
                by_person.setdefault(ticket.person, []).append(ticket)
        people = sorted(by_person, key=lambda person: self._served.get((device, person), 0))
        return [ticket for row in itertools.zip_longest(*map(by_person.get, people)) for ticket in row if ticket]  # type: ignore[arg-type]

    def deal(self, device: str, vacancy: Vacancy) -> list[T]:
        """Give out a device's free places, and take them off `vacancy`."""
        dealt = []
        while vacancy.free_places and (ticket := self._next(device, vacancy)) and vacancy.fits(ticket.memory):
            ticket.turn, self._served[device, ticket.person] = device, next(self._count)
            vacancy.holders.append(ticket.person)
            if vacancy.memory is not None:
                vacancy.memory = max(0, vacancy.memory - ticket.memory - vacancy.overhead)
            dealt.append(ticket)
        return dealt

    def would_serve(self, device: str, vacancy: Vacancy) -> list[T]:
        """Return whom `deal` would serve, and serve nobody."""
        served = self._served.copy()
        for ticket in (dealt := self.deal(device, vacancy)):
            ticket.turn = None
        self._served = served
        return dealt

    def make_up_for(self, ticket: T) -> None:
        """Put first a person whose turn came to nothing, through no doing of theirs."""
        self._served.pop((ticket.turn or "", ticket.person), None)

    def _next(self, device: str, vacancy: Vacancy) -> T | None:
        """One that only the owner's own programs keep out is passed over. So is one who would hold every place."""
        hopeful = [ticket for ticket in self.order(device) if vacancy.could_fit(ticket.memory)]
        others = (each for each in hopeful if vacancy.holders.count(each.person) < max(1, vacancy.places - 1))
        return next(itertools.chain(others, hopeful), None)
