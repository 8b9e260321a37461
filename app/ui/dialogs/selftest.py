"""The self-test of one of this machine's devices, with its progress."""

from pathlib import Path

from PySide6.QtWidgets import QComboBox, QWidget

from ...api.actions import GetGpus
from ...api.selftest import COLUMNS, Progress, Row, SelfTest
from ...errors import Error
from ...protocol.devices import best_device
from ...store.files import write_atomically
from ..gauges import Bar
from ..jobs import Job
from ..layouts import Stack, column, holder, order_tabs, row, scrolling
from ..model import Model
from ..widgets import Text, WorkButton
from .base import Dialog
from .files import choose_file

_WIDTHS = (None, 120, 120, 100)
_INTRODUCTION = (
    "This lends a device to this machine alone, and compares its results with direct use and with the CPU. "
    "It takes about a minute."
)


def _line(cells: tuple[str, ...], style: str, tone: str = "") -> QWidget:
    texts = [Text(style=style) for _ in cells]
    for text, cell, width in zip(texts, cells, _WIDTHS, strict=True):
        text.say(cell, tone)
        if width:
            text.setFixedWidth(width)
    return holder(row(*texts, spacing=8, stretch=[0]))


class CheckRow(QWidget):
    def __init__(self, check: Row) -> None:
        super().__init__()
        self.check = check
        detail = [Text(check.detail, "muted", wrap=True)] if check.detail else []
        self.setLayout(column(_line(check.cells, "", "" if check.passed else "amber"), *detail, spacing=2))


class SelfTestDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model) -> None:
        super().__init__(parent, model, "Self-test", "Start", "Close", width=700)
        self.device = QComboBox()
        self.device.setAccessibleName("The device to test")
        self.progress = Bar(6)
        self.rows = Stack(lambda at: CheckRow(self._found.rows[int(at)]), spacing=5)
        self.save = WorkButton("Save the report…", model, lambda: self._guarded(self._save()))
        self._found = SelfTest()
        area = scrolling(column(_line(COLUMNS, "muted"), self.rows, None, spacing=6), "Checks")
        self._show(Text(_INTRODUCTION, wrap=True), self.device, self.progress, area, others=(self.save,), height=720)
        self.save.setEnabled(False)
        self.confirm.work(model, self._guarded(self._list_devices()))

    async def _list_devices(self) -> None:
        devices = await self._model.ask(GetGpus())
        for device in () if self.closed else sorted(devices, key=lambda each: each is not best_device(devices)):
            self.device.addItem(f"{device.id}: {device.name}", device.id)

    async def _confirmed(self) -> None:
        chosen = filter(None, [self.device.currentData()])
        job = Job(self._model.home, ["selftest", "--progress", *chosen])
        self._show_progress(Progress("Starting", 0.0, SelfTest()))
        try:
            async for progress in job.steps(Progress, lambda: self.closed):
                self._show_progress(progress)
        finally:
            await job.stop()  # gently, so that it removes its two homes
        if self._found.seconds is None and not self.closed:
            raise Error(job.last_words or f"The self-test stopped with exit code {job.code}. Try again.")

    def _show_progress(self, progress: Progress) -> None:
        found = self._found = progress.found
        over = found.seconds is not None
        self.rows.arrange([str(at) for at in range(len(found.rows))])
        tone = "blue" if not over else "green" if found.passed else "amber"
        self.progress.show_shares([(progress.share, tone)])
        self._say(found.verdict if over else f"{progress.step}…", tone)
        self.save.setEnabled(over)
        order_tabs(self)

    async def _save(self) -> None:
        start, kinds = Path.home() / f"neargpu-{SelfTest.FILE}", {"JSON (*.json)": "json"}
        if path := await choose_file(self, "Save the self-test's report", start, kinds, save=True):
            write_atomically(path, self._found.as_file())
            self._say(f"Saved {path}. It holds no names or keys, so it can be attached to a bug.")
