"""Posts a lease's figures to this machine's node, if one runs, for the window's panel."""

import logging
import os
import threading
from collections.abc import Callable

from ...api.actions import PostFigures
from ...api.records import PoolShare
from ...control.client import Control
from ...environments import runs
from ...errors import Error, NoNode

_EVERY_S = 0.5

log = logging.getLogger(__name__)


class Panel:
    def __init__(self, control: Control, figures: Callable[[], PostFigures]) -> None:
        self.pool_share: Callable[[], PoolShare] | None = None
        self._control, self._figures = control, figures
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_posting, name="neargpu-figures", daemon=True)
        self._thread.start()

    def _keep_posting(self) -> None:
        while self._post(self.pool_share):
            self._closed.wait(_EVERY_S)

    def _post(self, share: Callable[[], PoolShare] | None) -> bool:
        """Return whether the lease is still open."""
        figures = self._figures()
        figures.pool = share() if share else None
        if folders := runs.folders(os.environ):
            figures.run, figures.run_report = folders[0].name, runs.so_far(folders[0])
        try:
            self._control(figures, 1)
        except Error as error:
            if not isinstance(error, NoNode):
                log.debug("The node did not take the figures of lease %s. %s", figures.lease, error)
        return figures.running

    def leave_pool(self, share: Callable[[], PoolShare]) -> None:
        """Post a pool's last figures. The program may keep the lease after its pool has closed."""
        if not self._closed.is_set():
            self._post(share)
            if self.pool_share is share:
                self.pool_share = None

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1.0)
