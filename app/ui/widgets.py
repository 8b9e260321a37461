"""Small pieces that the views are built from."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from PySide6.QtCore import QPointF, QRectF, QSize, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QBoxLayout, QFrame, QHBoxLayout, QLabel, QLayout, QPushButton, QVBoxLayout, QWidget

from .theme import COLOURS

W = TypeVar("W", bound=QWidget)
Item = QWidget | QLayout | None  # None stretches


def restyle(widget: QWidget, name: str, value: object) -> None:
    """Set a property that the style sheet selects on."""
    if widget.property(name) != value:
        widget.setProperty(name, value)
        widget.style().unpolish(widget)
        widget.style().polish(widget)


class Text(QLabel):
    """Always plain text, since names come from other machines. One that is too long is shortened, or wraps."""

    def __init__(self, text: str = "", style: str = "", wrap: bool = False) -> None:
        super().__init__()
        self.setObjectName(style)
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(wrap)
        self.setText(text)
        if wrap:
            self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)

    def say(self, text: str, tone: str = "") -> None:
        self.setText(text)
        restyle(self, "tone", tone)

    def minimumSizeHint(self) -> QSize:
        return QSize(10, super().minimumSizeHint().height())

    def paintEvent(self, event: QPaintEvent) -> None:
        if self.wordWrap() or self.sizeHint().width() <= self.width():
            super().paintEvent(event)
            return
        shortened = self.fontMetrics().elidedText(self.text(), Qt.TextElideMode.ElideRight, self.width())
        with QPainter(self) as painter:
            painter.drawText(self.rect(), self.alignment(), shortened)


def button(text: str, clicked: Callable[[], object], style: str = "") -> QPushButton:
    made = QPushButton(text)
    made.setCursor(Qt.CursorShape.PointingHandCursor)
    made.setObjectName("link" if style == "link" else "")
    made.setProperty("primary", style == "primary")
    made.clicked.connect(lambda: clicked())
    return made


def _fill(layout: QBoxLayout, items: Sequence[Item], spacing: int) -> QBoxLayout:
    layout.setSpacing(spacing)
    layout.setContentsMargins(0, 0, 0, 0)
    for item in items:
        if item is None:
            layout.addStretch(1)
        elif isinstance(item, QLayout):
            layout.addLayout(item)
        else:
            layout.addWidget(item)
    return layout


def row(*items: Item, spacing: int = 12) -> QBoxLayout:
    return _fill(QHBoxLayout(), items, spacing)


def column(*items: Item, spacing: int = 6) -> QBoxLayout:
    return _fill(QVBoxLayout(), items, spacing)


class Card(QFrame):
    def fill(self, *items: Item, spacing: int = 6) -> "Card":
        self.setObjectName("card")
        layout = column(*items, spacing=spacing)
        layout.setContentsMargins(16, 12, 16, 12)
        self.setLayout(layout)
        return self


class Stack(QWidget, Generic[W]):
    """A column with one widget per key. A widget stays for as long as its key, and so keeps focus and hover."""

    def __init__(self, make: Callable[[str], W], spacing: int = 12) -> None:
        super().__init__()
        self.widgets: dict[str, W] = {}
        self._make = make
        self._layout = column(spacing=spacing)
        self.setLayout(self._layout)

    def arrange(self, keys: Sequence[str]) -> list[W]:
        for key in self.widgets.keys() - set(keys):
            gone = self.widgets.pop(key)
            self._layout.removeWidget(gone)
            gone.hide()
            gone.deleteLater()
        for position, key in enumerate(keys):
            if key not in self.widgets:
                self.widgets[key] = self._make(key)
            if self._layout.indexOf(self.widgets[key]) != position:
                self._layout.removeWidget(self.widgets[key])
                self._layout.insertWidget(position, self.widgets[key])
        self.setVisible(bool(keys))
        return [self.widgets[key] for key in keys]


class Bar(QWidget):
    """Coloured shares of a whole, on a track."""

    def __init__(self, height: int) -> None:
        super().__init__()
        self.shares: list[tuple[float, str]] = []
        self.setFixedHeight(height)

    def show_shares(self, shares: list[tuple[float, str]]) -> None:
        if shares != self.shares:
            self.shares = shares
            self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor(COLOURS["border"]))
            painter.drawRoundedRect(self.rect(), 3, 3)
            left = 0.0
            for share, colour in self.shares:
                width = share * (self.width() + 2)
                if width > 2.5:
                    painter.setBrush(QColor(COLOURS[colour]))
                    painter.drawRoundedRect(QRectF(left, 0, width - 2, self.height()), 3, 3)
                left += width


class Sparkline(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._values: list[float] = []
        self._colour = "green"
        self.setFixedSize(110, 20)

    def show_values(self, values: list[float], colour: str) -> None:
        if (values, colour) != (self._values, self._colour):
            self._values, self._colour = values, colour
            self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        if len(self._values) < 2:
            return
        step, scale = self.width() / (len(self._values) - 1), (self.height() - 3) / (max(self._values) or 1)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(QColor(COLOURS[self._colour]), 1.4))
            painter.drawPolyline(
                [QPointF(at * step, self.height() - 1 - y * scale) for at, y in enumerate(self._values)]
            )
