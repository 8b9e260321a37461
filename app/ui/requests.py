"""Tells the owner of each attempt to pair, even one that never came to a code."""

from PySide6.QtWidgets import QApplication, QWidget

from ..api.formatting import request_words
from ..api.records import Exchange
from .dialogs.pairing import RequestDialog
from .model import Message, Model
from .tray import Tray


class Requests:
    def __init__(self, window: QWidget, model: Model, tray: Tray) -> None:
        self._window, self._model, self._tray = window, model, tray
        self._dialog: RequestDialog | None = None
        self._announced: str | None = None
        self._declined: set[str] = set()
        self._ended: set[str] | None = None

    def refresh(self, seen: bool) -> None:
        """Show new requests. A hidden window only notifies, so that a stranger cannot cover the owner's game."""
        snapshot = self._model.snapshot
        requests = snapshot.requests if snapshot else []
        pending = next((request for request in requests if request.state in ("asking", "waiting")), None)
        if self._dialog is not None and (pending is None or pending.id != self._dialog.request.id):
            dialog, self._dialog = self._dialog, None
            if not dialog.closed:
                dialog.accept()
        if pending is not None and pending.id != self._announced:
            self._announced = pending.id
            asks, allows = request_words(pending)
            self._tray.notify(f"{pending.peer} {asks}", f"{allows} Open NearGPU to answer.")
            QApplication.alert(self._window)
        if pending is not None and self._dialog is None and seen:
            self._dialog = RequestDialog(self._window, self._model, pending)
            self._dialog.rejected.connect(lambda: self._declined.add(pending.id))
        if snapshot is not None:
            ended = [request for request in requests if request.over]
            for request in ended:
                if self._ended is not None and request.id not in self._ended:
                    self._report(request, seen)
            self._ended = {request.id for request in ended}

    def _report(self, request: Exchange, seen: bool) -> None:
        if request.id in self._declined and request.failure is not None:
            self._model.message = Message(f"You declined {request.peer}. Nothing was stored.", good=True)
        elif request.failure is not None:
            self._model.message = Message(f"Pairing with {request.peer} ({request.address}): {request.failure.error()}")
        else:
            done = (
                f"Paired with {request.peer}" if request.group is None else f"Let {request.peer} into {request.group}"
            )
            self._model.message = Message(f"{done}. It may now borrow what you share.", good=True)
            if not seen:
                self._tray.notify(done, "It may now borrow what you share.")
