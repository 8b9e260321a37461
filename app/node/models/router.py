"""Takes each request to a lease that has its model, and loads the model on an attached device when there is none."""

import asyncio
import contextlib
import copy
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ...api.models import AddedModel, ListedModel, LoadedModel
from ...errors import BadInput, EndedByOwner, Error, LenderLost, NotAttached
from ...protocol.limits import CONNECT_S, MAX_REQUEST_BYTES
from ...protocol.models import Load, Route, find_model
from ...sizes import format_size
from ...store.targets import attached_devices, identity
from .lease import Answer, ModelLease
from .library import Library, Place, change_in, obstacle, plan, unknown

_GOODBYE_S = _GLANCE_S = 0.5
_SHUNNED_S = 60.0  # for which a device gets no second copy after a failure, and no model after its owner's End

Device = tuple[str, str | None]


class Wish(NamedTuple):
    """What a request needs of a lease."""

    name: str
    model: AddedModel | None  # None for a lender's own
    load: Load | None

    def met_by(self, lease: ModelLease) -> bool:
        has, wants = lease.load, self.load
        if has is None or wants is None:
            return has is wants and lease.figures.name == self.name
        same = (has.name, has.key, has.embeddings) == (wants.name, wants.key, wants.embeddings)
        context = lease.figures.context or has.least_context
        return same and context >= wants.least_context

    def obstacle_at(self, place: Place) -> Error | None:
        return obstacle(self.load, place) if self.load else None


