"""Asks what to do when quitting would end something, so that sharing is neither cut off nor left on unseen."""

import contextlib
from collections.abc import Callable

from PySide6.QtWidgets import QWidget

from ...errors import NoNode
from ...text import counted
from ..model import Model
from ..widgets import Button, Text
from .base import Dialog


class LeaveDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, leave: Callable[[], None]) -> None:
        confirm = "Stop sharing and quit" if model.sharing else "Stop it and quit"
        super().__init__(parent, model, "Quit NearGPU?", confirm, "Cancel", width=560)
        self.minimise = Button("Minimise", self.reject)
        self.minimise.clicked.connect(parent.showMinimized)
        self.leave_on = Button("Leave it on", leave)
        self._leave = leave
        leases = model.snapshot.status.leases if model.snapshot else []
        outside = model.sharing and not (model.service.own or model.shared_here)
        lines = {
            f"You are sharing {', '.join(device.name for device in model.shared) or 'a device'}.": model.sharing,
            f"Quitting ends {counted(len(leases), 'borrowing program')}.": leases,
            f"{counted(len(model.runs.running), 'program')} of yours will be stopped.": model.runs.running,
            "You will not be told when a GPU is free.": model.awaited,
            "An installation is under way, and its download will be lost.": model.installing and model.service.own,
            "Other apps can use your models only while NearGPU runs.": model.serving and model.service.own,
            "Sharing was started outside this window, and can go on without it.": outside,
        }
        text = Text(" ".join(line for line, holds in lines.items() if holds), wrap=True)
        self._show(text, others=(self.minimise, self.leave_on))
        self.leave_on.setVisible(outside)
        self.cancel.setFocus()

    async def _confirmed(self) -> None:
        if self._model.snapshot is None:  # a frozen node can only be ended
            await self._model.service.end()
        else:
            with contextlib.suppress(NoNode):
                await self._model.unshare()
        self._leave()
