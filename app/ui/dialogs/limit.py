"""Sets how much of a device's memory each borrowing program may take."""

from PySide6.QtWidgets import QWidget

from ...protocol.control import Share
from ...protocol.devices import Device
from ...protocol.sizes import format_size, parse_size
from ...protocol.text import folded
from ..model import Model
from ..widgets import Text, field
from .base import Dialog


class LimitDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, device: Device) -> None:
        super().__init__(parent, model, f"Memory limit for {device.name}", "Save", "Cancel")
        limit = model.memory_limit(device)
        self.limit = field("Memory limit", "" if limit is None else format_size(limit), "No limit")
        self._device, self._before = device, self.limit.text()
        whole = f", of its {format_size(device.memory_total)}" if device.memory_total else ""
        ask = f"How much may each borrowing program take{whole}? Write it like 8 GB or 50%, or leave it empty."
        later = "Programs that are borrowing now keep the limit that they began with."
        self._show(Text(ask, wrap=True), self.limit, Text(later, "muted", wrap=True))
        self.limit.setFocus()
        self.limit.selectAll()

    async def _confirmed(self) -> None:
        model, device, text = self._model, self._device, self.limit.text()
        if text != self._before:  # which is rounded
            limit = None if folded(text) in ("", "none", "no limit") else parse_size(text, device.memory_total)
            if any(each.uuid == device.uuid for each in model.shared):
                await model.ask(Share(device.uuid, str(limit or "none")))
            model.remember_limit(device, limit)
            model.publish()
        self._done()
