"""A worker's parts, for tests that run them with no broker."""

from neargpu.protocol.workers import UNLIMITED, Grant
from neargpu.worker.budget import Budget


def unlimited(limit: int = UNLIMITED) -> Budget:
    """A budget that no other lease shares."""
    return Budget(lambda needs, wants: Grant(min(wants, limit), limit, limit))
