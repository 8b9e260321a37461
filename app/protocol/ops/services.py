"""What a borrower can ask of an array engine besides operations. Each is a template with no arguments of its own."""

import msgspec

from ..devices import Count

PREFIX = "lease."

EVENT = "lease.event"  # its result marks this point in the device's work
MILLISECONDS = "lease.milliseconds"  # between two events
STRIDES = "lease.strides"  # of an array, in bytes
MEMORY = "lease.memory"
TIDY = "lease.tidy"  # empty the allocators' caches
LIMIT = "lease.limit"  # hold this lease to a number of bytes; 0 for no less than the owner does
PROPERTIES = "lease.properties"
DIGEST = "lease.digest"  # its result holds the SHA-256 of an earlier digest, if one is given, and an array's bytes
REVEAL = "lease.reveal"  # answers with a digest

# These two make a result on its input's memory. An array's spec has strides here, in elements.
TO_ARRAY = "interchange.array"  # takes a tensor's storage, and a byte offset
TO_TENSOR = "interchange.tensor"  # takes an array. The result is a flat tensor from its first element to its last


class Memory(msgspec.Struct):
    free: Count | None
    total: Count | None
    used: Count  # by this lease's arrays
    reserved: Count  # with its allocators' caches


class Properties(msgspec.Struct):
    """What CUDA says of itself and of a GPU. Any other device has none of it."""

    versions: dict[str, int] = {}  # "runtime" and "driver"
    properties: dict[str, bool | int | bytes | tuple[int, ...]] = {}
    attributes: dict[str, int] = {}
