"""Chooses a script, its arguments and its Python environment, and starts it on a borrowed device."""

import asyncio
import os
import shlex
from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import QUrl
from PySide6.QtWidgets import QCheckBox, QComboBox, QWidget

from ...environments.interpreters import find_python
from ...environments.variables import NOTEBOOK
from ...errors import BadInput
from ...system import expanded
from .. import pythons
from ..jobs import Job
from ..layouts import column, row
from ..model import Model
from ..nearby import Nearby
from ..widgets import Text, WorkButton, field
from .base import Dialog
from .files import choose_file, choose_folder

_KINDS = {"Python scripts (*.py *.pyw)": "py", "All files (*)": ""}


def _path(text: str) -> Path:
    """Read a path as file managers copy it: bare, in quotes, or as a URL."""
    text = text.strip().strip("\"'")
    return expanded(QUrl(text).toLocalFile() if text.startswith("file:") else text).absolute()


def _words(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = "" if os.sep == "\\" else lexer.escape
    try:
        return [str(expanded(word)) if word.startswith("~") else word for word in lexer]
    except ValueError:
        raise BadInput("The arguments end inside a quotation, or with a backslash. Close it, or remove it.") from None


class ScriptDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, nearby: Nearby, started: Callable[[Job, str], None]) -> None:
        super().__init__(parent, model, f"Run a script on {nearby.label}", "Run", "Cancel", width=600)
        last = model.memory.remembered
        self.script = field("Script", last.script, "train.py")
        self.arguments = field("Arguments", last.arguments, "None")
        self.python = QComboBox(editable=True, insertPolicy=QComboBox.InsertPolicy.NoInsert)
        self.python.setAccessibleName("Python environment")
        self.python.addItems(list(dict.fromkeys(filter(None, [last.python, *pythons.known()]))))
        self.deterministic = QCheckBox("Use PyTorch's deterministic algorithms")
        self.deterministic.setChecked(last.deterministic)
        self.browse = WorkButton("Browse…", model, self._choose_script)
        self.browse_python = WorkButton("Browse…", model, self._choose_python)
        self.browse.setAccessibleName("Browse for the script")
        self.browse_python.setAccessibleName("Browse for the environment")
        self._target, self._started = nearby.key, started
        self._python_chosen = False
        self.script.textChanged.connect(self._suggest_python)
        self.python.activated.connect(self._keep_python)
        if edit := self.python.lineEdit():
            edit.textEdited.connect(self._keep_python)
        how = 'It runs here, in its own folder, and "cuda" is the borrowed device.'
        self._show(
            Text(how, "muted", wrap=True),
            column(Text("Script", "caption"), row(self.script, self.browse, spacing=8)),
            column(Text("Arguments", "caption"), self.arguments),
            column(Text("Python environment", "caption"), row(self.python, self.browse_python, spacing=8, stretch=[0])),
            self.deterministic,
        )
        self.script.setFocus()

    def _keep_python(self) -> None:
        self._python_chosen = True

    def _suggest_python(self) -> None:
        if not self._python_chosen and (found := pythons.beside(_path(self.script.text()))):
            self.python.setEditText(found)

    async def _choose_script(self) -> None:
        start = _path(self.script.text()) if self.script.text().strip() else Path.home()
        if path := await choose_file(self, "Choose a script", start, _KINDS, save=False):
            self.script.setText(str(path))

    async def _choose_python(self) -> None:
        if path := await choose_folder(self, "Choose a virtual or conda environment"):
            self._keep_python()
            self.python.setEditText(str(path))

    async def _confirmed(self) -> None:
        typed, script, python = self.script.text().strip(), _path(self.script.text()), self.python.currentText().strip()
        arguments, deterministic = self.arguments.text(), self.deterministic.isChecked()
        if not typed:
            raise BadInput("Choose a script to run.")
        if not os.path.isfile(script):  # noqa: ASYNC240, PTH113 (it never raises, whatever was typed)
            raise BadInput(f"There is no file {script}. Click Browse to find it.")
        if script.suffix.lower() == ".ipynb":
            raise BadInput(NOTEBOOK)
        interpreter = ["--python", await asyncio.to_thread(find_python, python)] if python else []
        options = ["--on", self._target, *interpreter, *(["--deterministic"] if deterministic else [])]
        command = ["run", *options, str(script), *_words(arguments)]
        if not self.closed:
            self._started(Job(self._model.home, command, script.parent), script.name)
            last = self._model.memory.remembered
            last.script, last.arguments, last.python = str(script), arguments, python
            last.deterministic = deterministic
            self._model.remember()
            self._done()
