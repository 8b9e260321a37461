"""Both people's parts of a pairing."""

import asyncio

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from ...api.actions import AnswerRequest, ConfirmPairing, GetPairing, JoinGroup, StartPairing
from ...api.formatting import PAIRING_WARNING, request_words
from ...api.records import Exchange
from ...protocol.pairing import format_code
from ..model import Model
from ..widgets import Text, field
from .base import Dialog

_POLL_S = 0.15


class CodeDialog(Dialog):
    """The borrower's side of a pairing."""

    def __init__(self, parent: QWidget, model: Model, exchange: Exchange) -> None:
        heading = f"Pair with {exchange.peer}" if exchange.group is None else f"Join the group of {exchange.peer}"
        super().__init__(parent, model, heading, "They have typed it", "Cancel")
        self.code = Text(format_code(exchange.code or ""), "code")
        self.code.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._exchange = exchange
        ask = f"Give this code to the owner of {exchange.peer}, who types it in there. You do this only once."
        self._show(Text(ask, wrap=True), self.code, Text(PAIRING_WARNING, "muted", wrap=True))

    async def _confirmed(self) -> None:
        self._wait_for(f"Waiting for the owner of {self._exchange.peer} to type the code…")
        await self._model.ask(ConfirmPairing(self._exchange.id, True))


async def pair(parent: QWidget, model: Model, start: StartPairing | JoinGroup) -> bool:
    """Pair or join, by code or by invitation. Return False if this user cancelled; raise if it failed."""
    exchange, dialog = await model.ask(start), None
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


class RequestDialog(Dialog):
    """The owner's side of a pairing. The code must be typed, so that a reflex click admits nobody."""

    def __init__(self, parent: QWidget, model: Model, request: Exchange) -> None:
        asks, allows = request_words(request)
        super().__init__(
            parent, model, f"{request.peer} {asks}", "Pair" if request.group is None else "Let in", "Decline"
        )
        self.request = request
        self.code = field("Pairing code", hint="Six digits")
        self.code.setObjectName("digits")
        self.code.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.rejected.connect(lambda: model.spawn(model.ask(AnswerRequest(request.id, None))))
        ask = f"{allows} To agree, type the code that the screen of {request.address} shows."
        self._show(Text(ask, wrap=True), self.code, Text(PAIRING_WARNING, "muted", wrap=True))
        self.code.setFocus()

    async def _confirmed(self) -> None:
        answered = await self._model.ask(AnswerRequest(self.request.id, self.code.text()))
        if not (self.closed or answered.over):
            self.code.setReadOnly(True)
            self._wait_for(f"The code is right. Waiting for {self.request.peer} to confirm…")
