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
        self.sidebar, self.panel, self.console = self.window.sidebar, self.window.panel, self.window.console
        self.attending = asyncio.ensure_future(run_window(self.window, self.model))

    async def leave(self) -> None:
        self.window.closed.set()
        await self.attending
        await asyncio.to_thread(self.model.service.close)

    async def click(self, button: Any, text: str) -> None:
        from PySide6.QtCore import Qt

        await until(lambda: button.text() == text and button.isVisible() and button.isEnabled() and not button.busy)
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
        await until(lambda: words in self.window.message.text() and self.window.message.isVisible())

    async def own(self, uuid: str = "cpu") -> Any:
        return await until(lambda: self.sidebar.own.widgets.get(uuid))

    def card(self, name: str) -> Any:
        keys = [each.key for each in self.model.nearby if each.peer.name == name]
        return self.sidebar.nearby.widgets.get(keys[0]) if keys else None
