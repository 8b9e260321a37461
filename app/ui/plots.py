"""Live plots over time: of two lines, or of shares that are stacked."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import pyqtgraph
from PySide6.QtCore import QEvent, Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QSizePolicy

from ..api.records import HISTORY_S
from ..protocol.times import format_duration
from .layouts import column, row
from .theme import COLOURS
from .widgets import MIDDLE, Card, Name, Text, explained

_GAP_S = 7.0  # longer than between any two probes: nothing was measured, so no line is drawn

Values = Sequence[float | None]


def _round_up(value: float) -> float:
    """Return a top for the axis that halves into a round number."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10) if step * power >= value)


class Plot(Card):
    """A card that plots `series`, which maps each name to its colour. The first is filled."""

    def __init__(self, title: str, tip: str, series: dict[str, str], least_top: float, span_s: int = HISTORY_S) -> None:
        super().__init__()
        self.curves: dict[str, Any] = {}
        self._least_top, self._top = least_top, 0.0
        self._series: dict[str, str] = {}
        self._shown: object = None
        self._coloured_for = ""
        self._plot = pyqtgraph.PlotWidget(enableMenu=False)
        self._plot.setAccessibleName(f"Plot of {title}")
        for part in (self._plot, self._plot.viewport()):
            part.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self._plot.setMinimumSize(160, 105)
        self._plot.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self._plot.setMouseEnabled(False, False)
        self._plot.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)  # the wheel scrolls the panel
        self._plot.hideButtons()
        for side in ("left", "bottom"):
            self._plot.getAxis(side).setStyle(maxTickLevel=0, tickLength=0, tickTextOffset=6)
        self._plot.getAxis("left").setGrid(255)
        self._plot.getAxis("left").setWidth(38)
        self._plot.getAxis("left").setZValue(-1000)
        self._legend = row(spacing=10)
        self.fill(column(row(Text(title, "caption"), None, self._legend), self._plot, stretch=[1]))
        explained(self, tip).setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.set_span(span_s, [f"−{format_duration(span_s)}", f"−{format_duration(span_s / 2)}", "now"])
        self._set_series(series)

    def set_span(self, span_s: float, labels: list[str]) -> None:
        """Show that many seconds, with labels for the start, the middle and the end."""
        self._span_s = span_s
        self._plot.setXRange(-1.1 * span_s, 0.1 * span_s, padding=0)  # room for the labels at each end
        self._plot.getAxis("bottom").setTicks([[*zip((-span_s, -span_s / 2, 0), labels, strict=True)]])

    def _set_series(self, series: dict[str, str]) -> None:
        for curve in self.curves.values():
            self._plot.removeItem(curve)
        while (item := self._legend.takeAt(0)) and (label := item.widget()):
            label.deleteLater()
        self._series, self._coloured_for, self._shown = series, "", None
        self.curves = {name: pyqtgraph.PlotCurveItem() for name in series}
        for depth, (name, colour) in enumerate(series.items()):
            self._plot.addItem(self.curves[name], ignoreBounds=True)
            self.curves[name].setZValue(-depth)
            self._legend.addWidget(label := Name(style="muted", cut=MIDDLE))
            label.say(name, colour)
        self._recolour()

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.StyleChange and self.curves:
            self._recolour()
        super().changeEvent(event)

    def _recolour(self) -> None:
        if self._coloured_for == COLOURS["card"]:
            return
        self._coloured_for = COLOURS["card"]
        self._plot.setBackground(COLOURS["card"])
        for side in ("left", "bottom"):
            axis = self._plot.getAxis(side)
            axis.setPen(pyqtgraph.mkPen(None))
            axis.setTextPen(COLOURS["muted"])
            axis.setTickPen(COLOURS["border"])
        for position, (name, colour) in enumerate(self._series.items()):
            self.curves[name].setPen(pyqtgraph.mkPen(COLOURS[colour], width=1.6))
            if (fill := self._fill(position, QColor(COLOURS[colour]))) is not None:
                self.curves[name].setBrush(fill)
                self.curves[name].setFillLevel(0)

    def _fill(self, position: int, colour: QColor) -> QColor | None:
        colour.setAlpha(40)
        return None if position else colour

    def show_series(self, ages_s: Sequence[float], *series: Values) -> None:
        highest = max((value or 0.0 for values in series for value in values), default=0.0)
        if highest == 0 and self._shown == series:  # a flat line looks the same a second later
            return
        self._shown, gap_s = series, max(_GAP_S, self._span_s / 50)
        for curve, values in zip(self.curves.values(), series, strict=True):
            xs: list[float] = []
            ys: list[float] = []
            for age_s, value in zip(ages_s, values, strict=True):
                x = -min(max(age_s, 0), self._span_s)
                if xs and x - xs[-1] > gap_s:
                    xs, ys = [*xs, x], [*ys, math.nan]
                xs.append(x)
                ys.append(math.nan if value is None else value)
            curve.setData(xs, ys, connect="finite", antialias=True)
        if (top := self._top_for(highest)) != self._top:
            self._top = top
            self._plot.setYRange(0, top, padding=0.1)
            self._plot.getAxis("left").setTicks([[(value, f"{value:.3g}") for value in (0, top / 2, top)]])

    def _top_for(self, highest: float) -> float:
        return _round_up(max(highest, self._least_top))


class StackedPlot(Plot):
    """Shares of a whole, each on top of those before it."""

    def __init__(self, title: str, tip: str, span_s: int) -> None:
        super().__init__(title, tip, {}, 1.0, span_s)

    def _fill(self, position: int, colour: QColor) -> QColor:
        """Opaque, since each share covers the part of the next that is beneath it."""
        card = QColor(COLOURS["card"])
        mixed = zip(colour.getRgbF()[:3], card.getRgbF()[:3], strict=True)  # type: ignore[index]
        return QColor.fromRgbF(*(0.35 * own + 0.65 * paper for own, paper in mixed))

    def _top_for(self, highest: float) -> float:
        return self._least_top

    def show_shares(
        self, ages_s: Sequence[float], shares: Mapping[str, Values], colours: Sequence[str], whole: float
    ) -> None:
        if [*shares] != [*self._series]:
            self._set_series(dict(zip(shares, colours, strict=True)))
        self._least_top = whole
        self.show_series(ages_s, *itertools.accumulate(shares.values(), _added))


def _added(below: Values, above: Values) -> Values:
    return [None if one is None or other is None else one + other for one, other in zip(below, above, strict=True)]
