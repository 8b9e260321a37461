"""Asks a device's engine for what is no operator, and gives a wait's errors PyTorch's types."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import torch

from ....errors import OperationFailed, OutOfMemory, blended, familiar_type
from ....protocol.lease import Define
from ....protocol.ops.tensors import ENGINE, Memory, Service
from ...lease.lease import Held, Lease
from .allocator import Allocator
from .arguments import Writer, scan
from .operators import Operator
from .plans import Plan

T = TypeVar("T")

service_named: Callable[[str], Operator] = functools.cache(Operator)


class Services:
    def __init__(self, device: torch.device, lease: Lease, memory: Allocator) -> None:
        self._device, self._lease, self._memory = device, lease, memory
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._answers: dict[Hashable, Any] = {}

    def wait(self, waiting: Callable[..., T], *args: Any) -> T:
        """Call a method of the lease that may wait."""
        try:
            return waiting(*args)
        except OutOfMemory as error:
            self._memory.safe = 0
            # Libraries know the case by these first words.
            raise blended(OutOfMemory, "OutOfMemoryError", f"CUDA out of memory. {error}") from None
        except OperationFailed as error:
            raise blended(OperationFailed, familiar_type(error) or "RuntimeError", str(error)) from None

    def ask(self, service: str, answer: type[T], *args: Any) -> T:
        return self._lease.answer(self.wait(self._lease.request, *self._call(service, args, True))[1], answer)

    def ask_once(self, service: str, answer: type[T], *args: Hashable) -> T:
        """Ask for what stays the same throughout a lease."""
        if (key := (service, args)) not in self._answers:
            self._answers[key] = self.ask(service, answer, *args)
        return cast(T, self._answers[key])

    def send(self, service: str, *args: Any) -> None:
        self._lease.submit(*self._call(service, args, False))

    def hold(self, service: str) -> Held:
        return self._lease.submit(*self._call(service, (), False), self._lease.hold)

    def measure_room(self) -> None:
        self._memory.note_room(self.ask(Service.MEMORY_ROOM, Memory))

    def _call(self, service: str, args: Any, waits: bool) -> tuple[Plan, list[int], list[Any]]:
        parts: list[Any] = [service]
        inputs, numbers, varying = list[int](), list[Any](), service_named(service).varying
        scan(args, parts, inputs, numbers, varying)
        if (plan := self._plans.get(key := tuple(parts))) is None:
            writer = Writer(service, self._device, varying, ())
            written = [writer.write(arg, "", False) for arg in args]
            define = Define(0, ENGINE, service, written, {}, None if waits else [], [])
            plan = Plan(define=define, kind="service", repeatable=service == Service.DEVICE_SETTINGS)
            self._lease.define(plan, self._plans, key)
        return plan, inputs, numbers
