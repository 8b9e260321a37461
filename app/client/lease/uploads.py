"""Sends a large array, unless the lender's upload cache has it."""

import hashlib
from collections.abc import Iterator

from ...protocol.lease import Hints, Recall, Spec, Upload
from ...protocol.limits import CACHED_FROM_BYTES, CHUNK_BYTES
from ...protocol.uploads import HINT_BYTES, hint_of
from .lease import Lease

_HASHED_AT_ONCE = 64 * CHUNK_BYTES  # so that Ctrl-C is heard


def chunks_of(data: memoryview) -> Iterator[memoryview]:
    return (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))


class Cached:
    """What the lender's upload cache holds, as far as this lease knows. It needs the lease."""

    def __init__(self, lease: Lease, engine: str) -> None:
        self._lease, self._engine = lease, engine
        self._hints: set[bytes] | None = None
        self._keeps = False

    def upload(self, handle: int, spec: Spec, data: memoryview, lasting: bool) -> None:
        """`lasting` asks the lender to keep it, since it is likely to be sent again."""
        lease, hint = self._lease, None
        if len(data) >= CACHED_FROM_BYTES:
            hints, hint = self._known(), hint_of(data)
            if hint in hints:
                if self._recall(handle, spec, data, hint):
                    return
                hints.discard(hint)  # or each batch of a stream that only looks alike would wait
            if lasting and self._keeps:
                hints.add(hint)
        lease.upload(Upload(handle, self._engine, spec, None, hint if lasting else None), chunks_of(data), len(data))

    def _known(self) -> set[bytes]:
        if self._hints is None:
            joined = self._lease.ask(Hints()).value
            self._keeps = isinstance(joined, bytes)
            self._hints = (
                {joined[at : at + HINT_BYTES] for at in range(0, len(joined), HINT_BYTES)} if self._keeps else set()
            )
        return self._hints

    def _recall(self, handle: int, spec: Spec, data: memoryview, hint: bytes) -> bool:
        lease, digest = self._lease, hashlib.sha256()
        for at in range(0, len(data), _HASHED_AT_ONCE):
            digest.update(data[at : at + _HASHED_AT_ONCE])
        lease.progress.begin(len(data))
        if lease.ask(Recall(handle, self._engine, spec, hint + digest.digest())).value is not True:
            return False
        lease.meter.bytes_cached += len(data)
        lease.progress.advance(len(data))
        return True
