"""The owner's live panel for one device: its load and memory by person, who is on it, who waits, and the hours lent."""

import time

from PySide6.QtWidgets import QBoxLayout, QWidget

from ...api import actions, formatting, records
from ...protocol.devices import Device
from ...protocol.times import format_duration
from ...sizes import format_size
from ...text import counted
from ..dialogs.consent import ConsentDialog
from ..dialogs.loans import open_loans
from ..layouts import Stack, cells, column, holder, row
from ..model import Model
from ..plots import StackedPlot
from ..usage import MINE, OTHERS, SPAN_S, UNTOLD, memory_of
from ..widgets import MIDDLE, Button, Card, Name, Text, WorkButton, explained, show_if

_WEEK_S = 7 * 24 * 3600
_RECOUNT_S = 30.0
_TOTALS_SHOWN = 8
_COLOURS = "blue", "green", "purple", "teal"
_FIXED_COLOURS = {MINE: "grey", OTHERS: "rose", UNTOLD: "amber"}
_COLUMNS = {  # each with its share of the width, and its meaning
    "Who": (20, "The computer that is borrowing"),
    "Program": (26, "Its name, as the borrower gives it"),
    "Memory": (14, "What it holds of the device's memory"),
    "Load": (10, "How much of the device it keeps busy. Some drivers do not say"),
    "Data": (16, "What it sends and gets back over the network"),
    "Time": (12, "How long it has been borrowing"),
}
_SHARES = [share for share, _ in _COLUMNS.values()]
_END_WIDTH = 44
_STATES = {"reconnecting": "out of reach", "paused": "paused", "silent": "stopped"}


class BorrowerLine(QWidget):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.who, self.program = Name(style="mark", cut=MIDDLE), Name()
        self.memory, self.load, self.data, self.time = (Name(style="muted") for _ in range(4))
        self.end = Button("End…", self._ask, "link")
        self._model = model
        self._lease: records.Lease
        shown = self.who, self.program, self.memory, self.load, self.data, self.time
        self.setLayout(cells(shown, _SHARES, self.end, _END_WIDTH))

    def _ask(self) -> None:
        lease, model = self._lease, self._model
        question = f"End {lease.model or lease.program or 'the program'} of {lease.peer}?"
        risk, advice = "It loses all that it has on this device, at once.", "The other borrowers go on."
        ConsentDialog(
            self.window(), model, question, "End it", risk, advice, lambda: model.ask(actions.EndLease(lease.id))
        )

    def show_lease(self, lease: records.Lease) -> None:
        self._lease, held, rate = lease, memory_of(lease), self._model.usage.bytes_per_s(lease)
        self.who.setText(lease.peer)
        self.program.setText(formatting.joined(lease.model or lease.program, _STATES.get(lease.state)))
        self.memory.setText(formatting.UNKNOWN if held is None else format_size(held))
        self.load.setText(formatting.UNKNOWN if lease.load is None else f"{lease.load:.0f}%")
        self.data.setText(formatting.UNKNOWN if rate is None else f"{formatting.megabytes(rate)} MB/s")
        self.time.setText(formatting.duration(lease.age_s))
        self.end.setAccessibleName(f"End the program of {lease.peer}")


