"""The left of the window: this computer's cards, then the neighbours', or what to do when there are none."""

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QWidget

from ...api import formatting
from ...api.actions import Unshare
from ...api.formatting import MISSING_GPU
from ...text import folded
from ..dialogs.address import AddressDialog
from ..dialogs.loans import open_loans
from ..dialogs.troubleshoot import TroubleshootDialog
from ..layouts import Stack, column, row, scrolling
from ..model import Model
from ..nearby import Nearby
from ..widgets import Button, Card, Text, WorkButton, field, show_if
from .own_card import NearbyCard, OwnCard

_SEARCH_FROM = 8


class Nobody(Card):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.address = Text(style="muted", wrap=True)
        self.add = Button("Add by address", lambda: AddressDialog(self.window(), model))
        self.troubleshoot = Button("Troubleshoot", lambda: TroubleshootDialog(self.window(), model))
        how = "On the machine with the GPU, open NearGPU and click Share. It appears here within seconds."
        title, buttons = Text("Nobody nearby is sharing", "title"), row(self.add, self.troubleshoot, None, spacing=8)
        self.fill(title, Text(how, "muted", wrap=True), self.address, buttons, spacing=10)


class Sidebar(QWidget):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.own = Stack(self._own_card)
        self.nearby = Stack(lambda key: NearbyCard(model, key), spacing=10)
        self.nobody = Nobody(model)
        self.add = Button("Add by address", lambda: AddressDialog(self.window(), model), "link", "Ctrl+N")
        self.log = WorkButton("Who has borrowed", model, lambda: open_loans(self.window(), model), "link")
        self.search = field("Search the neighbours", hint="Search by machine or GPU")
        self.heading, self.waiting = Text("NEARBY", "section"), Text("Starting…", "muted")
        self.forget = WorkButton("Stop sharing it", model, self._unshare_missing, "link")
        self.missing = Card().fill(Text(MISSING_GPU, "muted", wrap=True), self.forget)
        self._model = model
        self._soon = QTimer(self, singleShot=True, interval=5)
        self._soon.timeout.connect(self._show_neighbours)
        self.search.textChanged.connect(self._show_neighbours)
        QShortcut(QKeySequence.StandardKey.Find, self, self.search.setFocus)
        for key, step in (("Up", -1), ("Down", 1)):
            arrow = QShortcut(QKeySequence(key), self, lambda step=step: self._move_focus(step))
            arrow.setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)
        heading = row(self.heading, None, self.add)
        heading.setContentsMargins(0, 12, 0, 0)
        mine = row(Text("THIS COMPUTER", "section"), None, self.log), self.waiting, self.missing, self.own
        self.area = scrolling(column(*mine, heading, self.search, self.nearby, self.nobody, None, spacing=8))
        self.area.verticalScrollBar().valueChanged.connect(lambda: self._soon.start())
        self.setLayout(column(self.area))
        self.setMinimumWidth(330)

    def _own_card(self, device_id: str) -> OwnCard:
        gpus = self._model.snapshot.gpus if self._model.snapshot else []
        return OwnCard(self._model, next(device for device in gpus if (device.uuid or device.id) == device_id))

    async def _unshare_missing(self) -> None:
        for uuid in self._model.snapshot.status.missing if self._model.snapshot else ():
            await self._model.ask(Unshare(uuid))

    def refresh(self) -> None:
        model, snapshot = self._model, self._model.snapshot
        gpus = snapshot.gpus if snapshot else []
        cards = self.own.arrange([device.uuid or device.id for device in gpus])
        self.waiting.say_or_hide(None if snapshot else "Unknown" if model.node_problem else "Starting…")
        show_if(self.missing, snapshot and snapshot.status.missing)
        show_if(self.nobody, snapshot and not model.nearby)
        if snapshot is not None:
            for card, device in zip(cards, gpus, strict=True):
                card.show_device(device, snapshot)
            self.nobody.address.setText(f"This machine is at {', '.join(snapshot.status.addresses[:3])}.")
        many = len(model.nearby) >= _SEARCH_FROM
        self.heading.setText(formatting.joined("NEARBY", str(len(model.nearby)) if many else None))
        show_if(self.search, many or self.search.text())
        self._show_neighbours()

    def _show_neighbours(self) -> None:
        """Update the neighbours' cards. A new one takes milliseconds, so each turn of the event loop makes only one."""
        listed = self._listed()
        fresh = [each.key for each in listed if each.key not in self.nearby.widgets]
        if later := set(fresh[1:]):
            listed = [each for each in listed if each.key not in later]
            self._soon.start()
        selected = self._model.selected
        top = self.area.verticalScrollBar().value() - self.nearby.y()
        margin = self.area.height()
        for card, nearby in zip(self.nearby.arrange([each.key for each in listed]), listed, strict=True):
            card.show_nearby(nearby, nearby is selected, in_sight=top - margin < card.y() < top + 2 * margin)

    def _listed(self) -> list[Nearby]:
        words = folded(self.search.text()).split()
        return [each for each in self._model.nearby if all(word in folded(each.label) for word in words)]

    def _move_focus(self, step: int) -> None:
        cards = list(self.nearby.widgets.values())
        focus = self.focusWidget()
        at = next((at for at, card in enumerate(cards) if focus is card or card.isAncestorOf(focus)), None)
        if cards:
            card = cards[0 if at is None else min(max(at + step, 0), len(cards) - 1)]
            card.setFocus(Qt.FocusReason.TabFocusReason)
            self.area.ensureWidgetVisible(card)
