"""What lenders keep of this machine's: asking, clearing, and giving a pairing up so that they delete it all."""

import asyncio
import contextlib
from pathlib import Path

from ...api.records import Kept
from ...discovery.contact import ask_once
from ...discovery.neighbourhood import Neighbour, Neighbourhood
from ...errors import Error, NotPaired, StoreError, UnknownPeer, Unreachable, VersionMismatch
from ...protocol.addresses import ambiguous, matching
from ...protocol.probes import AskCache, Forget, decode_cached, decode_offer
from ...protocol.version import OWN_CACHE
from ...store.pairings import Lender, Pairings
from .peers import unreachable

_AGAIN_S = 5.0


class KeptByLenders:
    def __init__(self, home: Path, neighbourhood: Neighbourhood) -> None:
        self._home = home
        self._neighbourhood = neighbourhood

    async def listed(self) -> list[Kept]:
        async def one(neighbour: Neighbour) -> Kept:
            try:
                return await self._ask(neighbour, clear=False)
            except Error as error:
                return Kept(neighbour.name, neighbour.id, problem=str(error))

        return await asyncio.gather(*map(one, await self._lenders()))

    async def clear(self, peer: str) -> Kept:
        """Have a lender empty its cache of this machine's uploads, and return what it held."""
        lenders = await self._lenders()
        if not (found := matching(lenders, peer)):
            names = ", ".join(each.name for each in lenders) or "nobody"
            raise UnknownPeer(f"{peer!r} does not lend to this machine. Those that do: {names}.")
        if len(found) > 1:
            raise ambiguous(peer, (f"{each.name} ({each.id})" for each in found))
        return await self._ask(found[0], clear=True)

    async def _lenders(self) -> list[Neighbour]:
        if not Pairings.load(self._home).lenders:
            return []
        await self._neighbourhood.settle()
        return [each for each in self._neighbourhood.neighbours() if each.lender]

    async def _ask(self, neighbour: Neighbour, clear: bool) -> Kept:
        name, lender, route = neighbour.name, neighbour.lender, neighbour.route
        if lender is None or route is None:
            raise unreachable(neighbour)
        if not neighbour.paired:
            raise NotPaired(f"{name} is no longer paired with this machine, and keeps nothing of it.")
        if OWN_CACHE not in route.offer.features:
            raise VersionMismatch(f"{name} cannot say what it keeps. Update NearGPU on {name}.")
        cached = await ask_once(route.address, lender.fingerprint, AskCache(lender.token, clear), decode_cached)
        if cached is None:
            raise Unreachable(f"{name} stopped answering. Try again.")
        return Kept(name, neighbour.id, cached.size, cached.arrays, models=cached.models)

    async def keep_telling(self) -> None:
        """Tell each lender that was away when this machine unpaired, as soon as it is back."""
        while True:
            with contextlib.suppress(StoreError):
                await asyncio.gather(*map(self.tell, Pairings.load(self._home).untold))
            await asyncio.sleep(_AGAIN_S)

    async def tell(self, lender: Lender) -> bool:
        """Give up a pairing that is among the untold. Return whether the lender has heard."""
        seen = [each.route for each in self._neighbourhood.neighbours() if each.fingerprint == lender.fingerprint]
        addresses = [route.address for route in seen if route] or lender.addresses
        asked = (ask_once(each, lender.fingerprint, Forget(lender.token), decode_offer) for each in addresses)
        if heard := any(await asyncio.gather(*asked)):
            with contextlib.suppress(StoreError), Pairings.edit(self._home) as pairings:
                pairings.untold = [each for each in pairings.untold if each.token != lender.token]
        return heard
