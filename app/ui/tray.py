"""The tray icon and notifications. Desktops without a tray get notifications another way."""

import shutil
from collections.abc import Callable

from PySide6.QtCore import QObject, QProcess
from PySide6.QtWidgets import QMenu, QSystemTrayIcon

from ..text import counted
from .icons import icon
from .model import NOTICE_S, Model, Work


class Tray(QObject):
    def __init__(
        self,
        parent: QObject,
        model: Model,
        show: Callable[[], None],
        share: Callable[[], Work],
        leave: Callable[[], None],
    ) -> None:
        super().__init__(parent)
        self.icon = QSystemTrayIcon(icon(), self)
        self.menu = QMenu()
        self.menu.addAction("Open NearGPU", show)
        self.state = self.menu.addAction("")
        self.state.setEnabled(False)
        self.menu.addSeparator()
        self.share = self.menu.addAction("", lambda: model.spawn(share()))
        self.unshare = self.menu.addAction("", lambda: model.spawn(model.unshare()))
        self.soon = self.menu.addAction(
            "Take it back in five minutes", lambda: model.spawn(model.unshare(None, NOTICE_S))
        )
        self.drain = self.menu.addAction(
            "Take it back when the work is done", lambda: model.spawn(model.unshare(drain=True))
        )
        self.menu.addSeparator()
        self.leave = self.menu.addAction("Quit", leave)
        self.badge: str | None = None
        self.icon.setContextMenu(self.menu)
        self.icon.activated.connect(lambda why: None if why == QSystemTrayIcon.ActivationReason.Context else show())
        self.icon.messageClicked.connect(show)
        self.destroyed.connect(self.menu.deleteLater)
        self._model = model

    @property
    def available(self) -> bool:
        # Asked each time, since a desktop's panel can start late or crash.
        return QSystemTrayIcon.isSystemTrayAvailable()

    def refresh(self) -> None:
        model = self._model
        leases = model.snapshot.status.leases if model.snapshot else []
        badge = "amber" if leases else "green" if model.sharing else None
        idle = "Not answering" if model.node_problem else "Sharing" if model.sharing else "Not sharing"
        state = f"{counted(len(leases), 'program')} borrowing" if leases else idle
        if badge != self.badge:
            self.badge = badge
            self.icon.setIcon(icon(badge))
        # Desktops differ on whether a tooltip is markup, so names go only in the menu, where just & has a meaning.
        if self.icon.toolTip() != (tip := f"NearGPU: {state.lower()}"):
            self.icon.setToolTip(tip)
        names = ", ".join(dict.fromkeys(lease.peer for lease in leases))
        self.state.setText(f"In use by {names[:80].replace('&', '&&')}" if leases else state)
        self.share.setText(f"Share {best.name.replace('&', '&&')}" if (best := model.best_own) else "")
        self.share.setVisible(best is not None and not model.sharing)
        self.unshare.setText(
            f"Take it back now, ending {counted(len(leases), 'program')}" if leases else "Stop sharing"
        )
        self.unshare.setVisible(model.sharing)
        for later in (self.soon, self.drain):
            later.setVisible(bool(leases))
        if not self.icon.isVisible() and self.available:
            self.icon.show()

    def notify(self, title: str, body: str) -> None:
        """Show a notification. Its body may be read as markup, so put a peer's name only in the title."""
        if self.icon.isVisible() and self.available and QSystemTrayIcon.supportsMessages():
            self.icon.showMessage(title, body, icon())
        elif program := shutil.which("notify-send"):
            QProcess.startDetached(program, ["--app-name=NearGPU", "--", title, body])
