"""A WGSL kernel on the lender. Compiling it waits, once; launching it does not."""

import operator
import struct
from typing import Any

from ...errors import BadInput, Unsupported, blended
from ...protocol.devices import WEBGPU
from ...protocol.lease import Define, Spec
from ...protocol.ops.webgpu import COMPILE, LAUNCH, MAX_SOURCE_BYTES, UNIFORM, UNIFORM_WORDS, WRITE
from ...protocol.ops.wgsl import Binding, bindings_of
from ..arrays.array import Array
from ..arrays.dispatch import Dispatcher
from ..lease.templates import Template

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
    """A compiled kernel. Call it with a count of workgroups, then each binding's value, in their numbers' order."""

    def __init__(self, dispatcher: Dispatcher, source: str, entry: str) -> None:
        if not (isinstance(source, str) and isinstance(entry, str)):
            raise BadInput("A kernel's source and entry point are strings.")
        if len(source.encode(errors="replace")) > MAX_SOURCE_BYTES:
            raise Unsupported(f"A kernel's source holds at most {MAX_SOURCE_BYTES:,} bytes. Split it.")
        self.entry = entry
        self._dispatcher = dispatcher
        self._bindings = bindings_of(source)
        roles, lease = "".join(binding.role for binding in self._bindings), dispatcher.lease
        compiling = Template(define=Define(0, WEBGPU, COMPILE, [source, entry, roles], {}, [Spec("bool", ())], []))
        self._compiled = lease.request(compiling, [], [], lease.hold)[0]
        written = [at for at, role in enumerate(roles.replace(UNIFORM, ""), 1) if role == WRITE]
        self._launch = Template(define=Define(0, WEBGPU, LAUNCH, [], {}, [], written))

    def __call__(self, workgroups: int | tuple[int, ...], *values: Any) -> None:
        if len(values) != len(self._bindings):
            names = "".join(f", {binding.name}" for binding in self._bindings)
            raise blended(BadInput, "TypeError", f"Call this kernel as {self.entry}(workgroups{names}).")
        numbers, handles = _grid(workgroups), [self._compiled.handle]
        for binding, value in zip(self._bindings, values, strict=True):
            if binding.role == UNIFORM:
                numbers += _words(binding, value)
            else:
                handles.append(self._checked(binding, value)._handle)
        self._dispatcher.lease.submit(self._launch, handles, numbers)

    def _checked(self, binding: Binding, array: Any) -> Array:
        if not isinstance(array, Array) or array._dispatcher.lease is not self._dispatcher.lease:
            problem = "takes an array on this kernel's device. Move it there with gpu.xp.asarray()"
        elif binding.scalar and (binding.scalar == "f") != (array.dtype.kind == "f"):
            problem = f"holds {binding.scalar}32, and was given {array.dtype}. Convert it with astype()"
        elif not array.size:
            problem = "was given an empty array, which WebGPU cannot bind. Skip the launch"
        else:
            return array
        raise blended(BadInput, "TypeError", f"The binding `{binding.name}` {problem}.")

    def __repr__(self) -> str:
        return f"<WGSL kernel {self.entry} on {self._dispatcher.lease.lender.name}>"
