"""Encodes messages, and turns anything malformed from the other side into one kind of error."""

from typing import Any, Generic, TypeVar

import msgspec

from ..errors import ProtocolError

T = TypeVar("T")

encode = msgspec.msgpack.Encoder().encode

MALFORMED = (msgspec.MsgspecError, RecursionError, ValueError, TypeError, OverflowError)


class Decoder(Generic[T]):
    """Decodes and validates MessagePack of one type."""

    def __init__(self, shape: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(shape).decode

    def __call__(self, payload: bytes | memoryview) -> T:
        try:
            message: T = self._decode(payload)
        except MALFORMED as error:
            raise ProtocolError(f"A malformed message arrived ({error}). Update NearGPU on both machines.") from None
        return message
