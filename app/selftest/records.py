"""What a check is, and what one side notes of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

DIRECT, BORROWED, CPU = "direct", "borrowed", "cpu"  # the sides

MOST_VALUES = 2**22  # in a result that is worth fetching. A faulty device can give one of any size
LIMIT_BYTES = 2 * 2**30  # that the device is held to while it is made to run out of memory
OUT_OF_MEMORY = ["an out-of-memory error", "the earlier data intact"]


class Check(NamedTuple):
    title: str
    results: Callable[[], Any]  # arrays and facts, in lists
    tolerance: float = 1e-3  # for the length of the difference, as a share of the right result's length
    timed: Callable[[], Callable[[], object]] | None = None  # prepares a step that waits for its result


class Result(msgspec.Struct):
    outline: str  # its dtype and shape, or all of it if it is no array
    strides: tuple[int, ...] = ()  # of its dimensions that have several elements, where they are known
    values: bytes = b""  # as complex128
    exact: bool = True


class Record(msgspec.Struct):
    side: str
    title: str
    tolerance: float
    results: list[Result] = []
    error: str | None = None
    seconds: float | None = None


class Begun(msgspec.Struct):
    """A program's first line."""

    checks: list[tuple[str, str]]  # the side and the title of each, in order
    software: dict[str, str]
