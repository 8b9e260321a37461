"""Ways to arrange widgets, and the order in which the Tab key visits them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QBoxLayout, QHBoxLayout, QLayout, QScrollArea, QSizePolicy, QVBoxLayout, QWidget

W = TypeVar("W", bound=QWidget)
Item = QWidget | QLayout | None  # None stretches


def _fill(layout: QBoxLayout, items: Sequence[Item], spacing: int, stretch: Sequence[int]) -> QBoxLayout:
    layout.setSpacing(spacing)
    layout.setContentsMargins(0, 0, 0, 0)
    for item in items:
        if item is None:
            layout.addStretch(1)
        elif isinstance(item, QLayout):
            layout.addLayout(item)
        else:
            layout.addWidget(item)
    for position in stretch:
        layout.setStretch(position, 1)
    return layout


def row(*items: Item, spacing: int = 12, stretch: Sequence[int] = ()) -> QBoxLayout:
    """Lay items out side by side. `stretch` lists the positions of those that share any spare room."""
    return _fill(QHBoxLayout(), items, spacing, stretch)


def column(*items: Item, spacing: int = 6, stretch: Sequence[int] = ()) -> QBoxLayout:
    return _fill(QVBoxLayout(), items, spacing, stretch)


def slot(widget: QWidget, width: int) -> QWidget:
    """Keep a width for a widget, whatever it says and whether or not it shows. A style sheet would override its own."""
    widget.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
    (made := holder(row(widget))).setFixedWidth(width)
    return made


def cells(widgets: Sequence[QWidget], shares: Sequence[int], last: QWidget, last_width: int) -> QBoxLayout:
    """Lay out one line of a table. Its columns take those shares of the width, whatever they hold."""
    layout = row(*widgets, slot(last, last_width), spacing=10)
    for position, (widget, share) in enumerate(zip(widgets, shares, strict=True)):
        widget.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        layout.setStretch(position, share)
    return layout


def holder(layout: QLayout) -> QWidget:
    made = QWidget()
    made.setLayout(layout)
    return made


def scrolling(layout: QLayout, name: str = "") -> QScrollArea:
    """Put a layout in an area that scrolls. With a `name` for screen readers, Tab stops there."""
    area, inside = QScrollArea(), holder(layout)
    area.setWidget(inside)
    inside.setAutoFillBackground(False)
    area.setWidgetResizable(True)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    area.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)  # since its coming would move things
    (bar := area.verticalScrollBar()).setEnabled(False)
    bar.rangeChanged.connect(lambda _, most: bar.setEnabled(most > 0))
    area.setFocusPolicy(Qt.FocusPolicy.TabFocus if name else Qt.FocusPolicy.NoFocus)
    area.setAccessibleName(name)
    return area


class Stack(QWidget, Generic[W]):
    """A column with one widget per key. A widget stays for as long as its key, and so keeps focus and hover."""

    def __init__(self, make: Callable[[str], W], spacing: int = 12) -> None:
        super().__init__()
        self.widgets: dict[str, W] = {}
        self._make = make
        self._layout = column(spacing=spacing)
        self.setLayout(self._layout)
        self.hide()

    def arrange(self, keys: Sequence[str]) -> list[W]:
        if list(keys) != list(self.widgets):
            for key in self.widgets.keys() - set(keys):
                gone = self.widgets.pop(key)
                self._layout.removeWidget(gone)
                gone.hide()
                gone.deleteLater()
            self.widgets = {key: self.widgets.get(key) or self._make(key) for key in keys}
            for position, widget in enumerate(self.widgets.values()):
                if self._layout.indexOf(widget) != position:
                    self._layout.removeWidget(widget)
                    self._layout.insertWidget(position, widget)
            self.setVisible(bool(keys))
        return list(self.widgets.values())


def _in_reading_order(item: QWidget | QLayout | None) -> Iterator[QWidget]:
    if isinstance(item, QLayout):
        for child in map(item.itemAt, range(item.count())):
            yield from _in_reading_order((child.widget() or child.layout()) if child else None)
    elif item is not None:
        if item.focusPolicy().value & Qt.FocusPolicy.TabFocus.value:
            yield item
        yield from _in_reading_order(item.widget() if isinstance(item, QScrollArea) else item.layout())


def order_tabs(root: QWidget) -> None:
    """Make Tab follow the reading order. Qt's own is that of making, which puts a new card after everything else."""
    for first, second in itertools.pairwise(_in_reading_order(root)):
        QWidget.setTabOrder(first, second)
