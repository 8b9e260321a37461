"""A WGSL kernel on the lender. Compiling it waits, once; launching it does not."""

import operator
import struct
from typing import Any

from ...errors import BadInput, Unsupported, blended
from ...protocol.devices import WEBGPU
from ...protocol.lease import Call, Define, Spec
from ...protocol.ops.webgpu import COMPILE, LAUNCH, MAX_SOURCE_BYTES, UNIFORM, UNIFORM_WORDS, WRITE
from ...protocol.ops.wgsl import Binding, bindings_of
from ..arrays.array import Array
from ..arrays.dispatch import Dispatcher

_MOST_GROUPS = 65_535  # along one axis: what WebGPU promises
_FORMATS = {"f": "f", "i": "i", "u": "I"}


def _grid(workgroups: Any) -> list[int]:
    try:
        counts = [*map(operator.index, workgroups if isinstance(workgroups, tuple | list) else (workgroups,))]
    except TypeError:
        counts = []
    if not 1 <= len(counts) <= 3 or not all(0 <= count <= _MOST_GROUPS for count in counts):
        raise BadInput(
            f"{workgroups!r} is not a count of workgroups. Give up to three whole numbers from 0 to {_MOST_GROUPS:,}."
        )
    return counts + [1] * (3 - len(counts))


def _words(binding: Binding, value: Any) -> list[int]:
    values = value if isinstance(value, tuple | list) else (value,)
    try:
        if any(isinstance(each, Array) for each in values):  # which would wait, unasked
            raise struct.error
        packed = struct.pack(f"<{binding.width}{_FORMATS[binding.scalar]}", *values)
    except (struct.error, OverflowError, TypeError):
        wanted = f"{binding.width} numbers that fit" if binding.width > 1 else "a number that fits"
        raise BadInput(f"The uniform `{binding.name}` takes {wanted} {binding.scalar}32, not {value!r}.") from None
    return [*struct.unpack(f"<{UNIFORM_WORDS}I", packed.ljust(4 * UNIFORM_WORDS, b"\0"))]


class Kernel:
    """Call it with a count of workgroups, and then a value for each binding, in the order of their numbers."""

    def __init__(self, dispatcher: Dispatcher, source: str, entry: str) -> None:
        if not (isinstance(source, str) and isinstance(entry, str)):
            raise BadInput("A kernel's source and entry point are strings.")
        if len(source.encode(errors="replace")) > MAX_SOURCE_BYTES:
            raise Unsupported(f"A kernel's source holds at most {MAX_SOURCE_BYTES:,} bytes. Split it.")
        self.entry = entry
        self._dispatcher = dispatcher
        self._bindings = bindings_of(source)
        self._slots: dict[None, int] = {}  # of its launches, while the lease keeps that template
        dispatcher.lease.within(self._compile, source)

    def _compile(self, source: str) -> None:
        lease, roles = self._dispatcher.lease, "".join(binding.role for binding in self._bindings)
        slot = lease.define(
            Define(0, WEBGPU, COMPILE, [source, self.entry, roles], {}, [Spec("bool", ())], []), {}, None
        )
        self._handle = lease.new_handles(1)
        lease.free_with(self, self._handle)
        lease.meter.ops += 1
        lease.ask(Call(slot, [], [], self._handle))

    def __call__(self, workgroups: int | tuple[int, ...], *values: Any) -> None:
        if len(values) != len(self._bindings):
            names = "".join(f", {binding.name}" for binding in self._bindings)
            raise blended(BadInput, "TypeError", f"Call this kernel as {self.entry}(workgroups{names}).")
        numbers, handles = _grid(workgroups), [self._handle]
        for binding, value in zip(self._bindings, values, strict=True):
            if binding.role == UNIFORM:
                numbers += _words(binding, value)
            else:
                handles.append(self._checked(binding, value)._handle)
        self._dispatcher.lease.within(self._launch, handles, numbers)

    def _checked(self, binding: Binding, array: Any) -> Array:
        if not isinstance(array, Array) or array._dispatcher is not self._dispatcher:
            problem = "takes an array on this kernel's device. Move it there with gpu.xp.asarray()"
        elif binding.scalar and (binding.scalar == "f") != (array.dtype.kind == "f"):
            problem = f"holds {binding.scalar}32, and was given {array.dtype}. Convert it with astype()"
        elif not array.size:
            problem = "was given an empty array, which WebGPU cannot bind. Skip the launch"
        else:
            return array
        raise blended(BadInput, "TypeError", f"The binding `{binding.name}` {problem}.")

    def _launch(self, handles: list[int], numbers: list[Any]) -> None:
        lease = self._dispatcher.lease
        if None not in self._slots:
            roles = [binding.role for binding in self._bindings if binding.role != UNIFORM]
            written = [at for at, role in enumerate(roles, 1) if role == WRITE]
            self._slots[None] = lease.define(Define(0, WEBGPU, LAUNCH, [], {}, [], written), self._slots, None)
        lease.collect()
        lease.meter.ops += 1
        (lease.ask if lease.sync else lease.send)(Call(self._slots[None], handles, numbers, 0))

    def __repr__(self) -> str:
        return f"<WGSL kernel {self.entry} on {self._dispatcher.lease.lender.name}>"
