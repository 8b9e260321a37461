"""The window's message. It lies over a strip that is kept free for it, so that its coming moves nothing."""

from PySide6.QtWidgets import QWidget

from .dialogs.identity import IdentityDialog
from .layouts import row
from .model import Model
from .widgets import Button, Card, Text, WorkButton, restyle, show_if

STRIP_HEIGHT = 40

_MARGIN = 4
_COPIED = "Another machine may have the identity of this one, since NearGPU's folder has been copied."


class Banner(Card):
    def __init__(self, window: QWidget, model: Model) -> None:
        super().__init__(window)
        self.message = Text(wrap=True)
        self.restart = WorkButton("Start it again", model, model.restart_node, "link")
        self.settle = Button("Decide…", lambda: IdentityDialog(window, model), "link")
        self.dismiss = Button("Dismiss", lambda: model.tell(None), "link")
        self._window, self._model = window, model
        self._layout = row(self.message, self.restart, self.settle, self.dismiss, stretch=[0])
        self._layout.setContentsMargins(14, 5, 14, 5)
        self.setLayout(self._layout)
        self.setObjectName("banner")

    def refresh(self) -> None:
        model, window = self._model, self._window
        copied = _COPIED if model.snapshot and model.snapshot.status.identity_problem else None
        problem = model.node_problem or copied
        self.message.setText("\n".join(filter(None, [problem, model.message and model.message.text])))
        restyle(self, "good", bool(model.message and model.message.good and not problem))
        show_if(self.settle, copied)
        show_if(self.dismiss, model.message)
        show_if(self.restart, model.node_problem and model.restartable)
        show_if(self, self.message.text())
        if self.message.text():
            width = window.width() - 32
            height = max(self._layout.totalHeightForWidth(width), STRIP_HEIGHT - 2 * _MARGIN)
            self.setGeometry(16, window.height() - height - _MARGIN, width, height)
            self.raise_()
