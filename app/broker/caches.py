"""The owner's view of the upload cache, and its size as the node holds it, whatever the workers do."""

import asyncio
from collections import defaultdict
from pathlib import Path
from weakref import WeakValueDictionary

from ..api.records import CacheUse
from ..protocol.models import Load
from ..protocol.probes import Cached
from ..store.model_files import trim_models
from ..store.pairings import Borrower
from ..store.scratch import trim_uploads
from ..store.settings import Settings
from .pairing import LenderPairing

_TRIM_EVERY_S = 3600.0


class Caches:
    def __init__(self, home: Path, settings: Settings, pairing: LenderPairing) -> None:
        self._home = home
        self._settings = settings
        self._admission = pairing
        self.models_in_use: dict[str, list[Load]] = defaultdict(list)  # by pairing. They stay, and count as whole
        self._uploads = WeakValueDictionary[tuple[str, str], asyncio.Lock]()

    def uploading(self, pairing: str, key: str) -> asyncio.Lock:
        return self._uploads.setdefault((pairing, key), asyncio.Lock())

    def held_by_models(self, pairing: str) -> int:
        loads = sorted(self.models_in_use[pairing], key=lambda load: load.size)  # the largest claim counts
        return sum({load.key: load.size for load in loads}.values())

    async def listed(self) -> list[CacheUse]:
        return await self._cut(self._admission.borrowers, None)

    async def keep_trimming(self) -> None:
        while True:
            await asyncio.sleep(_TRIM_EVERY_S)
            await self.trim()

    async def trim(self, ids: set[str] | None = None) -> None:
        await self._cut(
            [each for each in self._admission.borrowers if ids is None or each.id in ids], self._settings.cache_size
        )

    async def clear(self, peer: str | None) -> list[CacheUse]:
        return await self._cut(self._admission.borrowers if peer is None else [self._admission.find(peer)], 0)

    async def own(self, borrower: Borrower, clear: bool) -> Cached:
        """Answer a borrower about its own part."""
        (use,) = await self._cut([borrower], 0 if clear else None)
        return Cached(use.size, use.arrays, use.models)

    async def _cut(self, borrowers: list[Borrower], limit: int | None) -> list[CacheUse]:
        return [await self._cut_one(each, limit) for each in borrowers]

    async def _cut_one(self, borrower: Borrower, limit: int | None) -> CacheUse:
        """Models come first, and arrays have what they leave."""
        name, held = borrower.id, self.held_by_models(borrower.id)
        keep = {load.key for load in self.models_in_use[name]} if limit else set()
        models, left = await asyncio.to_thread(trim_models, self._home, name, limit and max(0, limit - held), keep)
        size, arrays = await asyncio.to_thread(
            trim_uploads, self._home, name, limit and max(0, limit - max(left, held))
        )
        return CacheUse(borrower.name, name, size + sum(models), arrays, len(models))
