"""Takes a turn on a device, waiting for it if need be. A place, and then the turn, last as long as their connection."""

import contextlib
import queue
import ssl
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ..errors import Busy, Error, IdentityChanged, NotPaired, NotShared, Unreachable, VersionMismatch
from ..protocol.devices import ARRAYS, TORCH
from ..protocol.lease import ANY_DEVICE, HEADER, QUEUE_PATH, Open, Standing, decode_standing, to_header
from ..protocol.limits import ARRIVAL_S
from ..sizes import format_size
from ..store.pairings import Lender, Pairings
from ..store.targets import Target
from .choosing import Choice, choices, trusted_lenders
from .dial import TICK_S, Refused, ask, dial
from .news import say
from .waking import dial_or_wake, send_wake_up

_AGAIN_S = 3.0  # until a lender that has dropped out is asked again
_FOR_GOOD = (NotPaired, IdentityChanged, VersionMismatch)


@dataclass
class Turn:
    target: Target
    ticket: bytes
    label: str  # NAME on PEER
    connection: ssl.SSLSocket

    @classmethod
    def of(cls, lender: Lender, standing: Standing, connection: ssl.SSLSocket) -> "Turn":
        return cls((lender, standing.device), standing.ticket or b"", f"{standing.name} on {lender.name}", connection)


def take_turn(home: Path, target: Target | None, request: Open) -> Turn:
    """With no target it is the best device that is free, or if the request `waits`, the first to become so."""
    if target is not None:
        lender, request = target[0], replace(request, device=target[1])
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(dial_or_wake(home, lender)[0])
            standing = _standing(connection, lender, request)
            stack.pop_all()
        if standing.ticket:
            return Turn.of(lender, standing, connection)
        return _Wait(home, request, lender).until_turn(connection, standing)
    found = choices(home, next(iter(request.engines), None), request.memory)
    free = [each for each in found if each.is_free(request.memory)]
    for choice in free if free or request.waits else found[:1]:  # whose log then has who was turned away
        with contextlib.suppress(Error), contextlib.ExitStack() as stack:
            connection = stack.enter_context(dial(choice.lender)[0])
            standing = _standing(
                connection, choice.lender, replace(request, device=choice.device.uuid, displaces=False)
            )
            if standing.ticket:
                stack.pop_all()
                return Turn.of(choice.lender, standing, connection)
    if not request.waits:
        raise _none_free(found, request.memory)
    engines = request.engines or [TORCH if found[0].device.runs(TORCH) else ARRAYS]
    return _Wait(home, replace(request, device=ANY_DEVICE, engines=engines), None).until_turn()


def _none_free(found: list[Choice], memory: int) -> Busy:
    names = ", ".join(f"{device.name} on {lender.name}" for lender, device in found[:4]) + ", …" * (len(found) > 4)
    needs = f" with {format_size(memory)}" if memory else ""
    return Busy(f"No device is free{needs} just now ({names})", "Try again later, or queue with --wait.")


def _standing(
    connection: ssl.SSLSocket, lender: Lender, request: Open, over: threading.Event | None = None
) -> Standing:
    try:
        headers = {HEADER: to_header(request)}
        return decode_standing(
            ask(connection, lender, QUEUE_PATH, headers, ARRIVAL_S, lambda: not (over and over.is_set()))[1]
        )
    except OSError as error:
        raise Unreachable(f"{lender.name} stopped answering ({error})", "Try again.") from None


class _Wait:
    """Stands in one lender's queue or in every lender's, each on a thread. A lender that drops out is tried again."""

    def __init__(self, home: Path, request: Open, only: Lender | None) -> None:
        self._home, self._request, self._only = home, request, only
        self._news: queue.SimpleQueue[tuple[Lender, Standing | Error]] = queue.SimpleQueue()
        self._latest: dict[str, tuple[Lender, Standing | Error]] = {}  # these two by fingerprint
        self._due: dict[str, float] = {}  # when to ask again; never while a thread stands there
        self._over, self._deciding = threading.Event(), threading.Lock()
        self._turn: Turn | None = None
        self._displacing = only and only.fingerprint  # the lender at which idle leases are to make way
        self._said = ""

    def until_turn(self, connection: ssl.SSLSocket | None = None, standing: Standing | None = None) -> Turn:
        try:
            if self._only and connection and standing:
                self._news.put((self._only, standing))
                self._start(self._only, connection)
            looked_at = 0.0
            while self._turn is None:
                if time.monotonic() - looked_at > _AGAIN_S / 3:
                    looked_at = time.monotonic()
                    self._join_queues()
                try:
                    lender, news = self._news.get(timeout=TICK_S)
                except queue.Empty:
                    continue
                self._latest[lender.fingerprint] = lender, news
                self._choose_where_to_displace()
                if isinstance(news, Error):
                    self._due[lender.fingerprint] = time.monotonic() + _AGAIN_S
                if self._turn is None:
                    self._show()
            return self._turn
        except BaseException:
            with self._deciding:
                self._over.set()
            if self._turn is not None:
                self._turn.connection.close()
            raise

    def _join_queues(self) -> None:
        if self._only is None:
            lenders = trusted_lenders(self._home)
        elif known := Pairings.load(self._home).lender(self._only.fingerprint):
            lenders = [known]
        else:
            raise NotPaired(f"This machine is no longer paired with {self._only.name}", "Pair with it again.")
        news = [self._latest.get(each.fingerprint, (each, None))[1] for each in lenders]
        if isinstance(news[0], _FOR_GOOD) and all(isinstance(each, _FOR_GOOD) for each in news):
            raise news[0]
        for lender in lenders:
            if time.monotonic() >= self._due.get(lender.fingerprint, 0):
                self._start(lender, None)

    def _start(self, lender: Lender, connection: ssl.SSLSocket | None) -> None:
        self._due[lender.fingerprint] = float("inf")
        threading.Thread(target=self._stand, args=(lender, connection), name="neargpu-queue", daemon=True).start()

    def _stand(self, lender: Lender, connection: ssl.SSLSocket | None) -> None:
        try:
            with contextlib.ExitStack() as stack:
                connection = stack.enter_context(connection or dial(lender)[0])
                while not (standing := _standing(connection, lender, self._request_to(lender), self._over)).ticket:
                    self._news.put((lender, standing))
                with self._deciding:
                    if not self._over.is_set():
                        self._turn = Turn.of(lender, standing, connection)
                        self._over.set()
                        stack.pop_all()
                self._news.put((lender, standing))
        except Error as error:
            if self._only and isinstance(error, Unreachable) and not isinstance(error, Refused):
                send_wake_up(lender)
            self._news.put((lender, error))

    def _request_to(self, lender: Lender) -> Open:
        return replace(self._request, displaces=lender.fingerprint == self._displacing)

    def _choose_where_to_displace(self) -> None:
        able = [key for key, (_, news) in self._latest.items() if isinstance(news, Standing) and news.could_displace]
        if not self._only and self._displacing not in able:
            self._displacing = next(iter(able), None)

    def _show(self) -> None:
        places = [(news, lender) for lender, news in self._latest.values() if isinstance(news, Standing)]
        if places:
            news, lender = min(places, key=lambda each: (each[0].closed is not None, each[0].position, each[1].id))
            line = f"Waiting for {news.name} on {lender.name}: number {news.position} in the queue"
            line += f", and {news.closed}." if news.closed else "."
        else:
            why = [each.what for _, each in self._latest.values() if isinstance(each, NotShared | Unreachable | Busy)]
            line = f"Still waiting. {why[0]}." if why else self._said
        if line != self._said:
            say(line)
            self._said = line
