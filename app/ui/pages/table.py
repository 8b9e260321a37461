"""The table of the neighbours' devices: a line each, which says whether it can be used now."""

from collections.abc import Callable

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QWidget

from ...api import actions, formatting
from ...protocol.limits import WAKE_S
from ..dialogs.attaching import attach, detach
from ..layouts import Stack, cells, column, holder, scrolling
from ..model import Model, Work
from ..nearby import Nearby
from ..widgets import MIDDLE, ActionButton, Card, Choice, Name, add_arrow_keys, explained, show_if

LINE_HEIGHT, HEAD_HEIGHT = 28, 36

_SLOW_MS = 3.0  # Wi-Fi rather than a cable
_BUTTON_WIDTH, _BAR_WIDTH = 72, 12
_COLUMNS = {  # each with its share of the width, and its meaning
    "Computer": (19, "The computer that lends it"),
    "GPU": (20, "Its name, as its computer gives it"),
    "State": (15, "Whether a program could start on it now. Attached means that your programs use it"),
    "Free for you": (18, "The memory that you could take now, and the most that its owner lends"),
    "Load": (6, "How busy it is, with its owner's own programs too"),
    "In use by": (14, "Who is borrowing it, and how many wait. Only a paired computer is told"),
    "Link": (9, "How long a message takes to get there and back. A cable takes under 1 ms"),
}
_SHARES = [share for share, _ in _COLUMNS.values()]
_SPARED = (4, 6)  # the columns that a narrow table goes without


class Line(Choice):
    def __init__(self, model: Model, key: str) -> None:
        super().__init__(lambda: model.select(key))
        self.owner, self.title, self.state = Name(cut=MIDDLE), Name(style="mark", cut=MIDDLE), Name(style="muted")
        self.memory, self.load, self.users, self.latency = (Name(style="muted") for _ in range(4))
        self.action = ActionButton(model)
        self.action.setObjectName("small")
        self.cells = [self.owner, self.title, self.state, self.memory, self.load, self.users, self.latency]
        self.shown: Nearby | None = None
        self._model = model
        layout = cells(self.cells, _SHARES, self.action, _BUTTON_WIDTH)
        layout.setContentsMargins(10, 0, 4, 0)
        self.setLayout(layout)
        self.setObjectName("line")
        self.setFixedHeight(LINE_HEIGHT)

    def show_nearby(self, nearby: Nearby, in_sight: bool) -> None:
        """Out of sight, it skips news that is only of figures."""
        if self.shown and (nearby is self.shown or (not in_sight and nearby.standing == self.shown.standing)):
            return
        self.shown, device, state = nearby, nearby.device, nearby.state
        failed = nearby.checked and nearby.checked.failure
        self.setAccessibleName(f"{nearby.label}: {state.word}")
        explained(self.owner, nearby.owner).setText(nearby.short_owner)
        self.title.say(nearby.title, "blue" if nearby.attached else "")
        words = formatting.joined("Failed a check" if failed else state.word, "attached" if nearby.attached else None)
        self.state.say(words, "amber" if failed else state.tone)
        self.memory.setText(formatting.usable(device) if device else "")
        load = device and device.utilization
        self.load.setText("" if device is None else formatting.UNKNOWN if load is None else f"{load:.0f}%")
        self.users.setText(nearby.users)
        rtt_ms = nearby.peer.rtt_ms
        self.latency.say(
            "" if rtt_ms is None else formatting.milliseconds(rtt_ms), "amber" * ((rtt_ms or 0) > _SLOW_MS)
        )
        text, work = self._offer(nearby)
        self.action.offer(text, work, nearby.label, primary=text == "Attach" and nearby.free)

    def show_gone(self) -> None:
        self.shown = None
        self.state.say("Gone")
        self.action.offer("", None, "")

    def _offer(self, nearby: Nearby) -> tuple[str, Callable[[], Work] | None]:
        model, peer = self._model, nearby.peer
        if peer.asleep:
            return "Wake", lambda: model.ask(actions.Wake(peer.id), WAKE_S + 5)
        if nearby.attached:
            return "Detach", lambda: detach(self.window(), model, nearby)
        if nearby.device is not None:
            return "Attach", lambda: attach(self.window(), model, nearby)
        return "Forget", (lambda: model.ask(actions.ForgetAddress(peer.remembered[0]))) if peer.remembered else None


class Table(Card):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.lines = Stack(lambda key: Line(model, key), spacing=0)
        self.area = scrolling(column(self.lines, None, spacing=0))
        self._titles = [explained(Name(title, "section"), tip) for title, (_, tip) in _COLUMNS.items()]
        self._model = model
        self._listed: list[Nearby] = []
        self._narrow = False
        self._soon = QTimer(self, singleShot=True, interval=5)
        self._soon.timeout.connect(lambda: self.show_devices(self._listed, self._narrow))
        self.area.verticalScrollBar().valueChanged.connect(lambda: self._soon.start())
        add_arrow_keys(self.area, lambda: [*self.lines.widgets.values()])
        head = cells(self._titles, _SHARES, QWidget(), _BUTTON_WIDTH)
        head.setContentsMargins(11, 0, 5 + _BAR_WIDTH, 0)
        (top := holder(head)).setFixedHeight(HEAD_HEIGHT - 10)
        self.fill(top, self.area, spacing=0)
        if layout := self.layout():
            layout.setContentsMargins(4, 4, 2, 4)

    def show_devices(self, listed: list[Nearby], narrow: bool) -> None:
        """Under the pointer each line keeps its place, even if its device has gone, and new ones come last."""
        self._listed, self._narrow, found = listed, narrow, {each.key: each for each in listed}
        left_out = {each.key for each in self._model.nearby} - found.keys()  # by the user's own search
        held = [key for key in self.lines.widgets if key not in left_out] if self.underMouse() else []
        keys = [*dict.fromkeys([*held, *found])]
        # A new line takes milliseconds, so each turn of the event loop makes only one.
        if later := {*[key for key in keys if key not in self.lines.widgets][1:]}:
            keys = [key for key in keys if key not in later]
            self._soon.start()
        selected, first = self._model.selected, self.area.verticalScrollBar().value() // LINE_HEIGHT
        in_sight = range(first, first + self.area.height() // LINE_HEIGHT + 2)
        for at, (key, line) in enumerate(zip(keys, self.lines.arrange(keys), strict=True)):
            line.set_selected(selected is not None and key == selected.key)
            line.show_nearby(found[key], at in in_sight) if key in found else line.show_gone()
        for shown in (self._titles, *(line.cells for line in self.lines.widgets.values())):
            for position in _SPARED:
                if shown[position].isHidden() != narrow:
                    show_if(shown[position], not narrow)
