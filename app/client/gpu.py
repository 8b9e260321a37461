"""`neargpu.borrow()` and what it returns."""

import os
from types import TracebackType
from typing import Any, Self

import numpy as np

from ..api.report import Report
from ..environments.variables import TARGET
from ..errors import BadInput, SetupError, Unsupported
from ..exact.namespace import Exact
from ..link.channel import Notice
from ..protocol.devices import ARRAYS, WEBGPU, Device
from ..store.targets import Target
from . import program
from .arrays.dispatch import Dispatcher
from .exact.matmul import checked_matmul
from .exact.remote import Remote
from .lease.lease import Lease
from .namespace import make_namespace
from .opening import Needs, open_lease
from .webgpu.dispatch import dispatcher_for
from .webgpu.kernel import Kernel


def _check_numpy() -> None:
    if np.__version__.startswith("1."):  # it picks dtypes by value, so its predictions of arrays could lose digits
        raise SetupError(
            f"This program has NumPy {np.__version__}, and array code on NearGPU needs NumPy 2. Upgrade it."
        )


class Gpu:
    """A borrowed device, from `borrow()`. It holds a worker on the lender until it is closed or the program ends."""

    def __init__(self, lease: Lease, engine: str = ARRAYS) -> None:
        self._lease = lease
        self.engine = lease.device.engine_for(engine)  # what computes for `xp`: "arrays" or "webgpu"
        self._arrays: tuple[Dispatcher, Exact] | None = None

    def _made_arrays(self) -> tuple[Dispatcher, Exact]:
        if self._arrays is None:
            _check_numpy()
            dispatcher = dispatcher_for(self._lease, self.engine)
            make_namespace(dispatcher)
            self._arrays = self._arrays or (dispatcher, Exact(Remote(dispatcher)))  # another thread may be quicker
        return self._arrays

    @property
    def xp(self) -> Any:
        return self._made_arrays()[0].xp

    @property
    def exact(self) -> Exact:
        return self._made_arrays()[1]

    @property
    def device(self) -> Device:
        """The device as it was when the lease opened."""
        return self._lease.device

    @property
    def peer(self) -> str:
        return self._lease.lender.name

    def wgsl(self, source: str, entry: str = "main") -> Kernel:
        """Compile a WGSL compute shader on the lender, whose owner must allow this machine kernels."""
        if self.engine != WEBGPU:
            raise Unsupported(
                f'This lease on {self.peer} does not use the WebGPU engine. Use neargpu.borrow(engine="webgpu").'
            )
        return Kernel(dispatcher_of(self), source, entry)

    def checked_matmul(self, a: Any, b: Any) -> Any:
        """Multiply two float32 NumPy matrices on the device, check the product here, and return it."""
        return checked_matmul(self._lease, self.xp, self.exact, a, b)

    def synchronize(self) -> None:
        """Wait until the device has done everything asked of it so far."""
        self._lease.synchronize()

    def memory_used(self) -> int:
        """Wait, and return the bytes that this lease's arrays hold on the device."""
        return self._lease.synchronize().memory_used or 0

    def notice(self) -> Notice | None:
        """Return the lender's notice that it will end this lease, if it has given one. It never waits."""
        return self._lease.notice

    def report(self) -> Report:
        """Return the overhead report on this lease so far."""
        return self._lease.meter.report()

    def close(self) -> None:
        """Finish queued work, raise any error that it met, and give the device back."""
        self._lease.close(finish=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self._lease.close(finish=kind is None)

    def __repr__(self) -> str:
        return f"<neargpu.Gpu {self._lease.label}>"


def lease_of(gpu: Gpu) -> Lease:
    """Return the lease that a Gpu is a view of. It is no attribute, since all of those are public."""
    return gpu._lease  # noqa: SLF001


def dispatcher_of(gpu: Gpu) -> Dispatcher:
    return gpu._made_arrays()[0]  # noqa: SLF001


def borrow(
    target: str | None = None,
    *,
    grace: float | None = None,
    engine: str | None = None,
    wait: bool | None = None,
    memory: str | int | None = None,
) -> Gpu:
    """Open a lease on the first attached device, or on `target`: "den-pc", "den-pc/cuda:0", an alias, or "any".

    A broken connection is resumed for up to `grace` seconds. After that, calls raise `LenderLost`.
    `memory`, such as "8G", must be free for it. With `wait` it queues for the device, in place of raising `Busy`.
    `gpu.xp` runs on CuPy or NumPy where the device has them, and else on WebGPU. `engine` chooses: "arrays", "webgpu".
    """
    if engine not in (None, ARRAYS, WEBGPU):
        raise BadInput(f'{engine!r} is not an engine for gpu.xp. Give "{ARRAYS}" or "{WEBGPU}", or leave it out.')
    gpu = open_gpu(target or os.environ.get(TARGET) or None, grace, engine or ARRAYS, Needs.given(wait, memory))
    if engine not in (None, gpu.engine):
        gpu.close()
        raise Unsupported(f"{gpu.device.name} on {gpu.peer} has no CuPy or NumPy engine. Leave out engine=.")
    return gpu


def open_gpu(target: str | Target | None, grace: float | None, engine: str, needs: Needs | None = None) -> Gpu:
    program.begin_borrowing()
    _check_numpy()
    return Gpu(open_lease(target, grace, engine, None, needs or Needs.given()), engine)
