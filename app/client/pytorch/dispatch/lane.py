"""The core's part of one lease, as Python sees it. cores/borrower/lane.h has the other side."""

import ctypes
import functools
import math
import struct
from typing import Any

import torch

from ....protocol.codec import encode
from ...lease.lease import Lease
from ...lease.meter import inside_any
from .. import internals
from .allocator import Allocator
from .doubts import limits_of
from .layout import OFFSET_BITS, Layout
from .library import library
from .plans import Plan

_TERMS = struct.Struct("4q2d")


class _Figures(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in "held safe calls moves nanoseconds waiting".split()]


class Lane:
    def __init__(self, index: int, lease: Lease) -> None:
        self.address = ctypes.c_void_p(library.open_lane(index))
        self.figures = _Figures.from_address(self.address.value or 0)
        self.ahead = 0  # how many calls may be on their way without a wait
        self._lease = lease
        self._calls = self._moves = self._nanoseconds = 0  # as far as they are booked

    @property
    def waiting(self) -> bool:
        return bool(self.figures.waiting)

    def take(self, batch: list[bytes]) -> int:
        size: int = library.take(self.address, batch)
        if (calls := (figures := self.figures).calls) != self._calls:
            lease, meter, seconds = self._lease, self._lease.meter, (figures.nanoseconds - self._nanoseconds) / 1e9
            lease.calls += calls - self._calls
            meter.ops += calls - self._calls
            meter.moves += figures.moves - self._moves
            meter.inside_s += seconds
            inside_any[0] += seconds
            self._calls, self._moves, self._nanoseconds = calls, figures.moves, figures.nanoseconds
        return size

    def unbooked_calls(self) -> int:
        return int(self.figures.calls - self._calls)

    def open(self, unanswered: int, space: int) -> None:
        library.open_gate(self.address, self.ahead - unanswered, space)

    def shut(self) -> None:
        library.shut_gate(self.address)

    def close(self) -> None:
        library.close_lane(self.address)

    def forget(self, slot: int, defined: bool = False) -> None:
        library.forget(self.address, slot, defined)

    def note_settings(self, sent: bool) -> None:
        library.note_settings(self.address, sent)

    def offer(self, plan: Plan, inputs: list[int], numbers: list[Any]) -> None:
        """Let the core repeat the call that has just been sent. The caller has kept the lease to itself since."""
        if plan.slot is not None and plan.backward is None and (limits := limits_of(plan.doubt)):
            whole, lowest, highest = limits
            # A double cannot tell the largest int64 from the next number.
            terms = (
                plan.slot,
                plan.needs,
                plan.kind == "move",
                whole,
                lowest,
                math.nextafter(highest, 0) if whole else highest,
            )
            arguments = encode(inputs) + encode(numbers)
            library.offer(self.address, _TERMS.pack(*terms), arguments, len(arguments))


@functools.lru_cache(8192)
def _packed(layout: Layout) -> bytes:
    numbers = internals.dtype_number(layout.dtype), layout.nbytes, len(layout.shape), *layout.shape, *layout.strides
    return struct.pack(f"{len(numbers)}q", *numbers)


class CoreAllocator(Allocator):
    """The core makes each storage, counts it, and frees its handle when it dies."""

    def __init__(self, device: torch.device, lease: Lease, lane: Lane) -> None:
        self._figures, self._address = lane.figures, lane.address
        super().__init__(device, lease)

    held = property(lambda self: self._figures.held, lambda self, value: None)
    safe = property(
        lambda self: self._figures.safe, lambda self, value: setattr(self._figures, "safe", min(value, 2**62))
    )

    def tensor(self, layout: Layout, handle: int, hidden: int = 0) -> torch.Tensor:
        made: torch.Tensor = library.new_tensor(self._address, _packed(layout), handle, hidden)
        return made

    def recount(self, token: torch.Tensor, hidden: int) -> None:
        library.recount(ctypes.c_int64(token.data_ptr() >> OFFSET_BITS), token.nbytes + hidden)
