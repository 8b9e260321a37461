"""Asks the owner before a risk is taken: a share whose sandbox has a gap, or a borrower's own kernels."""

from collections.abc import Callable

from PySide6.QtWidgets import QWidget

from ...api.actions import GetGpus
from ...api.formatting import KERNELS_WARNING
from ...api.records import Pairing
from ...errors import NeedsConsent
from ...protocol.devices import Device, find_device
from ...protocol.terms import Sandbox
from ..model import Model, Work
from ..widgets import Text
from .base import Dialog


class ConsentDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, device: Device, sandbox: Sandbox) -> None:
        super().__init__(parent, model, "Share without the whole sandbox?", "Share anyway", "Cancel", width=520)
        self.text = Text(str(sandbox), wrap=True)
        self._device, self._gaps = device, sandbox.gaps
        self.confirm.setDefault(False)  # so that a reflex Enter agrees to nothing
        advice = f"Only machines that you pair with can use {device.name}. Pair only with people you trust."
        self._show(self.text, Text(advice, "muted", wrap=True))
        self.cancel.setFocus()

    async def _confirmed(self) -> None:
        await self._model.share(self._device, self._gaps)
        self._done()


class KernelsDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, borrower: Pairing, allow: Callable[[], Work]) -> None:
        super().__init__(parent, model, f"Let {borrower.name} send kernels?", "Allow kernels", "Cancel", width=520)
        self.text = Text(KERNELS_WARNING, wrap=True)
        self._allow = allow
        self.confirm.setDefault(False)
        self._show(
            self.text, Text("You can take this back at any time, from running programs too.", "muted", wrap=True)
        )
        self.cancel.setFocus()

    async def _confirmed(self) -> None:
        await self._allow()
        self._done()


async def offer(parent: QWidget, model: Model, device: Device) -> None:
    try:
        await model.share(device)
    except NeedsConsent:
        tried = find_device(await model.ask(GetGpus()), device.uuid)
        if tried is None or tried.sandbox is None:
            raise
        ConsentDialog(parent, model, device, tried.sandbox)
