"""Asks before a risk is taken or work is ended."""

from collections.abc import Callable

from PySide6.QtWidgets import QWidget

from ...api.actions import GetGpus
from ...api.formatting import KERNELS_WARNING
from ...api.records import Pairing
from ...errors import NeedsConsent
from ...protocol.devices import Device, find_device
from ..model import Model, Work
from ..widgets import Text
from .base import Dialog


class ConsentDialog(Dialog):
    def __init__(
        self, parent: QWidget, model: Model, question: str, yes: str, risk: str, advice: str, agreed: Callable[[], Work]
    ) -> None:
        super().__init__(parent, model, question, yes, "Cancel", width=520)
        self.text = Text(risk, wrap=True)
        self._agreed = agreed
        self.confirm.setDefault(False)  # so that a reflex Enter agrees to nothing
        self._show(self.text, Text(advice, "muted", wrap=True))
        self.cancel.setFocus()

    async def _confirmed(self) -> None:
        await self._agreed()
        self._done()


def ask_about_kernels(parent: QWidget, model: Model, borrower: Pairing, allow: Callable[[], Work]) -> None:
    advice = "You can take this back at any time, from running programs too."
    ConsentDialog(parent, model, f"Let {borrower.name} send kernels?", "Allow kernels", KERNELS_WARNING, advice, allow)


async def offer(parent: QWidget, model: Model, device: Device) -> None:
    try:
        await model.share(device)
    except NeedsConsent:
        tried = find_device(await model.ask(GetGpus()), device.uuid)
        if tried is None or tried.sandbox is None:
            raise
        question, risk, gaps = "Share without the whole sandbox?", str(tried.sandbox), tried.sandbox.gaps
        advice = f"Only machines that you pair with can use {device.name}. Pair only with people you trust."
        ConsentDialog(parent, model, question, "Share anyway", risk, advice, lambda: model.share(device, gaps))
