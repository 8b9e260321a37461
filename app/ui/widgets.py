"""Text, buttons and cards."""

import html
from collections.abc import Callable

from PySide6.QtCore import QEvent, QSize, Qt, QTimer
from PySide6.QtGui import QGuiApplication, QHelpEvent, QKeyEvent, QKeySequence, QPainter, QPaintEvent
from PySide6.QtWidgets import QFrame, QLabel, QLineEdit, QPushButton, QSizePolicy, QToolTip, QWidget
from shiboken6 import isValid

from .layouts import Item, column
from .model import Model, Work

_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignAbsolute | Qt.AlignmentFlag.AlignVCenter
_COPIED_MS = 1500


def restyle(widget: QWidget, name: str, value: object) -> None:
    """Set a property that the style sheet selects on."""
    if (widget.property(name) or None) != (value or None):
        widget.setProperty(name, value)
        widget.style().unpolish(widget)
        widget.style().polish(widget)
        widget.update()


def show_if(widget: QWidget, wanted: object) -> None:
    if widget.isHidden() == bool(wanted) or not wanted:
        widget.setVisible(bool(wanted))


def plain_tip(text: str) -> str:
    """Return HTML that says exactly `text`, since a tooltip would otherwise guess whether it is HTML."""
    return f"<qt>{html.escape(text)}</qt>"


class Text(QLabel):
    """A label that shows only plain text, since names come from other machines."""

    def __init__(self, text: str = "", style: str = "", wrap: bool = False) -> None:
        super().__init__()
        self.setObjectName(style)
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setAlignment(_LEFT)
        self.setWordWrap(wrap)
        self.setText(text)
        if wrap:
            self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
            self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            self.setMinimumWidth(10)

    def say(self, text: str, tone: str = "") -> None:
        self.setText(text)
        restyle(self, "tone", tone)

    def say_or_hide(self, text: str | None, tone: str = "") -> None:
        self.say(text or "", tone)
        show_if(self, text)


class Name(Text):
    """One line that is shortened if it does not fit. Its tooltip has the whole."""

    cut = Qt.TextElideMode.ElideRight

    def minimumSizeHint(self) -> QSize:
        return QSize(10, super().minimumSizeHint().height())

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ToolTip and isinstance(event, QHelpEvent):
            QToolTip.showText(event.globalPos(), plain_tip(self.text()), self)
            return True
        return super().event(event)

    def paintEvent(self, event: QPaintEvent) -> None:
        shortened = self.fontMetrics().elidedText(self.text(), self.cut, self.width() + 1)
        with QPainter(self) as painter:
            painter.drawText(self.rect(), self.alignment(), shortened)


class Button(QPushButton):
    """A push button whose `style` is empty, "primary" or "link"."""

    def __init__(self, text: str, clicked: Callable[[], object], style: str = "", keys: str = "") -> None:
        super().__init__(text)
        self.busy = False
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setObjectName("link" if style == "link" else "")
        self.setProperty("primary", style == "primary")
        self.setAutoDefault(False)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)  # so that only the keyboard leaves a ring
        self.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        self.clicked.connect(lambda: self.busy or clicked())
        if keys:
            self.setShortcut(QKeySequence(keys))
            self.setToolTip(self.shortcut().toString(QKeySequence.SequenceFormat.NativeText))

    def work(self, model: Model, work: Work) -> None:
        """Ignore clicks until `work` is done. A disabled button would lose the keyboard's focus."""

        async def once() -> None:
            try:
                await work
            finally:
                if isValid(self):  # its card or dialog may have gone meanwhile
                    self._set_busy(False)

        self._set_busy(True)
        model.spawn(once())

    def _set_busy(self, busy: bool) -> None:
        self.busy = busy
        restyle(self, "busy", busy)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.click()
        else:
            super().keyPressEvent(event)


class WorkButton(Button):
    """A button whose click starts `work`, and which is busy until that is done."""

    def __init__(self, text: str, model: Model, work: Callable[[], Work], style: str = "", keys: str = "") -> None:
        super().__init__(text, lambda: self.work(model, work()), style, keys)


class CopyButton(Button):
    def __init__(self, text: str, content: Callable[[], str], keys: str = "") -> None:
        super().__init__(text, self._copy, keys=keys)
        self._text, self._content = text, content

    def _copy(self) -> None:
        QGuiApplication.clipboard().setText(self._content())
        self.setFixedWidth(self.width())
        self._rename("Copied")
        QTimer.singleShot(_COPIED_MS, self, lambda: self._rename(self._text))

    def _rename(self, text: str) -> None:
        keys = self.shortcut()  # which a new text clears
        self.setText(text)
        self.setShortcut(keys)


def field(name: str, text: str = "", hint: str = "") -> QLineEdit:
    made = QLineEdit(text)
    made.setAccessibleName(name)
    made.setPlaceholderText(hint)
    made.setCursorPosition(0)
    return made


class Card(QFrame):
    def fill(self, *items: Item, spacing: int = 6) -> "Card":
        self.setObjectName("card")
        layout = column(*items, spacing=spacing)
        layout.setContentsMargins(16, 12, 16, 12)
        self.setLayout(layout)
        return self
