"""What every dialog has: a heading, a line for errors, and its buttons."""

from PySide6.QtCore import QSize
from PySide6.QtWidgets import QDialog, QLayout, QWidget

from ...errors import Error
from ..layouts import Item, column, order_tabs, row
from ..model import Model, Work
from ..widgets import MIDDLE, Button, Name, Text, WorkButton


class Dialog(QDialog):
    """A dialog that runs `_confirmed` for its main button. It shows an error from that, and stays open."""

    def __init__(
        self, parent: QWidget, model: Model, heading: str, confirm: str, cancel: str, width: int = 480
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle("NearGPU")
        self.setAccessibleName(heading)
        self.setFixedWidth(width)
        self.heading = Name(heading, "heading", MIDDLE)
        self.message = Text(style="muted", wrap=True)
        self.confirm = WorkButton(confirm, model, self._answer, "primary")
        self.confirm.setDefault(True)
        self.cancel = Button(cancel, self.reject)
        self.closed = self.waiting = False
        self._model = model
        self._height: int | None = None
        self.finished.connect(self._on_finished)

    def _show(self, *items: Item, others: tuple[Button, ...] = (), height: int | None = None) -> None:
        """Lay the items out and open the dialog. Without a `height`, it is as tall as its text needs."""
        buttons = row(*others, None, self.cancel, self.confirm, spacing=8)
        layout = column(self.heading, *items, self.message, buttons, spacing=12)
        layout.setContentsMargins(24, 20, 24, 20)
        self.setLayout(layout)
        self.message.hide()
        self._height = height
        if height is not None:
            layout.setSizeConstraint(QLayout.SizeConstraint.SetNoConstraint)
            self.resize((self.screen().availableSize() - QSize(0, 60)).boundedTo(QSize(self.width(), height)))
        self._fit()
        order_tabs(self)
        self.open()

    def _say(self, message: str, tone: str = "") -> None:
        if not self.closed:
            self.message.say_or_hide(message, tone)
            self._fit()

    def _wait_for(self, message: str) -> None:
        """Take no more answers. A disabled button would pass the focus, and a second Enter, on to Cancel."""
        self.waiting = True
        self._say(message, "blue")

    async def _answer(self) -> None:
        if not self.waiting:
            await self._guarded(self._confirmed())

    def _fit(self) -> None:
        if self._height is None and (layout := self.layout()):
            layout.activate()
            self.resize(self.width(), max(layout.heightForWidth(self.width()), layout.minimumSize().height()))

    def _on_finished(self) -> None:
        self.closed = True
        self.deleteLater()

    def _done(self) -> None:
        if not self.closed:
            self.accept()

    async def _guarded(self, work: Work) -> None:
        try:
            await work
        except Error as error:
            if self.closed:
                raise
            self._say(str(error), "amber")

    async def _confirmed(self) -> None:
        self._done()
