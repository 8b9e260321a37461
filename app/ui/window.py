"""The main window: lays the pages out, keeps them in step with the model, and decides what closing it means."""

import asyncio
import contextlib
import functools
import importlib.metadata

from PySide6.QtCore import QSize, Qt, QTimer
from PySide6.QtGui import QCloseEvent, QKeySequence, QResizeEvent, QShortcut, QShowEvent
from PySide6.QtWidgets import QMainWindow, QSizePolicy, QStackedWidget

from ..api import formatting
from ..errors import Error
from .banner import STRIP_HEIGHT, Banner
from .dialogs.consent import offer
from .dialogs.help import HelpDialog
from .dialogs.leave import LeaveDialog
from .dialogs.settings import open_settings
from .dialogs.troubleshoot import TroubleshootDialog
from .icons import icon
from .layouts import column, holder, order_tabs, row, slot
from .model import CHAT, MY_GPUS, NEARBY, PAGES, RUNS, Model
from .pages.chat import ChatPage
from .pages.my_gpus import MyGpusPage
from .pages.nearby import NearbyPage
from .pages.runs import RunsPage
from .requests import Requests
from .runs import Run
from .theme import Theme
from .tray import Tray
from .widgets import Button, Name, Text, WorkButton, explained, restyle

SMALLEST = QSize(836, 400)  # which fits a screen of 1280 by 720 at 150%

_USUAL = QSize(1280, 820)
_TAB_WIDTH = 112


