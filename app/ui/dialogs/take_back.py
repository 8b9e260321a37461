"""Asks when to take a device back, if that would end somebody's work."""

from PySide6.QtWidgets import QWidget

from ...api.actions import GetStatus
from ...api.records import Lease
from ...protocol.devices import Device
from ..model import NOTICE_S, Model
from ..widgets import Text, WorkButton, explained
from .base import Dialog


class TakeBackDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, device: Device, leases: list[Lease]) -> None:
        super().__init__(parent, model, f"Take {device.name} back?", "Now", "Cancel", width=600)
        self.soon = WorkButton("In five minutes", model, lambda: self._guarded(self._stop(after_s=NOTICE_S)))
        self.drain = WorkButton("When the work is done", model, lambda: self._guarded(self._stop(drain=True)))
        self._device = device
        explained(self.soon, "The borrowers are told, so that they can save their work")
        who = ", ".join(dict.fromkeys(f"{each.peer} ({each.model or each.program or 'a program'})" for each in leases))
        later = "If you take it back now, they lose what they have on it. Either way, nobody new is let in."
        self.confirm.setDefault(False)  # so that a reflex Enter ends nothing
        self._show(
            Text(f"It is in use by {who}.", wrap=True), Text(later, "muted", wrap=True), others=(self.soon, self.drain)
        )
        self.cancel.setFocus()

    async def _stop(self, after_s: float | None = None, drain: bool = False) -> None:
        await self._model.unshare(self._device, after_s, drain)
        self._done()

    async def _confirmed(self) -> None:
        await self._stop()


async def take_back(parent: QWidget, model: Model, device: Device) -> None:
    """The node is asked, since a program may have begun after the window last looked."""
    if leases := [each for each in (await model.ask(GetStatus())).leases if each.device == device.id]:
        TakeBackDialog(parent, model, device, leases)
    else:
        await model.unshare(device)
