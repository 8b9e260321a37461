"""Makes the tensors that stand for a lender's storages, and keeps count of the memory that they hold."""

import weakref
from typing import Any

import torch

from ....protocol.ops.tensors import Memory
from ...lease.commands import HandleRef
from ...lease.lease import Lease
from .. import internals
from ..internals import blank_tensor, storage_at, swap_storage
from .layout import GONE, OFFSET_BITS, Layout, free_slots, handles, new_slot

set_storage = internals.on_metadata("set_.source_Storage_storage_offset")


class Allocator:
    def __init__(self, device: torch.device, lease: Lease) -> None:
        self.held = 0  # bytes in live storages
        self.safe = 0  # how many can be held with no fear of running out
        self._device = device
        self._lease = lease
        self._blanks: dict[tuple[torch.dtype, bool], torch.Tensor] = {}
        self._swaps = swap_storage is not None and device.index == 0
        lease.on_free = self._freed

    def tensors(self, layouts: list[Layout | None], hidden: int, handle: int) -> list[Any]:
        """`hidden` bytes, which a tape holds on the lender, count for as long as the last of these lives."""
        results = []
        for at, layout in enumerate(layouts, 1):
            results.append(layout and self.tensor(layout, handle, hidden if at == len(layouts) else 0))
            handle += layout is not None
        return results

    def tensor(self, layout: Layout, handle: int, hidden: int = 0) -> torch.Tensor:
        dtype, shape, strides, nbytes, contiguous = layout
        try:
            slot = free_slots.pop()
        except IndexError:
            slot = new_slot()
        handles[slot] = handle
        storage = storage_at(slot << OFFSET_BITS, self._device, nbytes)
        if contiguous and self._swaps:  # a third of the cost of the general way
            tensor = blank_tensor(shape, dtype)
            made_up, storage = storage, tensor.untyped_storage()
            swap_storage(storage, made_up)
        else:
            tensor = set_storage(self._blank(dtype), storage, 0, shape, strides)
        self._lease.free_with(storage, handle, (slot, nbytes + hidden))
        self.held += nbytes + hidden
        return tensor

    def recount(self, token: torch.Tensor, hidden: int) -> None:
        """Correct the bytes that a token stands for."""
        for ref in weakref.getweakrefs(token.untyped_storage()):
            if isinstance(ref, HandleRef):
                slot, counted = ref.note
                ref.note = slot, token.nbytes + hidden
                self.held += token.nbytes + hidden - counted

    def note_room(self, memory: Memory) -> None:
        """Half of what is free is safe. The rest is for what was guessed too small, and for gaps between blocks."""
        # Ours may count results that never came to be, and the lender's, arrays of another engine.
        self.safe = min(self.held, memory.held) + (memory.free + memory.cached) // 2

    def beside(self, tensor: torch.Tensor, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
        """Make another tensor on a tensor's storage. It needs no lease."""
        return set_storage(self._blank(dtype), tensor.untyped_storage(), offset, shape, strides)

    def rehome(self, storage: torch.UntypedStorage, other: Any) -> None:
        """Give a storage, and so all of its views, the contents and size of another, which is left empty."""
        emptied = storage_at(0, self._device, 0)
        # PyTorch swaps only with an empty storage. In `map`, no signal's handler can see it empty.
        [*map(swap_storage, (storage, storage), (emptied, other))]
        vars(storage)["contents"] = (
            other  # whose handle now lasts as long as this storage, while the old one goes at once
        )
        for ref in weakref.getweakrefs(storage):
            if isinstance(ref, HandleRef):
                self._lease.free_with(emptied, ref.handle, ref.note)

    def forget(self) -> None:
        """Mark its storages as gone, now that another lease follows. The core does that for its own."""
        for slot, _ in self._lease.notes():
            handles[slot] = GONE

    def _blank(self, dtype: torch.dtype) -> torch.Tensor:
        if self._device.index == 0:
            return blank_tensor((), dtype)
        key = dtype, torch.is_inference_mode_enabled()
        if key not in self._blanks:
            self._blanks[key] = internals.blank_tensor_on(self._device, dtype)
        return self._blanks[key].data

    def _freed(self, note: tuple[int, int]) -> None:
        free_slots.append(note[0])
        self.held -= note[1]
