"""The worker's core, as Python sees it. cores/worker/core.cpp has the other side."""

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_void_p
from typing import Any

import torch

from ....errors import Unsupported
from ....protocol.limits import MAX_HANDLES, MAX_RESULTS
from ....protocol.ops.tensors import DTYPES
from ...engine import Core
from ...handles import Handles
from .internals import core_operator
from .stored import NAMED, Layout, Stored

_UNKNOWN = Layout(torch.uint8, (), ())  # no template's, so the first use makes a view


class _Progress(ctypes.Structure):
    _fields_ = [(name, c_int64) for name in "used granted peak count most start end left failed".split()]


def _stored(tensor: torch.Tensor) -> Stored:
    storage: Any = tensor.untyped_storage()
    storage.has_handle = True
    return Stored(tensor, _UNKNOWN, storage.nbytes())


class TorchCore(Core):
    def __init__(self, path: str, place: torch.device, handles: Handles) -> None:
        library = self._library = ctypes.PyDLL(path)
        library.get_progress.restype, library.failed_operation.restype = c_void_p, c_char_p
        library.free_handle.restype, library.free_handle.argtypes = c_int64, [c_int64]
        library.define.argtypes = [c_int, c_char_p, c_int, c_int64, c_int]
        self._progress, self._handles = _Progress.from_address(library.get_progress()), handles
        self._give, self._take, self._raise = map(core_operator, ("give", "take", "raise_failure"))
        core_operator("use_device")(place)
        for name in filter(NAMED.__contains__, DTYPES):
            core_operator("name_dtype")(name, NAMED[name])

    @property
    def count(self) -> int:
        return int(self._progress.count)

    def define(self, slot: int, encoded: bytes, needs: int, prepared: bool) -> bool:
        return bool(self._library.define(slot, encoded, len(encoded), min(needs, 2**62), prepared))

    def run(self, data: bytes, start: int, left: int, resumed: bool) -> tuple[int, int, int, Exception | None]:
        progress, handles, budget = self._progress, self._handles, self._handles.budget
        progress.used, progress.granted, progress.peak = budget.used, budget.granted, handles.memory_peak
        progress.most = MAX_HANDLES - MAX_RESULTS - handles.own_count
        self._library.run(data, len(data), start, left, resumed)
        budget.used, handles.memory_peak = progress.used, progress.peak
        return progress.start, progress.end, progress.left, self._failure() if progress.failed else None

    def _failure(self) -> Exception | None:
        try:
            self._raise()
        except Exception as error:
            found = Unsupported(str(error)) if self._progress.failed == 2 else error.with_traceback(None)
            if operation := self._library.failed_operation().decode():
                found.add_note(f"(in {operation})")
            return found
        return None

    def give(self, handle: int, value: Any) -> int | None:
        saved = value.tape or [] if type(value) is Stored else None
        if type(saved) is not list or abs(handle) >= 2**62:
            return None
        if any(type(each) is not Stored or each.tape is not None for each in saved) or value.shared is not None:
            return None
        return int(self._give(handle, [value.base, *(each.base for each in saved)]))

    def take(self, handle: int) -> tuple[Any, int] | None:
        tensors, charged = self._take(handle) if abs(handle) < 2**63 else ([], 0)
        if not tensors:
            return None
        stored, *saved = map(_stored, tensors)
        stored.tape, stored.charged = saved or None, charged
        return stored, charged

    def free(self, handle: int) -> int:
        return int(self._library.free_handle(handle)) if abs(handle) < 2**63 else 0
