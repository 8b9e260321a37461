"""The My GPUs page: a card for each of this computer's devices, and the live panel of the selected one."""

import functools

from PySide6.QtWidgets import QWidget

from ...api.actions import Unshare
from ...api.formatting import MISSING_GPU
from ...protocol.devices import Device
from ..layouts import Stack, column, row, scrolling
from ..model import Model
from ..widgets import Button, Card, Text, WorkButton, add_arrow_keys, show_if
from .borrowers import OwnerPanel
from .own_card import OwnCard

_NARROW = 900  # pixels
_CARDS_WIDTH, _NARROW_CARDS_WIDTH = 350, 300


def _key(device: Device) -> str:
    return device.uuid or device.id


class MyGpusPage(QWidget):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.cards, self.panel = Stack(self._card), OwnerPanel(model)
        self.waiting, self.unfold = Text("Starting…", "muted"), Button("", self._unfold, "link")
        self.forget = WorkButton("Stop sharing it", model, self._unshare_missing, "link")
        self.missing = Card().fill(Text(MISSING_GPU, "muted", wrap=True), self.forget)
        self.area = scrolling(column(self.waiting, self.cards, self.missing, self.unfold, None, spacing=10))
        self._model, self._folded, self._chosen = model, True, ""
        add_arrow_keys(self.area, lambda: [*self.cards.widgets.values()])
        self.setLayout(row(self.area, scrolling(column(self.panel)), spacing=4, stretch=[1]))

    def _card(self, key: str) -> OwnCard:
        gpus = self._model.snapshot.gpus if self._model.snapshot else []
        return OwnCard(
            self._model, next(each for each in gpus if _key(each) == key), functools.partial(self._choose, key)
        )

    def _choose(self, key: str) -> None:
        self._chosen = key
        self.refresh()

    def _unfold(self) -> None:
        self._folded = False
        self.refresh()

    async def _unshare_missing(self) -> None:
        for uuid in self._model.snapshot.status.missing if self._model.snapshot else ():
            await self._model.ask(Unshare(uuid))

    def refresh(self) -> None:
        model, snapshot, narrow = self._model, self._model.snapshot, self.width() < _NARROW
        gpus, shared = snapshot.gpus if snapshot else [], [each.uuid for each in model.shared]
        # One that has been shown stays, so that it does not vanish when it is taken back.
        kept = {*shared, *self.cards.widgets}
        aside = [each for each in gpus if not (each.is_gpu or each is model.best_own or _key(each) in kept)]
        listed = [each for each in gpus if not (self._folded and each in aside)]
        selected = max(listed, key=lambda each: (_key(each) == self._chosen, each.uuid in shared), default=None)
        self.area.setFixedWidth(_NARROW_CARDS_WIDTH if narrow else _CARDS_WIDTH)
        self.waiting.say_or_hide(None if snapshot else "Unknown" if model.node_problem else "Starting…")
        self.unfold.setText(f"Show {len(aside)} more, with no GPU")
        show_if(self.unfold, aside and self._folded)
        show_if(self.missing, snapshot and snapshot.status.missing)
        show_if(self.panel, selected)
        cards = self.cards.arrange([*map(_key, listed)])
        if snapshot is not None and selected is not None:
            self._chosen = _key(selected)
            for card, device in zip(cards, listed, strict=True):
                card.set_selected(device is selected)
                card.show_device(device, snapshot)
            self.panel.show_device(selected, snapshot, narrow)
