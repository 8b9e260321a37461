"""Shows a run's output as it comes, and takes its input."""

from PySide6.QtCore import QTimer
from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QPlainTextEdit, QWidget

from ..layouts import column, holder, row
from ..output import KEPT_LINES, Output
from ..runs import Run
from ..widgets import Button, explained, field, show_if

_QUIET_MS, _BEHIND_MS = 100, 10  # between looks at the output
_CHARACTERS_AT_A_TIME = 12_000


class Console(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.output = QPlainTextEdit(readOnly=True, maximumBlockCount=KEPT_LINES, tabChangesFocus=True)
        self.output.setAccessibleName("The program's output")
        self.input = field("The program's input", hint="Input for the program")
        self.end_input = Button("End input", self._end_input, "link")
        self._typing = holder(row(self.input, explained(self.end_input, "Tells it that no more is coming")))
        self._run: Run | None = None
        self._source: Output | None = None
        self._position, self._unfinished = 0, ""
        self._timer = QTimer(self, singleShot=True)
        self._timer.timeout.connect(self._catch_up)
        self._last_line = 0
        self.output.verticalScrollBar().rangeChanged.connect(self._keep_to_the_end)
        self.input.returnPressed.connect(self._send)
        self.setLayout(column(self.output, self._typing, spacing=8))

    def show_run(self, run: Run) -> None:
        self._run = run
        if run.output is not self._source:
            self._source, self._position, self._unfinished = run.output, 0, ""
            self.output.clear()
            self.input.clear()
        show_if(self._typing, run.job and run.job.takes_input)
        if not self._timer.isActive():
            self._timer.start(0)

    def _keep_to_the_end(self, _: int, last_line: int) -> None:
        """Also when the view shrinks, as it does when the report appears."""
        bar, before, self._last_line = self.output.verticalScrollBar(), self._last_line, last_line
        if bar.value() >= before:
            bar.setValue(last_line)

    def _send(self) -> None:
        if self._run and self._run.job:
            self._run.job.send_line(self.input.text())
            self.input.clear()

    def _end_input(self) -> None:
        if self._run and self._run.job:
            self._run.job.end_input()
            self.show_run(self._run)

    def _catch_up(self) -> None:
        if self._run is None or self._source is None or not self.isVisible():
            return
        lines, unfinished, self._position = self._source.read(self._position, _CHARACTERS_AT_A_TIME)
        if lines or (unfinished or "") != self._unfinished:
            self._unfinished = unfinished or ""
            self._write(lines, self._unfinished)
        if unfinished is None or self._run.running:
            self._timer.start(_BEHIND_MS if unfinished is None else _QUIET_MS)

    def _write(self, lines: list[str], unfinished: str) -> None:
        """Append output, writing over the last line of the view, which is the unfinished one."""
        bar = self.output.verticalScrollBar()
        at_end = bar.value() == bar.maximum()
        cursor = QTextCursor(self.output.document())
        cursor.movePosition(QTextCursor.MoveOperation.End)
        cursor.movePosition(QTextCursor.MoveOperation.StartOfBlock, QTextCursor.MoveMode.KeepAnchor)
        cursor.insertText("\n".join([*lines, unfinished]))
        if at_end:
            bar.setValue(bar.maximum())
