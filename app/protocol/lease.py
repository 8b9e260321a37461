"""The messages of a lease: its handshake, the borrower's commands and the lender's replies.

A call is split in two. What stays the same between calls (the operation, its constant arguments and the predicted
results) is defined once as a template. Each call then names only the template, its handles and its numbers.
"""

import base64
from typing import Annotated, Any, TypeVar

import msgspec

from ..errors import Failure, ProtocolError
from ..text import plain_text
from .codec import MALFORMED, Decoder, encode
from .devices import Count, Device
from .limits import DEFAULT_GRACE_S, MAX_DIMENSIONS, MAX_GRACE_S, MAX_RESULTS, MAX_TEMPLATES
from .version import Versions

PATH = "/lease"
QUEUE_PATH = "/queue"
OFFER_PATH = "/offer"
ANY_DEVICE = "*"  # to queue for
UPGRADE = "neargpu-lease"
HEADER = "NearGPU-Lease"  # holds Open in the request and Opened in the response, in base64

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Slot = Annotated[int, msgspec.Meta(ge=0, lt=MAX_TEMPLATES)]


class Resume(msgspec.Struct):
    lease: str
    secret: bytes
    received: Count  # the last frame that arrived


class Introduction(msgspec.Struct):
    """The part of Open that has the same shape in every version."""

    versions: Versions


class Open(Introduction):
    features: list[str]
    device: str | None = None  # a UUID or an id; None for the best shared device
    grace_s: Annotated[float, msgspec.Meta(ge=0, le=MAX_GRACE_S)] = DEFAULT_GRACE_S
    resume: Resume | None = None
    # Started before the lease opens, so that their faults show then. Any other starts when it is first used.
    engines: Annotated[list[str], msgspec.Meta(max_length=8)] = []
    program: str = ""  # for the owner's log, and for paired neighbours
    memory: Count = 0  # that must be free for it, and is then kept from others who say what they need
    ticket: bytes | None = None  # of a turn in the queue
    waits: bool = False  # if it is refused, so it has not been turned away
    displaces: bool = True  # idle leases, while it waits. One that waits at several lenders asks that of one alone

    def __post_init__(self) -> None:
        self.program = plain_text(self.program)


class Standing(msgspec.Struct):
    """Where a borrower stands in a lender's queue."""

    device: str  # the UUID of the one that it is nearest to
    name: str
    position: Count  # 1 is next
    ticket: bytes | None = None  # its turn has come
    closed: str | None = None  # as in Room
    could_displace: bool = False  # its turn would come if idle leases made way

    def __post_init__(self) -> None:
        self.device, self.name = plain_text(self.device, 200), plain_text(self.name)
        self.closed = self.closed and plain_text(self.closed, 200)


class Ending(msgspec.Struct):
    """A notice, in a lender's ACK, that it will end the lease."""

    seconds: Seconds
    reason: str
    idle: bool = False  # any call withdraws it

    def __post_init__(self) -> None:
        self.reason = plain_text(self.reason, 200)


class Opened(msgspec.Struct):
    version: int
    features: list[str]
    lease: str
    secret: bytes
    received: Count
    device: Device


H = TypeVar("H", bound=Introduction | Opened)


def to_header(message: Open | Opened) -> str:
    return base64.b64encode(encode(message)).decode()


def from_header(text: str, shape: type[H]) -> H:
    try:
        return msgspec.msgpack.decode(base64.b64decode(text), type=shape)
    except MALFORMED as error:
        raise ProtocolError(f"The lease handshake is malformed ({error}). Update NearGPU on both machines.") from None


class Spec(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An array's dtype and shape."""

    dtype: str  # empty for a result that is None, and takes no handle
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]
    strides: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)] = ()  # of a tensor, in elements


Specs = Annotated[list[Spec], msgspec.Meta(max_length=MAX_RESULTS)]


class Define(msgspec.Struct, tag=0, array_like=True):
    """Put a template in a slot, in place of whatever was there."""

    slot: Slot
    engine: str
    operation: str
    args: list[Any]  # encoded as in arguments.py
    kwargs: dict[str, Any]
    results: Specs | None  # None where they depend on the data: the call is then a question
    written: list[Count]  # which of a call's inputs it changes, and so may poison


