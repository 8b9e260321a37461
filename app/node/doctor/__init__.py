"""Works out why lending or borrowing does not work, for Troubleshoot and `neargpu doctor`."""

from .machine import examine_machine
from .peer import examine_peer

__all__ = ["examine_machine", "examine_peer"]
