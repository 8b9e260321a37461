"""Keeps tasks, which are threads of one process, from spoiling each other's PyTorch models."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..client.gpu import Gpu
from ..client.registry import Current
from ..environments.startup.neargpu_imports import after_whole_import
from ..errors import BadInput
from ..system import after_fork

Function = Callable[..., Any]


@dataclass
class _Claim:
    """On the modules that one task or loader has moved to its device."""

    gpu: Gpu
    lasting: bool
    running: bool = True

    def holds(self, tensors: list[Any]) -> bool:
        return self.running or ((self.lasting or self.gpu.lease.over) and any(each.is_cuda for each in tensors))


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
    outer, claim = _thread.claim, _Claim(gpu, lasting)
    _thread.claim = claim
    try:
        yield
    finally:
        _thread.claim, claim.running = outer, False


def _claim(model: Any, claim: _Claim) -> None:
    held = {module: [*module.parameters(False), *module.buffers(False)] for module in model.modules()}
    with _locks.claiming:
        for module, tensors in held.items():
            other = _claims.get(module)
            if other is None or not other.holds(tensors):
                if tensors:
                    _claims[module] = claim
            elif other.gpu.lease is not claim.gpu.lease:
                where = "a lease that has ended" if other.gpu.lease.over else f"another task's device, {other.gpu.peer}"
                raise BadInput(
                    f"This {type(model).__name__} was already moved to {where}, and .to() moves a module in place. "
                    'Give each device a copy: copy.deepcopy(model).to("cuda").'
                )


def _is_a_gpu(place: Any) -> bool:
    return type(place) is int or str(getattr(place, "device", place)).startswith("cuda")


def _guard_moves() -> None:
    def guarded(move: Function, always: bool) -> Function:
        @functools.wraps(move)
        def checked(module: Any, *args: Any, **kwargs: Any) -> Any:
            if _thread.claim is not None and (always or any(map(_is_a_gpu, (*args, *kwargs.values())))):
                _claim(module, _thread.claim)
            return move(module, *args, **kwargs)

        return checked

    kind = sys.modules["torch"].nn.Module
    kind.to, kind.cuda = guarded(kind.to, always=False), guarded(kind.cuda, always=True)


def _load_in_turn(current: Current) -> None:
    """transformers swaps global functions and the default dtype while it loads. Two at once lose tied weights."""
    from .default_dtype import own_default_dtype

    def in_turn(load: Function) -> Function:
        @functools.wraps(load)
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

        return alone

    kind = sys.modules["transformers.modeling_utils"].PreTrainedModel
    for name in vars(kind).keys() & {"from_pretrained", "_from_config"}:
        setattr(kind, name, classmethod(in_turn(vars(kind)[name].__func__)))


@functools.cache
def protect_models(current: Current) -> None:
    after_whole_import("torch", _guard_moves)
    after_whole_import("transformers", lambda: None)  # following it is what lets two threads import it at once
    after_whole_import("transformers.modeling_utils", lambda: _load_in_turn(current))
