"""The card of a pool: its progress, and its devices together, each with its share of the work."""

import functools
from collections.abc import Callable

from PySide6.QtCore import Qt
from PySide6.QtGui import QMouseEvent
from PySide6.QtWidgets import QGridLayout, QSizePolicy, QWidget

from ...api import formatting
from ...api.records import PoolDevice, PoolFigures
from ..gauges import Bar
from ..layouts import row
from ..model import Model
from ..widgets import Button, Card, Name, Text, plain_tip, show_if

_ONE_COLUMN = 4  # devices at most, on a wide panel


def _cell(widest: str, style: str = "") -> Text:
    """Make a cell with room for `widest`, so that rows line up and stand still while their figures change."""
    cell = Text(style=style)
    cell.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
    cell.ensurePolished()
    cell.setMinimumWidth(cell.fontMetrics().horizontalAdvance(widest) + 4)
    return cell


class DeviceRow(QWidget):
    """One device's share of the work. A click turns the panel to it, as its line does for the keyboard."""

    def __init__(self, clicked: Callable[[], None]) -> None:
        super().__init__()
        self.title, self.bar = Name(style="mark"), Bar(8)
        self.state, self.done, self.share = _cell("reconnecting", "muted"), _cell("00,000"), _cell("100%", "muted")
        self._clicked = clicked
        self.title.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.setLayout(row(self.title, self.state, self.bar, self.done, self.share, spacing=8, stretch=[0, 2]))
        self.setCursor(Qt.CursorShape.PointingHandCursor)

    def show_device(self, device: PoolDevice, title: str, most: int, selected: bool) -> None:
        trouble = formatting.pool_trouble(device)
        self.title.say(title, "blue" if selected else "")
        self.state.say(trouble or formatting.pool_pace(device) or "", "amber" if trouble else "")
        self.bar.show_shares([(device.done / (most or 1), "grey" if trouble else "blue")])
        self.done.setText(f"{device.done:,}")
        self.share.setText(f"{device.share:.0%}")
        self.setAccessibleName(formatting.pool_device(device))
        self.setToolTip(plain_tip(self.accessibleName()))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._clicked()


class PoolCard(Card):
    def __init__(self, model: Model, pool_id: str) -> None:
        super().__init__()
        self.title, self.summary, self.progress = Name(style="title"), Name(style="muted"), Bar(12)
        self.count = Text(style="caption")
        self.dismiss = Button("Dismiss", lambda: model.dismiss_pool(pool_id), "link")
        self.rows: dict[str, DeviceRow] = {}
        self._model = model
        self._placed: tuple[list[str], int] = [], 0
        self._grid = QGridLayout()
        self._grid.setContentsMargins(0, 4, 0, 0)
        self._grid.setHorizontalSpacing(28)
        self._grid.setVerticalSpacing(6)
        heading = row(self.title, self.summary, self.count, self.dismiss, stretch=[1])
        self.fill(heading, self.progress, self._grid, spacing=8)

    def show_pool(self, pool: PoolFigures, selected: str, narrow: bool) -> None:
        devices = {f"{each.peer_id}/{each.device}": each for each in pool.devices}
        columns = 1 if narrow or len(devices) <= _ONE_COLUMN else 2
        self._place(list(devices), columns)
        self.title.setText(f"Pool of {pool.program}")
        self.summary.setText(formatting.pool_standing(pool))
        self.count.setText(formatting.pool_progress(pool))
        colour = "green" if pool.running or pool.finished >= pool.total else "amber"
        self.progress.show_shares([(pool.finished / (pool.total or 1), colour)])
        self.progress.setAccessibleName(self.count.text())
        self.setAccessibleName(self.title.text())
        self.dismiss.setAccessibleName(f"Dismiss the pool of {pool.program}")
        show_if(self.dismiss, not pool.running)
        most, peers = max(each.done for each in pool.devices), [each.peer for each in pool.devices]
        for key, device in devices.items():
            where = device.peer if peers.count(device.peer) == 1 else f"{device.peer}/{device.device}"
            title = where if narrow or columns > 1 else formatting.joined(where, device.name)
            self.rows[key].show_device(device, title, most, key == selected)

    def _place(self, keys: list[str], columns: int) -> None:
        """Put the rows in the grid. A device never leaves a pool's account, so rows are only added."""
        if (keys, columns) != self._placed:
            self._placed, height = (keys, columns), -(-len(keys) // columns)
            for position, key in enumerate(keys):
                if key not in self.rows:
                    self.rows[key] = DeviceRow(functools.partial(self._model.select, key))
                self._grid.removeWidget(self.rows[key])
                self._grid.addWidget(self.rows[key], position % height, position // height)
            self._grid.setColumnStretch(0, 1)
            self._grid.setColumnStretch(1, columns - 1)
