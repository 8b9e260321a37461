"""`neargpu.borrow()` and what it returns."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, Self

import msgspec
import numpy as np

from ..api.actions import PostFigures
from ..api.records import PoolShare
from ..api.report import Report
from ..control.client import Control
from ..environments.variables import GRACE, SYNC, TARGET
from ..errors import BadInput, Error, SetupError, Unsupported
from ..exact.namespace import Exact
from ..protocol.devices import ARRAYS, WEBGPU, Device
from ..protocol.lease import Open
from ..protocol.limits import DEFAULT_GRACE_S, MAX_GRACE_S
from ..protocol.version import FEATURES, VERSIONS
from ..store.files import home
from ..store.targets import Target, resolve_target
from ..system import after_fork
from . import program
from .arrays.dispatch import Dispatcher
from .arrays.namespace import make_namespace
from .exact.matmul import checked_matmul
from .exact.remote import Remote
from .lease.lease import Lease
from .lease.meter import Meter
from .webgpu.dispatch import WebGpuDispatcher
from .webgpu.kernel import Kernel

_FIGURES_EVERY_S = 0.5

_open: set["Gpu"] = set()


def _has_numpy_1() -> bool:
    """It picks dtypes by value, so its predictions of arrays could lose digits."""
    return np.__version__.startswith("1.")


def _refuse_numpy_1() -> NoReturn:
    raise SetupError(f"This program has NumPy {np.__version__}, and array code on NearGPU needs NumPy 2. Upgrade it.")


class _Arrays(NamedTuple):
    dispatcher: Dispatcher
    xp: Any
    exact: Exact

    @classmethod
    def on(cls, lease: Lease, engine: str) -> Self:
        dispatcher = (WebGpuDispatcher if lease.device.engine_for(engine) == WEBGPU else Dispatcher)(lease)
        return cls(dispatcher, make_namespace(dispatcher), Exact(Remote(dispatcher)))


class Gpu:
    """A borrowed device, from `borrow()`. It holds a worker on the lender until it is closed or the program ends."""

    def __init__(self, lease: Lease, control: Control, engine: str, name: str) -> None:
        self._arrays = None if _has_numpy_1() else _Arrays.on(lease, engine)  # PyTorch needs only the lease
        self._program = name  # as the window's panel calls it
        self._lease = lease
        self._control = control
        self._pool_share: Callable[[], PoolShare] | None = None
        self._closed = threading.Event()
        self._poster = threading.Thread(target=self._post_figures, name="neargpu-figures", daemon=True)
        self._poster.start()
        _open.add(self)

    @property
    def _dispatcher(self) -> Dispatcher:
        return (self._arrays or _refuse_numpy_1()).dispatcher

    @property
    def xp(self) -> Any:
        return (self._arrays or _refuse_numpy_1()).xp

    @property
    def exact(self) -> Exact:
        return (self._arrays or _refuse_numpy_1()).exact

    @property
    def device(self) -> Device:
        """The device as it was when the lease opened."""
        return self._lease.device

    @property
    def peer(self) -> str:
        return self._lease.lender.name

    @property
    def engine(self) -> str:
        """What computes for `xp`: "arrays" or "webgpu"."""
        return self._dispatcher.engine

    def wgsl(self, source: str, entry: str = "main") -> Kernel:
        """Compile a WGSL compute shader on the lender, whose owner must allow this machine kernels."""
        if self.engine != WEBGPU:
            raise Unsupported(
                f'This lease on {self.peer} does not use the WebGPU engine. Use neargpu.borrow(engine="webgpu").'
            )
        return Kernel(self._dispatcher, source, entry)

    def checked_matmul(self, a: Any, b: Any) -> Any:
        """Multiply two float32 NumPy matrices on the device, check the product here, and return it."""
        return checked_matmul(self, a, b)

    def synchronize(self) -> None:
        """Wait until the device has done everything asked of it so far."""
        self._lease.synchronize()

    def memory_used(self) -> int:
        """Wait, and return the bytes that this lease's arrays hold on the device."""
        return self._lease.synchronize().memory_used or 0

    def report(self) -> Report:
        """Return the overhead report on this lease so far."""
        return self._lease.meter.report()

    def close(self) -> None:
        """Finish queued work, raise any error that it met, and give the device back."""
        self._close(finish=True)

    def _close(self, finish: bool) -> None:
        if self not in _open:
            return
        _open.discard(self)
        try:
            self._lease.close(finish)
        finally:
            self._closed.set()
            self._poster.join(1.0)

    def _post_figures(self) -> None:
        """Feed the window's panel, if a node runs."""
        while self._post(self._pool_share):
            self._closed.wait(_FIGURES_EVERY_S)

    def _post(self, share: Callable[[], PoolShare] | None) -> bool:
        """Return whether the lease is still open."""
        lease = self._lease
        where, ending = (lease.id, lease.lender.id, lease.device.id), lease.ending
        figures = PostFigures(*where, self._program, ending is None, self.report(), lease.state, pid=os.getpid())
        figures.pool = share() if share else None
        figures.lost = ending is not None and type(ending) is not Error  # closing it leaves a plain Error
        with contextlib.suppress(Error):
            self._control(figures, 1)
        return figures.running

    def _leave_pool(self, share: Callable[[], PoolShare]) -> None:
        """The program may keep the lease after its pool has closed."""
        if not self._closed.is_set():
            self._post(share)
            if self._pool_share is share:
                self._pool_share = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self._close(finish=kind is None)

    def __repr__(self) -> str:
        return f"<neargpu.Gpu {self.device.name} on {self.peer}>"


