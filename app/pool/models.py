"""Keeps tasks, which are threads of one process, from spoiling each other's PyTorch models."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..client.gpu import Gpu, lease_of
from ..client.lease.lease import Lease
from ..client.registry import Current, Registry
from ..environments.startup.neargpu_imports import after_whole_import
from ..errors import BadInput
from ..system import after_fork

_MODELS = "transformers.modeling_utils"


@dataclass
class _Claim:
    """On the modules that one task or loader has moved to its device."""

    lease: Lease
    lasting: bool
    running: bool = True

    def holds(self, tensors: list[Any]) -> bool:
        return self.running or ((self.lasting or self.lease.over) and any(each.is_cuda for each in tensors))


class _Thread(threading.local):
    claim: _Claim | None = None
    loading = False


class _Locks:
    def __init__(self) -> None:
        self.claiming, self.loading = threading.Lock(), threading.RLock()


_thread, _locks = _Thread(), _Locks()
_claims: weakref.WeakKeyDictionary[Any, _Claim] = weakref.WeakKeyDictionary()
after_fork(lambda: _Locks.__init__(_locks))


@contextlib.contextmanager
def claiming(gpu: Gpu, lasting: bool) -> Iterator[None]:
    """No other device may take a module that is moved to "cuda" in this block: until it ends, or ever."""
    outer, claim = _thread.claim, _Claim(lease_of(gpu), lasting)
    _thread.claim = claim
    try:
        yield
    finally:
        _thread.claim, claim.running = outer, False


def _claim(model: Any) -> None:
    if (claim := _thread.claim) is None:
        return
    held = {module: [*module.parameters(False), *module.buffers(False)] for module in model.modules()}
    with _locks.claiming:
        for module, tensors in held.items():
            other = _claims.get(module)
            if other is None or not other.holds(tensors):
                if tensors:
                    _claims[module] = claim
            elif other.lease is not claim.lease:
                where = (
                    "a lease that has ended"
                    if other.lease.over
                    else f"another task's device, {other.lease.lender.name}"
                )
                raise BadInput(
                    f"This {type(model).__name__} was already moved to {where}, and .to() moves a module in place. "
                    'Give each device a copy: copy.deepcopy(model).to("cuda").'
                )


def _load_in_turn(current: Current, method: Any) -> Any:
    """Wrap a loader of transformers', which swaps global functions meanwhile. Two at once would lose tied weights."""
    from ..client.pytorch.compat.default_dtype import own_default_dtype

    @functools.wraps(load := method.__func__)
    def alone(*args: Any, **kwargs: Any) -> Any:
        if current.confined and str(kwargs.get("device_map")) == "cuda":  # which it would read as cuda:0
            kwargs["device_map"] = f"cuda:{current.index}"
        with _locks.loading:
            if _thread.loading:  # a part of the model that is being built
                return load(*args, **kwargs)
            try:
                _thread.loading = True
                with own_default_dtype():
                    return load(*args, **kwargs)
            finally:
                _thread.loading = False

    return classmethod(alone)


@functools.cache
def protect_models(registry: Registry) -> None:
    def wrap_loaders() -> None:
        from ..client.pytorch import patches

        for name in ("from_pretrained", "_from_config"):
            patches.wrap(f"{_MODELS}:PreTrainedModel.{name}", functools.partial(_load_in_turn, registry.current))

    registry.before_move.append(_claim)
    after_whole_import("transformers", lambda: None)  # following it is what lets two threads import it at once
    after_whole_import(_MODELS, wrap_loaders)
