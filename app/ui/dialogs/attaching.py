"""Attaches a neighbour's device, pairing first if need be, and asks before detaching one that is in use."""

import asyncio

from PySide6.QtWidgets import QWidget

from ...api.actions import Attach, Detach, StartPairing
from ..model import Model
from ..nearby import Nearby
from ..widgets import Text, WorkButton, show_if
from .base import Dialog
from .pairing import pair


async def attach(parent: QWidget, model: Model, nearby: Nearby) -> None:
    model.select(nearby.key)
    if nearby.peer.paired or await pair(parent, model, StartPairing(nearby.peer.id or "")):
        await model.ask(Attach(nearby.key))


class DetachDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, nearby: Nearby, program: str) -> None:
        super().__init__(parent, model, f"Detach {nearby.label}?", "Detach, and let it go on", "Cancel", width=560)
        self.stop = WorkButton("Stop it too", model, lambda: self._guarded(self._stop()))
        self._key, self._runs = nearby.key, [run for run in model.runs.running if nearby.key in run.record.targets]
        says = f"{program} is running on it. Detaching only keeps new programs from the device, so that one goes on."
        if self._runs:
            says += (
                f" You can also stop what this window runs there: {', '.join(run.record.title for run in self._runs)}."
            )
        self._show(Text(says, wrap=True), others=(self.stop,))
        show_if(self.stop, self._runs)
        self.cancel.setFocus()

    async def _stop(self) -> None:
        await asyncio.gather(*map(self._model.runs.stop, self._runs))
        await self._confirmed()

    async def _confirmed(self) -> None:
        await self._model.ask(Detach(self._key))
        self._done()


async def detach(parent: QWidget, model: Model, nearby: Nearby) -> None:
    if nearby.activity and nearby.activity.running:
        DetachDialog(parent, model, nearby, nearby.activity.program)
    else:
        await model.ask(Detach(nearby.key))