class Window(QMainWindow):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.closed, version = asyncio.Event(), importlib.metadata.version("neargpu")
        self.identity = explained(
            Name(style="muted"), "The name and the address by which neighbours know this computer"
        )
        self.share = WorkButton("Share", model, self._share)
        self.help = Button("Help", lambda: HelpDialog(self, model, version), keys="F1")
        self.troubleshoot = Button("Troubleshoot", lambda: TroubleshootDialog(self, model), keys="F2")
        self.settings = WorkButton("Settings", model, lambda: open_settings(self, model, self.theme), keys="Ctrl+,")
        self.nearby, self.my_gpus = NearbyPage(model), MyGpusPage(model)
        self.runs, self.chat = RunsPage(model), ChatPage(model)
        self.tabs = {
            page: Button(page, functools.partial(model.turn_to, page), keys=f"Ctrl+{number}")
            for number, page in enumerate(PAGES, 1)
        }
        self.tray = Tray(self, model, self.bring_forward, self._share, self.leave)
        self._pages: dict[str, NearbyPage | MyGpusPage | RunsPage | ChatPage]
        self._pages = {NEARBY: self.nearby, MY_GPUS: self.my_gpus, RUNS: self.runs, CHAT: self.chat}
        self._stack = QStackedWidget()
        self._model = model
        self._requests = Requests(self, model, self.tray)
        self._leaving: LeaveDialog | None = None
        self._told_of_tray = False
        self._trouble: str | None = None
        self.banner = Banner(self, model)
        self._lay_out(version)
        # Only now, or each widget that gets a new parent would be styled again.
        self.theme: Theme = Theme(self, model.memory.remembered.theme)
        self.setWindowIcon(icon())
        self.setWindowTitle("NearGPU")
        QShortcut(QKeySequence("Ctrl+W"), self, self.close)
        QShortcut(QKeySequence("Ctrl+Q"), self, self.leave)
        self.setFocus()
        model.on_news, model.runs.on_end = self._tell_news, self._tell_of_end
        model.subscribe(self._refresh)
        self._draw()

    def _lay_out(self, version: str) -> None:
        for page, tab in self.tabs.items():
            self._stack.addWidget(self._pages[page])
            tab.setObjectName("tab")
        self._stack.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        buttons = slot(self.share, 130), self.help, self.troubleshoot, self.settings
        header = row(Text("NearGPU", "brand"), self.identity, *buttons, spacing=8, stretch=[1])
        header.insertSpacing(1, 16)
        tabs = [slot(tab, _TAB_WIDTH) for tab in self.tabs.values()]
        rail = column(*tabs, None, Text(f"Version {version}", "muted"), spacing=4)
        layout = column(header, row(rail, self._stack, spacing=14, stretch=[1]), spacing=12, stretch=[1])
        layout.setContentsMargins(16, 10, 16, STRIP_HEIGHT)
        self.setCentralWidget(holder(layout))
        self.setMinimumSize(SMALLEST)
        saved = self._model.memory.remembered.layout
        if not self.restoreGeometry(saved.get("window", b"")):  # which brings it back from a screen that has gone
            self.resize((self.screen().availableSize() - QSize(16, 48)).boundedTo(_USUAL))

    @property
    def _seen(self) -> bool:
        return self.isVisible() and not self.isMinimized()

    def _refresh(self) -> None:
        self._model.set_seen(seen := self._seen)
        self.tray.refresh()
        self._requests.refresh(seen)
        message = self._model.message
        trouble = self._model.node_problem or (message.text if message and not message.good else None)
        if trouble and trouble != self._trouble and not seen:
            self.tray.notify("NearGPU needs a look", "Something has failed. Open the window to see what.")
        self._trouble = trouble
        if seen:
            self._draw()
        elif not (self.isVisible() or self.tray.available or self.closed.is_set()):
            self.showMinimized()  # the tray has gone, and with it the only sign that this is sharing

    def _draw(self) -> None:
        model, snapshot, best = self._model, self._model.snapshot, self._model.best_own
        self.banner.refresh()
        if snapshot is not None:
            groups = [f"group {each.name}" for each in snapshot.groups if each.state in ("admin", "member")]
            self.identity.setText(formatting.joined(snapshot.status.name, *snapshot.status.addresses[:1], *groups))
        kind = "" if best is None else " my GPU" if best.is_gpu else " my CPU"
        self.share.setText("Sharing" if model.sharing else f"Share{kind}")  # which only turns the page, so no harm
        restyle(self.share, "tone", "green" if model.sharing else "")
        counts = {MY_GPUS: len(snapshot.status.leases) if snapshot else 0, RUNS: len(model.runs.running)}
        for page, tab in self.tabs.items():
            restyle(tab, "selected", page == model.page)
            if (text := formatting.joined(page, str(counts[page]) if counts.get(page) else None)) != tab.text():
                tab.relabel(text)
        if (shown := self._pages[model.page]) is not self._stack.currentWidget():
            self._stack.setCurrentWidget(shown)
            (self.chat.prompt if shown is self.chat else self).setFocus()
        shown.refresh()

    async def _share(self) -> None:
        """Share the best device, and turn to its card, which says what it lacks or how to take it back."""
        model = self._model
        model.turn_to(MY_GPUS)
        if (best := model.best_own) is None or model.sharing:
            return
        if not model.lacks_engines(best):
            await offer(self, model, best)
        if not model.sharing:
            self.bring_forward()

    def _tell_news(self, news: str) -> None:
        self.tray.notify(news, "Open NearGPU, and look under Nearby.")
        self._model.tell(f"{news}.", good=True)

    def _tell_of_end(self, run: Run) -> None:
        model, record = self._model, run.record
        watched = self._seen and self.isActiveWindow() and model.page == RUNS and model.runs.selected is run
        if not (record.stopped or watched):
            self.tray.notify(f"{record.title} {record.outcome}", "Its output and its report are under Runs.")

    def bring_forward(self) -> None:
        self.setWindowState(self.windowState() & ~Qt.WindowState.WindowMinimized)
        self.show()
        self.raise_()
        self.activateWindow()

    # Qt's events

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        QTimer.singleShot(0, self, self._draw)

    def showEvent(self, event: QShowEvent) -> None:
        # Also sent when it is no longer minimised.
        QTimer.singleShot(0, self, self._refresh)

    def focusNextPrevChild(self, forward: bool) -> bool:
        order_tabs(self)
        return super().focusNextPrevChild(forward)

    def closeEvent(self, event: QCloseEvent) -> None:
        """Hide in the tray, or else offer to quit. Sharing goes on only where it can be seen."""
        if self.closed.is_set():
            return
        self._remember_layout()
        if (doing := self._doing()) and self.tray.available:
            if not self._told_of_tray:
                self._told_of_tray = True
                self.tray.notify(f"NearGPU is still {doing}", "It stays in the tray. To stop, use the icon's menu.")
            return
        self.leave()
        event.setAccepted(self.closed.is_set())

    # Leaving

    def _doing(self) -> str | None:
        """Say what quitting would end."""
        model = self._model
        doings = {
            "sharing": model.sharing,
            "running your program": model.runs.running,
            "watching for a free GPU": model.awaited,
            "installing": model.installing and model.service.own,
            "serving your models": model.serving and model.service.own,
        }
        return next((doing for doing, under_way in doings.items() if under_way), None)

    def leave(self) -> None:
        """Quit, asking first if that would end something."""
        if not self._doing():
            self.closed.set()
        elif self._leaving is None or self._leaving.closed:
            self.bring_forward()
            self._leaving = LeaveDialog(self, self._model, self.closed.set)

    async def finish(self) -> None:
        """Tidy up, however the window came to close. A node that it started stops by itself."""
        self._remember_layout()
        self.hide()
        self.tray.icon.hide()
        await self._model.runs.stop_all()
        await self._model.withdraw()

    def _remember_layout(self) -> None:
        self._model.memory.remembered.layout["window"] = bytes(self.saveGeometry().data())
        with contextlib.suppress(Error):  # there is nobody left to tell, and only a layout is lost
            self._model.memory.save()
