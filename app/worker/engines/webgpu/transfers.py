"""Moves arrays between the worker's memory and the device. A bool is one byte here and a word there."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ....protocol.ops.webgpu import DTYPES
from . import shaders
from .pool import WORD, Pool
from .queue import STAGING_BYTES, Queue
from .views import Storage, View

Host = np.ndarray[Any, Any]


class Transfers:
    def __init__(self, queue: Queue, pool: Pool) -> None:
        self._queue = queue
        # Outside the pool, so that a lease which has filled its limit can still read its arrays.
        self._scratch = Storage(pool, STAGING_BYTES, self._queue.create_buffer(STAGING_BYTES))

    def write(self, view: View, offset: int, data: bytes | memoryview) -> None:
        """Fill part of a new array. The offset counts the sender's bytes."""
        assert view.storage is not None
        words: Any = data
        if view.kind == "b":
            offset, words = WORD * offset, (np.frombuffer(data, np.uint8) != 0).astype(np.uint32)
        elif offset % WORD or len(data) % WORD:
            raise ValueError("a chunk must hold whole elements")
        if len(data):
            self._queue.write(view.storage.buffer, offset, words)

    def pieces(self, view: View) -> Iterator[Host]:
        """Yield a computed array's elements in C order."""
        storage, most = view.storage, STAGING_BYTES // WORD
        assert storage is not None
        for start in range(0, view.size, most):
            count = min(most, view.size - start)
            if view.contiguous:
                data = self._queue.read(storage.buffer, WORD * (view.offset + start), WORD * count)
            else:
                shaders.pack(self._queue, self._scratch, view, start, count)
                data = self._queue.read(self._scratch.buffer, 0, WORD * count)
            yield np.frombuffer(data, np.uint32) != 0 if view.kind == "b" else np.frombuffer(data, DTYPES[view.kind])
