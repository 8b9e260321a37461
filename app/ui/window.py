"""The main window: lays the views out, keeps them in step with the model, and decides what closing it means."""

import asyncio
import contextlib

from PySide6.QtCore import QSize, Qt, QTimer
from PySide6.QtGui import QCloseEvent, QKeySequence, QResizeEvent, QShortcut, QShowEvent
from PySide6.QtWidgets import QMainWindow, QSplitter

from ..api import formatting
from ..errors import Error
from .dialogs.identity import IdentityDialog
from .dialogs.leave import LeaveDialog
from .dialogs.run import ScriptDialog
from .dialogs.settings import open_settings
from .dialogs.troubleshoot import TroubleshootDialog
from .icons import icon
from .layouts import column, holder, order_tabs, row, scrolling
from .model import Model
from .nearby import Nearby
from .pages.chat import ChatPage
from .pages.console import Console
from .pages.nearby import Sidebar
from .pages.panel import Panel
from .requests import Requests
from .theme import Theme
from .tray import Tray
from .welcome import Welcome
from .widgets import Button, Card, Name, Text, WorkButton, restyle, show_if

_COPIED = "Another machine may have the identity of this one, since NearGPU's folder has been copied."
_NARROW = 720  # pixels of panel
_STAGGER_MS = 20  # the two sides repaint in turn, so that input gets a look in between


def _splitter(way: Qt.Orientation, handle: int) -> QSplitter:
    return QSplitter(way, childrenCollapsible=False, handleWidth=handle)


class Window(QMainWindow):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.closed = asyncio.Event()
        self.theme = Theme(self, model.memory.remembered.theme)
        self.identity, self.message = Name(style="muted"), Text(wrap=True)
        self.troubleshoot = Button("Troubleshoot", lambda: TroubleshootDialog(self, model), keys="F1")
        self.settings = WorkButton("Settings", model, lambda: open_settings(self, model, self.theme), keys="Ctrl+,")
        self.dismiss = Button("Dismiss", lambda: model.tell(None), "link")
        self.restart = WorkButton("Start it again", model, model.restart_node, "link")
        self.settle = Button("Decide…", lambda: IdentityDialog(self, model), "link")
        self.sidebar, self.welcome, self.console = Sidebar(model), Welcome(), Console(model)
        self.panel = Panel(model, self._run_script)
        self.chat = ChatPage(model)
        self.page = Button("Chat", self._turn_the_page, keys="Ctrl+L")
        self.page.setMinimumWidth(100)
        self.tray = Tray(self, model, self.bring_forward, self.leave)
        self._model = model
        self._requests = Requests(self, model, self.tray)
        self._leaving: LeaveDialog | None = None
        self._told_of_tray = False
        self._trouble: str | None = None
        self._banner = Card().fill(row(self.message, self.restart, self.settle, self.dismiss, stretch=[0]))
        self._banner.setObjectName("banner")
        self._lay_out()
        self.setWindowIcon(icon())
        self.setWindowTitle("NearGPU")
        QShortcut(QKeySequence("Ctrl+W"), self, self.close)
        QShortcut(QKeySequence("Ctrl+Q"), self, self.leave)
        self.theme.changed.connect(self.panel.recolour)
        self.setFocus()
        model.subscribe(self._refresh)
        self._draw()
        self._draw_panel()

    def _lay_out(self) -> None:
        self._right = _splitter(Qt.Orientation.Vertical, 12)
        self._figures = scrolling(column(self.welcome, self.panel))
        self._right.addWidget(holder(column(self._figures, self.chat)))
        self._right.addWidget(self.console)
        self._right.setStretchFactor(0, 1)
        self._right.setMinimumWidth(470)
        self._right.setSizes([560, 170])
        self.columns = _splitter(Qt.Orientation.Horizontal, 20)
        self.columns.addWidget(self.sidebar)
        self.columns.addWidget(self._right)
        self.columns.setStretchFactor(1, 1)
        self.columns.setSizes([400, 820])
        self.columns.splitterMoved.connect(self._reflow)
        header = row(
            Text("NearGPU", "brand"),
            self.identity,
            self.page,
            self.troubleshoot,
            self.settings,
            spacing=10,
            stretch=[1],
        )
        layout = column(header, self._banner, self.columns, spacing=14, stretch=[2])
        layout.setContentsMargins(20, 14, 20, 18)
        self.setCentralWidget(holder(layout))
        self.setMinimumSize(860, 460)
        saved = self._model.memory.remembered.layout
        if not self.restoreGeometry(saved.get("window", b"")):  # which brings it back from a screen that has gone
            self.resize((self.screen().availableSize() - QSize(16, 48)).boundedTo(QSize(1280, 820)))
        self.columns.restoreState(saved.get("columns", b""))

    def _refresh(self) -> None:
        seen = self.isVisible() and not self.isMinimized()
        self._model.set_seen(seen)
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
        model, status = self._model, self._model.snapshot.status if self._model.snapshot else None
        copied = _COPIED if status is not None and status.identity_problem else None
        problem = model.node_problem or copied
        self.message.setText("\n".join(filter(None, [problem, model.message and model.message.text])))
        restyle(self._banner, "good", bool(model.message and model.message.good and not problem))
        show_if(self.settle, copied)
        show_if(self._banner, self.message.text())
        show_if(self.dismiss, model.message)
        show_if(self.restart, model.node_problem and model.restartable)
        if status is not None:
            self.identity.setText(formatting.joined(status.name, *status.addresses[:1]))
        self.sidebar.refresh()
        QTimer.singleShot(_STAGGER_MS, self, self._draw_panel)

    def _turn_the_page(self) -> None:
        chatting, keys = self.chat.isHidden(), self.page.shortcut()
        show_if(self._figures, not chatting)
        show_if(self.chat, chatting)
        self.page.setText("Live panel" if chatting else "Chat")
        self.page.setShortcut(keys)  # which a new text clears
        self._draw_panel()
        if chatting:
            self.chat.prompt.setFocus()

    def _draw_panel(self) -> None:
        if not self.chat.isHidden():
            self.chat.refresh()
        selected = self._model.selected
        show_if(self.welcome, selected is None)
        show_if(self.panel, selected is not None)
        if selected is not None:
            self.panel.show_nearby(selected)

    def _reflow(self) -> None:
        self.panel.set_narrow(self._right.width() < _NARROW)

    def _run_script(self, nearby: Nearby) -> None:
        if self.console.running:
            self._model.tell("A script is already running here. Stop it first, or use Copy command in a terminal.")
        else:
            ScriptDialog(self, self._model, nearby, self.console.follow)

    def bring_forward(self) -> None:
        self.setWindowState(self.windowState() & ~Qt.WindowState.WindowMinimized)
        self.show()
        self.raise_()
        self.activateWindow()

    # Qt's events

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        QTimer.singleShot(0, self, self._reflow)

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
            "running your script": self.console.running,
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
            self._leaving = LeaveDialog(self, self._model, self.console.running, self.closed.set)

    async def finish(self) -> None:
        """Tidy up, however the window came to close. A node that it started stops by itself."""
        self._remember_layout()
        self.hide()
        self.tray.icon.hide()
        if self.console.job is not None:
            await self.console.job.stop()
        await self._model.withdraw()

    def _remember_layout(self) -> None:
        layout = {"window": self.saveGeometry(), "columns": self.columns.saveState()}
        self._model.memory.remembered.layout = {name: bytes(state.data()) for name, state in layout.items()}
        with contextlib.suppress(Error):  # there is nobody left to tell, and only a layout is lost
            self._model.memory.save()
