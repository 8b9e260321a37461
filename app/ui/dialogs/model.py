"""Adds a language model, with progress."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from PySide6.QtWidgets import QWidget

from ...api.models import Adding
from ...errors import BadInput
from ..gauges import Bar
from ..jobs import Job
from ..layouts import column, row
from ..model import Model
from ..widgets import Text, WorkButton, field, show_if
from .base import Dialog
from .files import choose_file

_WHAT = "A GGUF file, a repository on Hugging Face, or the name of a model that this computer's Ollama has."


class ModelDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, added: Callable[[str], None]) -> None:
        super().__init__(parent, model, "Add a model", "Add", "Cancel", width=560)
        self.source = field("Model", hint="Qwen/Qwen3-8B-GGUF")
        self.name, self.context = field("Name", hint="That of its file"), field("Context, in tokens", hint="What fits")
        self.browse, self.progress = WorkButton("Browse…", model, self._browse), Bar(6)
        self._added = added
        self.progress.hide()
        details = (column(Text(line.accessibleName(), "caption"), line) for line in (self.name, self.context))
        self._show(Text(_WHAT, wrap=True), row(self.source, self.browse, spacing=8), row(*details), self.progress)
        self.source.setFocus()

    async def _browse(self) -> None:
        path = await choose_file(self, "Choose a model", Path.home(), {"GGUF models (*.gguf)": "gguf"}, False)
        if path is not None and not self.closed:
            self.source.setText(str(path))

    async def _confirmed(self) -> None:
        if not self.source.text().strip():
            raise BadInput("Name a model first.")
        given = {"name": self.name.text().strip(), "context": self.context.text().strip()}
        options = [f"--{option}={text}" for option, text in given.items() if text]
        job = Job(self._model.home, ["models", "add", "--progress", *options, "--", self.source.text()])
        last = Adding("")
        async with contextlib.aclosing(job):
            async for last in job.steps(Adding, lambda: self.closed):
                if not (self.closed or last.name):
                    self.progress.show_shares([(last.share or 0, "blue")])
                    show_if(self.progress, last.share is not None)
                    self._say(f"{last.step}…")
        if last.name is not None:
            self._added(last.name)
            self._model.tell(last.step or None)
            self._done()
        elif not self.closed:
            self.progress.hide()
            raise BadInput(job.last_words or "Adding it failed. Try again.")
