"""How this machine's programs reach its own devices, which are attached under the name `local`."""

from typing import ClassVar

from .files import StoredFile
from .pairings import Lender

LOCAL = "local"  # the peer's name, and an attachment's fingerprint, so that it outlasts a new identity


class LocalPort(StoredFile):
    """The node writes it afresh whenever it opens the port."""

    FILE: ClassVar[str] = "local.json"
    IF_DELETED: ClassVar[str] = "and restart NearGPU"

    lender: Lender | None = None
