"""The cards down the left: this computer's devices, and the neighbours'."""

from collections.abc import Callable, Coroutine

from PySide6.QtCore import Qt
from PySide6.QtGui import QFocusEvent
from PySide6.QtWidgets import QPushButton, QWidget
from shiboken6 import isValid

from ..protocol.control import Detach, EndLease, ForgetAddress, Lease, Share, Status, Unpair, Unshare
from ..protocol.devices import Device
from ..protocol.sizes import format_size
from . import figures
from .model import Model, Nearby
from .widgets import Bar, Card, Sparkline, Stack, Text, button, column, restyle, row

_SLOW_MS = 3.0  # Wi-Fi rather than a cable
_SPARK_SAMPLES = 30

Work = Coroutine[None, None, object]


class _DeviceCard(Card):
    """What both kinds of card show, and a button that stays disabled until its work is done."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.title, self.state = Text(style="title"), Text(style="muted")
        self.memory, self.load, self.problem = Text(style="muted"), Text(style="muted"), Text(style="muted", wrap=True)
        self.action: QPushButton = button("", self._act)
        self._model = model
        self._bar = Bar(6)
        self._work: Callable[[], Work] | None = None
        self._top = row(column(self.title, self.state, spacing=3), self.action)
        self._top.setStretch(0, 1)
        self._usage = column(self._bar, row(self.memory, None, self.load))

    def _offer(self, text: str, work: Callable[[], Work] | None, primary: bool = False) -> None:
        self._work = work
        self.action.setText(text)
        self.action.setVisible(work is not None)
        restyle(self.action, "primary", primary)

    def _act(self) -> None:
        async def once(work: Work) -> None:
            self.action.setEnabled(False)
            try:
                await work
            finally:
                if isValid(self):  # the card may have gone meanwhile
                    self.action.setEnabled(True)

        if self._work is not None:
            self._model.spawn(once(self._work()))

    def _show_usage(self, device: Device, colour: str) -> None:
        share, words = figures.memory(device)
        self._bar.show_shares([] if share is None else [(share, colour)])
        self.memory.setText(words)
        self.load.setText(figures.load(device))

    def _show_problem(self, problem: str | None) -> None:
        self.problem.say(problem or "", "amber")
        self.problem.setVisible(problem is not None)


class LeaseRow(QWidget):
    def __init__(self, model: Model, lease_id: str) -> None:
        super().__init__()
        self.text = Text()
        self.end = button("End", lambda: model.spawn(model.ask(EndLease(lease_id))), "link")
        self.setLayout(row(self.text, None, self.end))

    def show_lease(self, lease: Lease) -> None:
        doing = "is borrowing" if lease.connected else "is reconnecting"
        self.text.setText(figures.joined(f"{lease.peer} {doing}", figures.duration(lease.age_s)))


class OwnCard(_DeviceCard):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.leases = Stack(lambda lease_id: LeaseRow(model, lease_id), spacing=4)
        self.fill(self._top, self._usage, self.problem, self.leases, spacing=12)

    def show_device(self, device: Device, status: Status, has_gpu: bool) -> None:
        shared = any(each.uuid == device.uuid for each in status.shared)
        limit = f", up to {format_size(device.memory_limit)} a program" if device.memory_limit else ""
        heat = None if device.temperature is None else f"{device.temperature} °C"
        only_cpu = None if has_gpu else "no NVIDIA GPU was found"
        self.title.setText(device.name)
        self.state.say(figures.joined(f"Shared{limit}" if shared else "Not shared", heat, only_cpu), "green" * shared)
        self._show_usage(device, "green" if shared else "grey")
        self._show_problem(device.problem or (status.problem if shared else None))
        if shared:
            self._offer("Stop sharing", lambda: self._model.ask(Unshare(device.uuid)))
        else:
            self._offer("Share", lambda: self._model.ask(Share(device.uuid)), primary=True)
        leases = [lease for lease in status.leases if lease.device == device.id]
        for line, lease in zip(self.leases.arrange([lease.id for lease in leases]), leases, strict=True):
            line.show_lease(lease)


class NearbyCard(_DeviceCard):
    def __init__(self, model: Model, key: str, attach: Callable[[Nearby], Work]) -> None:
        super().__init__(model)
        self.latency = Text(style="muted")
        self.latency.setAlignment(Qt.AlignmentFlag.AlignRight)
        self._key = key
        self._attach = attach
        self._sparkline = Sparkline()
        self._usage.insertStretch(0)
        self._figures = QWidget()
        self._figures.setLayout(row(self._usage, column(self._sparkline, self.latency, spacing=2), spacing=24))
        self.fill(self._top, self._figures, self.problem, spacing=8)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)

    def focusInEvent(self, event: QFocusEvent) -> None:
        if event.reason() != Qt.FocusReason.ActiveWindowFocusReason:
            self._model.select(self._key)
        super().focusInEvent(event)

    def show_nearby(self, nearby: Nearby, selected: bool) -> None:
        peer, device, attached = nearby.peer, nearby.device, nearby.attached
        restyle(self, "selected", selected)
        self.title.setText(nearby.title)
        where = peer.name if nearby.title != peer.name else peer.address if peer.address != peer.name else None
        if attached and peer.paired:
            self.state.say(figures.joined(where, f"attached as {attached.alias}"), "blue")
        else:
            self.state.say(figures.joined(where, "paired" if peer.paired else "not paired yet" if device else None))
        self._figures.setVisible(device is not None)
        self._show_problem(peer.problem or (None if device else f"{peer.name} is not sharing this device now."))
        if device is not None:
            colour = "amber" if (peer.rtt_ms or 0) > _SLOW_MS else "green"
            self._show_usage(device, "blue")
            self._sparkline.show_values([sample.median_ms for sample in nearby.latency[-_SPARK_SAMPLES:]], colour)
            self.latency.say(figures.milliseconds(peer.rtt_ms), colour)
        if attached and peer.paired:
            self._offer("Detach", lambda: self._model.ask(Detach(nearby.key)))
        elif device is not None:
            self._offer("Attach", lambda: self._attach(nearby), primary=True)
        elif peer.remembered:
            self._offer("Forget", lambda: self._model.ask(ForgetAddress(peer.remembered[0])))
        else:
            self._offer("Unpair", (lambda: self._model.ask(Unpair(peer.id or ""))) if peer.paired else None)
