"""Turns the endpoint on or off, and shows what to paste into an app."""

from PySide6.QtWidgets import QWidget

from ...api import formatting
from ...api.actions import SetEndpoint
from ...api.models import Endpoint
from ..layouts import Stack, row
from ..model import Model
from ..widgets import CopyButton, Name, Text, WorkButton, show_if
from .base import Dialog

_WHAT = (
    "Any app on this computer that speaks OpenAI's, Anthropic's or Ollama's interface can use your models. "
    "Web pages and other users cannot. It works while NearGPU runs."
)


class SettingRow(QWidget):
    def __init__(self, title: str) -> None:
        super().__init__()
        caption, self.value = Text(title, "caption"), Name(style="muted")
        self.copy = CopyButton("Copy", self.value.text)
        self.copy.setAccessibleName(f"Copy the {title}")
        caption.setFixedWidth(150)
        self.setLayout(row(caption, self.value, self.copy, stretch=[1]))


class EndpointDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model) -> None:
        super().__init__(parent, model, "Use your models in other apps", "Turn it on", "Close", width=640)
        self.rows = Stack(SettingRow, spacing=8)
        self.off = WorkButton("Turn it off", model, lambda: self._guarded(self._set(SetEndpoint(on=False))))
        self.renew = WorkButton("New key", model, lambda: self._guarded(self._set(SetEndpoint(new_key=True))))
        self._show(Text(_WHAT, wrap=True), self.rows, others=(self.off, self.renew))
        self._show_endpoint((model.snapshot.endpoint if model.snapshot else None) or Endpoint(on=False))

    def _show_endpoint(self, endpoint: Endpoint) -> None:
        values = formatting.endpoint_rows(endpoint) if endpoint.on and not endpoint.problem else {}
        for line, value in zip(self.rows.arrange([*values]), values.values(), strict=True):
            line.value.setText(value)
            line.show()
        show_if(self.confirm, not values)
        show_if(self.off, endpoint.on)
        show_if(self.renew, values)
        self._say(endpoint.problem or "", "amber")

    async def _set(self, asked: SetEndpoint) -> None:
        endpoint = await self._model.ask(asked)
        if not self.closed:
            self._show_endpoint(endpoint)

    async def _confirmed(self) -> None:
        await self._set(SetEndpoint())
