"""Copies between the CPU and borrowed devices, and from one borrowed device to another."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from ....protocol.ops.tensors import is_dense
from ....protocol.ops.torch_operations import refusal
from .. import internals, patches
from ..dispatch.devices import Devices
from ..dispatch.layout import like
from ..dispatch.operators import Operator

_CONVERT, _COPY = (Operator(name, internals.overload(name), moves=True) for name in ("_to_copy", "copy_"))


_SMALL_BYTES = 1 << 18  # takes about as long to cross a fast link as a round trip on Wi-Fi
_TOGETHER = 256


def _is_raw(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are a run of bytes in its storage."""
    dense = tensor.is_contiguous() or is_dense(tensor.shape, tensor.stride())
    return bool(dense and not (tensor.is_conj() or tensor.is_neg()))


def _kind_of(place: Any) -> str:
    """Return the type of the device that an argument of `to` names, if it names one."""
    return "cuda" if type(place) is int else str(getattr(place, "device", place)).partition(":")[0]


class _Fetched(threading.local):
    """Small tensors that came down together, for a module that is on its way to the CPU."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}


class _Moving(threading.local):
    def __init__(self) -> None:
        self.module: Any = None  # whose tensors may be on their way to a device
        self.bars, self.shown = contextlib.ExitStack(), False
        self.weights = False  # of no module in particular


class Transfers:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._fetched = _Fetched()
        self._moving = _Moving()

    def install(self) -> None:
        for name in ("to", "cuda", "cpu", "load_state_dict"):
            patches.wrap(f"nn.Module.{name}", self._moving_together)

    def _moving_together(self, move: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method of Module. Its uploads are weights, with one progress bar, and small tensors come down as one.

        Offloading moves a model back and forth, and would otherwise wait once for each of its tensors.
        """

        @functools.wraps(move)
        def move_module(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            places = [*map(_kind_of, (*args, *kwargs.values()))] if move.__name__ == "to" else [move.__name__]
            for listener in self._devices.before_move if "cuda" in places else ():
                listener(module)
            moving = self._moving
            outer, moving.module = moving.module, module if moving.module is None else moving.module
            try:
                if "cpu" in places:
                    self._fetch_together([*module.parameters(), *module.buffers()])
                with moving.bars if outer is None else contextlib.nullcontext():
                    return move(module, *args, **kwargs)
            finally:
                self._fetched.by_id.clear()
                moving.module, moving.shown = outer, moving.shown and outer is not None

        return move_module

    def as_weights(self, move: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function whose uploads are worth a place in the lender's cache."""

        @functools.wraps(move)
        def move_weights(*args: Any, **kwargs: Any) -> Any:
            before = self._moving.weights
            try:
                self._moving.weights = True
                return move(*args, **kwargs)
            finally:
                self._moving.weights = before

        return move_weights

    def _fetch_together(self, tensors: list[torch.Tensor]) -> None:
        groups: dict[Any, list[Any]] = {}
        for tensor in tensors:
            plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cuda
            if plain and tensor.is_contiguous() and 0 < tensor.nbytes <= _SMALL_BYTES:
                groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        with torch.no_grad(), contextlib.suppress(torch.OutOfMemoryError):  # a full GPU is why models are offloaded
            for group in groups.values():
                for start in range(0, len(group), _TOGETHER):
                    some = group[start : start + _TOGETHER]
                    joined = torch.cat([tensor.view(-1) for tensor in some]).cpu()
                    for tensor, part in zip(some, joined.split([tensor.numel() for tensor in some]), strict=True):
                        self._fetched.by_id[id(tensor)] = tensor, part.view(tensor.shape).clone()

    def kernels(self) -> dict[str, Any]:
        return {
            "_to_copy": lambda *args, **kwargs: self._to(*args, **kwargs),
            "copy_": internals.untraced(self._copy),
            "_local_scalar_dense": lambda tensor: self._download(tensor).item(),
        }

    def _download(self, tensor: torch.Tensor) -> torch.Tensor:
        if fetched := self._fetched.by_id.pop(id(tensor), None):
            return fetched[1]
        raw = tensor if _is_raw(tensor) else tensor.clone()
        host = torch.empty_strided(raw.shape, raw.stride(), dtype=raw.dtype, device="cpu")
        self._devices.holder(raw.get_device()).copies.download(raw, host)
        return host

    def _upload(self, tensor: torch.Tensor, index: int | None, weights: bool) -> torch.Tensor:
        host = (
            self._devices.holder(tensor.get_device()).copies.on_host(tensor, self._download)
            if tensor.is_cuda
            else tensor.cpu()
        )
        remote, moving = self._devices.remote(self._devices.minded(index)), self._moving
        if moving.module is not None and not moving.shown:
            tensors, moving.shown = [*moving.module.parameters(), *moving.module.buffers()], True
            sized = (each for each in tensors if each.layout is torch.strided and not torch.nn.parameter.is_lazy(each))
            moving.bars.enter_context(remote.lease.progress.expecting(sum(each.nbytes for each in sized)))
        return remote.copies.upload(
            host if _is_raw(host) else host.clone(), weights or moving.weights or moving.module is not None
        )

    def _to(
        self, source: torch.Tensor, *, dtype: Any = None, device: Any = None, memory_format: Any = None, **options: Any
    ) -> Any:
        if options.get("layout") not in (None, torch.strided):
            raise refusal(f"to() does not give a tensor the layout {options['layout']}. Use to_sparse(), or the CPU.")
        if torch.nn.parameter.is_lazy(source):
            source = source.data
        dtype, device = dtype or source.dtype, device or source.device
        if device.type == "cuda":
            device = self._devices.holder(device.index).device
        if device == source.device:
            remote = self._devices.holder(device.index)
            return remote.run(_CONVERT, (source,), {"dtype": dtype, "memory_format": memory_format})[0]
        if not source.numel() and source.is_cpu:  # as transformers starts each layer's cache
            return torch.empty_strided(
                source.shape, like(source, dtype, memory_format).strides, dtype=dtype, device=device
            )
        weights = isinstance(source, torch.nn.Parameter)
        # Whichever dtype is narrower crosses the link.
        if dtype.itemsize < source.dtype.itemsize:
            source = source.to(dtype)
        moved = (
            self._upload(source, device.index, weights) if device.type == "cuda" else self._download(source).to(device)
        )
        wanted = like(source, dtype, memory_format)
        if moved.dtype == dtype and moved.stride() == wanted.strides:
            return moved
        return moved.to(dtype=dtype, memory_format=memory_format or torch.preserve_format, copy=True)

    def _copy(self, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        if not isinstance(source, torch.Tensor):
            return target.fill_(source)
        if not target.is_cuda:
            same = (target.dtype, target.shape, target.stride()) == (source.dtype, source.shape, source.stride())
            if target.is_cpu and same and _is_raw(target) and _is_raw(source):
                self._devices.holder(source.get_device()).copies.download(source, target)
                return target
            return target.copy_(self._download(source))
        if source.device != target.device:
            source = self._upload(source, target.get_device(), isinstance(target, torch.nn.Parameter))
        self._devices.holder(target.get_device()).run(_COPY, (target, source), {})
        return target
