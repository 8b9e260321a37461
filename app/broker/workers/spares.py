"""A spare worker for each share, with its libraries loaded, so that a lease starts at once. It has not touched the GPU.

A worker is confined to one pairing's folder before it loads anything, so the spare is for whoever borrowed last.
"""

import asyncio
import contextlib

import psutil

from .process import Worker, WorkerConfig


class Spares:
    def __init__(self) -> None:
        self._workers: dict[str, Worker] = {}  # by the device's UUID
        self._dying: set[asyncio.Task[None]] = set()

    def take(self, uuid: str, config: WorkerConfig, engines: list[str]) -> Worker:
        """Return the spare if it will do, and else a new worker."""
        spare = self._workers.get(uuid)
        if spare and spare.alive and spare.config == config:
            return self._workers.pop(uuid)
        self.keep_only(self._workers.keys() - {uuid})
        return Worker(config, engines)

    def keep(self, wanted: dict[str, tuple[WorkerConfig, list[str]]]) -> None:
        """Have just these, with those engines' libraries. One that has died stays so until the next lease."""
        for uuid, spare in list(self._workers.items()):
            if wanted.get(uuid) != (spare.config, spare.engines):
                del self._workers[uuid]
                spare.kill()
                self._dying.add(dying := asyncio.create_task(spare.gone()))
                dying.add_done_callback(self._dying.discard)
        for uuid in wanted.keys() - self._workers.keys():
            with contextlib.suppress(OSError, RuntimeError, psutil.Error):  # the machine is short of something
                self._workers[uuid] = Worker(*wanted[uuid])

    def keep_only(self, uuids: set[str], without: str | None = None) -> None:
        """Drop those of other devices, and those that are confined to the scratch folder `without`."""
        self.keep(
            {
                uuid: (spare.config, spare.engines)
                for uuid, spare in self._workers.items()
                if uuid in uuids and not (without and spare.config.confinement.scratch.endswith(without))
            }
        )

    async def gone(self) -> None:
        if self._dying:
            await asyncio.wait(self._dying, timeout=1)
