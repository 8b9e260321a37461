"""Asks whether a home that has been copied gets an identity of its own."""

from PySide6.QtWidgets import QWidget

from ...api.formatting import NEW_IDENTITY
from ..model import Model
from ..widgets import Text, WorkButton
from .base import Dialog

_WHY = (
    "Neighbours know a machine by the identity in NearGPU's folder. If two have the same, work can go to the wrong "
    "one, so the copy needs its own. If the folder was only moved or restored, keep the one that it has."
)


class IdentityDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model) -> None:
        super().__init__(parent, model, "Is this machine a copy?", "Give it a new identity", "Not now", width=560)
        self.keep = WorkButton("Keep this one", model, lambda: self._guarded(self._settle(new=False)))
        self._show(Text(_WHY, wrap=True), Text(NEW_IDENTITY, "muted", wrap=True), others=(self.keep,))
        self.cancel.setFocus()

    async def _confirmed(self) -> None:
        await self._settle(new=True)

    async def _settle(self, new: bool) -> None:
        await self._model.settle_identity(new)
        self._done()