class OwnerPanel(QWidget):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.heading = Name(style="heading", cut=MIDDLE)
        self.keep = WorkButton("Keep sharing", model, lambda: model.share(self._device), "link")
        self.attach = WorkButton("Attach here", model, self._attach, "link")
        self.log = WorkButton("Who has borrowed", model, lambda: open_loans(self.window(), model), "link")
        mine = "Mine is all that runs on this computer, apart from borrowed work"
        self.load, self.memory = StackedPlot("Load, %", mine, SPAN_S), StackedPlot("Memory, GB", mine, SPAN_S)
        self.leases = Stack(lambda _: BorrowerLine(model), spacing=8)
        self.nobody, self.waiting, self.lent = (Text(style="muted", wrap=True) for _ in range(3))
        self._model = model
        self._device: Device
        self._counted: object = None
        explained(self.attach, "Lets your own programs use it beside your neighbours' GPUs. It shares nothing")
        titles = [explained(Name(title, "section"), tip) for title, (_, tip) in _COLUMNS.items()]
        self._titles = holder(cells(titles, _SHARES, QWidget(), _END_WIDTH))
        self._plots = row(self.load, self.memory, stretch=[0, 1])
        for plot in (self.load, self.memory):
            plot.setMinimumHeight(190)
        borrowers = Text("Borrowing now", "caption"), self._titles, self.leases, self.nobody, self.waiting
        history = row(Name("Lent in the last seven days", "caption"), self.log, stretch=[0]), self.lent
        top = row(self.heading, self.keep, self.attach, stretch=[0])
        self.setLayout(
            column(top, self._plots, Card().fill(*borrowers, spacing=8), Card().fill(*history), spacing=12, stretch=[1])
        )

    async def _attach(self) -> None:
        if (snapshot := self._model.snapshot) is not None:
            attached = await self._model.ask(actions.Attach(key := f"{snapshot.status.id}/{self._device.id}"))
            self._model.select(key)
            self._model.tell(f"Attached {attached.name} as {attached.alias}. It is listed under Nearby.", good=True)

    def show_device(self, device: Device, snapshot: records.Snapshot, narrow: bool) -> None:
        self._device, status, usage = device, snapshot.status, self._model.usage
        shared = next((each for each in status.shared if each.uuid == device.uuid), None)
        leases = [lease for lease in status.leases if lease.device == device.id]
        attached = any((each.peer_id, each.device) == (status.id, device.id) for each in status.attached)
        self.heading.setText(formatting.numbered(device.name, device.id, snapshot.gpus))
        show_if(self.keep, device.uuid in status.closing)
        show_if(self.attach, device.is_gpu and device.engines and not attached)
        self._plots.setDirection(QBoxLayout.Direction.TopToBottom if narrow else QBoxLayout.Direction.LeftToRight)
        ages_s, whole_gb = usage.ages_s(device), (device.memory_total or 2**30) / 2**30
        for plot, shares, whole in (
            (self.load, usage.load(device), 100),
            (self.memory, usage.memory_gb(device), whole_gb),
        ):
            named = iter(_COLOURS)
            plot.show_shares(ages_s, shares, [_FIXED_COLOURS.get(name) or next(named) for name in shares], whole)
        for line, lease in zip(self.leases.arrange([lease.id for lease in leases]), leases, strict=True):
            line.show_lease(lease)
        show_if(self._titles, leases)
        self.nobody.say_or_hide(None if leases else "Nobody is borrowing it." if shared else "It is not shared.")
        room = shared and shared.room
        queue = [formatting.joined(each.peer, each.program) for each in room.queue] if room else []
        self.waiting.say_or_hide(f"Waiting, in turn: {'; '.join(queue)}" if queue else None, "amber")
        if self._counted != (state := (device.id, [*self.leases.widgets], time.monotonic() // _RECOUNT_S)):
            self._counted = state
            self._model.look_up(self._count_hours(device))

    async def _count_hours(self, device: Device) -> None:
        since = time.time() - _WEEK_S
        loans = [
            each for each in await self._model.service.ask(actions.GetLoans(since=since)) if each.device == device.id
        ]
        for loan in loans:
            loan.started = max(loan.started, since)
        totals = formatting.totals(loans)
        lines = [f"{each.peer}: {format_duration(each.seconds)}, in {counted(each.leases, 'run')}" for each in totals]
        if len(totals) > 1:
            lines = [*lines[:_TOTALS_SHOWN], f"In all: {format_duration(sum(each.seconds for each in totals))}"]
        if device.id == self._device.id:
            self.lent.setText("\n".join(lines) or "Nothing yet.")
