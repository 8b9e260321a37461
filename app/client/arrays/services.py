"""Asks an array engine for what protocol/services.py lists."""

from typing import Any, TypeVar

from ...protocol.lease import Define, Spec
from ..lease.lease import Held, Lease
from ..lease.templates import Template

T = TypeVar("T")


class Services:
    """Calls an engine's services. Among the operands, all but numbers are arrays or `Held`."""

    def __init__(self, lease: Lease, engine: str) -> None:
        self._lease, self._engine = lease, engine
        self._templates: dict[str, Template] = {}

    def ask(self, name: str, answer: type[T], *operands: Any) -> T:
        return self._lease.answer(self._lease.request(*self._call(name, None, operands))[1], answer)

    def tell(self, name: str, *operands: Any) -> None:
        self._lease.submit(*self._call(name, [], operands))

    def hold(self, name: str, *operands: Any) -> Held:
        return self._lease.submit(*self._call(name, [Spec("bool", ())], operands), self._lease.hold)

    def _call(self, name: str, results: list[Spec] | None, operands: Any) -> tuple[Template, list[int], list[Any]]:
        if name not in self._templates:
            self._templates[name] = Template(define=Define(0, self._engine, name, [], {}, results, []), kind="service")
        owners = [each for each in operands if not isinstance(each, int)]
        handles = [each.handle if type(each) is Held else each._handle for each in owners]
        return self._templates[name], handles, [each for each in operands if isinstance(each, int)]
