"""The dialogs. Each is opened, never exec'd: a nested event loop would stall every other task."""

import asyncio

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QLineEdit, QWidget

from ..protocol.control import (
    PAIRING_WARNING,
    AddAddress,
    AnswerRequest,
    ConfirmPairing,
    Exchange,
    GetPairing,
    StartPairing,
)
from ..protocol.errors import Error
from ..protocol.invitation import is_invitation
from ..protocol.pairing import format_code
from .model import Model
from .widgets import Text, button, column, row

_POLL_S = 0.15


class _Dialog(QDialog):
    def __init__(self, parent: QWidget, model: Model, heading: str, confirm: str, cancel: str) -> None:
        super().__init__(parent)
        self.setWindowTitle("NearGPU")
        self.setFixedWidth(460)
        self.heading = Text(heading, "heading")
        self.message = Text(style="muted", wrap=True)
        self.confirm = button(confirm, lambda: model.spawn(self._guarded()), "primary")
        self.confirm.setDefault(True)
        self.cancel = button(cancel, self.reject)
        self.cancel.setAutoDefault(False)
        self.closed = False
        self._model = model
        self.finished.connect(self._on_finished)

    def _show(self, *items: QWidget) -> None:
        layout = column(self.heading, *items, self.message, row(None, self.cancel, self.confirm), spacing=14)
        layout.setContentsMargins(24, 22, 24, 20)
        self.setLayout(layout)
        self.open()

    def _say(self, message: str, tone: str = "") -> None:
        self.message.say(message, tone)
        self.resize(self.width(), self.heightForWidth(self.width()))

    def _on_finished(self) -> None:
        self.closed = True
        self.deleteLater()

    async def _guarded(self) -> None:
        self.confirm.setEnabled(False)
        try:
            await self._confirmed()
        except Error as error:
            if not self.closed:
                self._say(str(error), "amber")
                self.confirm.setEnabled(True)

    async def _confirmed(self) -> None:
        raise NotImplementedError


class CodeDialog(_Dialog):
    """The borrower's side of a pairing."""

    def __init__(self, parent: QWidget, model: Model, exchange: Exchange) -> None:
        super().__init__(parent, model, f"Pair with {exchange.peer}", "They have typed it", "Cancel")
        self.code = Text(format_code(exchange.code or ""), "code")
        self.code.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._exchange = exchange
        ask = f"Give this code to the owner of {exchange.peer}, who types it in there. You do this only once."
        self._show(Text(ask, wrap=True), self.code, Text(PAIRING_WARNING, "muted", wrap=True))

    async def _confirmed(self) -> None:
        self._say(f"Waiting for the owner of {self._exchange.peer} to type the code…", "blue")
        await self._model.ask(ConfirmPairing(self._exchange.id, True))


async def pair(parent: QWidget, model: Model, peer: str) -> bool:
    """Pair by code or by invitation. Return False if this user cancelled; raise if it failed."""
    exchange, dialog = await model.ask(StartPairing(peer)), None
    try:
        while not exchange.over:
            if dialog is None and exchange.code is not None:
                dialog = CodeDialog(parent, model, exchange)
            elif dialog is not None and dialog.closed:
                return (await model.ask(ConfirmPairing(exchange.id, False))).state == "paired"
            await asyncio.sleep(_POLL_S)
            exchange = await model.ask(GetPairing(exchange.id))
    finally:
        if dialog is not None and not dialog.closed:
            dialog.accept()
    if exchange.failure is not None:
        raise exchange.failure.error()
    return True


class RequestDialog(_Dialog):
    """The owner's side of a pairing. The code must be typed, so that a reflex click admits nobody."""

    def __init__(self, parent: QWidget, model: Model, request: Exchange) -> None:
        super().__init__(parent, model, f"{request.peer} asks to pair", "Pair", "Decline")
        self.request = request
        self.code = QLineEdit()
        self.code.setAccessibleName("Pairing code")
        self.code.setPlaceholderText("Six digits")
        self.code.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.rejected.connect(lambda: model.spawn(model.ask(AnswerRequest(request.id, None))))
        ask = f"To let {request.peer} ({request.address}) compute on what you share, type the code on its screen."
        self._show(Text(ask, wrap=True), self.code, Text(PAIRING_WARNING, "muted", wrap=True))
        self.code.setFocus()

    async def _confirmed(self) -> None:
        answered = await self._model.ask(AnswerRequest(self.request.id, self.code.text()))
        if not (self.closed or answered.over):
            self.code.setEnabled(False)
            self._say(f"The code is right. Waiting for {self.request.peer} to confirm…", "blue")


class AddressDialog(_Dialog):
    def __init__(self, parent: QWidget, model: Model) -> None:
        super().__init__(parent, model, "Add by address", "Add", "Cancel")
        self.address = QLineEdit()
        self.address.setAccessibleName("Address or invitation")
        self.address.setPlaceholderText("192.168.1.40")
        ask = "Type the address at the top of the other machine's window, or its host name, or paste an invitation."
        self._show(Text(ask, wrap=True), self.address)
        self.address.setFocus()

    async def _confirmed(self) -> None:
        text = self.address.text()
        if is_invitation(text):
            self._say(PAIRING_WARNING)
            await pair(self, self._model, text)
        else:
            self._say("Trying it…")
            await self._model.ask(AddAddress(text))
        if not self.closed:
            self.accept()
