"""Shows the picture that an example leaves, and follows it as it changes."""

from pathlib import Path

from PySide6.QtCore import QPoint, QRect, Qt, QTimer
from PySide6.QtGui import QImage, QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from ...store.runs import PICTURE
from ..runs import Run
from ..widgets import show_if

_LOOK_MS = 80


class Picture(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.image = QImage()
        self._path = Path()
        self._shown: object = None
        self._timer = QTimer(self, interval=_LOOK_MS)
        self._timer.timeout.connect(self._look)
        self.setAccessibleName("The example's picture")

    def show_run(self, run: Run) -> None:
        self._path = run.folder / PICTURE
        self._timer.start() if run.running and not run.record.folder else self._timer.stop()
        self._look()

    def _look(self) -> None:
        try:
            if self._shown == (version := (self._path, self._path.stat().st_mtime_ns)):
                return
            self._shown, self.image = version, QImage.fromData(self._path.read_bytes())
        except OSError:
            self._shown, self.image = None, QImage()
        show_if(self, not self.image.isNull())
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        place = QRect(QPoint(), self.image.size().scaled(self.size(), Qt.AspectRatioMode.KeepAspectRatio))
        place.moveCenter(self.rect().center())
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
            painter.drawImage(place, self.image)
