"""A hollow GPU: stand-ins for NVIDIA's libraries, on which the real PyTorch, CuPy and pynvml take their CUDA paths.

Kernels do nothing, so computed values are wrong. All that the host decides is real. testbed/README.md says what that
shows, and what it does not.
"""

from .build import build_cuda, unsupported
from .card import NAME, UUID, Card

__all__ = ["NAME", "UUID", "Card", "build_cuda", "unsupported"]
