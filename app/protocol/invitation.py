"""An invitation as one word of text that survives chat programs, e-mail and being read aloud."""

import base64
import contextlib
import re
import zlib
from typing import Annotated

import msgspec

from ..errors import BadInput, ProtocolError
from ..text import MAX_NAME, typed
from .addresses import Address
from .codec import Decoder, encode
from .limits import MAX_ADDRESSES

_FORMAT = 1
_LONGEST = 1200  # letters; eight IPv6 addresses take under 700, and a group's name 410
_SHAPE = re.compile(r"neargpu([0-9]{1,4})-([a-z0-9]{24,})")


class Invitation(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    fingerprint: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    secret: Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
    addresses: Annotated[list[Address], msgspec.Meta(min_length=1, max_length=MAX_ADDRESSES)]
    group: Annotated[str, msgspec.Meta(max_length=MAX_NAME)] = ""  # the name of the one that it is to, if any

    def __str__(self) -> str:
        body = encode(self)
        return f"neargpu{_FORMAT}-" + base64.b32encode(body + _checksum(body)).decode().rstrip("=").lower()


_decode: Decoder[Invitation] = Decoder(Invitation)


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "big")


def _match(text: str) -> re.Match[str] | None:
    """Look past the spaces and quoting marks that an e-mail adds, and whatever stands around it."""
    return _SHAPE.search(re.sub("[ >]", "", typed(text).lower()))


def is_invitation(text: str) -> bool:
    return _match(text) is not None


def parse_invitation(text: str) -> Invitation:
    match = _match(text)
    if match and int(match[1]) != _FORMAT:
        raise BadInput("This invitation comes from a newer NearGPU. Update NearGPU on this machine.")
    letters = match[2][:_LONGEST] if match else ""
    for end in range(len(letters), 0, -1):  # words that follow it have been joined on. The checksum shows where
        with contextlib.suppress(ValueError, ProtocolError):
            data = base64.b32decode(letters[:end] + "=" * (-end % 8), casefold=True)
            if _checksum(data[:-4]) == data[-4:]:
                return _decode(data[:-4])
    raise BadInput("This invitation is cut short or mistyped. Copy the whole line again.")
