"""A live plot of two series over the last minute."""

import math
from collections.abc import Sequence
from typing import Any

import pyqtgraph
from PySide6.QtCore import Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QSizePolicy

from ..api.records import HISTORY_S
from .layouts import column, row
from .theme import COLOURS
from .widgets import Card, Text

_GAP_S = 7.0  # longer than between any two probes: nothing was measured, so no line is drawn

Values = Sequence[float | None]


def _round_up(value: float) -> float:
    """Return a top for the axis that halves into a round number."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10) if step * power >= value)


class Plot(Card):
    """A card that plots `series`, which maps each name to its colour. The first is filled."""

    def __init__(self, title: str, series: dict[str, str], least_top: float) -> None:
        super().__init__()
        self._least_top, self._top = least_top, 0.0
        self._series = series
        self._shown: object = None
        self._plot = pyqtgraph.PlotWidget(enableMenu=False)
        self._plot.setAccessibleName(f"Plot of {title}")
        for part in (self._plot, self._plot.viewport()):
            part.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self._plot.setMinimumSize(160, 105)
        self._plot.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self._plot.setMouseEnabled(False, False)
        self._plot.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)  # the wheel scrolls the panel
        self._plot.hideButtons()
        self._plot.setXRange(-HISTORY_S - 5, 4, padding=0)  # room for the labels at each end
        for side in ("left", "bottom"):
            self._plot.getAxis(side).setStyle(maxTickLevel=0, tickLength=0, tickTextOffset=6)
        self._plot.getAxis("left").setGrid(255)
        self._plot.getAxis("left").setWidth(38)
        self._plot.getAxis("left").setZValue(-1000)
        self._plot.getAxis("bottom").setTicks([[(-HISTORY_S, f"−{HISTORY_S} s"), (-30, "−30 s"), (0, "now")]])
        self.curves: dict[str, Any] = {name: pyqtgraph.PlotCurveItem() for name in series}
        legend = [Text(style="muted") for _ in series]
        for text, (name, colour) in zip(legend, series.items(), strict=True):
            self._plot.addItem(self.curves[name], ignoreBounds=True)
            text.say(name, colour)
        self.fill(column(row(Text(title, "caption"), None, *legend), self._plot, stretch=[1]))
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.recolour()

    def recolour(self) -> None:
        self._plot.setBackground(COLOURS["card"])
        for side in ("left", "bottom"):
            axis = self._plot.getAxis(side)
            axis.setPen(pyqtgraph.mkPen(None))
            axis.setTextPen(COLOURS["muted"])
            axis.setTickPen(COLOURS["border"])
        for name, colour in self._series.items():
            self.curves[name].setPen(pyqtgraph.mkPen(COLOURS[colour], width=1.6))
        name, colour = next(iter(self._series.items()))
        fill = QColor(COLOURS[colour])
        fill.setAlpha(40)
        self.curves[name].setBrush(fill)
        self.curves[name].setFillLevel(0)

    def show_series(self, ages_s: Sequence[float], *series: Values) -> None:
        highest = max((value or 0.0 for values in series for value in values), default=0.0)
        if highest == 0 and self._shown == series:  # a flat line looks the same a second later
            return
        self._shown = series
        for curve, values in zip(self.curves.values(), series, strict=True):
            xs: list[float] = []
            ys: list[float] = []
            for age_s, value in zip(ages_s, values, strict=True):
                x = -min(max(age_s, 0), HISTORY_S)
                if xs and x - xs[-1] > _GAP_S:
                    xs, ys = [*xs, x], [*ys, math.nan]
                xs.append(x)
                ys.append(math.nan if value is None else value)
            curve.setData(xs, ys, connect="finite", antialias=True)
        if (top := _round_up(max(highest, self._least_top))) != self._top:
            self._top = top
            self._plot.setYRange(0, top, padding=0.1)
            self._plot.getAxis("left").setTicks([[(value, f"{value:g}") for value in (0, top / 2, top)]])
