"""One lease's kernels: which sources the lender has, which have compiled, and the templates that launch them."""

import functools
import itertools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from ...errors import CompileException, Unsupported
from ...protocol.codec import encode
from ...protocol.devices import ARRAYS
from ...protocol.lease import Define, Reply
from ...protocol.limits import MAX_COMPILER_LOG, MAX_KERNEL_BYTES
from ...protocol.ops import kernels as wire
from ...sizes import format_size
from ...text import plain_text
from ..arrays.array import Array
from ..arrays.dispatch import Dispatcher
from ..arrays.signature import ArrayType
from ..lease.lease import Lease
from ..lease.templates import Template

_Attributes = dict[str, int]
_next_number = itertools.count().__next__  # for sources. `gpu.xp` and CuPy may share a lease


class Launch(NamedTuple):
    """All that stays the same between launches."""

    operation: str
    args: tuple[Any, ...] = ()
    results: tuple[ArrayType, ...] = ()
    written: tuple[int, ...] = ()
    variant: Hashable = None  # what the launch may compile for. The first launch of each waits


class Remote:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self._numbers: dict[wire.Source, int] = {}
        self._added: set[wire.Source] = set()  # only after a wait, so that a kernel that was refused is sent again
        self._variants: set[tuple[wire.Source, Hashable]] = set()
        self._functions: dict[tuple[wire.Source, str], _Attributes] = {}
        self._templates: dict[Hashable, Template] = {}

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
        template, inputs = self._template(source, launch, launch), [array._handle for array in arrays]
        make = functools.partial(dispatcher.make, launch.results, list)
        proven = launch.variant is None or (source, launch.variant) in self._variants
        if proven and source in self._added and not self.lease.sync:
            return self.lease.submit(template, inputs, numbers, make)
        results: list[Array] = self._wait(source, template, inputs, numbers, make)[0]
        self._variants.add((source, launch.variant))
        return results

    def _template(self, source: wire.Source, launch: Launch, key: Hashable) -> Template:
        if source not in self._added and launch.operation != wire.ADD:
            self._add(source)
        if (template := self._templates.get((source, key))) is None:
            args, specs = [self._numbers[source], *launch.args], [result.spec for result in launch.results]
            define = Define(0, ARRAYS, launch.operation, args, {}, specs, [*launch.written])
            template = Template(define=define, kind="work" if key is launch else "service")
            self.lease.define(template, self._templates, (source, key))
        return template

    def _add(self, source: wire.Source) -> None:
        try:
            size = len(encode(source))
        except UnicodeError:
            raise Unsupported("A kernel's source has a character that is not valid Unicode. Remove it.") from None
        if size > MAX_KERNEL_BYTES:
            raise Unsupported(f"A kernel's source may take {format_size(MAX_KERNEL_BYTES)}. Split it.")
        self._numbers.setdefault(source, _next_number())
        self.lease.submit(self._template(source, Launch(wire.ADD, (source,)), wire.ADD), [], [])

    def _ask(self, source: wire.Source, answer: Any, operation: str, *args: Any) -> Any:
        template = self._template(source, Launch(operation, args), (operation, repr(args)))
        return self.lease.answer(self._wait(source, template, [], [])[1], answer)

    def _wait(self, source: wire.Source, *call: Any) -> tuple[Any, Reply]:
        with self.lease.exclusive:  # the lender keeps one log
            try:
                outcome = self.lease.request(*call)
            except CompileException as error:
                # An error crosses the link as one line. The rest is worth a second wait.
                _, reply = self.lease.request(self._template(source, Launch(wire.LOG), wire.LOG), [], [])
                log = _printable(reply.value) if isinstance(reply.value, str) else ""
                raise CompileException(f"{error}\n\n{log}".rstrip()) from None
        self._added.add(source)
        return outcome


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
