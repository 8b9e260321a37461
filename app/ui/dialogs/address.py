"""Adds a neighbour that is not announced, by its address or its invitation."""

from PySide6.QtWidgets import QWidget

from ...api.actions import AddAddress, StartPairing
from ...api.formatting import PAIRING_WARNING
from ...protocol.invitation import is_invitation, parse_invitation
from ..model import Model
from ..widgets import Text, field
from .base import Dialog
from .groups import JoinDialog
from .pairing import pair


class AddressDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model) -> None:
        super().__init__(parent, model, "Add a computer", "Add", "Cancel")
        self.address = field("Address or invitation", hint="192.168.1.40")
        self.address.textChanged.connect(lambda text: self._say(PAIRING_WARNING if is_invitation(text) else ""))
        ask = "Type the address at the top of the other computer's window, or its host name, or paste an invitation."
        self._show(Text(ask, wrap=True), self.address)
        self.address.setFocus()

    async def _confirmed(self) -> None:
        text = self.address.text()
        if is_invitation(text) and parse_invitation(text).group:
            JoinDialog(self.parentWidget() or self, self._model, text)
        elif is_invitation(text):
            await pair(self, self._model, StartPairing(text))
        else:
            self._say("Trying it…")
            await self._model.ask(AddAddress(text))
        self._done()
