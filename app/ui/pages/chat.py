"""The Chat page: choose or add a model, watch it load, and talk to it."""

import asyncio

from PySide6.QtWidgets import QComboBox, QSizePolicy

from ...api import formatting
from ...api.actions import RemoveModel, UnloadModel
from ...api.models import ListedModel, LoadedModel
from ...control.chat import Chat
from ...errors import Error
from ..dialogs.endpoint import EndpointDialog
from ..dialogs.model import ModelDialog
from ..gauges import Bar
from ..layouts import row
from ..model import Model
from ..service import in_thread
from ..widgets import Button, Card, Text, WorkButton, field, show_if
from .transcript import Transcript

_PAINT_S = 0.06


def _standing(listed: ListedModel | None, loaded: LoadedModel | None) -> tuple[str, str]:
    """Return a line about the chosen model, and its tone."""
    if loaded is not None:
        share = f"{loaded.share:.0%}" if loaded.state == "uploading" and loaded.share is not None else None
        speed = f"{loaded.tokens_per_s:,.1f} tokens a second" if loaded.tokens_per_s else None
        first = f"the first after {formatting.first_token(loaded)}" if loaded.first_token_s else None
        return formatting.joined(
            formatting.model_state(loaded), share, speed, first
        ), "green" if loaded.state == "ready" else "blue"
    if listed is None:
        return "Add a language model, and talk to it on a neighbour's GPU.", ""
    fitting = [each.device for each in listed.devices if not each.why]
    if listed.problem or not fitting:
        reasons = listed.problem or " ".join(dict.fromkeys(each.why or "" for each in listed.devices))
        return reasons or "Attach a GPU under Nearby to run it.", "amber"
    return f"It loads with your first message, on {' or '.join(fitting)}.", ""


class ChatPage(Card):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.models = QComboBox()
        self.models.setAccessibleName("Model")
        self.models.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.models.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.add = Button("Add a model…", lambda: ModelDialog(self.window(), model, self._choose))
        self.endpoint = Button("Use in other apps…", lambda: EndpointDialog(self.window(), model))
        self.state, self.progress, self.problem = Text(style="muted", wrap=True), Bar(6), Text(style="muted", wrap=True)
        self.unload = WorkButton("Unload", model, lambda: model.ask(UnloadModel(self.models.currentText())), "link")
        self.remove = WorkButton("Remove", model, lambda: model.ask(RemoveModel(self.models.currentText())), "link")
        self.remove.setToolTip("Takes it off the list. Its file stays.")
        self.transcript, self.prompt = Transcript(), field("Your message", hint="Ask something")
        self.send = Button("Send", self._send, "primary")
        self.stop = Button("Stop", self.stop_answer, keys="Escape")
        self.new = Button("New chat", self._start_afresh)
        self._model, self._chat = model, Chat(model.service.control)
        self._answering, self._wanted = False, ""
        self.prompt.setMaxLength(2**24)
        self.prompt.returnPressed.connect(self._send)
        self.models.activated.connect(self.refresh)
        top = row(self.models, self.add, self.endpoint, spacing=8)
        about = row(self.state, self.unload, self.remove, stretch=[0])
        bottom = row(self.prompt, self.send, self.stop, self.new, spacing=8)
        self.fill(top, about, self.progress, self.transcript, self.problem, bottom, spacing=10)
        self.problem.hide()

    def _choose(self, name: str) -> None:
        self._wanted = name
        self.prompt.setFocus()

    def refresh(self) -> None:
        snapshot = self._model.snapshot
        listed = {each.name: each for each in snapshot.models if not each.embeds} if snapshot else {}
        if snapshot and [*listed] != [self.models.itemText(at) for at in range(self.models.count())]:
            before = self.models.currentText()
            self.models.clear()
            self.models.addItems([*listed])
            self.models.setCurrentText(before)
        if self._wanted in listed:
            self.models.setCurrentText(self._wanted)
            self._wanted = ""
        chosen = listed.get(name := self.models.currentText())
        copies = [each for each in snapshot.loaded if each.name == name] if snapshot else []
        loaded = max(copies, key=lambda each: (each.requests, each.first_token_s is not None), default=None)
        self.state.say(*_standing(chosen, loaded))
        self.progress.show_shares([(loaded.share or 0, "blue")] if loaded else [])
        show_if(self.progress, loaded and loaded.state == "uploading")
        show_if(self.unload, loaded)
        show_if(self.remove, chosen and not (chosen.lender or loaded))
        show_if(self.send, not self._answering)
        show_if(self.stop, self._answering)
        self.send.setEnabled(chosen is not None)
        self.new.setEnabled(not self._answering)

    def _start_afresh(self) -> None:
        self._chat.messages.clear()
        self.transcript.clear()
        self.problem.hide()

    def stop_answer(self) -> None:
        self._chat.stop()

    def _send(self) -> None:
        if (question := self.prompt.text().strip()) and self.models.currentText() and not self._answering:
            self._answering = True
            self._model.spawn(self._converse(self.models.currentText(), question))

    async def _converse(self, name: str, question: str) -> None:
        said: list[str] = []
        thought: list[str] = []

        def listen() -> None:
            for each in self._chat.ask(name, question):
                (thought if each.thinking else said).append(each.text)

        self.prompt.clear()
        self.problem.hide()
        self.transcript.begin_turn(question, name)
        self.refresh()
        listening, shown = asyncio.wrap_future(in_thread(listen)), 0
        try:
            while not listening.done():
                await asyncio.wait([listening], timeout=_PAINT_S)
                if shown != (shown := len(said) + len(thought)):
                    self.transcript.show_answer("".join(said) or "*Thinking…*")
            listening.result()
        except Error as error:
            self.problem.say_or_hide(str(error), "amber")
        finally:
            self._chat.stop()
            self._answering = False
        if not (said or self.prompt.text()):  # nothing came, so it can be sent again
            self.prompt.setText(question)
        self.refresh()
