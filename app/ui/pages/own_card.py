"""The card of one of this computer's devices: whether it is shared, on which terms, and what it lacks."""

import time
from collections.abc import Callable

from ...api import actions, formatting, records
from ...protocol.devices import LLAMA, WEBGPU, Device
from ...protocol.terms import Sandbox
from ...text import listed
from ..dialogs.consent import offer
from ..dialogs.take_back import take_back
from ..dialogs.terms import TermsDialog
from ..gauges import Bar
from ..layouts import column, holder, row
from ..model import Model
from ..widgets import MIDDLE, ActionButton, Button, Choice, Name, Text, WorkButton, explained, restyle, show_if


def _state(model: Model, device: Device, status: records.Status, shared: bool) -> str:
    left_s = status.closing.get(device.uuid or "")
    states = {
        "Trying it…": device.uuid in model.trying and not shared,
        "Not shared": not shared,
        f"Yours again in {formatting.duration(left_s or 0)}": left_s is not None,
        "Yours again when the work is done": device.uuid in status.closing,
        "Not on offer": status.problem or (device.sandbox is not None and not device.sandbox.agreed),
        "Paused while you use it": device.paused,
    }
    return next((words for words, holds in states.items() if holds), "Shared")


class OwnCard(Choice):
    def __init__(self, model: Model, device: Device, chosen: Callable[[], None]) -> None:
        super().__init__(chosen)
        self.title, self.state, self.action = Name(style="title", cut=MIDDLE), Name(style="muted"), ActionButton(model)
        self.memory, self.load, self.problem = Name(style="muted"), Text(style="muted"), Text(style="muted", wrap=True)
        self.limit, self.step = Text(style="muted", wrap=True), Name(style="muted")
        self.sandbox, self.engines = Text(style="muted", wrap=True), Name(style="muted")
        self.review = WorkButton("Review", model, self._share, "link")
        self.change = Button("Terms…", lambda: TermsDialog(self.window(), model, self._device), "link")
        self.install = WorkButton("", model, lambda: model.ask(actions.InstallEngines(device.uuid)))
        self.cancel = WorkButton("Cancel", model, lambda: model.ask(actions.CancelInstallation()), "link")
        self.progress, self._bar = Bar(6), Bar(6)
        self._model, self._device = model, device
        self._installing = holder(column(row(self.step, self.cancel, stretch=[0]), self.progress))
        self._confinement = holder(row(self.sandbox, self.review, stretch=[0]))
        explained(self.change, "How much you lend, to whom and when").setAccessibleName(f"Terms of {device.name}")
        explained(self.engines, "The libraries whose programs it can run")
        self.cancel.setAccessibleName("Cancel the installation")
        self.setAccessibleName(device.name)
        top = column(row(self.title, self.action, stretch=[0]), self.state, spacing=0)
        usage = column(self.engines, self._bar, row(self.memory, None, self.load))
        engines = self.problem, self.install, self._installing
        self.fill(top, usage, row(self.limit, self.change, stretch=[0]), self._confinement, *engines, spacing=9)

    async def _share(self) -> None:
        self._chosen()
        await offer(self.window(), self._model, self._device)

    def show_device(self, device: Device, snapshot: records.Snapshot) -> None:
        self._device, model, status = device, self._model, snapshot.status
        shared = any(each.uuid == device.uuid for each in status.shared)
        heat = None if device.temperature is None else f"{device.temperature} °C"
        no_gpu = not any(each.is_gpu for each in snapshot.gpus)
        alone = "no GPU was found" if no_gpu and not device.problem else None
        aside = "not a GPU" if device.software else alone if device.kind == "cpu" else heat
        state = _state(model, device, status, shared)
        guarded = "sandboxed" if state == "Shared" and device.sandbox and not device.sandbox.gaps else None
        self.title.setText(formatting.numbered(device.name, device.id, snapshot.gpus))
        self.state.say(formatting.joined(state, guarded, aside), "green" if state == "Shared" else "")
        explained(self.state, str(device.sandbox) if guarded else "")
        self.engines.setText(", ".join(device.libraries(device.engines)))
        show_if(self.engines, device.engines)
        self.show_usage(device, "green" if shared else "grey")
        terms = str(model.terms(device))
        self.limit.setText(terms[0].upper() + terms[1:])
        self._show_sandbox(device.sandbox if shared else None)
        if shared:
            text = "Take it back…" if any(lease.device == device.id for lease in status.leases) else "Stop sharing"
            self.action.offer(text, lambda: take_back(self.window(), model, device), device.name)
        else:
            best = device.is_gpu or (no_gpu and not device.software)
            self.action.offer("Share", None if model.lacks_engines(device) else self._share, device.name, best)
        latest, problem = snapshot.installation, status.problem if shared else None
        self._show_engines(device, latest if latest and latest.device == device.id else None, problem)

    def show_usage(self, device: Device, colour: str) -> None:
        used, words = formatting.memory(device)
        self._bar.show_shares([] if used is None else [(used, colour)])
        self.memory.setText(words)
        self.load.setText(formatting.load(device))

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
        self.install.setText(f"Install {listed(device.libraries(device.installable))}")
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
