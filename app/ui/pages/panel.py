"""The panel under the table: a verdict on the selected device, what can be done with it, and its live figures."""

import asyncio
import functools

from PySide6.QtWidgets import QWidget

from ...api import actions, formatting
from ...control.export import export
from ...system.terminals import open_terminal
from ..dialogs.attaching import detach
from ..dialogs.drive import DriveDialog
from ..dialogs.files import choose_export
from ..dialogs.run import NotebookDialog, RunDialog
from ..dialogs.troubleshoot import TroubleshootDialog
from ..layouts import column, holder, row
from ..model import CHAT, Model
from ..nearby import Nearby
from ..runs import EXAMPLES, example
from ..widgets import MIDDLE, Button, CopyButton, Name, Text, WorkButton, explained, show_if
from .figures import Figures

_NOT_AWAITED = "Free", "Reconnecting", "Unpaired"
_MEASURE = (
    "Checked work on matrices of 32-bit numbers, in the test drive of {}. Your own program may gain more or less."
)


def _verdict(nearby: Nearby) -> tuple[str, str]:
    """Say how good it is in a few words, and how that is known."""
    checked = nearby.checked
    if checked and checked.flops:
        speed, how = formatting.speed(checked.flops), _MEASURE.format(formatting.date(checked.measured))
        if not checked.flops_here:
            return f"{speed}, by the last test drive", how
        pace = formatting.pace(checked.flops / checked.flops_here)
        return f"{pace[0].upper()}{pace[1:]} this computer's CPU, by the last test drive", f"{speed}. {how}"
    if nearby.usable:
        return "Not measured yet. Click Test drive to see how fast it is.", ""
    return "Click Attach to use it." if nearby.device else "", ""


