"""Someone in front of one machine's window. Qt is imported late, so that tests load where it is missing."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from neargpu.control.client import Control
from neargpu.ui.launch import run_window
from neargpu.ui.model import Model
from neargpu.ui.service import Service

from .machine import Machine
from .patience import Patience

T = TypeVar("T")

_GLIMPSE_S = 0.02  # a window shows some things only briefly


async def until(condition: Callable[[], T | None], timeout: float = 30) -> T:
    """Return the first true value of `condition`. On a busy machine, `timeout` stretches."""
    patience = Patience(timeout)
    while not (value := condition()):  # noqa: ASYNC110
        await asyncio.sleep(min(patience.pause_s(value), _GLIMPSE_S))
    return value


class _ControlOn(Control):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine.home)
        self._machine = machine

    def __call__(self, *arguments: Any) -> Any:
        with self._machine.inside():
            return super().__call__(*arguments)


class User:
    def __init__(self, qtbot: Any, machine: Machine) -> None:
        from neargpu.ui.window import Window

        self.qtbot, self.model = qtbot, Model(Service(_ControlOn(machine)))
        self.window = Window(self.model)
        self.nearby, self.my_gpus, self.runs = self.window.nearby, self.window.my_gpus, self.window.runs
        self.panel, self.figures, self.banner = self.nearby.panel, self.nearby.panel.figures, self.window.banner
        self.attending = asyncio.ensure_future(run_window(self.window, self.model))

    async def leave(self) -> None:
        self.window.closed.set()
        await self.attending
        await asyncio.to_thread(self.model.service.close)

    async def click(self, button: Any, text: str) -> None:
        from PySide6.QtCore import Qt

        await until(lambda: button.text() == text and button.isVisible() and button.isEnabled() and button.ready)
        self.qtbot.mouseClick(button, Qt.MouseButton.LeftButton)

    def press(self, keys: str) -> None:
        from PySide6.QtGui import QKeySequence
        from PySide6.QtWidgets import QApplication

        self.qtbot.keySequence(QApplication.focusWidget() or self.window, QKeySequence(keys))

    async def activate(self) -> None:
        self.window.activateWindow()
        await until(self.window.isActiveWindow)

    def dialogs(self) -> list[Any]:
        from PySide6.QtWidgets import QDialog

        return [each for each in self.window.findChildren(QDialog) if each.isVisible()]

    async def dialog(self) -> Any:
        return (await until(self.dialogs))[-1]

    async def choose_file(self, path: Path) -> None:
        from PySide6.QtWidgets import QFileDialog, QLineEdit

        dialog = (await until(lambda: [each for each in self.dialogs() if isinstance(each, QFileDialog)]))[0]
        dialog.findChild(QLineEdit, "fileNameEdit").setText(str(path))
        dialog.accept()

    async def told(self, words: str) -> None:
        await until(lambda: words in self.banner.message.text() and self.banner.isVisible())

    async def agree(self, text: str) -> None:
        """Answer the question that has come up."""
        dialog = (await until(lambda: [each for each in self.dialogs() if each.confirm.text() == text]))[-1]
        await self.click(dialog.confirm, text)
        await until(lambda: dialog.closed)

    async def turn_to(self, page: str) -> None:
        tab = self.window.tabs[page]
        await self.click(tab, await until(lambda: tab.isVisible() and tab.text()))

    async def own(self, uuid: str = "cpu") -> Any:
        await self.turn_to("My GPUs")
        return await until(lambda: self.my_gpus.cards.widgets.get(uuid))

    def line(self, name: str) -> Any:
        keys = [each.key for each in self.model.nearby if each.peer.name == name]
        return self.nearby.table.lines.widgets.get(keys[0]) if keys else None

    async def select(self, name: str) -> Any:
        from PySide6.QtCore import Qt

        await self.turn_to("Nearby")
        await self.activate()
        self.qtbot.mouseClick(line := await until(lambda: self.line(name)), Qt.MouseButton.LeftButton)
        line.setFocus(Qt.FocusReason.MouseFocusReason)  # which a click through Qt's test library leaves out
        await until(lambda: line.selected)
        return line

    async def start(self, program: object, arguments: str = "", python: object = None) -> Any:
        """Fill in Run a program, and return that dialog."""
        await self.turn_to("Nearby")
        await self.click(self.panel.run, "Run a program…")
        dialog = await self.dialog()
        dialog.script.setText(str(program))
        dialog.arguments.setText(arguments)
        if python is not None:
            dialog.python.setEditText(str(python))
        await self.click(dialog.confirm, "Run")
        return dialog

    def output(self) -> str:
        return str(self.runs.panel.console.output.toPlainText())
