"""A value, such as a model, that is made once for each lease."""

import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..client.gpu import Gpu, lease_of
from ..client.lease.lease import Lease
from ..errors import BadInput
from .models import claiming
from .tasks import finish

T = TypeVar("T")

# By a token and not on the object, of which a Dask cluster makes a copy for each task.
_values: dict[Lease, dict[str, Any]] = {}
_loading: weakref.WeakKeyDictionary[Lease, threading.RLock] = weakref.WeakKeyDictionary()


class PerDevice(Generic[T]):
    """Call it with a task's `gpu`. Its values last as long as it and their lease do."""

    def __init__(self, loader: Callable[[Gpu], T], token: str | None = None) -> None:
        if not callable(loader):
            raise BadInput(f"per_device takes a function that loads a value, and got a {type(loader).__name__}.")
        self._loader = loader
        self._token = token or secrets.token_hex(16)
        if token is None:
            weakref.finalize(self, _forget, self._token)

    def __call__(self, gpu: Gpu) -> T:
        if not isinstance(gpu, Gpu):
            raise BadInput("Call this with the task's `gpu`, and then call what it returns: model(gpu)(inputs).")
        with _loading.setdefault(lease_of(gpu), threading.RLock()):
            values = _values.setdefault(lease_of(gpu), {})
            if self._token not in values:
                with claiming(gpu, lasting=True):
                    value = self._loader(gpu)
                finish(gpu)  # or a load that failed late would be kept
                values[self._token] = value
            found: T = values[self._token]
            return found

    def __reduce__(self) -> tuple[Any, ...]:
        return PerDevice, (self._loader, self._token)


def _forget(token: str) -> None:
    for values in [*_values.values()]:
        values.pop(token, None)


def forget_ended_leases() -> None:
    for lease in [*_values]:
        if lease.over:
            _values.pop(lease, None)
