"""What the window knows, and its one way to act. No Qt here: views subscribe."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Coroutine
from typing import NamedTuple, TypeVar

from ..api.actions import Action, GetSnapshot, SettleIdentity, Share, Unshare
from ..api.records import PoolFigures, Snapshot
from ..control.client import SHARE_S
from ..errors import Error, NoNode, StoreError
from ..protocol.devices import Device, best_device
from ..protocol.terms import OWN_SERVER, Terms
from ..protocol.times import format_hours
from ..store.runs import RunRecord
from ..store.window import Memory
from .nearby import Nearby, list_nearby
from .runs import Runs
from .service import Service
from .usage import Usage

NEARBY, MY_GPUS, RUNS, CHAT = PAGES = "Nearby", "My GPUs", "Runs", "Chat"
NOTICE_S = 300  # for borrowers to save their work

_LIVELY_S, _QUIET_S, _UNSEEN_S = 0.5, 1.0, 2.0  # between refreshes
_PATIENCE_S = 5.0
_WITHDRAW_S = 30.0  # a Share may first have to look for engines

T = TypeVar("T")
Work = Coroutine[None, None, object]


class Message(NamedTuple):
    text: str
    good: bool = False


def _sharing(device: Device, terms: Terms) -> Share:
    return Share(
        device.uuid,
        str(terms.memory_limit or ""),
        leases=str(terms.leases),
        host_memory=str(terms.host_memory_limit or ""),
        compute=str(terms.compute_percent or "") if device.mps else "",
        pause_for_owner=terms.pause_for_owner,
        agree=[OWN_SERVER],  # terms hold a server only once the owner has agreed to it
        server=terms.server or "",
        server_models=terms.server_models,
        away=f"{terms.away_s}s",
        idle=f"{terms.idle_s}s" if terms.idle_s else "never",
        hours=format_hours(terms.hours),
        group=terms.group,
    )


def _promise(nearby: Nearby) -> tuple[bool, ...]:
    device = nearby.device
    return device is not None, nearby.attached is not None, nearby.peer.paired, bool(device and device.is_gpu)


class Model:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.home = service.control.home
        self.memory = Memory(self.home)
        self.snapshot: Snapshot | None = None
        self.nearby: list[Nearby] = []
        self.usage, self.runs = Usage(), Runs(self.home, self.publish, self.tell)
        self.page = page if (page := self.memory.remembered.page) in PAGES else NEARBY
        self.awaited: dict[str, str] = {}  # by key, the labels of those that the user is to be told of when free
        self.on_news: Callable[[str], None] = lambda news: None
        self.message = Message(self.memory.problem) if self.memory.problem else None
        self.node_problem: str | None = None
        self.shared_here: set[str] = set()  # the UUIDs that this window put on offer
        self.trying: set[str] = set()  # those that the node is still trying under the sandbox
        self.restartable = False  # whether a new node might mend `node_problem`
        self._shared_when_last_heard = False
        self._seen = True
        self._chosen = ""
        self._offering = asyncio.Lock()  # so that stopping never overtakes a Share that is under way
        self._offers_under_way = 0
        self._leases: set[str] = set()
        self._dismissed: set[str] = set()
        self._subscribers: list[Callable[[], None]] = []
        self._stale = asyncio.Event()
        self._renewing = False
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def selected(self) -> Nearby | None:
        """What the panel shows: the one last clicked or computed on, else the likeliest to be wanted."""
        chosen = [each for each in self.nearby if each.key == self._chosen]
        same_peer = [each for each in self.nearby if each.key.partition("/")[0] == self._chosen.partition("/")[0]]
        best = max(self.nearby, key=_promise, default=None)
        return next(iter(chosen + same_peer), best)

    @property
    def best_own(self) -> Device | None:
        return best_device(self.snapshot.gpus if self.snapshot else [])

    def lacks_engines(self, device: Device) -> bool:
        return bool(device.installable and not (device.engines or self.terms(device).server))

    @property
    def pools(self) -> list[PoolFigures]:
        pools = self.snapshot.status.pools if self.snapshot else []
        return [pool for pool in pools if pool.running or pool.id not in self._dismissed]

    @property
    def shared(self) -> list[Device]:
        return self.snapshot.status.shared if self.snapshot else []

    @property
    def sharing(self) -> bool:
        """Whether anything is on offer, is about to be, or may be for all that a silent node tells us."""
        if self.snapshot is None:
            return self._shared_when_last_heard and self.service.alive
        return bool(self.shared or self.snapshot.status.missing or self._offers_under_way)

    @property
    def installing(self) -> bool:
        latest = self.snapshot.installation if self.snapshot else None
        return latest is not None and latest.state == "running"

    @property
    def serving(self) -> bool:
        return bool(self.snapshot and self.snapshot.endpoint and self.snapshot.endpoint.on)

    def subscribe(self, subscriber: Callable[[], None]) -> None:
        self._subscribers.append(subscriber)

    def unsubscribe(self, subscriber: Callable[[], None]) -> None:
        self._subscribers = [each for each in self._subscribers if each != subscriber]

    def select(self, key: str) -> None:
        if key != self._chosen:
            self._chosen = key
            self.publish()

    def turn_to(self, page: str) -> None:
        self.page = self.memory.remembered.page = page
        self.publish()

    async def start_run(self, record: RunRecord) -> None:
        await self.runs.start(record)
        self._stale.set()
        self.turn_to(RUNS)

    def turn_awaiting(self, nearby: Nearby) -> None:
        if self.awaited.pop(nearby.key, None) is None:
            self.awaited[nearby.key] = nearby.label
        self.publish()

    def dismiss_pool(self, pool_id: str) -> None:
        self._dismissed.add(pool_id)
        self.publish()

    def tell(self, text: str | None, good: bool = False) -> None:
        self.message = None if text is None else Message(text, good)
        self.publish()

    def set_seen(self, seen: bool) -> None:
        """Note whether anybody sees the window. If not, it asks for less, and less often."""
        if seen and not self._seen:
            self._stale.set()
        self._seen = seen

    def remember(self) -> None:
        try:
            self.memory.save()
        except Error as error:
            self.tell(str(error))

    async def ask(self, action: Action[T], *timeout: float) -> T:
        try:
            return await self.service.ask(action, *timeout)
        finally:
            self._stale.set()

    def spawn(self, work: Work) -> None:
        """Do something for a click. An error becomes the window's message."""
        self.message = None
        self._begin(self._guarded(work), work)

    def look_up(self, work: Work) -> None:
        """Fetch something for a view. If the node fails at that, the next refresh says why."""

        async def quietly() -> None:
            with contextlib.suppress(Error):
                await work

        self._begin(quietly(), work)

    def _begin(self, around: Coroutine[None, None, None], work: Work) -> None:
        self._tasks.add(task := asyncio.ensure_future(around))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: work.close())  # in case it was cancelled before it began

    async def _guarded(self, work: Work) -> None:
        try:
            await work
        except Error as error:
            self.tell(str(error))
        except Exception as error:  # a fault of ours, which must not look like a click that did nothing
            self.tell(f"That failed unexpectedly ({error!r}). Try again, or report it.")
            raise

    def terms(self, device: Device) -> Terms:
        """Return the terms in force, or those that the next click on Share will set."""
        remembered = self.memory.remembered.terms.get(device.uuid or "")
        return (remembered if self._is_closing(device) else None) or device.terms or remembered or Terms()

    def _is_closing(self, device: Device) -> bool:
        return self.snapshot is not None and device.uuid in self.snapshot.status.closing

    async def set_terms(self, device: Device, terms: Terms) -> None:
        if not self._is_closing(device) and any(each.uuid == device.uuid for each in self.shared):
            await self.ask(_sharing(device, terms), SHARE_S)
        self._remember_terms(device, terms)
        self.publish()

    def _remember_terms(self, device: Device, terms: Terms) -> None:
        self.memory.remembered.terms[device.uuid or ""] = terms
        self.remember()

    async def share(self, device: Device, gaps: list[str] | None = None) -> None:
        """Offer a device on its terms. `gaps` are those in the sandbox that the owner has just agreed to."""
        asked, uuid = _sharing(device, self.terms(device)), device.uuid or ""
        asked.agree += gaps or []
        asked.tied_to = None if self.service.own else os.getpid()  # in case this window dies before it can withdraw
        self.shared_here.add(uuid)
        self.trying.add(uuid)
        self._offers_under_way += 1
        try:
            async with self._offering:
                try:
                    self._stale.set()
                    await self.ask(asked, SHARE_S)
                finally:
                    self.trying.discard(uuid)
                    await self._refresh()  # so that `sharing` has no gap
        finally:
            self._offers_under_way -= 1
        self.publish()

    async def unshare(self, device: Device | None = None, after_s: float | None = None, drain: bool = False) -> None:
        shared, unshare = [device] if device else self.shared, Unshare(device.uuid if device else None, after_s, drain)
        latest = [*map(self.terms, shared)]
        if self._offering.locked():  # the owner does not wait for another device's trial
            await self.ask(unshare)
        async with self._offering:
            await self.ask(unshare)
            if not (after_s or drain):
                self.shared_here -= {device.uuid or ""} if device else set(self.shared_here)
        for each, terms in zip(shared, latest, strict=True):
            self._remember_terms(each, terms)

    async def withdraw(self) -> None:
        """On the way out, stop sharing what this window shared. A node that it started stops anyway."""
        if self.shared_here and not self.service.own:
            with contextlib.suppress(Error, TimeoutError):
                async with asyncio.timeout(_WITHDRAW_S), self._offering:
                    for uuid in self.shared_here:
                        await self.service.ask(Unshare(uuid), _PATIENCE_S)

    async def restart_node(self) -> None:
        await self.service.end()
        await self.service.start()
        self._stale.set()

    async def settle_identity(self, new: bool) -> None:
        if not new:
            await self.ask(SettleIdentity(new=False))
            return
        try:
            self._renewing = True  # the node is away for a moment, and must not be restarted
            await asyncio.to_thread(self.service.control.renew_identity)
        finally:
            self._renewing = False
            self._stale.set()

    async def run(self) -> None:
        try:
            try:
                await self.service.start()
            except Error as error:
                self.message = Message(str(error))
            await self._guarded(self.runs.read_past())
            while True:
                self._stale.clear()
                await self._refresh()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._interval_s()):
                        await self._stale.wait()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _interval_s(self) -> float:
        if not self._seen:
            return _UNSEEN_S
        now = self.snapshot
        lively = now and (any(each.running for each in now.activity) or any(not each.over for each in now.requests))
        lively = lively or (now and any(each.requests for each in now.loaded))
        return _LIVELY_S if lively or self.installing or self.runs.running else _QUIET_S

    async def _refresh(self) -> None:
        try:
            snapshot = await self.service.ask(GetSnapshot(self._seen), _PATIENCE_S)
        except Error as error:
            self.snapshot, self.nearby = None, []
            if not self._renewing:
                await self._on_node_lost(error)
        else:
            self.snapshot, self.nearby, self.node_problem = snapshot, list_nearby(snapshot), None
            self._shared_when_last_heard = self.sharing
            self.usage.note(snapshot)
            self._tell_of_awaited()
            if self._seen:
                self._follow_programs()
        self.publish()

    def _tell_of_awaited(self) -> None:
        listed = {each.key: each for each in self.nearby}
        for key, label in [*self.awaited.items()]:
            if key not in listed or listed[key].state.word == "Free":
                del self.awaited[key]
                self.on_news(f"{label} is {'free' if key in listed else 'no longer shared'}")

    def _follow_programs(self) -> None:
        """Turn the panel to the device of a program that has just begun, but not to each that joins a pool."""
        active = [(work, each) for each in self.nearby if (work := each.activity)]
        pooling = {work.pid for work, _ in active if work.pool and work.running and work.lease in self._leases}
        new = [each for work, each in active if work.lease not in self._leases and work.pid not in pooling]
        if new:
            self._chosen = max(new, key=lambda each: each.activity.running if each.activity else 0).key
        self._leases = {work.lease for work, _ in active}

    async def _on_node_lost(self, error: Error) -> None:
        stopped = "NearGPU's background service is not running, so nothing is shared or measured."
        self.node_problem = stopped if isinstance(error, NoNode) else str(error)
        self.restartable = not isinstance(error, StoreError)
        if isinstance(error, NoNode) and self.service.deserves_restart():
            self.publish()
            try:
                await self.restart_node()
            except Error as failure:
                self.message = Message(str(failure))
            else:
                self.node_problem = None
                self.message = Message(
                    "NearGPU's background service stopped unexpectedly, and has been started again. "
                    "Programs that were borrowing from this machine must borrow again."
                )

    def publish(self) -> None:
        for subscriber in self._subscribers:
            subscriber()