class Router:
    def __init__(
        self, home: Path, places: Callable[[float], Awaitable[list[Place]]], wake: Callable[[], Awaitable[None]]
    ) -> None:
        """`places` lists the attached devices, after waiting up to so many seconds for fresh offers."""
        self._wake = wake
        self.library = Library(home)
        self._home, self._places = home, places
        self._all: list[ModelLease] = []
        self._failed: dict[Device, tuple[float, Error]] = {}

    def _forget_the_lost(self) -> None:
        for lease in self._all:
            if lease.lost is not None and (not lease.is_ready or isinstance(lease.lost, EndedByOwner)):
                self._failed[identity(lease.target)] = lease.lost_at, lease.lost
        self._all = [lease for lease in self._all if lease.lost is None]

    @property
    def _leases(self) -> list[ModelLease]:
        self._forget_the_lost()
        return self._all

    def _lately_failed(self) -> dict[Device, Error]:
        self._forget_the_lost()
        return {device: why for device, (at, why) in self._failed.items() if time.monotonic() - at < _SHUNNED_S}

    async def listed(self, afresh: bool = False) -> list[ListedModel]:
        return self.library.listed(await self._places(_GLANCE_S * afresh))

    def loaded(self) -> list[LoadedModel]:
        return [lease.shown() for lease in self._leases]

    def add(self, model: AddedModel) -> None:
        if before := self.library.add(model):
            self.unload(before.name)

    def remove(self, name: str) -> AddedModel:
        self.unload((model := self.library.remove(name)).name)
        return model

    def unload(self, name: str | None, busy_too: bool = True) -> list[LoadedModel]:
        """End a model's leases, or all. An upload goes on from there the next time."""
        chosen = [each for each in self._leases if name is None or find_model([each.figures.name], name)]
        chosen = [each for each in chosen if busy_too or not each.figures.requests]
        for lease in chosen:
            lease.close(BadInput(f"{lease.figures.name} was unloaded meanwhile", "Ask again to load it."))
        return [lease.shown() for lease in chosen]

    def drop_detached(self) -> None:
        attached = {*map(identity, attached_devices(self._home))}
        for lease in self._leases:
            if identity(lease.target) not in attached:
                lease.close(LenderLost(f"{lease.figures.peer} was detached meanwhile", "Ask again."))

    async def close(self) -> None:
        leases = self._leases
        self.unload(None)
        await asyncio.gather(*(lease.closed(_GOODBYE_S) for lease in leases))

    async def wish(self, name: str, embeddings: bool = False, context: int = 0) -> Wish:
        """With no name, it is the only model that there is."""
        if (model := self.library.find(name)) is None:
            for afresh in (False, True):
                names = [each.name for each in await self.listed(afresh) if name or each.embeds == embeddings]
                if found := find_model(names, name) if name or len(names) != 1 else names[0]:
                    break
            else:
                raise unknown(name, names)
            if (model := self.library.find(found)) is None:
                return Wish(found, None, None)
        if changed := change_in(model):
            raise changed
        return Wish(model.name, model, plan(model, embeddings, context))

    @contextlib.asynccontextmanager
    async def post(self, wish: Wish, route: Route, request: dict[str, Any]) -> AsyncIterator[tuple[ModelLease, Answer]]:
        """Send a request. Until its answer begins, a lender's failure only moves it on to the next."""
        if wish.model and wish.model.embeds and route != "/v1/embeddings":
            raise BadInput(f"{wish.name} only makes embeddings", "Choose another model to chat with.")
        if len(body := msgspec.json.encode(request | {"model": wish.name})) > MAX_REQUEST_BYTES:
            raise BadInput(f"The request is larger than {format_size(MAX_REQUEST_BYTES)}", "Send less at a time.")
        async with self._on_some_lease(wish, lambda lease: lease.post(route, body)) as found:
            yield found

    async def load(self, wish: Wish) -> None:
        async with self._on_some_lease(wish, lambda _: contextlib.nullcontext()):
            pass

    @contextlib.asynccontextmanager
    async def _on_some_lease(
        self, wish: Wish, begin: Callable[[ModelLease], contextlib.AbstractAsyncContextManager[Any]]
    ) -> AsyncIterator[tuple[ModelLease, Any]]:
        failures: dict[Device, Error] = {
            device: copy.copy(why) for device, why in self._lately_failed().items() if isinstance(why, EndedByOwner)
        }
        while True:
            lease = await self._choose(wish, failures)
            was_ready = lease.is_ready
            lease.figures.requests += 1
            try:
                async with contextlib.AsyncExitStack() as stack:
                    try:
                        await lease.loaded()
                        begun = await stack.enter_async_context(begin(lease))
                    except Error as error:
                        if isinstance(error, BadInput | EndedByOwner):
                            raise
                        if not (was_ready and lease.lost):  # else it may only have been unloaded, and is tried again
                            failures[identity(lease.target)] = error
                        continue
                    yield lease, begun
                    return
            finally:
                lease.figures.requests -= 1

    def _meeting(self, wish: Wish, failures: dict[Device, Error]) -> list[ModelLease]:
        """List the leases that would do, the best first."""
        found = [each for each in self._leases if wish.met_by(each) and identity(each.target) not in failures]
        return sorted(found, key=lambda each: (each.held_up, not each.is_ready, _queue(each)))

    async def _choose(self, wish: Wish, failures: dict[Device, Error]) -> ModelLease:
        for patience_s in (None, 0.0, CONNECT_S, _GLANCE_S):  # each look costs more than the one before
            if patience_s == _GLANCE_S:
                await self._wake()
            places = [] if patience_s is None else await self._places(patience_s)
            leases = self._meeting(wish, failures)
            best = leases[0] if leases and not leases[0].held_up else None
            if best and (not best.is_ready or _queue(best) < 1):
                return best
            taken = {*failures, *(identity(each.target) for each in leases)}
            free = [each for each in self._suitable(wish, places) if identity(each.target) not in taken]
            if best and patience_s is not None:
                self._spread(wish, leases, free)
                return best
            if free:
                return self._open(wish, free[0])
            if leases and patience_s is not None:
                return leases[0]
        raise _why_not(wish, places, failures)

    def _suitable(self, wish: Wish, places: list[Place]) -> list[Place]:
        """GPUs come first, and of those the ones with the fewest of this machine's models."""

        def rank(place: Place) -> tuple[bool, bool, int]:
            models = sum(identity(each.target) == identity(place.target) for each in self._leases)
            return bool(place.device and place.device.paused), not (place.device and place.device.is_gpu), models

        fitting = (each for each in places if each.device and not wish.obstacle_at(each))
        return sorted(
            (each for each in fitting if wish.load or (each.device and wish.name in each.device.models)), key=rank
        )

    def _spread(self, wish: Wish, leases: list[ModelLease], free: list[Place]) -> None:
        """Every copy is busy, so load one more for the requests to come, on a device that is no slower in kind."""
        failed, on_gpus = self._lately_failed(), any(each.on_a_gpu for each in leases)
        for place in free if all(each.is_ready for each in leases) else ():
            if identity(place.target) not in failed and place.device and (place.device.is_gpu or not on_gpus):
                self._open(wish, place)
                return

    def _open(self, wish: Wish, place: Place) -> ModelLease:
        for each in self._leases:  # one with a smaller context gives way
            same = each.figures.name == wish.name and identity(each.target) == identity(place.target)
            if (
                same
                and not each.figures.requests
                and each.load
                and wish.load
                and each.load.embeddings == wish.load.embeddings
            ):
                each.close(LenderLost("It was loaded again, with a larger context."))
        lender, device = place.target[0], place.device
        assert device is not None
        shown = LoadedModel(
            name=wish.name, peer=lender.name, peer_id=lender.id, device=device.id, device_name=device.name
        )
        paths = [Path(file.path) for file in wish.model.files] if wish.model else []
        self._all.append(lease := ModelLease(self._home, place.target, shown, wish.load, paths, device.is_gpu))
        return lease


def _queue(lease: ModelLease) -> float:
    return lease.figures.requests / (lease.load.slots if lease.load else 1)


def _why_not(wish: Wish, places: list[Place], failures: dict[Device, Error]) -> Error:
    reasons = [*failures.values(), *filter(None, map(wish.obstacle_at, places))]
    if not reasons:
        return NotAttached(
            f"No GPU is attached that has or can run {wish.name}", "Click Attach, or run `neargpu attach`."
        )
    if len(reasons) == 1:
        return reasons[0]
    return type(reasons[0])(". ".join(dict.fromkeys(each.what for each in reasons)), reasons[0].advice)