def parse_grace(value: float | str | None) -> float:
    """None stands for what `neargpu run --grace` gave, or else the default."""
    value = os.environ.get(GRACE, DEFAULT_GRACE_S) if value is None else value
    try:
        seconds = msgspec.convert(value, float, strict=False)
    except msgspec.ValidationError:
        seconds = -1.0
    if not 0 <= seconds <= MAX_GRACE_S:
        raise BadInput(f"{value!r} is not a grace period. Give seconds from 0 to {MAX_GRACE_S:.0f}.")
    return seconds


def borrow(target: str | None = None, *, grace: float | None = None, engine: str | None = None) -> Gpu:
    """Open a lease on the first attached device, or on `target`: "den-pc", "den-pc/cuda:0", or an alias.

    A broken connection is resumed for up to `grace` seconds. After that, calls raise `LenderLost`.
    `gpu.xp` runs on CuPy or NumPy where the device has them, and else on WebGPU. `engine` chooses: "arrays", "webgpu".
    """
    if engine not in (None, ARRAYS, WEBGPU):
        raise BadInput(f'{engine!r} is not an engine for gpu.xp. Give "{ARRAYS}" or "{WEBGPU}", or leave it out.')
    gpu = open_gpu(target or os.environ.get(TARGET) or None, grace, engine or ARRAYS)
    if engine not in (None, gpu.engine):
        gpu.close()
        raise Unsupported(f"{gpu.device.name} on {gpu.peer} has no CuPy or NumPy engine. Leave out engine=.")
    return gpu


def open_gpu(target: str | Target | None, grace: float | None, engine: str | None, name: str | None = None) -> Gpu:
    """Start `engine` with the lease, so that its faults show at once. For ARRAYS, WebGPU may stand in.

    `name` replaces the program's own in the window.
    """
    meter = Meter(perf_counter())
    meter.enter()
    program.begin_borrowing()
    if engine in (ARRAYS, WEBGPU) and _has_numpy_1():
        _refuse_numpy_1()
    folder = home()
    grace_s = parse_grace(grace)
    lender, device = target if isinstance(target, tuple) else resolve_target(folder, target)
    request = Open(VERSIONS, [*FEATURES], device, grace_s, engines=[engine] if engine else [])
    lease = Lease(folder, lender, request, meter, sync=bool(os.environ.get(SYNC)))
    program.count(meter)
    return Gpu(lease, Control(folder), engine or ARRAYS, name or program.name())


@atexit.register
def _close_all() -> None:
    failing = hasattr(sys, "last_value")  # an exception is ending the program
    for gpu in list(_open):
        try:
            gpu._close(finish=not failing)
        except Error as error:
            print(f"neargpu: {error}", file=sys.stderr)
            program.end_in_failure()


def _disown_all() -> None:
    while _open:
        _open.pop()._lease.disown()


after_fork(_disown_all)
