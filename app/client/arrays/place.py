"""Where a namespace's functions compute, and how an array names its device."""

from collections.abc import Callable
from typing import Any, cast

from ...errors import BadInput
from ...protocol.ops.operations import OPERATIONS, Operation
from .array import Array
from .dispatch import Dispatcher


def takes_a_device(operation: Operation) -> bool:
    return operation.family == "creation" or operation.name.endswith("_like")


class Place:
    """Chooses a call's device. CuPy's stand-in `roams` to its arguments' or the current one; `gpu.xp` stays put."""

    def __init__(
        self, current: Callable[[], Dispatcher], roams: bool = False, confined: Callable[[], bool] = lambda: False
    ) -> None:
        self.current = current
        self.confined = confined  # whether this thread must leave other devices to other threads
        self._roams = roams

    def of(self, args: Any) -> Dispatcher:
        if self._roams:
            for arg in args:
                first = arg[0] if type(arg) in (list, tuple) and arg else arg
                if type(first) is Array:
                    return cast(Dispatcher, first._dispatcher)
        return self.current()

    def on(self, device: Any) -> Dispatcher:
        """Return the dispatcher that a `device=` argument means."""
        return self.current() if device is None else dispatcher_of(device)

    def run(self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = kwargs.pop("device", None) if kwargs and takes_a_device(operation) else None
        dispatcher = self.of(args) if device is None else dispatcher_of(device)
        if operation.family == "alike" and takes_a_device(operation) and args and (self._roams or device is not None):
            dispatcher = self.on(device)  # all that it needs of its argument is known here
            if type(args[0]) is Array and args[0]._dispatcher.lease is not dispatcher.lease:
                one = dispatcher.call("zeros", (), args[0].dtype)
                args = dispatcher.call("broadcast_to", one, args[0].shape), *args[1:]
        return dispatcher.run(operation, args, kwargs)

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.run(OPERATIONS[name], args, kwargs)

    def array(self, value: Any, dtype: Any = None) -> Array:
        return self.of([value]).convert(value, dtype)


def dispatcher_of(device: Any) -> Dispatcher:
    if not hasattr(device, "_served_by"):
        raise BadInput(f"{device!r} is not a borrowed device. Give an array's .device, or leave the argument out.")
    dispatcher: Dispatcher = device._served_by
    return dispatcher
