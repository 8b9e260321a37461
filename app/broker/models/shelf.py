"""Gets a model's files: from a borrower, within its part of the cache, or from this user's own list."""

import asyncio
import shutil
from pathlib import Path
from typing import Protocol

from ...errors import BadInput, ProtocolError, SetupError, StoreError
from ...protocol.limits import DISK_RESERVE_BYTES
from ...protocol.models import Load, ModelFile, Piece, Wanted
from ...sizes import format_size
from ...store.model_files import Arriving, arrived, mark_used, paths_of
from ...store.models import Models
from ...store.settings import Settings
from ..caches import Caches
from .host import Dialogue


class Shelf(Protocol):
    async def fetch(self, load: Load, dialogue: Dialogue) -> list[Path]: ...
    def release(self) -> None: ...


class OwnShelf:
    """For this machine's own device, which reads the files where they lie."""

    def __init__(self, home: Path) -> None:
        self._home = home

    async def fetch(self, load: Load, dialogue: Dialogue) -> list[Path]:
        for model in Models.load(self._home).models:
            if [file.sha256 for file in model.files] == [file.sha256 for file in load.files]:
                return [Path(file.path) for file in model.files]
        raise BadInput(f"{load.name} has been removed. Add it again with `neargpu models add`.")

    def release(self) -> None:
        pass


class UploadShelf:
    def __init__(self, home: Path, settings: Settings, caches: Caches, pairing: str) -> None:
        self._home, self._settings, self._caches, self._pairing = home, settings, caches, pairing
        self._held: Load | None = None

    def release(self) -> None:
        if self._held is not None:
            self._caches.models_in_use[self._pairing].remove(self._held)
            self._held = None

    async def fetch(self, load: Load, dialogue: Dialogue) -> list[Path]:
        lender, paths = self._settings.shown_name, paths_of(self._home, self._pairing, load)
        self._caches.models_in_use[self._pairing].append(load)
        self._held = load
        async with self._caches.uploading(self._pairing, load.key):
            offsets = await asyncio.to_thread(lambda: [*map(arrived, paths, load.files)])
            if missing := load.size - sum(offsets):
                await self._make_room(load, missing)
                dialogue.send(Wanted(offsets))
                try:
                    for path, file, offset in zip(paths, load.files, offsets, strict=True):
                        if offset < file.size:
                            await _receive(path, file, offset, dialogue)
                except StoreError:
                    what = f"{lender} could not store {load.name}: its disk is full, or its owner cleared the cache"
                    raise SetupError(what, "Tell its owner, and try again.") from None
        await asyncio.to_thread(mark_used, paths[0])
        return paths

    async def _make_room(self, load: Load, missing: int) -> None:
        lender, limit = self._settings.shown_name, self._settings.cache_size
        if (excess := self._caches.held_by_models(self._pairing) - limit) > 0:
            raise SetupError(
                f"{load.name} is {format_size(load.size)}, which is {format_size(excess)} more than {lender} has room "
                f"for in the {format_size(limit)} that it keeps for this machine",
                "Its owner can raise that with `neargpu cache --size`.",
            )
        await self._caches.trim({self._pairing})
        free = (await asyncio.to_thread(shutil.disk_usage, self._home)).free
        if (excess := missing + DISK_RESERVE_BYTES - free) > 0:
            raise SetupError(
                f"The disk of {lender} is too full for {load.name}", f"Its owner must free {format_size(excess)}."
            )


async def _receive(path: Path, file: ModelFile, offset: int, dialogue: Dialogue) -> None:
    arriving = await asyncio.to_thread(Arriving, path, offset)
    while offset < file.size:
        piece = await dialogue.receive()
        if not isinstance(piece, Piece) or (offset := offset + len(piece.data)) > file.size:
            raise ProtocolError("An upload does not fit its file.")
        await asyncio.to_thread(arriving.add, piece.data)
    if not await asyncio.to_thread(arriving.finish, file.sha256):
        raise BadInput(
            "What arrived does not have the model's hash, and was deleted",
            "Try again. If it recurs, the file has changed: add it again with `neargpu models add`.",
        )
