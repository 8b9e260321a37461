"""Ends leases that were warned first: when a share closes, when lending hours end, and when they idle in the way."""

import datetime
import math
import time

from ..errors import LenderLost
from ..protocol.devices import Device
from ..protocol.limits import HOURS_NOTICE_S, IDLE_NOTICE_S
from ..protocol.terms import Terms
from ..protocol.times import format_duration, format_hours, open_for_s
from .leases import Lease, Leases
from .relay import Notice
from .rooms import Rooms, Waiter
from .shares import Shares


class Notices:
    def __init__(self, leases: Leases, shares: Shares, rooms: Rooms) -> None:
        self._leases, self._shares, self._rooms = leases, shares, rooms
        self._hours_end: dict[str, float] = {}  # by UUID, once that is near

    def forget(self, uuid: str) -> None:
        self._hours_end.pop(uuid, None)

    def review(self, device: Device, terms: Terms) -> bool:
        """Return whether a lease was ended."""
        now, closing = time.monotonic(), self._shares.closing.get(device.uuid or "")
        if closing is not None:
            self._leases.unload_idle(self._leases.set_terms(device, terms))
        for_all = [*self._at_closing(device, closing), *self._at_end_of_hours(device, terms)]
        idle = self._in_the_way(device, terms, everyone=closing is not None)
        for lease in (before := self._rooms.on(device)):
            if relay := lease.relay:
                own = [self._for_idling(lease, terms)] if lease in idle else []
                notice = min([*for_all, *own], key=lambda each: each.at, default=None)
                if notice and notice.at <= now:
                    self._leases.end_one(lease, notice.ending)
                else:
                    relay.give_notice(notice)
        return any(lease.ended for lease in before)

    def _at_closing(self, device: Device, at: float | None) -> list[Notice]:
        lender = self._leases.lender
        ending = LenderLost(f"{lender} stopped sharing its {device.name}", "Attach another GPU with `neargpu attach`.")
        return [Notice(at, f"its owner is taking its {device.name} back", ending)] if at and at < math.inf else []

    def _at_end_of_hours(self, device: Device, terms: Terms) -> list[Notice]:
        """A lease that finds itself outside the hours, as when they are changed, has the full notice."""
        uuid, left_s = device.uuid or "", open_for_s(terms.hours, datetime.datetime.now())
        if left_s > HOURS_NOTICE_S or not self._rooms.on(device):
            self.forget(uuid)
            return []
        at = self._hours_end.setdefault(uuid, time.monotonic() + (left_s or HOURS_NOTICE_S))
        why = f"its {device.name} is lent only {format_hours(terms.hours)}"
        return [Notice(at, why, LenderLost(f"{self._leases.lender} ended the lease, because {why}", "Borrow then."))]

    def _in_the_way(self, device: Device, terms: Terms, everyone: bool) -> list[Lease]:
        """List those that have idled too long, and without whose going someone who waits could not start."""
        for waiter in self._rooms.queue.tickets:
            waiter.could_displace.discard(device.uuid or "")
        if (idle_s := terms.idle_s) is None or (self._rooms.closed(device) and not everyone):
            return []
        rooms, uuid = self._rooms, device.uuid or ""
        idle = [each for each in rooms.on(device) if each.idle_s > idle_s and not each.yields]
        waiting = rooms.queue.order(uuid)
        for unused in rooms.queue.turns(uuid) if waiting or everyone else ():
            if time.monotonic() - unused.heard_at > idle_s:
                rooms.dismiss(unused)
        if everyone:
            return idle

        def served(gone: list[Lease]) -> list[Waiter]:
            return rooms.queue.would_serve(uuid, rooms.vacancy(device, lambda lease: lease.yields or lease in gone))

        gainers = served(idle) if idle and waiting else []
        for waiter in gainers:
            waiter.could_displace.add(uuid)
        asking = {each for each in gainers if each.displaces}
        for lease in sorted(idle, key=lambda each: each.idle_s) if asking else ():
            if asking <= {*served(rest := [each for each in idle if each is not lease])}:
                idle = rest
        return idle if asking else []

    def _for_idling(self, lease: Lease, terms: Terms) -> Notice:
        if lease.relay and (given := lease.relay.notice) and given.idle:
            return given
        idle = f"idle for {format_duration(terms.idle_s or 0)}"
        what = f"{self._leases.lender} ended the lease, because it had been {idle} and its place was needed"
        at = time.monotonic() + min(IDLE_NOTICE_S, terms.idle_s or 0)
        return Notice(at, f"it has been {idle}, and its place is needed", LenderLost(what, "Borrow again."), idle=True)
