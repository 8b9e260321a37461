"""Says what to install where Dask is missing."""

import importlib.util

from ...errors import SetupError
from ...system import pip_command

REQUIREMENT = "distributed>=2026.11,<2026.12"  # internals.py overrides private methods


def require_dask() -> None:
    if importlib.util.find_spec("distributed") is None:
        raise SetupError(f"A pool needs Dask, which this Python lacks. Run: {pip_command(REQUIREMENT)}")
