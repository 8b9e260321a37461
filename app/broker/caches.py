"""The owner's view of the upload cache, and its size as the node holds it, whatever the workers do."""

import asyncio
from pathlib import Path

from ..api.records import CacheUse
from ..protocol.probes import Cached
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
        return Cached(use.size, use.arrays)

    async def _cut(self, borrowers: list[Borrower], limit: int | None) -> list[CacheUse]:
        return [
            CacheUse(each.name, each.id, *await asyncio.to_thread(trim_uploads, self._home, each.id, limit))
            for each in borrowers
        ]
