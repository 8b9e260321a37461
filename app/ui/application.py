"""The Qt application: started with a clear message where it cannot be, and never quitting behind the window's back."""

import os
from collections.abc import Callable

from PySide6.QtCore import QEvent, Qt, QtMsgType, Signal, qInstallMessageHandler
from PySide6.QtWidgets import QApplication

from ..system import name_the_application
from ..system.streams import report_failure
from .icons import icon


class Application(QApplication):
    asked_to_quit = Signal()  # by the system, as with Cmd-Q
    activated = Signal()

    def __init__(self, if_it_cannot_start: Callable[[], str]) -> None:
        def explain(kind: QtMsgType, context: object, message: str) -> None:
            if kind == QtMsgType.QtFatalMsg:  # Qt aborts as soon as this returns
                report_failure(if_it_cannot_start())
                os._exit(1)

        name_the_application()
        qInstallMessageHandler(explain)
        super().__init__(["NearGPU"])
        qInstallMessageHandler(None)
        self.setStyle("Fusion")  # the one style that takes a palette alike on every system
        self.setDesktopFileName("neargpu")
        self.setWindowIcon(icon())  # which is also the Dock's
        self.setQuitOnLastWindowClosed(False)  # the event loop must outlive the window
        self.applicationStateChanged.connect(self._on_state)

    def _on_state(self, state: Qt.ApplicationState) -> None:
        if state == Qt.ApplicationState.ApplicationActive:
            self.activated.emit()

    def event(self, event: QEvent) -> bool:
        if event.type() != QEvent.Type.Quit:
            return super().event(event)
        self.asked_to_quit.emit()
        return True
