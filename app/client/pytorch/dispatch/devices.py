"""The devices that "cuda:0", "cuda:1" and so on stand for, and each thread's current one."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from ....errors import BadInput, Error, VersionMismatch, blended
from ....protocol.devices import TORCH
from ....protocol.version import MEASURES
from ....store.targets import Target
from ...lease.lease import FORKED
from ...registry import Registry
from .. import patches
from .arguments import mixed_devices, tensors_in
from .remote_device import RemoteDevice


class Devices:
    def __init__(self, registry: Registry) -> None:
        self.remotes: dict[int, RemoteDevice] = {}
        self.only: RemoteDevice | None = (
            None  # set if there is one device, and it is open. Calls then need not look for it
        )
        self.current = registry.current
        self.on_open: list[Callable[[RemoteDevice], object]] = []
        self.check_first_use: Callable[[Any], None] | None = None  # until it has passed on a device
        self.on_added, self.before_move = registry.on_added, registry.before_move
        self._registry = registry
        self._quiet = False  # about tasks that stray from their device
        registry.on_added.append(self._look_for_each_call)
        registry.on_dropped.append(self._drop)

    @property
    def count(self) -> int:
        return len(self._registry.slots)

    def _look_for_each_call(self, index: int) -> None:
        with self._registry.slots[0].lock:
            self.only = None

    def _drop(self, index: int) -> None:
        self.only = None
        if remote := self.remotes.pop(index, None):
            remote.memory.forget()

    def within_reach(self, index: int) -> bool:
        """Whether a call that is meant for every device, such as seeding, goes to this one."""
        return index == self.current.index or not self.current.confined

    def working(self, index: int) -> RemoteDevice | None:
        """Return the device's link if it is open and its lender is still there."""
        remote = self.remotes.get(index)
        return None if remote is None or remote.lease.over else remote

    @property
    def forked(self) -> bool:
        return self._registry.forked

    def checked(self, index: int | None) -> int:
        if index is None or index < 0:
            return self.current.index
        if index >= self.count:
            raise blended(
                BadInput,
                "RuntimeError",
                f"There is no cuda:{index} (invalid device ordinal): the last is cuda:{self.count - 1}. "
                "Attach another GPU with `neargpu attach`.",
            )
        return index

    def target(self, index: int | None) -> Target:
        return self._registry.slots[self.checked(index)].target

    def remote(self, index: int | None = None) -> RemoteDevice:
        """Return a device for new work. If its lease was lost, another is opened."""
        remote = self.holder(index)
        return self._open(remote.device.index) if remote.lease.over else remote

    def holder(self, index: int | None) -> RemoteDevice:
        """Return the device that a tensor is on, for which no new lease would be of any use."""
        index = self.checked(index)
        if self.forked:
            raise blended(Error, "RuntimeError", FORKED)
        return self.remotes.get(index) or self._open(index)

    def _open(self, index: int) -> RemoteDevice:
        with self._registry.slots[index].lock:
            try:
                lease = self._registry.lease(index, TORCH)
            except VersionMismatch as error:
                raise VersionMismatch(f"This program has PyTorch {torch.__version__}. {error}") from None
            if index in self.remotes:
                return self.remotes[index]
            lease.require(MEASURES)
            remote = RemoteDevice(index, lease)
            if remote.properties.cuda:
                patches.put("version.cuda", remote.properties.cuda)  # by which libraries know an NVIDIA GPU
            for prepare in self.on_open:
                prepare(remote)
            patches.put("cuda._initialized", True)
            self.remotes[index] = remote
            if self.check_first_use is not None:
                try:
                    self.check_first_use(remote.device)
                except BaseException:
                    del self.remotes[index]
                    raise
                self.check_first_use = None
            self.only = remote if self.count == 1 else None
            return remote

    def remote_for(self, operation: str, args: Any, kwargs: dict[str, Any]) -> RemoteDevice:
        found = None
        for tensor in tensors_in([*args, *kwargs.values()]):
            if not tensor.is_cpu:
                if found is not None and tensor.device != found:
                    raise mixed_devices(found, tensor.device, operation)
                found = tensor.device
        return self.remote() if found is None else self.holder(self.minded(found.index))

    def minded(self, index: int | None) -> int | None:
        """Return the number of a device that is computed on, and warn once if a pool's task has strayed to it."""
        if self._quiet or index in (None, self.current.index) or not self.current.confined:
            return index
        self._quiet = True
        warnings.warn(
            f"A pool's task on cuda:{self.current.index} computes on cuda:{index}, which belongs to other tasks. "
            'Write "cuda" with no number, and make what tasks share with pool.per_device.',
            stacklevel=1,
        )
        return index
