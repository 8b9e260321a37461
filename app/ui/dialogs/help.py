"""The help that comes with the window, and its version."""

from PySide6.QtWidgets import QTextBrowser, QWidget

from ..model import Model
from ..theme import resource
from .base import Dialog


class HelpDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, version: str) -> None:
        super().__init__(parent, model, f"NearGPU {version}", "Close", "", width=680)
        self.text = QTextBrowser(openLinks=False)
        self.text.setAccessibleName("Help")
        self.text.setMarkdown(resource("help.md").decode())
        self._show(self.text, height=640)
        self.cancel.hide()
