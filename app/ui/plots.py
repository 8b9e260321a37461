"""A live plot of two series over the last minute."""

from collections.abc import Sequence
from typing import Any

import pyqtgraph
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QSizePolicy

from ..protocol.control import HISTORY_S
from .theme import COLOURS
from .widgets import Card, Text, column, row

_HEADROOM = 1.15


class Plot(Card):
    """`series` maps each name to its colour. The first is filled."""

    def __init__(self, title: str, series: dict[str, str], least_top: float) -> None:
        super().__init__()
        self._least_top = least_top
        self._plot = pyqtgraph.PlotWidget(background=COLOURS["card"], enableMenu=False)
        self._plot.setAccessibleName(title)
        self._plot.setMinimumSize(160, 130)
        self._plot.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self._plot.setMouseEnabled(False, False)
        self._plot.hideButtons()
        self._plot.setXRange(-HISTORY_S - 5, 4, padding=0)  # room for the labels at each end
        for side in ("left", "bottom"):
            axis = self._plot.getAxis(side)
            axis.setPen(pyqtgraph.mkPen(None))
            axis.setTextPen(COLOURS["muted"])
            axis.setTickPen(COLOURS["border"])
            axis.setStyle(maxTickLevel=0, tickLength=0, tickTextOffset=6)
        self._plot.getAxis("left").setGrid(255)
        self._plot.getAxis("left").setWidth(34)
        self._plot.getAxis("left").setZValue(-1000)
        self._plot.getAxis("bottom").setTicks([[(-HISTORY_S, f"−{HISTORY_S} s"), (-30, "−30 s"), (0, "now")]])
        self.curves: dict[str, Any] = {}
        legend = []
        for name, colour in series.items():
            fill = QColor(COLOURS[colour])
            fill.setAlpha(45)
            filled = {} if self.curves else {"fillLevel": 0, "brush": fill}
            self.curves[name] = self._plot.plot(
                pen=pyqtgraph.mkPen(COLOURS[colour], width=1.6), antialias=True, **filled
            )
            legend.append(Text(style="muted"))
            legend[-1].say(name, colour)
        body = column(row(Text(title, "caption"), None, *legend), self._plot)
        body.setStretch(1, 1)
        self.fill(body)

    def show_series(self, ages_s: Sequence[float], *series: Sequence[float]) -> None:
        for curve, values in zip(self.curves.values(), series, strict=True):
            curve.setData([-min(max(age, 0), HISTORY_S) for age in ages_s], list(values))
        highest = max((value for values in series for value in values), default=0.0)
        self._plot.setYRange(0, max(highest * _HEADROOM, self._least_top), padding=0.05)
