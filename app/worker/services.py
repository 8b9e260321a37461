"""Serves what protocol/ops/services.py lists, alike for every engine."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ..errors import OperationFailed, unknown_operation
from ..protocol.lease import Spec
from ..protocol.ops import services
from ..protocol.worker_ipc import UNLIMITED
from .budget import Budget
from .engine import Answer, Engine, Prepared


class _Event(NamedTuple):
    engine: Engine
    moment: Any


class _Digest(NamedTuple):
    value: bytes


def _checked(digest: Any) -> _Digest:
    if type(digest) is not _Digest:
        raise OperationFailed("It takes a digest.")
    return digest


class Services:
    """Prepares the calls that are services, and stands where an engine would for them."""

    def __init__(self, engine: Engine, budget: Budget) -> None:
        self._engine = engine
        self._budget = budget

    def prepare(self, name: str, lender: str) -> Prepared:
        engine, budget = self._engine, self._budget
        table: dict[str, Callable[..., Any]] = {
            services.EVENT: lambda: _Event(engine, engine.record()),
            services.MILLISECONDS: self._milliseconds,
            services.STRIDES: lambda array: Answer(engine.strides(array)),
            services.DIGEST: self._digest,
            services.REVEAL: lambda digest: Answer(_checked(digest).value),
            services.MEMORY: self._memory,
            services.TIDY: budget.tidy,
            services.LIMIT: lambda size: budget.hold_to(int(size) if 0 < size < UNLIMITED else UNLIMITED),
            services.PROPERTIES: lambda: Answer(engine.properties()),
        }
        if name not in table:
            raise unknown_operation(name[:80], lender, f"Update NearGPU on {lender}.")
        return Prepared(lambda inputs, numbers: table[name](*inputs, *numbers), 0)

    def storage(self, value: Any) -> tuple[Hashable, int]:
        return id(value), 0

    def describe(self, value: Any) -> Spec:
        return Spec("bool", ())

    def _milliseconds(self, start: Any, end: Any) -> Answer:
        if not all(type(event) is _Event and event.engine is self._engine for event in (start, end)):
            raise OperationFailed("It takes two events.")
        self._engine.synchronize()
        return Answer(self._engine.milliseconds(start.moment, end.moment))

    def _digest(self, array: Any, *earlier: Any) -> _Digest:
        hashed = hashlib.sha256(b"".join(_checked(each).value for each in earlier))
        for chunk in self._engine.read(array, None):
            hashed.update(chunk)
        return _Digest(hashed.digest())

    def _memory(self) -> Answer:
        budget = self._budget
        budget.refresh()
        free, total = self._engine.room()
        reserved = max(budget.used, sum(pool.reserved() for pool in budget.pools))
        if budget.limit < UNLIMITED:
            left = max(0, budget.allowed - reserved)
            free, total = min(left, left if free is None else free), min(budget.limit, total or budget.limit)
        return Answer(services.Memory(free, total, budget.used, reserved))
