"""The two figures that are drawn by hand, since there may be fifty of each."""

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QWidget

from .theme import COLOURS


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
