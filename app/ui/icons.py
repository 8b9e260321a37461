"""The icon, which Qt draws from its SVG at whatever size a screen asks for."""

import functools

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QIcon, QPainter, QPen, QPixmap
from PySide6.QtSvg import QSvgRenderer

from .theme import SCHEMES, resource

_SIZES = (16, 22, 24, 32, 48, 64, 128, 256)


@functools.cache
def icon(badge: str | None = None) -> QIcon:
    """Draw the icon, with a dot of the colour `badge` in its corner."""
    renderer, made, colours = QSvgRenderer(resource("icon.svg")), QIcon(), SCHEMES["dark"]
    for size in _SIZES:
        picture = QPixmap(size, size)
        picture.fill(Qt.GlobalColor.transparent)
        with QPainter(picture) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            renderer.render(painter)
            if badge is not None:
                painter.setPen(QPen(QColor(colours["page"]), size / 16))
                painter.setBrush(QColor(colours[badge]))
                painter.drawEllipse(QRectF(0.44 * size, 0.44 * size, 0.52 * size, 0.52 * size))
        made.addPixmap(picture)
    return made
