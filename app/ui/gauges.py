"""A bar of coloured shares."""

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent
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
