"""What the window knows, and its one way to act. No Qt here: views subscribe."""

import asyncio
import contextlib
import subprocess
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import TypeVar

from ..client.control import Control
from ..protocol.control import Action, Activity, Attached, GetSnapshot, Latency, Peer, Snapshot
from ..protocol.devices import Device
from ..protocol.errors import Error, NoNode

_REFRESH_S = 0.5

T = TypeVar("T")


@dataclass(frozen=True)
class Nearby:
    """One card under Nearby: a neighbour's device, or a neighbour that offers none just now."""

    peer: Peer
    device: Device | None
    attached: Attached | None
    latency: list[Latency]
    activity: Activity | None

    @property
    def device_id(self) -> str:
        return self.device.id if self.device else self.attached.device if self.attached else ""

    @property
    def key(self) -> str:
        """Also the target that names it to the node."""
        return f"{self.peer.id or self.peer.address}/{self.device_id}"

    @property
    def title(self) -> str:
        return self.device.name if self.device else self.attached.name if self.attached else self.peer.name


def _nearby(snapshot: Snapshot) -> list[Nearby]:
    found = []
    for peer in snapshot.peers:
        devices = {device.id: device for device in peer.devices}
        attached = {each.device: each for each in snapshot.status.attached if each.peer_id == peer.id}
        activity = {each.device: each for each in snapshot.activity if each.peer_id == peer.id}
        latency = snapshot.latency.get(peer.id or "", [])
        found += [
            Nearby(peer, devices.get(key), attached.get(key), latency, activity.get(key))
            for key in devices | attached or [""]
        ]
    return sorted(found, key=lambda each: (each.attached is None, not each.peer.online))


class Model:
    def __init__(self, control: Control) -> None:
        self.snapshot: Snapshot | None = None
        self.nearby: list[Nearby] = []
        self.message: str | None = None  # why the last action failed
        self.node_problem: str | None = None
        self._starts: list[asyncio.Future[object]] = []
        self._control = control
        self._chosen: str | None = None
        self._subscribers: list[Callable[[], None]] = []
        self._stale = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def selected(self) -> Nearby | None:
        """What the panel shows: the card last clicked, else one in use, else the first."""
        chosen = [each for each in self.nearby if each.key == self._chosen]
        running = [each for each in self.nearby if each.activity and each.activity.running]
        return next(iter(chosen + running + self.nearby), None)

    def subscribe(self, subscriber: Callable[[], None]) -> None:
        self._subscribers.append(subscriber)

    def select(self, key: str) -> None:
        self._chosen = key
        self._publish()

    def tell(self, message: str | None) -> None:
        self.message = message
        self._publish()

    async def ask(self, action: Action[T]) -> T:
        try:
            return await asyncio.to_thread(self._control, action)
        finally:
            self._stale.set()

    def spawn(self, work: Coroutine[None, None, object]) -> None:
        """Do something for a click. An error becomes the message at the top of the window."""

        async def guarded() -> None:
            try:
                await work
            except Error as error:
                self.tell(str(error))

        self.message = None
        task = asyncio.ensure_future(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def start_node(self) -> None:
        self.spawn(self._start_node())

    async def _start_node(self) -> None:
        self._starts.append(asyncio.ensure_future(asyncio.to_thread(self._control.start)))
        await asyncio.shield(self._starts[-1])
        self._stale.set()

    async def stop_own_node(self) -> None:
        """Stop the node if this window started it, even if it is still starting."""
        outcomes = await asyncio.gather(*self._starts, return_exceptions=True)
        if any(isinstance(outcome, subprocess.Popen) and outcome.poll() is None for outcome in outcomes):
            await asyncio.to_thread(self._control.stop)

    async def run(self) -> None:
        try:
            try:
                await self._start_node()
            except Error as error:
                self.message = str(error)
            while True:
                self._stale.clear()
                await self._refresh()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REFRESH_S):
                        await self._stale.wait()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _refresh(self) -> None:
        try:
            self.snapshot, self.node_problem = await asyncio.to_thread(self._control, GetSnapshot(), 10), None
        except Error as error:
            stopped = "NearGPU's background service is not running, so nothing is shared or measured."
            self.snapshot, self.node_problem = None, stopped if isinstance(error, NoNode) else str(error)
        self.nearby = _nearby(self.snapshot) if self.snapshot else []
        self._publish()

    def _publish(self) -> None:
        for subscriber in self._subscribers:
            subscriber()
