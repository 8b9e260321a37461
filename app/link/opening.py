"""Opens a lease, and knows how to find its lender again."""

import logging
import ssl
from pathlib import Path

from ..errors import Error, Unreachable, VersionMismatch
from ..protocol.lease import Open, Resume
from ..protocol.limits import CONNECT_S, WORKER_START_S
from ..protocol.version import FEATURES, VERSIONS
from ..store.pairings import Lender, Pairings
from .dial import dial, upgrade
from .waking import dial_or_wake

log = logging.getLogger(__name__)


class Link:
    def __init__(self, home: Path, lender: Lender, request: Open, wakes: bool = False) -> None:
        self.lender = lender
        self._home, self.grace_s = home, request.grace_s
        self.first_connection, self._address = dial_or_wake(home, lender) if wakes else dial(lender)
        try:
            self.opened = upgrade(self.first_connection, lender, request, WORKER_START_S)
        except BaseException as error:
            self.first_connection.close()
            if isinstance(error, OSError):
                raise Unreachable(f"{lender.name} hung up while opening the lease ({error}). Try again.") from None
            raise
        opened = self.opened
        log.debug("Lease %s is open: %s on %s, at %s.", opened.lease, opened.device.name, lender.name, self._address)

    def require(self, feature: str) -> None:
        if feature not in self.opened.features:
            name = self.lender.name
            raise VersionMismatch(f"NearGPU on {name} is too old for this program. Update NearGPU on {name}.")

    def resume(self, received: int) -> tuple[ssl.SSLSocket, int]:
        """Reconnect, as a `Channel` asks."""
        opened = self.opened
        try:  # our node may have found the lender at a new address
            self.lender = Pairings.load(self._home).lender(self.lender.fingerprint) or self.lender
        except Error as error:
            log.debug("Lease %s keeps its lender's old addresses. %s", opened.lease, error)
        request = Open(VERSIONS, [*FEATURES], None, self.grace_s, Resume(opened.lease, opened.secret, received))
        connection, self._address = dial(self.lender, self._address)
        try:
            return connection, upgrade(connection, self.lender, request, CONNECT_S).received
        except BaseException:
            connection.close()
            raise
