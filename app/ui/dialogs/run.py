"""Chooses a program or a notebook's folder, its Python environment and its devices, and starts it."""

import asyncio
import contextlib
import os
import shlex
import shutil
from pathlib import Path

from PySide6.QtCore import QUrl
from PySide6.QtWidgets import QCheckBox, QComboBox, QSizePolicy, QWidget

from ...environments.interpreters import find_python, has_module
from ...errors import BadInput, NotAttached
from ...sizes import parse_need
from ...store.runs import RunRecord
from ...system import expanded
from ...system.shells import command_folders
from .. import pythons
from ..jobs import Job
from ..layouts import Item, column, row, scrolling
from ..model import Model
from ..nearby import Nearby
from ..widgets import Text, WorkButton, explained, field
from .base import Dialog
from .files import choose_file, choose_folder

_KINDS = {"Python scripts (*.py *.pyw)": "py", "All files (*)": ""}


def _path(text: str, within: str = "") -> Path:
    """Read a path as file managers copy it: bare, in quotes, or as a URL."""
    text = text.strip().strip("\"'")
    path = expanded(QUrl(text).toLocalFile() if text.startswith("file:") else text)
    return (_path(within) if within.strip() else Path.home()) / path


def _words(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = "" if os.sep == "\\" else lexer.escape
    try:
        return [str(expanded(word)) if word.startswith("~") else word for word in lexer]
    except ValueError:
        raise BadInput("The arguments end inside a quotation, or with a backslash. Close it, or remove it.") from None


def _can_start(record: RunRecord) -> bool:
    word, own = record.command[0], command_folders(Path(record.python)) if record.python else []
    on_path = shutil.which(word, path=os.pathsep.join([*map(str, own), *os.get_exec_path()]))
    return bool(on_path) or os.path.isfile(Path(record.folder, word))  # noqa: PTH113


def _titled(title: str, *items: Item) -> Item:
    return column(Text(title, "caption"), row(*items, spacing=8, stretch=[0]), spacing=4)


class _StartDialog(Dialog):
    """What both ask. The devices are at first those that a terminal would have, or the one that is `alone`."""

    def __init__(self, parent: QWidget, model: Model, alone: Nearby | None, heading: str, confirm: str) -> None:
        super().__init__(parent, model, heading, confirm, "Cancel", width=620)
        self.folder = field("Folder")
        self.python = QComboBox(editable=True, insertPolicy=QComboBox.InsertPolicy.NoInsert)
        self.python.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.python.setAccessibleName("Python environment")
        self.python.addItems(list(dict.fromkeys(filter(None, [*pythons.known(), model.memory.remembered.python]))))
        self.browse_folder = WorkButton("Browse…", model, self._choose_folder)
        self.browse_python = WorkButton("Browse…", model, self._choose_python)
        self.browse_folder.setAccessibleName("Browse for the folder")
        self.browse_python.setAccessibleName("Browse for the environment")
        attached = {each.attached.alias: each for each in model.nearby if each.attached}
        self._offered = [attached[alias] for alias in sorted(attached, key=lambda alias: (len(alias), alias))]
        self._offered += [alone] if alone and not alone.attached else []
        self.devices = {
            each.key: QCheckBox(f"{each.title} on {each.short_owner} ({each.state.word.lower()})".replace("&", "&&"))
            for each in self._offered
        }
        for each in self._offered:
            self.devices[each.key].setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
            self.devices[each.key].setChecked(each.key == alone.key if alone else each.usable)
        self.wait = QCheckBox("If a device is full, wait for my turn")
        self.wait.setChecked(True)
        self._python_chosen = False
        self.python.activated.connect(self._keep_python)
        if edit := self.python.lineEdit():
            edit.textEdited.connect(self._keep_python)
        explained(self.python, "The Python that has your program's libraries, such as PyTorch")

    def _lay_out(self, first: list[Item], last: list[Item], height: int) -> None:
        devices: list[Item] = [*self.devices.values()] or [Text("None is attached. Attach one under Nearby.", "muted")]
        parts = (
            _titled("Folder", self.folder, self.browse_folder),
            _titled("Python environment", self.python, self.browse_python),
            column(Text('Devices, of which the first that is ticked is "cuda"', "caption"), *devices, self.wait),
        )
        self._show(scrolling(column(*first, *parts, *last, None, spacing=10)), height=height + 24 * len(devices))

    def _keep_python(self) -> None:
        self._python_chosen = True

    def _suggest_python(self, beside: Path, otherwise: str = "") -> None:
        if not self._python_chosen:
            self.python.setEditText(otherwise or pythons.beside(beside) or self.python.itemText(0))

    async def _choose_folder(self) -> None:
        if path := await choose_folder(self, "Choose the folder to run in"):
            self.folder.setText(str(path))

    async def _choose_python(self) -> None:
        if path := await choose_folder(self, "Choose a virtual or conda environment"):
            self._keep_python()
            self.python.setEditText(str(path))

    async def _record(self, title: str, command: list[str], usual_folder: Path) -> RunRecord:
        chosen = [each for each in self._offered if self.devices[each.key].isChecked()]
        folder, python = (
            _path(self.folder.text()) if self.folder.text().strip() else usual_folder,
            self.python.currentText(),
        )
        if not chosen:
            raise NotAttached("Tick a device to run it on." if self.devices else "Attach a GPU under Nearby first.")
        if not os.path.isdir(folder):  # noqa: ASYNC240, PTH112 (it never raises, whatever was typed)
            raise BadInput(f"There is no folder {folder}. Click Browse to find it.")
        record = RunRecord(title=title, command=command, folder=str(folder), wait=self.wait.isChecked())
        record.targets, record.devices = [each.key for each in chosen], [each.label for each in chosen]
        record.python = await asyncio.to_thread(find_python, python) if python.strip() else ""
        return record

    async def _start(self, record: RunRecord) -> None:
        if not self.closed:
            await self._model.start_run(record)
            self._done()


class RunDialog(_StartDialog):
    def __init__(self, parent: QWidget, model: Model, nearby: Nearby | None, alone: bool = False) -> None:
        super().__init__(
            parent, model, nearby if nearby and (alone or not nearby.attached) else None, "Run a program", "Run"
        )
        last = model.memory.remembered
        self.script = field("Program", last.script, "A script such as train.py, or a command such as yolo")
        self.arguments = field("Arguments", last.arguments, "None")
        self.memory = explained(field("Memory that it needs", hint="Such as 8 GB"), "It starts only when that is free")
        self.deterministic = QCheckBox("Use PyTorch's deterministic algorithms")
        explained(self.deterministic, "Slower, and gives the same numbers each time").setChecked(last.deterministic)
        self.browse = WorkButton("Browse…", model, self._choose_script)
        self.browse.setAccessibleName("Browse for the program")
        self.folder.setPlaceholderText("The script's own")
        self.script.textChanged.connect(self._on_script)
        self.folder.textChanged.connect(self._on_script)
        self._on_script()
        how = Text('It runs on this computer, with its files, and "cuda" is the borrowed device.', "muted", wrap=True)
        details = _titled("Arguments", self.arguments), _titled("Memory that it needs", self.memory)
        first = [how, _titled("Program", self.script, self.browse), row(*details, stretch=[0])]
        self._lay_out(first, [self.deterministic], 530)
        self.script.setFocus()

    def _on_script(self) -> None:
        last, script = self._model.memory.remembered, _path(self.script.text(), self.folder.text())
        self._suggest_python(script, last.python if self.script.text() == last.script else "")

    async def _choose_script(self) -> None:
        start = _path(self.script.text()) if self.script.text().strip() else Path.home()
        if path := await choose_file(self, "Choose a script", start, _KINDS, save=False):
            self.script.setText(str(path))

    async def _confirmed(self) -> None:
        typed, script, arguments = (
            self.script.text().strip(),
            _path(self.script.text(), self.folder.text()),
            self.arguments.text(),
        )
        is_file = os.path.isfile(script)  # noqa: ASYNC240, PTH113 (it never raises, whatever was typed)
        if not typed:
            raise BadInput("Choose a script to run, or type a command.")
        if is_file and script.suffix.lower() == ".ipynb":
            raise BadInput("That is a notebook. Click Open a notebook, under Nearby.")
        words = [str(script)] if is_file else _words(typed) or [typed]
        title = script.name if is_file else Path(words[0]).name
        record = await self._record(title, [*words, *_words(arguments)], script.parent if is_file else Path.home())
        if self.closed:
            return
        if not (is_file or _can_start(record)):
            raise BadInput(f"There is no file or command {typed}. Click Browse to find it.")
        record.memory = str(parse_need(self.memory.text())) if self.memory.text().strip() else ""
        record.deterministic = self.deterministic.isChecked()
        last = self._model.memory.remembered
        last.script, last.arguments, last.python = (
            str(script) if is_file else typed,
            arguments,
            self.python.currentText(),
        )
        last.deterministic = record.deterministic
        self._model.remember()
        await self._start(record)


class NotebookDialog(_StartDialog):
    def __init__(self, parent: QWidget, model: Model, nearby: Nearby) -> None:
        super().__init__(parent, model, nearby, "Open a notebook", "Open")
        self._lacking: str | None = None  # the Python that the user has been told has no JupyterLab
        self.folder.setPlaceholderText("Your home folder")
        self.folder.textChanged.connect(lambda text: self._suggest_python(_path(text) / "notebook"))
        self.python.currentTextChanged.connect(lambda: self.confirm.rename("Open"))
        how = 'JupyterLab opens in your browser. In its notebooks, "cuda" is the borrowed device.'
        self._lay_out([Text(how, "muted", wrap=True)], [], 380)
        self.folder.setFocus()

    async def _confirmed(self) -> None:
        record = await self._record("JupyterLab", ["-m", "jupyterlab"], Path.home())
        python = record.python or pythons.known()[0]
        if not (await asyncio.to_thread(has_module, python, "jupyterlab") or self.closed):
            if self._lacking != python:
                self._lacking = python
                self.confirm.rename("Install and open")
                raise BadInput("This environment has no JupyterLab. Install it there with pip, or choose another.")
            await self._install(python)
        await self._start(record)

    async def _install(self, python: str) -> None:
        latest = ""
        job = Job(self._model.home, ["--python", python, "install", "jupyterlab"], module="pip")
        async with contextlib.aclosing(job):
            while job.code is None and not self.closed:
                await asyncio.wait([job.ending], timeout=0.3)
                latest = next(filter(None, reversed(job.output.read(0).lines)), "Installing JupyterLab…")
                self._say(latest[:200], "blue")
            await job.stop()  # by an interruption, so that pip can put back what it was replacing
        if job.code and not self.closed:
            raise BadInput(f"pip could not install JupyterLab. {latest[:300]}")
