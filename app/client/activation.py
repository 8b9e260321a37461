"""`neargpu.activate()`: makes "cuda" and CuPy mean the attached GPUs, here and in the processes that this starts."""

import os
import sys
import threading
import warnings
from time import perf_counter
from types import ModuleType
from typing import Any, cast

from ..api.report import Report
from ..environments.interpreters import startup_path, untested_refusal
from ..environments.startup.neargpu_imports import CUPY, after_import, stand_in
from ..environments.variables import ACTIVE, GRACE, MEMORY, WAIT
from ..errors import BadInput, Error, SetupError
from ..link.choosing import means_any, resolve
from ..protocol.ops.tensors import REQUIREMENT, SUPPORTED, is_too_old, is_untested
from ..sizes import parse_need
from ..store.files import home
from ..store.targets import attached_devices, identity, resolve_target
from ..system import pip_command
from . import program
from .lease.meter import combine, inside_any_s
from .opening import parse_grace
from .registry import Registry

_registry: Registry | None = None
_activating = threading.Lock()


def activate(
    *targets: str, grace: float | None = None, wait: bool | None = None, memory: str | int | None = None
) -> None:
    """From here on, PyTorch's "cuda" and CuPy's devices are the attached GPUs, or `targets`. No lease opens yet.

    The options are those of `borrow`, for the leases that open later, in child processes too.
    """
    options = {} if grace is None else {GRACE: str(parse_grace(grace))}
    options |= {} if wait is None else {WAIT: "1" if wait else ""}
    options |= {} if memory is None else {MEMORY: str(parse_need(memory))}
    _activate(targets)
    os.environ |= options


def _activate(targets: tuple[str, ...]) -> None:
    global _registry
    if _registry is None and not targets:
        targets = tuple(os.environ.get(ACTIVE, "").strip().splitlines())
    folder = home()
    anywhere = {index for index, target in enumerate(targets) if means_any(folder, target)}
    kept = _registry.named if _registry is not None and anywhere <= _registry.anywhere else []
    chosen = [kept[at] if kept and at in anywhere else resolve(folder, target) for at, target in enumerate(targets)]
    if _registry is not None:
        if chosen and [*map(identity, chosen)] != [*map(identity, _registry.named or _registry.targets)]:
            raise BadInput("NearGPU is already active with other devices. Restart Python to change them.")
        return
    registry = Registry(chosen or attached_devices(folder) or [resolve_target(folder, None)], named=bool(chosen))
    registry.anywhere = anywhere
    after_import("torch", lambda: _install(registry))
    if "cupy" in sys.modules:
        warnings.warn("CuPy is already imported, and stays on this machine. Activate NearGPU first.", stacklevel=2)
    else:
        stand_in(CUPY, cupy_module)
    _registry = registry
    # Never empty, since Windows would then delete the variable.
    os.environ |= {ACTIVE: "\n".join(targets) or " ", "PYTHONPATH": startup_path()}


def activated(*targets: str) -> Registry:
    """Return what "cuda" stands for. If that is not settled yet, it is `targets`, or else all that is attached."""
    with _activating:
        if _registry is None:
            activate(*targets)
    return cast(Registry, _registry)


def _install(registry: Registry) -> None:
    version = sys.modules["torch"].__version__
    if is_too_old(version):
        raise SetupError(
            f"This program has PyTorch {version}, and NearGPU works with {SUPPORTED}. Run: {pip_command(REQUIREMENT)}"
        )
    try:
        from .pytorch import install

        install(registry)
    except Exception as error:
        if isinstance(error, Error) or not is_untested(version):
            raise
        raise untested_refusal(version, error) from None


def cupy_module(name: str) -> ModuleType:
    from .cupy import module

    if _registry is None:
        activate_inherited()
    return module(cast(Registry, _registry), name)


def activate_inherited() -> None:
    """Activate as `neargpu run`, or the parent process, has asked."""
    program.explain_errors()
    activate()


def report() -> Report:
    """Return the overhead report on the devices that "cuda" stands for, since NearGPU was activated."""
    if _registry is None:
        raise BadInput("NearGPU is not active here. Call neargpu.activate(), or gpu.report() on what you borrowed.")
    return combine([*_registry.meters], perf_counter() - _registry.started, inside_any_s())


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext neargpu`"""
    activate()
