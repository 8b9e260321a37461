"""Asks what to do when quitting would end something, so that sharing is neither cut off nor left on unseen."""

import contextlib
from collections.abc import Callable

from PySide6.QtWidgets import QWidget

from ...protocol import figures
from ...protocol.errors import NoNode
from ..model import Model
from ..widgets import Button, Text
from .base import Dialog


class LeaveDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, script: bool, leave: Callable[[], None]) -> None:
        shared, leases = model.shared, model.snapshot.status.leases if model.snapshot else []
        confirm = "Stop sharing and quit" if shared else "Stop it and quit"
        super().__init__(parent, model, "Quit NearGPU?", confirm, "Cancel", width=560)
        self.minimise = Button("Minimise", self.reject)
        self.minimise.clicked.connect(parent.showMinimized)
        self.leave_on = Button("Leave it on", leave)
        self._leave = leave
        lines = [f"You are sharing {', '.join(device.name for device in shared)}."] if shared else []
        lines += [f"Quitting ends {figures.counted(len(leases), 'borrowing program')}."] * bool(leases)
        lines += ["Your script is still running, and will be stopped."] * script
        # Sharing that a command or a service began does not depend on this window.
        outside = bool(shared) and not (model.service.own or model.shared_here)
        lines += ["Sharing was started outside this window, and can go on without it."] * outside
        self._show(Text(" ".join(lines), wrap=True), others=(self.minimise, *[self.leave_on] * outside))
        self.cancel.setFocus()

    async def _confirmed(self) -> None:
        with contextlib.suppress(NoNode):
            await self._model.unshare()
        self._leave()
