"""Runs a batch in the worker's core, and gives the session each command that the core leaves alone.

The core gets a template once Python has checked it and run it without fault, and a handle once a call there needs it.
"""

from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

from ..errors import Error, ProtocolError
from ..protocol.codec import encode
from ..protocol.lease import Call, Command, Define, Free, decode_command
from .engine import Core, Prepared
from .handles import Handles


class Steps(Protocol):
    device_s: float

    def step(self, command: Command) -> Any: ...
    def call(self, call: Call, unseen: bool = True, raised: Exception | None = None) -> Any: ...
    def prepared(self, slot: int) -> Prepared | None: ...


class CoreLoop:
    def __init__(self, core: Core, handles: Handles, session: Steps) -> None:
        self._core, self._handles, self._session = core, handles, session
        self._untried: dict[int, Define] = {}  # by slot
        self._given: dict[int, tuple[int, Callable[[], object] | None]] = {}  # what each needs, and does first
        handles.core = core

    def note(self, define: Define) -> None:
        if self._given.pop(define.slot, None):
            self._core.define(define.slot, b"", 0, False)
        self._untried[define.slot] = define

    def execute(self, data: bytes) -> None:
        core, session = self._core, self._session
        start, left, resumed = 0, -1, False
        while left:
            began, stopped_at = perf_counter(), start
            start, end, left, raised = core.run(data, start, left, resumed)
            session.device_s += perf_counter() - began
            if left < 0:
                raise ProtocolError("A batch is no list of commands.")
            if not left:
                break
            command = decode_command(data[start:end])
            if raised is None and not (resumed and start == stopped_at) and self._make_ready(command):
                resumed = True
                continue
            if type(command) is not Call:
                session.step(command)
            elif type(session.call(command, True, raised)) is tuple and command.slot in self._untried:
                self._give(self._untried.pop(command.slot))
            start, left, resumed = end, left - 1, False
        if start != len(data):
            raise ProtocolError("A batch goes on after its last command.")

    def _make_ready(self, command: Command) -> bool:
        """Do Python's part of a command, and return whether the core can now do the rest."""
        handles = self._handles
        if type(command) is Free:
            handles.free_own(command.handles)
            return True
        if type(command) is not Call or (given := self._given.get(command.slot)) is None:
            return False
        needs, first = given
        for handle in command.frees:
            handles.free(handle)
        try:
            handles.check_room(needs)
            if first is not None:
                first()
        except (Error, RuntimeError):  # the session meets it again, and keeps it for the borrower
            return False
        return handles.hand_over(command.inputs)

    def _give(self, define: Define) -> None:
        ready = self._session.prepared(define.slot)
        if ready and ready.plain and self._core.define(define.slot, encode(define), ready.needs, bool(ready.first)):
            self._given[define.slot] = ready.needs, ready.first
