"""The engine's buffers, within the lease's memory budget. Freed ones are kept, since a loop asks for them again."""

from ....errors import OutOfMemory, Unsupported, blended
from ....sizes import format_size
from ...budget import Budget
from .queue import Buffer, GpuError, Queue

WORD = 4  # bytes in an element of any dtype, since a shader cannot address less

MAX_CACHED_BYTES = 256 * 2**20
MAX_CACHED_BUFFERS = 2048


class Pool:
    def __init__(self, queue: Queue, budget: Budget) -> None:
        self.promised = 0  # to arrays that are not computed yet
        self._queue = queue
        self._budget = budget
        self._cap: int | None = None
        self._taken = self._cached = self._count = 0
        self._free: dict[int, list[Buffer]] = {}  # by size
        # Or the garbage collector, finding an array in a cycle, would release its buffer just as it is given back.
        self._all: set[Buffer] = set()
        budget.add_pool(self)

    def reserved(self) -> int:
        return self._taken + self._cached + self.promised

    def free(self) -> None:
        """WebGPU does not say."""

    def cap(self, size: int | None) -> None:
        self._cap = size

    def empty_cache(self) -> None:
        free, self._free, self._cached, self._count = self._free, {}, 0, 0
        if buffers := [buffer for same in free.values() for buffer in same]:
            self._queue.destroy(buffers)
            self._all.difference_update(buffers)

    def check_size(self, size: int) -> None:
        if size > self._queue.largest:
            raise blended(
                Unsupported,
                "ValueError",
                f"It needs an array of {format_size(size)}, and one WebGPU binding on this device holds at most "
                f"{format_size(self._queue.largest)} ({self._queue.largest // WORD:,} elements). Work on it in parts.",
            )

    def has_room(self, size: int) -> bool:
        return self._cap is None or self._taken + self.promised + size <= self._cap

    def promise(self, size: int) -> None:
        """Set room aside, for which `has_room` has answered."""
        self.promised += size
        if self._cap is not None and self.reserved() > self._cap:
            self.empty_cache()

    def take(self, size: int, promised: bool = False) -> Buffer:
        """Return a buffer for the caller to fill whole: one from the cache holds what this lease left in it."""
        self.check_size(size)
        if not (promised or self.has_room(size)):
            self._budget.refresh()  # another lease may have left since
            if not self.has_room(size):
                raise OutOfMemory(
                    f"It needs {format_size(size)}. Of the {format_size(self._budget.limit)} that the owner lends, "
                    f"this program can have {format_size(self._cap or 0)}, and holds "
                    f"{format_size(self._taken + self.promised)} with its temporaries. "
                    "Free some arrays, or use smaller ones."
                )
        if same := self._free.get(size):
            buffer = same.pop()
            self._cached -= size
            self._count -= 1
        else:
            crowded = self._cap is not None and self.reserved() + size > self._cap
            if crowded or self._cached > MAX_CACHED_BYTES or self._count > MAX_CACHED_BUFFERS:
                self.empty_cache()
            self._all.add(buffer := self._create(size))
        self._taken += size
        return buffer

    def _create(self, size: int) -> Buffer:
        for _ in range(2):
            try:
                return self._queue.create_buffer(max(size, 4))  # an empty one cannot be bound
            except GpuError:
                self.empty_cache()
        raise OutOfMemory(f"The device has no room for {format_size(size)}. Free some arrays, or use smaller ones.")

    def give_back(self, buffer: Buffer, size: int) -> None:
        self._free.setdefault(size, []).append(buffer)
        self._taken -= size
        self._cached += size
        self._count += 1
