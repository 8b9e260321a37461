"""Text, buttons and cards."""

import html
import time
from collections.abc import Callable
from typing import TypeVar

from PySide6.QtCore import QEvent, QSize, Qt, QTimer
from PySide6.QtGui import (
    QFocusEvent,
    QGuiApplication,
    QHelpEvent,
    QKeyEvent,
    QKeySequence,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QShortcut,
)
from PySide6.QtWidgets import (
    QApplication,
    QFrame,
    QLabel,
    QLineEdit,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QToolTip,
    QWidget,
)
from shiboken6 import isValid

from .layouts import Item, column
from .model import Model, Work

W = TypeVar("W", bound=QWidget)

MIDDLE = Qt.TextElideMode.ElideMiddle  # for names, which mostly differ at their ends

_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignAbsolute | Qt.AlignmentFlag.AlignVCenter
_COPIED_MS = 1500
_BY_KEYBOARD = (Qt.FocusReason.TabFocusReason, Qt.FocusReason.BacktabFocusReason)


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


def explained(widget: W, tip: str) -> W:
    """Give a widget a tooltip, and return it."""
    widget.setToolTip(plain_tip(tip) if tip else "")
    return widget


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

    def __init__(self, text: str = "", style: str = "", cut: Qt.TextElideMode = Qt.TextElideMode.ElideRight) -> None:
        super().__init__(text, style)
        self.cut = cut

    def minimumSizeHint(self) -> QSize:
        return QSize(10, super().minimumSizeHint().height())

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ToolTip and isinstance(event, QHelpEvent) and not self.toolTip():
            QToolTip.showText(event.globalPos(), plain_tip(self.text()) if self.text() else "", self)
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
        self._changed_at = 0.0
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setObjectName("link" if style == "link" else "")
        self.setProperty("primary", style == "primary")
        self.setAutoDefault(False)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)  # so that only the keyboard leaves a ring
        self.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        self.clicked.connect(lambda: self.ready and clicked())
        if keys:
            self.setShortcut(QKeySequence(keys))
            self.setToolTip(self.shortcut().toString(QKeySequence.SequenceFormat.NativeText))

    @property
    def ready(self) -> bool:
        """A button that has just changed its meaning ignores a click, which was meant for what it was."""
        return not self.busy and time.monotonic() - self._changed_at > QApplication.doubleClickInterval() / 1000

    def rename(self, text: str) -> None:
        if text != self.text():
            self._changed_at = time.monotonic() if self.text() and self.isVisible() else 0.0
            self.relabel(text)

    def relabel(self, text: str) -> None:
        """Change its words, and not what it does."""
        keys = self.shortcut()  # which a new text clears
        self.setText(text)
        self.setShortcut(keys)

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        """The second click of two is no click, even if this button has only just come under the pointer."""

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


class ActionButton(Button):
    """A button whose words and work follow the state of what it stands beside. With no work it is hidden."""

    def __init__(self, model: Model) -> None:
        super().__init__("", lambda: self.work(model, self._work()) if self._work else None)
        self._work: Callable[[], Work] | None = None

    def offer(self, text: str, work: Callable[[], Work] | None, about: str, primary: bool = False) -> None:
        self._work = work
        self.rename(text)
        self.setAccessibleName(f"{text}: {about}")
        show_if(self, work)
        restyle(self, "primary", primary)


class CopyButton(Button):
    def __init__(self, text: str, content: Callable[[], str], keys: str = "", style: str = "") -> None:
        super().__init__(text, self._copy, style, keys)
        self._text, self._content = text, content

    def _copy(self) -> None:
        QGuiApplication.clipboard().setText(self._content())
        self.setFixedWidth(self.width())
        self.relabel("Copied")
        QTimer.singleShot(_COPIED_MS, self, lambda: self.relabel(self._text))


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


class Choice(Card):
    """One of several, of which a panel shows the selected. Tab stops only at that one, and arrows reach the others."""

    def __init__(self, chosen: Callable[[], None]) -> None:
        super().__init__()
        self.selected: bool | None = None
        self._chosen = chosen

    def set_selected(self, selected: bool) -> None:
        if selected != self.selected:
            self.selected = selected
            restyle(self, "selected", selected)
            self.setFocusPolicy(Qt.FocusPolicy.StrongFocus if selected else Qt.FocusPolicy.ClickFocus)
            for button in self.findChildren(Button):
                button.setFocusPolicy(Qt.FocusPolicy.TabFocus if selected else Qt.FocusPolicy.NoFocus)

    def focusInEvent(self, event: QFocusEvent) -> None:
        if event.reason() in (*_BY_KEYBOARD, Qt.FocusReason.MouseFocusReason, Qt.FocusReason.OtherFocusReason):
            restyle(self, "keyed", event.reason() in _BY_KEYBOARD)
            self._chosen()
        super().focusInEvent(event)


def add_arrow_keys(area: QScrollArea, choices: Callable[[], list[Choice]]) -> None:
    def move(step: int) -> None:
        if listed := choices():
            at = next((at + step for at, each in enumerate(listed) if each.selected), 0)
            (choice := listed[min(max(at, 0), len(listed) - 1)]).setFocus(Qt.FocusReason.TabFocusReason)
            area.ensureWidgetVisible(choice, 0, 0)

    for key, step in (("Up", -1), ("Down", 1)):
        arrow = QShortcut(QKeySequence(key), area, lambda step=step: move(step))
        arrow.setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)
