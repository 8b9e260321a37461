"""The main window: lays the views out, and keeps them in step with the model."""

import asyncio

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QCloseEvent, QIcon, QPixmap
from PySide6.QtWidgets import QApplication, QLayout, QMainWindow, QScrollArea, QWidget

from ..protocol.control import Attach, Exchange
from . import figures
from .cards import NearbyCard, OwnCard
from .dialogs import AddressDialog, RequestDialog, pair
from .model import Model, Nearby
from .panel import Panel
from .theme import resource, style_sheet
from .widgets import Card, Stack, Text, button, column, row

_NOBODY = (
    "Nobody nearby is sharing. On the other machine, open NearGPU and click Share. If it still does not appear, "
    "this network may block discovery: use Add by address."
)


def _page(layout: QLayout) -> QWidget:
    page = QWidget()
    page.setObjectName("page")
    page.setLayout(layout)
    return page


def _scrolling(layout: QLayout) -> QScrollArea:
    area = QScrollArea()
    area.setWidget(_page(layout))
    area.setWidgetResizable(True)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    return area


class Window(QMainWindow):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.closed = asyncio.Event()
        self.identity, self.message = Text(style="muted"), Text(wrap=True)
        self.dismiss = button("Dismiss", lambda: model.tell(None), "link")
        self.restart = button("Start it", model.start_node, "link")
        self.own = Stack(lambda _: OwnCard(model))
        self.nearby = Stack(lambda key: NearbyCard(model, key, self._attach))
        self.add = button("Add by address", lambda: AddressDialog(self, model), "link")
        self.panel = Panel()
        self._model = model
        self._request: RequestDialog | None = None
        self._seen_requests: set[str] | None = None
        self._nobody = Card().fill(Text(_NOBODY, "muted", wrap=True))
        self._banner = Card().fill(banner := row(self.message, self.restart, self.dismiss))
        self._banner.setObjectName("banner")
        self._banner.hide()
        banner.setStretch(0, 1)

        nearby_heading = row(Text("NEARBY", "section"), None, self.add)
        nearby_heading.setContentsMargins(0, 14, 0, 0)
        left = _scrolling(
            column(
                Text("THIS COMPUTER", "section"), self.own, nearby_heading, self.nearby, self._nobody, None, spacing=8
            )
        )
        left.setFixedWidth(420)
        header = row(Text("NearGPU", "brand"), self.identity, None, spacing=14)
        layout = column(header, self._banner, row(left, _scrolling(column(self.panel)), spacing=24), spacing=18)
        layout.setContentsMargins(24, 18, 24, 22)
        layout.setStretch(2, 1)
        self.setCentralWidget(_page(layout))

        icon = QPixmap()
        icon.loadFromData(resource("icon.svg"))
        self.setWindowIcon(QIcon(icon))
        self.setWindowTitle("NearGPU")
        self.setStyleSheet(style_sheet())
        self.setMinimumSize(980, 520)
        self.resize(self.screen().availableSize().boundedTo(QSize(1280, 820)))
        self.setFocus()
        model.subscribe(self._refresh)
        self._refresh()

    def closeEvent(self, event: QCloseEvent) -> None:
        self.closed.set()
        super().closeEvent(event)

    async def _attach(self, nearby: Nearby) -> None:
        if nearby.peer.paired or await pair(self, self._model, nearby.peer.id or ""):
            await self._model.ask(Attach(nearby.key))
            self._model.select(nearby.key)

    def _refresh(self) -> None:
        model, snapshot = self._model, self._model.snapshot
        self._follow_requests(snapshot.requests if snapshot else [])
        self.message.setText("\n".join(filter(None, [model.node_problem, model.message])))
        self._banner.setVisible(bool(self.message.text()))
        self.dismiss.setVisible(model.message is not None)
        self.restart.setVisible(model.node_problem is not None)

        gpus = snapshot.gpus if snapshot else []
        cards = self.own.arrange([device.id for device in gpus])
        if snapshot is not None:
            self.identity.setText(figures.joined(snapshot.status.name, *snapshot.status.addresses[:1]))
            for card, device in zip(cards, gpus, strict=True):
                card.show_device(device, snapshot.status, has_gpu=len(gpus) > 1)
        selected = model.selected
        for nearby_card, nearby in zip(
            self.nearby.arrange([each.key for each in model.nearby]), model.nearby, strict=True
        ):
            nearby_card.show_nearby(nearby, nearby is selected)
        self._nobody.setVisible(snapshot is not None and not model.nearby)
        self.panel.show_nearby(selected)

    def _follow_requests(self, requests: list[Exchange]) -> None:
        """Open a dialog for a request, and say how each attempt ended, even one that never came to a code."""
        if self._seen_requests is None:
            if self._model.snapshot is None:
                return
            self._seen_requests = {request.id for request in requests if request.over}
        pending = next((request for request in requests if request.state in ("asking", "waiting")), None)
        dialog = self._request
        if dialog is not None and (pending is None or pending.id != dialog.request.id):
            self._request = None
            if not dialog.closed:
                dialog.accept()
        if pending is not None and self._request is None:
            self._request = RequestDialog(self, self._model, pending)
            QApplication.alert(self)
        for request in requests:
            if request.over and request.id not in self._seen_requests:
                self._seen_requests.add(request.id)
                failed = (
                    request.failure and f"Pairing with {request.peer} ({request.address}): {request.failure.error()}"
                )
                self._model.message = failed or f"Paired with {request.peer}, which may now borrow what you share."
