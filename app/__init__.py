"""Lend and borrow GPUs on a local network."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import (
    BadInput,
    Busy,
    CheckFailed,
    CompileException,
    Error,
    IdentityChanged,
    LenderLost,
    NotAllowed,
    NotAttached,
    NotPaired,
    NotShared,
    OperationFailed,
    OutOfMemory,
    SetupError,
    UnknownPeer,
    Unreachable,
    Unsupported,
    VersionMismatch,
)

if TYPE_CHECKING:
    from . import exact
    from .api.report import Report
    from .client.activation import activate, load_ipython_extension, report
    from .client.checks.verification import verify
    from .client.gpu import Gpu, borrow
    from .client.lease.notices import on_notice
    from .client.opening import notice
    from .link.channel import Notice
    from .pool.dask.plugin import DaskPlugin as DaskPlugin
    from .pool.diloco import DiLoCo as DiLoCo
    from .pool.pool import Pool
    from .pool.report import PoolReport

__version__ = "0.1.0"
__all__ = [
    "BadInput",
    "Busy",
    "CheckFailed",
    "CompileException",
    "Error",
    "Gpu",
    "IdentityChanged",
    "LenderLost",
    "NotAllowed",
    "NotAttached",
    "NotPaired",
    "NotShared",
    "Notice",
    "OperationFailed",
    "OutOfMemory",
    "Pool",
    "PoolReport",
    "Report",
    "SetupError",
    "UnknownPeer",
    "Unreachable",
    "Unsupported",
    "VersionMismatch",
    "activate",
    "borrow",
    "exact",
    "load_ipython_extension",
    "notice",
    "on_notice",
    "report",
    "verify",
]

# Loaded on first use, so that the node and the command line start without NumPy.
_LAZY = {
    **dict.fromkeys(("activate", "load_ipython_extension", "report"), ".client.activation"),
    **dict.fromkeys(("borrow", "Gpu"), ".client.gpu"),
    "Notice": ".link.channel",
    "notice": ".client.opening",
    "on_notice": ".client.lease.notices",
    "verify": ".client.checks.verification",
    "Pool": ".pool.pool",
    "PoolReport": ".pool.report",
    "DaskPlugin": ".pool.dask.plugin",  # not in __all__, since importing it needs Dask
    "DiLoCo": ".pool.diloco",  # nor is this, which needs PyTorch
    "Report": ".api.report",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "exact":
            return import_module(".exact", __name__)
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name], __name__), name)

    def __dir__() -> list[str]:
        """Tools such as `help` fetch all that is listed, so what needs another library is left out."""
        return [*__all__, "__version__"]
