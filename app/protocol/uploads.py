"""How the upload cache names what it holds.

A name is a hint and the SHA-256 of the bytes. The hint costs microseconds, and a borrower has the list of them, so it
hashes only what is likely to be there.
"""

import hashlib

HINT_BYTES = 8
_SAMPLES, _SAMPLE_BYTES = 16, 256


def hint_of(data: memoryview) -> bytes:
    step = max(1, (len(data) - _SAMPLE_BYTES) // (_SAMPLES - 1))
    samples = (data[start : start + _SAMPLE_BYTES] for start in range(0, step * _SAMPLES, step))
    return hashlib.sha256(len(data).to_bytes(8, "big") + b"".join(samples)).digest()[:HINT_BYTES]
