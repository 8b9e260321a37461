"""The card under the panel that shows a script's output as it comes, and stops it."""

import asyncio
import contextlib

from PySide6.QtCore import QRegularExpression
from PySide6.QtGui import QTextCursor, QTextDocument
from PySide6.QtWidgets import QPlainTextEdit

from ..jobs import KEPT_LINES, Job
from ..layouts import row
from ..model import Model
from ..widgets import Button, Card, Name, Text, show_if

_QUIET_S, _BEHIND_S = 0.1, 0.01  # between looks at the output
_CHARACTERS_AT_A_TIME = 12_000
_SUMMARY = QRegularExpression("^NearGPU: ")


class Console(Card):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.job: Job | None = None
        self.title, self.state = Name(style="caption"), Text(style="muted")
        self.stop = Button("Stop", lambda: model.spawn(self.job.stop()) if self.job else None, "link", "Ctrl+.")
        self.dismiss = Button("Close", self.hide, "link")
        self.output = QPlainTextEdit(readOnly=True, maximumBlockCount=KEPT_LINES, tabChangesFocus=True)
        self.output.setAccessibleName("The script's output")
        self.dismiss.setAccessibleName("Close the output")
        self._model = model
        self.fill(row(self.title, self.state, None, self.stop, self.dismiss), self.output, spacing=8)
        self.hide()

    @property
    def running(self) -> bool:
        return self.job is not None and self.job.code is None

    def follow(self, job: Job, title: str) -> None:
        self.job = job
        self.title.setText(title)
        self.output.clear()
        self._show_state(job)
        self.show()
        self._model.spawn(self._follow(job))

    async def _follow(self, job: Job) -> None:
        shown = ""
        async with contextlib.aclosing(job):
            while self.job is job:
                lines, partial = job.take(_CHARACTERS_AT_A_TIME)
                if lines or partial != shown:
                    self._write(lines, shown := partial or "")
                if job.code is not None and partial is not None:
                    self._show_state(job)
                    if job.code and not job.stopped:
                        self._show_cause()
                    return
                await asyncio.sleep(_BEHIND_S if partial is None else _QUIET_S)

    def _write(self, lines: list[str], partial: str) -> None:
        """Append output, writing over the last line of the view, which is the unfinished one."""
        bar = self.output.verticalScrollBar()
        at_end = bar.value() == bar.maximum()
        cursor = QTextCursor(self.output.document())
        cursor.movePosition(QTextCursor.MoveOperation.End)
        cursor.movePosition(QTextCursor.MoveOperation.StartOfBlock, QTextCursor.MoveMode.KeepAnchor)
        cursor.insertText("\n".join([*lines, partial]))
        if at_end:
            bar.setValue(bar.maximum())

    def _show_cause(self) -> None:
        """Scroll to a failure's last words, which the summary after them would push out of sight."""
        document = self.output.document()
        summary = document.find(_SUMMARY, document.characterCount() - 1, QTextDocument.FindFlag.FindBackward)
        if not summary.isNull():
            summary.setPosition(max(0, summary.selectionStart() - 1))
            self.output.verticalScrollBar().setValue(0)
            self.output.setTextCursor(summary)  # which scrolls just far enough to show it

    def _show_state(self, job: Job) -> None:
        show_if(self.dismiss, job.code is not None)
        show_if(self.stop, job.code is None)
        if job.code is None:
            self.state.say("running", "blue")
        elif job.stopped:
            self.state.say("stopped")
        else:
            self.state.say(*((f"failed with exit code {job.code}", "amber") if job.code else ("finished", "green")))
