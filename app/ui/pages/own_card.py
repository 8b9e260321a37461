"""The cards down the left: this computer's devices, and the neighbours'."""

import time
from collections.abc import Callable

from PySide6.QtCore import Qt
from PySide6.QtGui import QFocusEvent
from PySide6.QtWidgets import QWidget

from ...api import actions, formatting, records
from ...protocol.devices import LLAMA, WEBGPU, Device
from ...protocol.terms import Sandbox
from ...sizes import format_size
from ..dialogs.consent import offer
from ..dialogs.pairing import pair
from ..dialogs.terms import TermsDialog
from ..dialogs.troubleshoot import TroubleshootDialog
from ..gauges import Bar, Sparkline
from ..layouts import Stack, column, holder, row
from ..model import Model, Work
from ..nearby import Nearby
from ..widgets import Button, Card, Name, Text, WorkButton, restyle, show_if

_SLOW_MS = 3.0  # Wi-Fi rather than a cable
_SPARK_SAMPLES = 30
_BY_KEYBOARD = (Qt.FocusReason.TabFocusReason, Qt.FocusReason.BacktabFocusReason)


class _DeviceCard(Card):
    """What both kinds of card show."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.title, self.state = Name(style="title"), Name(style="muted")
        self.memory, self.load, self.problem = Name(style="muted"), Text(style="muted"), Text(style="muted", wrap=True)
        self.action = Button("", lambda: self.action.work(model, self._work()) if self._work else None)
        self._model = model
        self._bar = Bar(6)
        self._work: Callable[[], Work] | None = None
        self._heading = column(self.title, self.state, spacing=3)
        self._top = row(self._heading, self.action, stretch=[0])
        self._usage = column(self._bar, row(self.memory, None, self.load))

    def _offer(self, text: str, work: Callable[[], Work] | None, primary: bool = False) -> None:
        self._work = work
        self.action.setText(text)
        self.action.setAccessibleName(f"{text}: {self.accessibleName()}")
        show_if(self.action, work)
        restyle(self.action, "primary", primary)

    def _show_usage(self, device: Device, colour: str) -> None:
        used, words = formatting.memory(device)
        self._bar.show_shares([] if used is None else [(used, colour)])
        self.memory.setText(words)
        self.load.setText(formatting.load(device))


class LeaseRow(QWidget):
    def __init__(self, model: Model, lease_id: str) -> None:
        super().__init__()
        self.who, self.amount = Name(), Text(style="muted")
        self.end = WorkButton("End", model, lambda: model.ask(actions.EndLease(lease_id)), "link")
        self.setLayout(row(self.who, self.amount, self.end, stretch=[0]))

    def show_lease(self, lease: records.Lease) -> None:
        held = "memory unknown" if lease.memory_used is None else format_size(lease.memory_used)
        self.who.setText(formatting.joined(f"{lease.peer} is {lease.state}", lease.model))
        self.amount.setText(formatting.joined(held, formatting.duration(lease.age_s)))
        self.end.setAccessibleName(f"End the lease of {lease.peer}")


class OwnCard(_DeviceCard):
    def __init__(self, model: Model, device: Device) -> None:
        super().__init__(model)
        self.limit, self.step = Text(style="muted", wrap=True), Name(style="muted")
        self.sandbox, self.engines = Text(style="muted", wrap=True), Name(style="muted")
        self.review = WorkButton("Review", model, self._share, "link")
        self.change = Button("Change", lambda: TermsDialog(self.window(), model, self._device), "link")
        self.install = WorkButton("", model, lambda: model.ask(actions.InstallEngines(device.uuid)))
        self.attach = WorkButton("Attach here", model, self._attach, "link")
        self.attach.setToolTip("Lets your own programs use it beside your neighbours' GPUs. It shares nothing.")
        self.cancel = WorkButton("Cancel", model, lambda: model.ask(actions.CancelInstallation()), "link")
        self.progress = Bar(6)
        self.leases = Stack(lambda lease_id: LeaseRow(model, lease_id), spacing=6)
        self._device = device
        self._installing = holder(column(row(self.step, self.cancel, stretch=[0]), self.progress))
        self.change.setAccessibleName(f"Change the limits of {device.name}")
        self.cancel.setAccessibleName("Cancel the installation")
        self.setAccessibleName(device.name)
        self._usage.insertWidget(0, self.engines)
        terms = row(self.limit, self.change, self.attach, stretch=[0])
        self._confinement = holder(row(self.sandbox, self.review, stretch=[0]))
        engines = self.problem, self.install, self._installing
        self.fill(self._top, self._usage, terms, self._confinement, *engines, self.leases, spacing=9)

    async def _share(self) -> None:
        await offer(self.window(), self._model, self._device)

    async def _attach(self) -> None:
        if (snapshot := self._model.snapshot) is not None:
            await self._model.ask(actions.Attach(key := f"{snapshot.status.id}/{self._device.id}"))
            self._model.select(key)

    def show_device(self, device: Device, snapshot: records.Snapshot) -> None:
        self._device, model, status = device, self._model, snapshot.status
        shared = any(each.uuid == device.uuid for each in status.shared)
        leases = [lease for lease in status.leases if lease.device == device.id]
        heat = "temperature unknown" if device.temperature is None else f"{device.temperature} °C"
        no_gpu = not any(each.is_gpu for each in snapshot.gpus)
        alone = "no GPU was found" if no_gpu and not device.problem else None
        aside = "not a GPU" if device.software else alone if device.kind == "cpu" else heat
        unagreed = shared and device.sandbox is not None and not device.sandbox.agreed
        states = {
            "Trying it…": device.uuid in model.trying and not shared,
            "Not shared": not shared,
            "Not on offer": status.problem or unagreed,
            "Paused while you use it": device.paused,
        }
        state = next((words for words, holds in states.items() if holds), "Shared")
        guarded = "sandboxed" if shared and device.sandbox and not device.sandbox.gaps else None
        self.title.setText(device.name)
        self.state.say(formatting.joined(state, guarded, aside), "green" if state == "Shared" else "")
        self.engines.setText(", ".join(device.libraries(device.engines)))
        show_if(self.engines, device.engines)
        self._show_usage(device, "green" if shared else "grey")
        terms = str(model.terms(device))
        self.limit.setText(terms[0].upper() + terms[1:])
        self._show_sandbox(device.sandbox if shared else None)
        attached = any((each.peer_id, each.device) == (status.id, device.id) for each in status.attached)
        show_if(self.attach, device.is_gpu and device.engines and not attached)
        if shared:
            self._offer("Take it back" if leases else "Stop sharing", lambda: model.unshare(device))
        elif device.installable and not (device.engines or model.terms(device).server):
            self._offer("Share", None)
        else:
            best = device.is_gpu or (no_gpu and not device.software)
            self._offer("Share", self._share, primary=best)
        latest, problem = snapshot.installation, status.problem if shared else None
        self._show_engines(device, latest if latest and latest.device == device.id else None, problem)
        for line, lease in zip(self.leases.arrange([lease.id for lease in leases]), leases, strict=True):
            line.show_lease(lease)

    def _show_sandbox(self, sandbox: Sandbox | None) -> None:
        show_if(self._confinement, sandbox and sandbox.gaps)
        if sandbox is not None:
            show_if(self.review, not sandbox.agreed)
            self.sandbox.say(str(sandbox), "" if sandbox.agreed else "amber")

    def _show_engines(self, device: Device, installation: records.Installation | None, other: str | None) -> None:
        installing = installation is not None and installation.state == "running"
        failure = installation.step if installation and installation.state == "failed" and device.installable else None
        problems = [device.problem and f"{device.problem}.", failure, other]
        self.problem.say_or_hide("\n".join(filter(None, problems)), "amber")
        *most, last = device.libraries(device.installable) or [""]
        self.install.setText(f"Install {', '.join(most)}{' and ' * bool(most)}{last}")
        sizes = {WEBGPU: "wgpu, a few MB", LLAMA: "llama.cpp, which runs language models, about 1 GB"}
        what = sizes.get("".join(device.installable), "the builds that suit the driver, a few GB")
        self.install.setToolTip(f"Downloads {what}, into NearGPU's own folder.")
        restyle(self.install, "primary", not device.engines)
        show_if(self.install, device.installable and not installing)
        show_if(self._installing, installing)
        if installation is not None and installing:
            share = installation.share
            self.step.setText(f"{installation.step}…" if share is None else f"{share:.0%} · {installation.step}")
            wandering = [(time.monotonic() % 4 / 5, "border"), (0.2, "blue")]  # alive, with no telling how far along
            self.progress.show_shares(wandering if share is None else [(share, "blue")])


class NearbyCard(_DeviceCard):
    def __init__(self, model: Model, key: str) -> None:
        super().__init__(model)
        self.latency, self.engines = Text(style="muted"), Name(style="muted")
        self.troubleshoot = Button("Troubleshoot", self._troubleshoot, "link")
        self.measured, self.warning = Name(), Text(style="muted", wrap=True)
        self.dismiss = WorkButton("Dismiss", model, self._dismiss, "link")
        self.sparkline = Sparkline()
        self.latency.setAlignment(Qt.AlignmentFlag.AlignRight)
        self.latency.setFixedWidth(self.sparkline.width())
        self._key = key
        self._shown: Nearby | None = None
        self._heading.insertWidget(1, self.measured)
        self._usage.insertWidget(0, self.engines)
        self._figures = holder(row(self._usage, column(None, self.sparkline, self.latency, spacing=2), spacing=20))
        self._warned = holder(row(self.warning, self.dismiss, stretch=[0]))
        self.fill(self._top, self._figures, self._warned, self.problem, self.troubleshoot, spacing=6)
        self._select(False)

    def _select(self, selected: bool) -> None:
        # Tab stops only at the selected card, so that it goes on to that card's panel. Arrows reach the others.
        self._selected = selected
        restyle(self, "selected", selected)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus if selected else Qt.FocusPolicy.ClickFocus)
        for button in (self.action, self.dismiss, self.troubleshoot):
            button.setFocusPolicy(Qt.FocusPolicy.TabFocus if selected else Qt.FocusPolicy.NoFocus)

    def focusInEvent(self, event: QFocusEvent) -> None:
        if event.reason() != Qt.FocusReason.ActiveWindowFocusReason:
            restyle(self, "keyed", event.reason() in _BY_KEYBOARD)
            self._model.select(self._key)
        super().focusInEvent(event)

    def _troubleshoot(self) -> None:
        if self._shown is not None:
            TroubleshootDialog(self.window(), self._model, self._shown.peer.address or self._shown.peer.name)

    async def _dismiss(self) -> None:
        if self._shown is not None and (checked := self._shown.checked):
            await self._model.ask(actions.DismissWarnings(f"{self._shown.peer.id}/{checked.device}"))

    def _show_checks(self, checked: records.Checked | None) -> None:
        flops, warnings = checked and checked.flops, formatting.warnings(checked)
        self.measured.say_or_hide(f"{formatting.speed(flops)} measured" if flops else None)
        when = formatting.date(checked.measured if checked else None)
        self.measured.setToolTip(f"Checked float32 work in the test drive of {when}. The name is the lender's claim.")
        self.warning.say("\n".join(warnings), "amber")
        self.dismiss.setAccessibleName(f"Dismiss the warning about {self.accessibleName()}")
        show_if(self._warned, warnings)

    async def _attach(self, nearby: Nearby) -> None:
        model = self._model
        if nearby.peer.paired or await pair(self.window(), model, nearby.peer.id or ""):
            await model.ask(actions.Attach(nearby.key))
            model.select(nearby.key)

    def show_nearby(self, nearby: Nearby, selected: bool, in_sight: bool) -> None:
        """Bring the card up to date. Out of sight, it skips news that is only of figures."""
        if selected != self._selected:
            self._select(selected)
        if self._shown and (nearby is self._shown or (not in_sight and nearby.standing == self._shown.standing)):
            return
        self._shown, peer, device, model = nearby, nearby.peer, nearby.device, self._model
        attached = nearby.attached if peer.paired else None
        self.setAccessibleName(nearby.label)
        self.title.setText(nearby.title)
        where = peer.name if nearby.title != peer.name else peer.address if peer.address != peer.name else None
        standing = f"attached as {attached.alias}" if attached else "paired" if peer.paired else "not paired yet"
        state = formatting.joined(where, standing if device or peer.paired else None)
        self.state.say(state, "blue" if attached else "")
        show_if(self._figures, device)
        self._show_checks(nearby.checked)
        absent = None if device else f"{peer.name} is not sharing this now."
        self.problem.say_or_hide(nearby.held_up or peer.problem or absent, "amber")
        show_if(self.troubleshoot, peer.problem)
        if device is not None:
            colour = "amber" if (peer.rtt_ms or 0) > _SLOW_MS else "green"
            self._show_usage(device, "blue")
            self.engines.setText(", ".join(device.libraries(device.engines)) or "no engine")
            self.sparkline.show_values([sample.median_ms for sample in nearby.samples[-_SPARK_SAMPLES:]], colour)
            self.latency.say(formatting.milliseconds(peer.rtt_ms), colour)
        if attached:
            self._offer("Detach", lambda: model.ask(actions.Detach(nearby.key)))
        elif device is not None:
            self._offer("Attach", lambda: self._attach(nearby), primary=True)
        else:
            forget = (lambda: model.ask(actions.ForgetAddress(peer.remembered[0]))) if peer.remembered else None
            self._offer("Forget", forget)
