"""The Qt application: started with a clear message where it cannot be, and never quitting behind the window's back."""

import os
import sys

from PySide6.QtCore import QEvent, QtMsgType, Signal, qInstallMessageHandler
from PySide6.QtWidgets import QApplication


class Application(QApplication):
    asked_to_quit = Signal()  # by the system, as with Cmd-Q

    def __init__(self, if_it_cannot_start: str) -> None:
        def explain(kind: QtMsgType, context: object, message: str) -> None:
            if kind == QtMsgType.QtFatalMsg:  # Qt aborts as soon as this returns
                print(f"neargpu: {if_it_cannot_start}", file=sys.stderr, flush=True)
                os._exit(1)

        qInstallMessageHandler(explain)
        super().__init__(["NearGPU"])
        qInstallMessageHandler(None)
        self.setStyle("Fusion")  # the one style that takes a palette alike on every system
        self.setDesktopFileName("neargpu")
        self.setQuitOnLastWindowClosed(False)  # the event loop must outlive the window

    def event(self, event: QEvent) -> bool:
        if event.type() != QEvent.Type.Quit:
            return super().event(event)
        self.asked_to_quit.emit()
        return True
