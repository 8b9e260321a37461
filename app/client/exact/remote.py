"""Keeps the arrays of `gpu.exact` on a lease."""

from typing import Any

import numpy as np

from ...exact.namespace import ARRANGING
from ...protocol.ops import services
from ...protocol.ops.exact import PREFIX
from ..arrays.array import Array
from ..arrays.dispatch import Dispatcher
from ..lease.lease import Held


class Remote:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.label = dispatcher.lease.label

    def put(self, host: np.ndarray[Any, Any]) -> Array:
        return self._dispatcher.upload(host)

    def get(self, value: Array) -> np.ndarray[Any, Any]:
        return value.get()

    def apply(self, name: str, values: list[Array], argument: Any = None) -> Any:
        if name in ARRANGING:
            return self._dispatcher.call(name, *values, argument)
        return self._dispatcher.call(PREFIX + name, *values)

    def adopt(self, array: Any) -> Array | None:
        """It is copied, since the program may go on to change its own."""
        return self._dispatcher.call("copy", array, "K") if isinstance(array, Array) else None

    def digest(self, value: Array, before: Held | None) -> Held:
        """Have the lender hash a value onto the end of a chain, without waiting."""
        return self._dispatcher.services.hold(services.DIGEST, value, *[before] if before else [])

    def reveal(self, digest: Held) -> bytes:
        return self._dispatcher.services.ask(services.REVEAL, bytes, digest)
