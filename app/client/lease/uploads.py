"""Finds large arrays in the lender's upload cache."""

import hashlib
from collections.abc import Callable, Iterator

from ...protocol.lease import Hints, Question, Recall, Reply, Upload
from ...protocol.limits import CACHED_FROM_BYTES, CHUNK_BYTES
from ...protocol.uploads import HINT_BYTES, hint_of

_HASHED_AT_ONCE = 64 * CHUNK_BYTES  # so that Ctrl-C is heard


def chunks_of(data: memoryview, size: int = CHUNK_BYTES) -> Iterator[memoryview]:
    return (data[at : at + size] for at in range(0, len(data), size))


class Cached:
    """What the lender's upload cache holds, as far as this lease knows."""

    def __init__(self) -> None:
        self._hints: set[bytes] | None = None
        self._keeps = False

    def recall(self, ask: Callable[[Question], Reply], upload: Upload, data: memoryview, lasting: bool) -> bool:
        """Have the lender make the array from its cache. If it cannot, mark a `lasting` upload to be kept."""
        if len(data) < CACHED_FROM_BYTES:
            return False
        if self._hints is None:
            joined = ask(Hints()).value
            self._keeps = isinstance(joined, bytes)
            self._hints = {*map(bytes, chunks_of(memoryview(joined), HINT_BYTES))} if self._keeps else set()
        if (hint := hint_of(data)) in self._hints:
            digest = hashlib.sha256()
            for part in chunks_of(data, _HASHED_AT_ONCE):
                digest.update(part)
            if ask(Recall(upload.handle, upload.engine, upload.spec, hint + digest.digest())).value is True:
                return True
            self._hints.discard(hint)  # or each batch of a stream that only looks alike would wait
        if lasting and self._keeps:
            self._hints.add(hint)
        upload.keep = hint if lasting else None
        return False
