"""A recorded graph as the borrower calls it: which tensors go in, and how its results become tensors again."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ....protocol.codec import encode
from ....protocol.lease import Define
from ....protocol.limits import MAX_RESULTS, MAX_TEMPLATE_BYTES
from ....protocol.ops.graphs import RUN
from ....protocol.ops.tensors import ENGINE
from ..dispatch.layout import DTYPES_BY_NAME, LOWEST_POINTER, OFFSET_BITS, Layout, handles, layout_of
from ..dispatch.plans import TOKEN, Plan
from ..dispatch.remote_device import RemoteDevice
from .recording import Recording, Unrepeatable


def handle_of(tensor: torch.Tensor) -> int | None:
    """An empty tensor has none, and neither has one on the CPU."""
    pointer = tensor.data_ptr()
    return handles[pointer >> OFFSET_BITS] if pointer >= LOWEST_POINTER else None


def handles_of(values: Sequence[Any]) -> list[int | None]:
    return [handle_of(value) if isinstance(value, torch.Tensor) else None for value in values]


class Seen(NamedTuple):
    """A tensor as it was in the recording. It does not keep its memory."""

    handle: int | None
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cuda or value.is_conj() or value.is_neg() or type(value) is not torch.Tensor:
            raise Unrepeatable
        return cls(handle_of(value), value.dtype, tuple(value.shape), value.stride(), int(value.storage_offset()))


class Replay:
    """`given` are the handles of the recording's arguments, and `returned` its results, as `Seen.of` gives them."""

    def __init__(
        self,
        recording: Recording,
        given: Sequence[int | None],
        returned: Sequence[Any],
        restored: Sequence[int] = (),
        saved: Sequence[int] = (),
    ) -> None:
        wanted = [each.handle for each in returned if isinstance(each, Seen) and each.handle is not None]
        inputs = [handle for handle in dict.fromkeys(given) if handle in recording.read and handle is not None]
        results = [handle for handle in dict.fromkeys(wanted) if handle in recording.made]
        if not {*results, *given} >= set(wanted):
            raise Unrepeatable
        positions = {handle: position for position, handle in enumerate(given)}
        graph = encode(recording.graph(inputs, [*restored], results, saved))
        layouts = {handle: _layout(spec) for handle, spec in recording.made.items()}
        made: list[Layout | None] = [*(layouts[handle] for handle in results), *[TOKEN] * bool(saved)]
        written = [at for at, handle in enumerate(inputs) if handle in recording.written]
        define = Define(0, ENGINE, RUN, [graph], {}, [each.spec for each in made if each], written)
        if len(encode(define)) > MAX_TEMPLATE_BYTES - 16 or len(made) > MAX_RESULTS:
            raise Unrepeatable
        self._saves = bool(saved)
        self._inputs = [positions[handle] for handle in inputs]
        self._plan = Plan(define=define, layouts=made, urgent=True)
        self._plan.hidden = sum(layouts[handle].nbytes for handle in saved)
        self._plan.needs = self._plan.hidden + recording.scratch + self._plan.size
        # For each returned value: whether it lies in a result or an argument, in which, and whether it is all of that.
        self._returned: list[tuple[Any, bool, int, bool]] = []
        counts = Counter([*wanted, *given])
        self.sharing = [
            at for at, each in enumerate(returned) if isinstance(each, Seen) and each.handle and counts[each.handle] > 1
        ]
        numbers, taken = {handle: at for at, handle in enumerate(results)}, set[int]()
        for each in returned:
            if isinstance(each, Seen) and each.handle in numbers:
                whole = each[1:] == (*layouts[each.handle][:3], 0) and each.handle not in taken
                taken.add(each.handle)
                self._returned.append((each, True, numbers[each.handle], whole))
            else:
                self._returned.append((each, False, positions.get(getattr(each, "handle", None), 0), False))

    def __call__(
        self, remote: RemoteDevice, args: Sequence[Any], rebuild: "Rebuild", token: Any = None, last_time: bool = False
    ) -> tuple[Any, Any]:
        """Return what the recording returned, and the token of what it saved."""
        inputs = [handles[args[at].data_ptr() >> OFFSET_BITS] for at in self._inputs]
        if token is not None:
            inputs.append(handles[token.data_ptr() >> OFFSET_BITS])
        results = remote.run_graph(self._plan, inputs, [last_time])
        returned = [
            results[at] if whole else rebuild(remote, seen, results if is_result else args, at)
            for seen, is_result, at, whole in self._returned
        ]
        return returned, results[-1] if self._saves else None


def _layout(spec: Any) -> Layout:
    return layout_of(DTYPES_BY_NAME[spec.dtype], spec.shape, spec.strides)


Rebuild = Callable[[RemoteDevice, Any, Sequence[Any], int], Any]
"""Makes a returned value that is not just the whole of a result: from what was seen, and the tensor that it lies in."""


def as_view(remote: RemoteDevice, seen: Any, tensors: Sequence[torch.Tensor], at: int) -> Any:
    """For a graph without gradients. Autograd then knows what a later change in place touches."""
    base = tensors[at] if isinstance(seen, Seen) and seen.handle is not None else None
    if base is None or base.dtype != seen.dtype or base.is_conj() or base.is_neg():
        return as_tensor(remote, seen, tensors, at)
    return (base.detach() if base.requires_grad else base).as_strided(seen.shape, seen.strides, seen.offset)


def as_tensor(remote: RemoteDevice, seen: Any, tensors: Sequence[torch.Tensor], at: int) -> Any:
    if not isinstance(seen, Seen):
        return seen
    if seen.handle is None:
        return torch.empty_strided(seen.shape, seen.strides, dtype=seen.dtype, device=remote.device)
    return remote.memory.beside(tensors[at], seen.dtype, seen.offset, seen.shape, seen.strides)
