"""One lease's kernels: which sources the lender has, which have compiled, and the templates that launch them."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import msgspec

from ...errors import CompileException, ProtocolError, Unsupported
from ...protocol.codec import encode
from ...protocol.devices import ARRAYS
from ...protocol.lease import Call, Define, Reply
from ...protocol.limits import MAX_COMPILER_LOG, MAX_KERNEL_BYTES
from ...protocol.ops import kernels as wire
from ...sizes import format_size
from ...text import plain_text
from ..arrays.array import Array, new_array
from ..arrays.dispatch import Dispatcher
from ..arrays.signature import ArrayType
from ..lease.lease import Lease

_Attributes = dict[str, int]


class Launch(NamedTuple):
    """All that stays the same between launches."""

    operation: str
    args: tuple[Any, ...]
    results: tuple[ArrayType, ...]
    written: tuple[int, ...]
    variant: Hashable = None  # what the launch may compile for. The first launch of each waits


class Remote:
    """Its methods are for code that has the lease."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self._numbers: dict[wire.Source, int] = {}
        self._added: set[wire.Source] = set()  # only after a wait, so that a kernel that was refused is sent again
        self._variants: set[tuple[wire.Source, Hashable]] = set()
        self._functions: dict[tuple[wire.Source, str], _Attributes] = {}
        self._slots: dict[Hashable, int] = {}

    def compile(self, source: wire.Module, logged: bool) -> str:
        return _printable(self._ask(source, str, wire.COMPILE, logged))

    def function(self, source: wire.Module, name: str, changes: _Attributes | None = None) -> _Attributes:
        """Compile it unless that has been done, and return its attributes."""
        if changes or (source, name) not in self._functions:
            found = self._ask(source, _Attributes, f"{wire.LOAD} {name}", name, changes or {})
            self._functions[source, name] = {attribute: found.get(attribute, -1) for attribute in wire.ATTRIBUTES}
        return self._functions[source, name]

    def launch(
        self, dispatcher: Dispatcher, source: wire.Source, launch: Launch, arrays: list[Array], numbers: list[Any]
    ) -> list[Array]:
        lease = self.lease
        if lease.dead:
            lease.collect()
        slot = self._slot(source, launch, launch)
        first = lease.new_handles(len(launch.results))
        # Made before the call is queued, so that an interruption cannot leave results that nothing frees.
        results = [new_array(dispatcher, first + offset, result) for offset, result in enumerate(launch.results)]
        call = Call(slot, [array._handle for array in arrays], numbers, first)
        lease.meter.ops += 1
        proven = launch.variant is None or (source, launch.variant) in self._variants
        if proven and source in self._added and not lease.sync:
            lease.send(call)
        else:
            self._wait(source, call)
            self._variants.add((source, launch.variant))
        return results

    def _slot(self, source: wire.Source, launch: Launch, key: Hashable) -> int:
        if source not in self._added:
            self._add(source)
        slot = self._slots.get((source, key))
        return self._define(source, launch, key) if slot is None else slot

    def _add(self, source: wire.Source) -> None:
        try:
            size = len(encode(source))
        except UnicodeError:
            raise Unsupported("A kernel's source has a character that is not valid Unicode. Remove it.") from None
        if size > MAX_KERNEL_BYTES:
            raise Unsupported(f"A kernel's source may take {format_size(MAX_KERNEL_BYTES)}. Split it.")
        self._numbers.setdefault(source, len(self._numbers))
        slot = self._slots.get((source, wire.ADD))
        if slot is None:
            slot = self._define(source, Launch(wire.ADD, (source,), (), ()), wire.ADD)
        self.lease.send(Call(slot, [], [], 0))

    def _define(self, source: wire.Source, launch: Launch, key: Hashable) -> int:
        args, specs = [self._numbers[source], *launch.args], [result.spec for result in launch.results]
        define = Define(0, ARRAYS, launch.operation, args, {}, specs, [*launch.written])
        slot = self._slots[source, key] = self.lease.define(define, self._slots, (source, key))
        return slot

    def _ask(self, source: wire.Source, answer: Any, operation: str, *args: Any) -> Any:
        slot = self._slot(source, Launch(operation, args, (), ()), (operation, repr(args)))
        try:
            return msgspec.convert(self._wait(source, Call(slot, [], [], 0)).value, answer)
        except msgspec.ValidationError:
            raise ProtocolError(f"{self.lease.lender.name} gave a malformed answer to {operation}.") from None

    def _wait(self, source: wire.Source, call: Call) -> Reply:
        try:
            reply = self.lease.ask(call)
        except CompileException as error:
            # An error crosses the link as one line. The rest is worth a second wait.
            slot = self._slot(source, Launch(wire.LOG, (), (), ()), wire.LOG)
            log = self.lease.ask(Call(slot, [], [], 0)).value
            raise CompileException(f"{error}\n\n{_printable(log if isinstance(log, str) else '')}".rstrip()) from None
        self._added.add(source)
        return reply


def _printable(log: str) -> str:
    """Keep the spaces that line a caret up with its code, and nothing that a terminal would act on."""
    lines = log[:MAX_COMPILER_LOG].split("\n")
    return "\n".join("".join(plain_text(letter) or " " for letter in line).rstrip() for line in lines)


_remotes: weakref.WeakKeyDictionary[Dispatcher, Remote] = weakref.WeakKeyDictionary()


def remote_of(dispatcher: Dispatcher) -> Remote:
    remote = _remotes.get(dispatcher)
    if remote is None:
        lease = dispatcher.lease
        if lease.device.kind != "cuda" or dispatcher.engine != ARRAYS:
            raise wire.needs_cuda(lease.lender.name)
        remote = _remotes.setdefault(dispatcher, Remote(lease))
    return remote
