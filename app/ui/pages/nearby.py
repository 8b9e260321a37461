"""The Nearby page: the table of the neighbours' devices, and the panel of the selected one."""

from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QWidget

from ...text import counted, folded
from ..dialogs.address import AddressDialog
from ..dialogs.groups import GroupsDialog
from ..dialogs.troubleshoot import TroubleshootDialog
from ..layouts import column, holder, row, scrolling
from ..model import Model
from ..nearby import Nearby
from ..widgets import Button, Card, Name, Text, explained, field, show_if
from .panel import Panel
from .table import HEAD_HEIGHT, LINE_HEIGHT, Table

_NARROW = 820  # pixels
_LINES = range(2, 13)  # that the table may be high
_FOR_THE_REST = 170  # pixels, for the heading and the top of the panel
_STEPS = {
    "To borrow a GPU": "Ask its owner to open NearGPU and click Share. It appears here within seconds. Click Attach, "
    "and your PyTorch and CuPy programs, or a language model, run on it.",
    "To lend yours": "Click Share, at the top. Nobody can use it until you have typed the six digits that their "
    "screen shows, and you can take it back at any time.",
}


class Nobody(Card):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.address = Text(style="muted", wrap=True)
        self.troubleshoot = Button("Find out why", lambda: TroubleshootDialog(self.window(), model))
        steps = [column(Text(title, "title"), Text(how, wrap=True)) for title, how in _STEPS.items()]
        self.fill(*steps, row(self.address, self.troubleshoot, stretch=[0]), spacing=16)


def _is_aside(nearby: Nearby) -> bool:
    return nearby.device is not None and not (nearby.device.is_gpu or nearby.attached or nearby.activity)


def _summary(listed: list[Nearby]) -> str:
    offered = [each for each in listed if each.device]
    if not offered:
        return "Nobody nearby is sharing"
    noun = "GPU" if all(each.device and each.device.is_gpu for each in offered) else "device"
    free = sum(each.state.word == "Free" for each in offered)
    return f"{free} of {counted(len(offered), noun)} {'is' if 1 in (free, len(offered)) else 'are'} free"


class NearbyPage(QWidget):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.heading, self.search = Name("Starting…", "title"), field("Search the neighbours", hint="Search")
        self.unfold = Button("", self._turn_the_fold, "link")
        self.groups = Button("Group…", lambda: GroupsDialog(self.window(), model))
        self.add = Button("Add a computer…", lambda: AddressDialog(self.window(), model), keys="Ctrl+N")
        self.table, self.nobody, self.panel = Table(model), Nobody(model), Panel(model)
        self._model, self._folded = model, True
        self._below = scrolling(column(self.panel))
        self._empty = holder(column(self.nobody, None))
        explained(self.groups, "Create or join a group, whose members borrow from one another with no pairing by hand")
        self.search.setFixedWidth(150)
        self.search.textChanged.connect(self.refresh)
        QShortcut(QKeySequence.StandardKey.Find, self, self.search.setFocus)
        top = row(self.heading, self.unfold, self.search, self.groups, self.add, spacing=8, stretch=[0])
        self.setLayout(column(top, self.table, self._empty, self._below, spacing=10, stretch=[2, 3]))

    def _turn_the_fold(self) -> None:
        self._folded = not self._folded
        self.refresh()

    def refresh(self) -> None:
        model, narrow = self._model, self.width() < _NARROW
        has_gpu = any(each.device and each.device.is_gpu for each in model.nearby)
        aside = {each.key for each in model.nearby if has_gpu and _is_aside(each)}
        words = folded(self.search.text()).split()
        unfolded = [each for each in model.nearby if not (self._folded and each.key in aside)]
        listed = [each for each in model.nearby if all(word in folded(each.label) for word in words)]
        self.heading.setText(_summary(unfolded) if model.snapshot else "Unknown" if model.node_problem else "Starting…")
        self.unfold.setText(f"Show {len(aside)} with no GPU" if self._folded else "Show only GPUs")
        show_if(self.unfold, aside)
        self.table.show_devices(listed if words else unfolded, narrow)
        self._fit(len(unfolded))
        if model.snapshot is not None:
            where = ", ".join(model.snapshot.status.addresses[:3])
            self.nobody.address.setText(f"This computer is at {where}. Is someone sharing, and not listed?")
        for widget, wanted in (
            (self.table, model.nearby),
            (self._below, model.nearby),
            (self._empty, not model.nearby),
        ):
            show_if(widget, wanted)
        if (selected := model.selected) is not None:
            self.panel.show_nearby(selected, narrow)

    def _fit(self, count: int) -> None:
        """The table grows with its list, but never moves the panel's buttons while the pointer is on them."""
        most = (self.height() - _FOR_THE_REST - HEAD_HEIGHT) // LINE_HEIGHT
        if not self._below.underMouse():
            lines = max(_LINES[0], min(count, most, _LINES[-1]))
            self.table.setFixedHeight(HEAD_HEIGHT + lines * LINE_HEIGHT)
