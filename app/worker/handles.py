"""The values behind a lease's handles, the memory that they hold, and which of them are poisoned."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from ..errors import Failure, OperationFailed, OutOfMemory
from ..protocol.limits import MAX_HANDLES
from .budget import Budget
from .engine import Core


@dataclass(slots=True)
class Storage:
    """Memory that an array shares with its views. Poison sits here, so that it reaches all of them."""

    key: Hashable
    size: int
    handles: int = 0
    failure: Failure | None = None


class Poisoned(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Handles:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.memory_peak = 0
        self.core: Core | None = None  # which holds the others. `budget.used` counts both
        self._entries: dict[int, tuple[Any, Storage]] = {}
        self._storages: dict[Hashable, Storage] = {}

    def values(self, handles: list[int]) -> list[Any]:
        found = []
        for handle in handles:
            entry = self._entries.get(handle) or self._take_back(handle)
            if entry is None:
                raise OperationFailed(
                    f"There is no array with handle {handle}. If it is from a lease that has ended, make it again."
                )
            if entry[1].failure is not None:
                raise Poisoned(entry[1].failure)
            found.append(entry[0])
        return found

    @property
    def own_count(self) -> int:
        return len(self._entries)

    def _take_back(self, handle: int) -> tuple[Any, Storage] | None:
        if self.core is None or (taken := self.core.take(handle)) is None:
            return None
        value, size = taken
        storage = self._storages[id(value)] = Storage(id(value), size, 1)
        self._entries[handle] = value, storage
        return value, storage

    def hand_over(self, handles: list[int]) -> bool:
        """Move these to the core. Return False at one that must stay: it is poisoned, shared, or no plain tensor."""
        for handle in handles:
            if (entry := self._entries.get(handle)) is not None:
                value, storage = entry
                alone = self.core is not None and storage.failure is None and storage.handles == 1
                if self.core is None or not alone or (size := self.core.give(handle, value)) is None:
                    return False
                self.free(handle)
                self.budget.used += size
        return True

    def free_own(self, handles: list[int]) -> None:
        for handle in filter(self._entries.__contains__, handles):
            self.free(handle)

    def check_room(self, size: int) -> None:
        budget = self.budget
        if size and budget.used + size > budget.granted:
            budget.make_room(size)

    def put(self, handle: int, value: Any, key: Hashable, size: int) -> None:
        if handle in self._entries:
            self.free(handle)
        if len(self._entries) + (self.core.count if self.core else 0) >= MAX_HANDLES:
            raise OutOfMemory(f"A lease holds at most {MAX_HANDLES:,} arrays. Free some.")
        storage = self._storages.get(key)
        added = size if storage is None else size - storage.size  # a tensor's storage can grow
        if added > 0:
            budget = self.budget
            if budget.used + added > budget.granted:
                budget.make_room(added)
            used = budget.used = budget.used + added
            if used > self.memory_peak:
                self.memory_peak = used
        if storage is None:
            storage = self._storages[key] = Storage(key, size)
        elif added > 0:
            storage.size = size
        storage.handles += 1
        self._entries[handle] = (value, storage)

    def rename(self, old: Hashable, new: Hashable) -> None:
        storage = self._storages[new] = self._storages.pop(old)
        storage.key = new

    def shrink(self, key: Hashable, size: int) -> None:
        if storage := self._storages.get(key):
            self.budget.used -= storage.size - size
            storage.size = size

    def put_poison(self, handle: int, failure: Failure) -> None:
        self.free(handle)
        if len(self._entries) < MAX_HANDLES:  # past the limit the handle stays unknown, which is an error too
            self._entries[handle] = (None, Storage(None, 0, 1, failure))

    def poison(self, handle: int, failure: Failure) -> None:
        if (entry := self._entries.get(handle) or self._take_back(handle)) and entry[1].failure is None:
            entry[1].failure = failure

    def cure(self, handle: int, overwritten: Callable[[Any], bool]) -> None:
        """Lift the poison from a value that is about to be replaced whole, as when a checkpoint is loaded."""
        value, storage = self._entries.get(handle, (None, None))
        if storage and storage.failure and value is not None and overwritten(value):
            storage.failure = None

    def free(self, handle: int) -> None:
        if entry := self._entries.pop(handle, None):
            storage = entry[1]
            storage.handles -= 1
            if not storage.handles:
                self._storages.pop(storage.key, None)
                self.budget.used -= storage.size
        elif self.core is not None:
            self.budget.used -= self.core.free(handle)
