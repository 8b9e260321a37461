"""Runs one task on a device, so that neither its result nor its errors depend on the lease afterwards."""

import contextlib
import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Coroutine, Generator, MutableMapping
from types import SimpleNamespace
from typing import Any

from ..client.arrays.array import Array
from ..client.gpu import Gpu, lease_of
from ..client.registry import Registry
from ..errors import BadInput, Error, LenderLost
from .models import claiming

ATTEMPTS = 4  # a task under which this many leases have ended is taken for the cause

_PLAIN = {bool, int, float, complex, str, bytes, type(None)}


def confine(registry: Registry, index: int) -> None:
    """Make "cuda" mean this device in the calling thread."""
    registry.current.index, registry.current.confined = index, True


def run_on(gpu: Gpu, task: Callable[[Gpu], Any]) -> Any:
    """If this raises and the lease is over, the task can be tried elsewhere."""
    try:
        with claiming(gpu, lasting=False):
            result = on_host(task(gpu), {})
        finish(gpu)
    except BaseException:
        with contextlib.suppress(Error):  # an error that is still on its way must not reach the next task
            finish(gpu)
        raise
    return result


def finish(gpu: Gpu) -> None:
    """Wait for queued work. It also exposes a loss that the task has caught and hidden."""
    if lease_of(gpu).over or not lease_of(gpu).settled_here:
        gpu.synchronize()


def gave_up(error: BaseException) -> BaseException:
    if not isinstance(error, LenderLost):
        return error
    return LenderLost(
        f"{ATTEMPTS} leases have ended while they ran this one task, so it is not tried again. The last time: {error}"
    )


def is_pytorchs(value: Any, name: str) -> bool:
    """By name, since PyTorch may be absent, or half imported by another thread."""
    return any(kind.__name__ == name and kind.__module__.partition(".")[0] == "torch" for kind in type(value).__mro__)


def on_host(value: Any, seen: dict[int, Any]) -> Any:
    """Bring arrays, tensors and modules home, also from inside containers. The rest stays the very same object."""
    if type(value) in _PLAIN:
        return value
    if id(value) not in seen:
        seen[id(value)] = value, value  # which ends a cycle, and keeps the id from being used again
        seen[id(value)] = value, _moved(value, seen)
    return seen[id(value)][1]


def _moved(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, Array):
        return value.get()
    if is_pytorchs(value, "Tensor"):
        return value.detach().cpu() if value.is_cuda else value
    if is_pytorchs(value, "Module"):
        return _module_on_host(value)
    if isinstance(value, Generator | map | filter | zip):  # it would do its work later, off its device
        return on_host([*value], seen)
    if isinstance(value, Coroutine):
        value.close()
        raise BadInput("A task cannot be an `async def` function. Call asyncio.run() inside an ordinary one.")
    if isinstance(value, list | tuple | set | frozenset | deque):
        items = [on_host(item, seen) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        return _with_parts(value, dict(value), type(value).__setitem__, seen)
    if isinstance(value, SimpleNamespace):
        return _with_parts(value, dict(vars(value)), setattr, seen)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return _with_parts(value, parts, object.__setattr__, seen)
    return value


def _with_parts(value: Any, parts: dict[Any, Any], put: Callable[..., None], seen: dict[int, Any]) -> Any:
    changed = {key: new for key, old in parts.items() if (new := on_host(old, seen)) is not old}
    if changed:
        value = copy.copy(value)
        for key, new in changed.items():
            put(value, key, new)
    return value


def _module_on_host(module: Any) -> Any:
    """Return a copy, since later tasks may use the module itself. It takes no more of the device's memory."""
    torch, moved = sys.modules["torch"], {}
    for tensor in [*module.parameters(), *module.buffers()]:
        if tensor.is_cuda:
            host = tensor.detach().cpu()
            weight = isinstance(tensor, torch.nn.Parameter)
            moved[id(tensor)] = torch.nn.Parameter(host, tensor.requires_grad) if weight else host
    return copy.deepcopy(module, moved) if moved else module