class Call(msgspec.Struct, tag=1, array_like=True, gc=False, omit_defaults=True):
    slot: Slot
    inputs: list[int]
    numbers: list[bool | int | float]
    output: int  # results take this handle and those after it
    frees: tuple[int, ...] = ()  # freed first. Most calls follow the death of a temporary, and this spares a command


class Free(msgspec.Struct, tag=2, array_like=True, gc=False):
    handles: list[int]


class Upload(msgspec.Struct, tag=3, array_like=True):
    """Make an array from bytes in C order. Without `data`, they follow in chunks."""

    handle: int
    engine: str
    spec: Spec
    data: bytes | None
    keep: Annotated[bytes, msgspec.Meta(min_length=8, max_length=8)] | None = None  # in the cache, under this hint


class Caller(msgspec.Struct, tag=4, array_like=True):
    """Says which thread the next commands come from, so that an error reaches the thread that caused it."""

    thread: int


class Fetch(msgspec.Struct, tag=5, array_like=True, gc=False):
    handle: int
    engine: str
    part: tuple[Count, Count] | None = None  # of a storage: the first byte, and how many


class Synchronize(msgspec.Struct, tag=6, array_like=True):
    every_thread: bool = False  # also report a failure that another thread left behind


class Abandon(msgspec.Struct, tag=7, array_like=True):
    """The wait for this request was interrupted: free its results, and report its earlier failure again."""

    request: int


class Hints(msgspec.Struct, tag=9, array_like=True):
    """Ask for the hints of all that the upload cache holds. Answered with them joined, or None with no cache."""


class Recall(msgspec.Struct, tag=10, array_like=True):
    """Make an array from the upload cache. Answered with whether it was there."""

    handle: int
    engine: str
    spec: Spec
    name: Annotated[bytes, msgspec.Meta(min_length=40, max_length=40)]


Command = Define | Call | Free | Upload | Caller | Abandon
Question = Call | Fetch | Synchronize | Hints | Recall


class Request(msgspec.Struct, array_like=True, gc=False):
    id: int
    commands: list[Command]
    question: Question


class RawRequest(msgspec.Struct, array_like=True, gc=False):
    """A Request whose commands are still encoded, since the worker's core reads them for itself."""

    id: int
    commands: msgspec.Raw
    question: Question


class Reply(msgspec.Struct, array_like=True, gc=False):
    id: int
    failure: Failure | None = None
    results: Specs | None = None  # of a Call
    sequence: bool = False  # the Call returned a tuple of arrays rather than one
    data: bytes | None = None  # of a Fetch; None if the bytes follow in chunks
    device_s: Seconds = 0.0  # in the engine since the request reached the broker
    device_total_s: Seconds = 0.0  # in the engine since the lease opened
    busy_total_s: Seconds = 0.0  # the same, by the device's own clock
    memory_used: Count | None = None  # by this lease's arrays; in answer to Synchronize
    value: Any = None  # of a Call that returns plain data and no arrays


def join_commands(commands: list[bytes]) -> bytes:
    """Make a list of commands that were encoded one by one."""
    return b"\xdd" + len(commands).to_bytes(4, "big") + b"".join(commands)


def join_request(request_id: int, commands: list[bytes], question: bytes) -> bytes:
    """Make a Request of parts that are already encoded."""
    return b"\x93\xcf" + request_id.to_bytes(8, "big") + join_commands(commands) + question


decode_commands: Decoder[list[Command]] = Decoder(list[Command])
decode_command: Decoder[Command] = Decoder(Command)
decode_raw_request: Decoder[RawRequest] = Decoder(RawRequest)
decode_request: Decoder[Request] = Decoder(Request)
decode_reply: Decoder[Reply] = Decoder(Reply)
decode_standing: Decoder[Standing] = Decoder(Standing)
decode_ending: Decoder[Ending] = Decoder(Ending)
decode_failure: Decoder[Failure] = Decoder(Failure)
