"""Asks an array engine for what protocol/services.py lists."""

from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from ...errors import ProtocolError
from ...protocol.lease import Call, Define, Spec

if TYPE_CHECKING:
    from .dispatch import Dispatcher

T = TypeVar("T")


class Held:
    """Owns something on the lender that is not an array."""

    __slots__ = ("__weakref__", "_handle")
    _handle: int


class Services:
    """Each method takes the lease. Among the operands, all but numbers are arrays or `Held`."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._lease, self._engine = dispatcher.lease, dispatcher.engine
        self._slots: dict[str, int] = {}

    def ask(self, name: str, answer: type[T], *operands: Any) -> T:
        reply = self._lease.within(lambda: self._lease.ask(self._call(name, None, operands)))
        try:
            return msgspec.convert(reply.value, answer)
        except msgspec.ValidationError as error:
            lender = self._lease.lender.name
            raise ProtocolError(f"{lender} gave a malformed answer ({error}). Update NearGPU there.") from None

    def tell(self, name: str, *operands: Any) -> None:
        self._lease.within(lambda: self._lease.send(self._call(name, [], operands)))

    def hold(self, name: str, *operands: Any) -> Held:
        def send() -> Held:
            call, held = self._call(name, [Spec("bool", ())], operands), Held()
            held._handle = call.output
            self._lease.free_with(held, call.output)
            self._lease.send(call)
            return held

        return self._lease.within(send)

    def _call(self, name: str, results: list[Spec] | None, operands: tuple[Any, ...]) -> Call:
        lease = self._lease
        lease.collect()
        if name not in self._slots:
            self._slots[name] = lease.define(Define(0, self._engine, name, [], {}, results, []), self._slots, name)
        inputs = [each._handle for each in operands if not isinstance(each, int)]
        return Call(
            self._slots[name], inputs, [each for each in operands if isinstance(each, int)], lease.new_handles(1)
        )
