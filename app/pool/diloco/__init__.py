"""`neargpu.DiLoCo`: trains one model on a pool's lenders, and crosses the link only once in many steps."""

import importlib.util

from ...errors import SetupError
from ...protocol.ops.tensors import REQUIREMENT
from ...system import pip_command

if importlib.util.find_spec("torch") is None:
    raise SetupError(f"DiLoCo needs PyTorch, which this Python lacks. Run: {pip_command(REQUIREMENT)}")

from .record import Round
from .training import DiLoCo

__all__ = ["DiLoCo", "Round"]