class Panel(QWidget):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.heading, self.owner = Name(style="heading", cut=MIDDLE), Name(style="heading", cut=MIDDLE)
        self.path, self.verdict = Name(style="muted"), Name(style="caption")
        self.run = Button("Run a program…", lambda: RunDialog(self.window(), model, self._nearby), "primary", "Ctrl+R")
        self.notebook = Button("Open a notebook…", lambda: NotebookDialog(self.window(), model, self._nearby))
        self.terminal = WorkButton("Open a terminal", model, self._open_terminal)
        self.chat = WorkButton("Chat", model, self._chat)
        self.drive = Button("Test drive", lambda: DriveDialog(self.window(), model, self._nearby), keys="Ctrl+T")
        self.examples = {
            name: explained(WorkButton(name, model, functools.partial(self._run_example, name), "link"), tip)
            for name, tip in EXAMPLES.items()
        }
        self.copy = CopyButton("Copy command", self._command, "Ctrl+Shift+C", "link")
        self.export = WorkButton("Export…", model, self._export, "link", "Ctrl+E")
        self.problem, self.warning = Text(style="muted", wrap=True), Text(style="muted", wrap=True)
        self.queue = Button(
            "Wait for my turn…", lambda: RunDialog(self.window(), model, self._nearby, alone=True), "link"
        )
        self.tell_me = Button("", lambda: model.turn_awaiting(self._nearby), "link")
        self.detach = WorkButton("Detach", model, lambda: detach(self.window(), model, self._nearby), "link")
        self.troubleshoot = Button("Troubleshoot", self._troubleshoot, "link")
        self.dismiss = WorkButton("Dismiss", model, self._dismiss, "link")
        self.figures = Figures(model)
        self._model = model
        self._nearby: Nearby
        explained(self.notebook, 'Starts JupyterLab on this computer, with this device as "cuda"')
        explained(self.terminal, 'Opens a terminal in which every Python has this device as "cuda"')
        explained(self.chat, "Talk to a language model. It runs on an attached device that it fits")
        explained(self.drive, "Measures its speed and checks its answers, in a few seconds (Ctrl+T)")
        explained(self.copy, "Copies the line that runs a program on it from any terminal (Ctrl+Shift+C)")
        explained(self.export, "Writes the last minute's figures to a file (Ctrl+E)")
        self.dismiss.setAccessibleName("Dismiss the warning")
        self._uses = [self.run, self.notebook, self.terminal, self.chat, self.drive, self.copy, *self.examples.values()]
        remedies = self.queue, self.tell_me, self.troubleshoot, self.detach
        self._trouble = holder(row(self.problem, *remedies, stretch=[0]))
        self._warned = holder(row(self.warning, self.dismiss, stretch=[0]))
        top = column(
            row(row(self.heading, self.owner, spacing=5), self.path, self.copy, self.export, stretch=[1]),
            row(self.verdict, Text("Try an example:", "muted"), *self.examples.values(), stretch=[0]),
            row(*self._uses[:5], None, spacing=8),
        )
        self.setLayout(column(top, self._trouble, self._warned, self.figures, spacing=10, stretch=[3]))

    def _command(self) -> str:
        return f"neargpu run --on {self._nearby.typed_target} your_script.py"

    def _troubleshoot(self) -> None:
        TroubleshootDialog(self.window(), self._model, self._nearby.peer.address or self._nearby.peer.name)

    async def _run_example(self, name: str) -> None:
        await self._model.start_run(example(name, self._nearby.key, self._nearby.label))

    async def _open_terminal(self) -> None:
        await asyncio.to_thread(open_terminal, self._model.home, ["shell", f"--on={self._nearby.readable_target}"])

    async def _chat(self) -> None:
        if not self._nearby.attached:
            await self._model.ask(actions.Attach(self._nearby.key))
        self._model.turn_to(CHAT)

    async def _dismiss(self) -> None:
        if checked := self._nearby.checked:
            await self._model.ask(actions.DismissWarnings(f"{self._nearby.peer.id}/{checked.device}"))

    async def _export(self) -> None:
        nearby, snapshot = self._nearby, self._model.snapshot  # as they are now, however long the choosing takes
        path = await choose_export(self.window())
        if path is not None and snapshot is not None:
            await asyncio.to_thread(export, snapshot, nearby.peer, nearby.device_id, path)
            self._model.tell(f"Wrote {path}.", good=True)

    def show_nearby(self, nearby: Nearby, narrow: bool) -> None:
        self._nearby, peer, device, activity = nearby, nearby.peer, nearby.device, nearby.activity
        for button in self._uses:
            button.setEnabled(nearby.usable)
        self.export.setEnabled(bool(nearby.samples or activity))
        self.heading.setText(f"{nearby.title} on" if nearby.title else "")
        show_if(self.heading, nearby.title)
        explained(self.owner, nearby.owner).setText(nearby.short_owner)
        doing = None
        if activity is not None:
            others = f" and {activity.running - 1} more" if activity.running > 1 else ""
            doing = f"{'running' if activity.running else 'last ran'} {activity.program}{others}"
        standing = f"attached as {nearby.attached.alias}" if nearby.attached else "paired" if peer.paired else None
        engines = ", ".join(device.libraries(device.engines)) if device else None
        way = peer.address, peer.interface, "encrypted" if peer.online else None
        self.path.setText(formatting.joined(doing, standing or "not paired yet", engines, *way))
        verdict, how = _verdict(nearby)
        explained(self.verdict, how).setText(verdict)
        self._show_trouble(nearby)
        self.figures.show_nearby(nearby, narrow)

    def _show_trouble(self, nearby: Nearby) -> None:
        state, peer = nearby.state, nearby.peer
        own = bool(nearby.activity and nearby.activity.running) and state.word == "Full"
        trouble = state.meaning or peer.problem
        self.problem.say(trouble or "", "" if own else "amber")
        show_if(self._trouble, trouble)
        show_if(self.queue, nearby.usable and not (nearby.free or own))
        self.tell_me.rename("Do not tell me" if nearby.key in self._model.awaited else "Tell me when it is free")
        show_if(
            self.tell_me,
            nearby.key in self._model.awaited or (nearby.device_id and not own and state.word not in _NOT_AWAITED),
        )
        show_if(self.troubleshoot, state.word == "No answer" or peer.unshared)
        show_if(self.detach, nearby.attached and peer.asleep)
        self.warning.say("\n".join(warnings := formatting.warnings(nearby.checked)), "amber")
        show_if(self._warned, warnings)
