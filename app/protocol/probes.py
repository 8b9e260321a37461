"""What a neighbour's node and a lender say on a probe connection."""

from typing import Annotated

import msgspec

from .addresses import Address
from .codec import Decoder
from .devices import Count, Device
from .groups import GroupQuestion, Mentions
from .limits import MAX_ADDRESSES, MAX_DEVICES
from .version import MAX_FEATURES, Versions

Hardware = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{12}\Z")]  # a MAC address


class Greeting(msgspec.Struct):
    """The lender's first message. Its first two fields are the same in every version."""

    versions: Versions
    name: str
    challenge: Annotated[bytes, msgspec.Meta(max_length=32)] = b""  # new for each connection, for members to sign


class Echo(msgspec.Struct, tag=True):
    """Comes straight back. Padding makes the trip depend on the link's speed as well as its latency."""

    padding: bytes = b""


class Describe(msgspec.Struct, tag=True):
    token: bytes | None = None
    groups: Mentions = []


class Forget(msgspec.Struct, tag=True):
    """The borrower gives up its pairing."""

    token: bytes


class AskCache(msgspec.Struct, tag=True):
    """Asks what the upload cache holds for a pairing, and perhaps to empty it."""

    token: bytes
    clear: bool


class Cached(msgspec.Struct):
    """The answer to AskCache: what it held."""

    size: Count
    arrays: Count
    models: Count = 0


class Offer(msgspec.Struct):
    """The answer to Describe and Forget."""

    devices: Annotated[list[Device], msgspec.Meta(max_length=MAX_DEVICES)]
    paired: bool
    addresses: Annotated[list[Address], msgspec.Meta(max_length=MAX_ADDRESSES)]  # empty until paired
    features: Annotated[list[str], msgspec.Meta(max_length=MAX_FEATURES)] = []
    mark: Annotated[str, msgspec.Meta(max_length=32)] = ""  # random for each run of a node
    hardware: Annotated[list[Hardware], msgspec.Meta(max_length=MAX_ADDRESSES)] = []  # to wake it by, once paired
    groups: Mentions = []  # those of Describe that it knows

    def __post_init__(self) -> None:
        self.devices = [device.offered(self.paired) for device in self.devices]  # nothing else is a lender's to say


Question = Echo | Describe | Forget | AskCache | GroupQuestion
decode_greeting: Decoder[Greeting] = Decoder(Greeting)
decode_question: Decoder[Question] = Decoder(Question)
decode_offer: Decoder[Offer] = Decoder(Offer)
decode_cached: Decoder[Cached] = Decoder(Cached)
