"""The Runs page: the programs that run and have run, and the selected one's output and report."""

import asyncio
import copy
import sys
import time

from PySide6.QtCore import QSignalBlocker, Qt
from PySide6.QtWidgets import QListWidget, QWidget

from ...api import formatting
from ...control.export import export_run
from ...protocol.times import format_duration
from ..breakdown import Sites, TimeSplit
from ..dialogs.consent import ConsentDialog
from ..dialogs.files import choose_export
from ..dialogs.run import RunDialog
from ..layouts import column, holder, row, scrolling, slot
from ..model import Model
from ..plots import Plot
from ..runs import Run
from ..widgets import MIDDLE, ActionButton, Button, Card, CopyButton, Name, Text, WorkButton, explained, show_if
from .console import Console
from .picture import Picture

_NARROW = 820  # pixels
_STOPPING = "It ends at once." if sys.platform == "win32" else "It is interrupted as by Ctrl-C, and has three seconds."
_NOTHING = "Nothing has been run here yet. Attach a GPU under Nearby, and then run a program or try an example."


class RunPanel(QWidget):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.title, self.state = Name(style="heading", cut=MIDDLE), Name(style="muted")
        self.where, self.command = Name(style="muted"), Name(style="muted", cut=MIDDLE)
        self.action, self.export = ActionButton(model), WorkButton("Export…", model, self._export, keys="Ctrl+E")
        self.copy = CopyButton("Copy", lambda: self._run.record.line, style="link")
        self.forget = Button("Delete…", self._ask_to_forget, "link")
        self.console, self.picture, self.split, self.sites = Console(), Picture(), TimeSplit(), Sites()
        data = "The data that it sent to its devices, and got back"
        self.traffic = Plot("Throughput, MB/s", data, {"sent": "blue", "received": "green"}, least_top=1.0)
        self.busy = Plot("Device, %", "How much of the time its devices worked for it", {"busy": "green"}, 100.0)
        self._model = model
        self._run: Run
        self._plotted: object = None
        self.copy.setAccessibleName("Copy the command")
        explained(self.export, "Writes the whole run's figures and its report to a file (Ctrl+E)")
        result = Card().fill(row(self.picture, self.console, stretch=[0, 1]))
        result.setMinimumHeight(250)
        self._figures = holder(column(self.split, row(self.traffic, self.busy, stretch=[0, 1]), self.sites, spacing=12))
        top = row(row(self.title, self.state, stretch=[1]), self.export, slot(self.action, 100), spacing=8, stretch=[0])
        about = column(
            top, row(self.where, self.forget, stretch=[0]), row(self.command, self.copy, stretch=[0]), spacing=2
        )
        self.setLayout(column(about, result, self._figures, spacing=12, stretch=[1]))

    async def _ask_to_stop(self) -> None:
        run, model = self._run, self._model
        risk, advice = _STOPPING, "What it has not saved is lost."
        ConsentDialog(
            self.window(), model, f"Stop {run.record.title}?", "Stop it", risk, advice, lambda: model.runs.stop(run)
        )

    def _ask_to_forget(self) -> None:
        run, model = self._run, self._model
        question, risk = f"Delete this run of {run.record.title}?", "Its output and its report are deleted."
        advice = "The program, and the files that it wrote in its folder, stay."
        ConsentDialog(self.window(), model, question, "Delete it", risk, advice, lambda: model.runs.forget(run))

    async def _export(self) -> None:
        record, figures = self._run.record, copy.deepcopy(self._run.figures)
        if (path := await choose_export(self.window())) is not None:
            await asyncio.to_thread(export_run, record, figures, path)
            self._model.tell(f"Wrote {path}.", good=True)

    def show_run(self, run: Run, narrow: bool) -> None:
        self._run, record, report = run, run.record, run.figures.report
        lasted_s = (time.time() if run.running else record.ended or record.started) - record.started
        self.title.setText(record.title)
        self.state.say(
            formatting.joined(run.state[0], format_duration(lasted_s) if lasted_s > 0 else None), run.state[1]
        )
        devices = ", ".join(report.devices if report else record.devices)
        self.where.setText(formatting.joined(formatting.date(record.started), devices, record.folder))
        self.command.setText(record.line)
        if run.running:
            self.action.offer("Stop…", self._ask_to_stop, record.title)
        else:
            self.action.offer("Run again", lambda: self._model.start_run(record), record.title, primary=True)
        self.forget.setEnabled(not run.running)
        self.export.setEnabled(report is not None)
        self.console.show_run(run)
        self.picture.show_run(run)
        show_if(self._figures, report)
        self.split.set_narrow(narrow)
        if report is not None and self._plotted is not report:
            self._plotted = report
            self.split.show_report(report, formatting.advice(report))
            self.sites.show_report(report)
            self._plot(run)

    def _plot(self, run: Run) -> None:
        rates, span_s = run.figures.rates(), max(1.0, run.figures.points[-1].at_s)
        ages_s = [span_s - each.at_s for each in rates]
        for plot in (self.traffic, self.busy):
            plot.set_span(span_s, ["start", format_duration(span_s / 2), format_duration(span_s)])
        up, down = [each.bytes_up_per_s / 1e6 for each in rates], [each.bytes_down_per_s / 1e6 for each in rates]
        self.traffic.show_series(ages_s, up, down)
        self.busy.show_series(ages_s, [each.busy_percent for each in rates])


class RunsPage(QWidget):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.start = Button("Run a program…", lambda: RunDialog(self.window(), model, None), keys="Ctrl+R")
        self.listing, self.panel = QListWidget(), RunPanel(model)
        self.nothing = Text(_NOTHING, "muted", wrap=True)
        self._model = model
        self._listed: list[Run] = []
        self.listing.setAccessibleName("Runs")
        self.listing.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.listing.setTextElideMode(MIDDLE)
        self.listing.currentRowChanged.connect(lambda at: model.spawn(model.runs.select(self._listed[at])))
        self.nothing.setAlignment(Qt.AlignmentFlag.AlignCenter)
        left, right = column(self.start, self.listing, spacing=10), scrolling(column(self.panel, self.nothing))
        self.setLayout(row(left, right, spacing=16, stretch=[1]))

    def refresh(self) -> None:
        runs, narrow = self._model.runs, self.width() < _NARROW
        self.listing.setFixedWidth(160 if narrow else 220)
        with QSignalBlocker(self.listing):
            if self._listed != runs.all:
                self._listed = [*runs.all]
                self.listing.clear()
                self.listing.addItems([""] * len(runs.all))
            for at, run in enumerate(runs.all):
                began = time.strftime("%a %H:%M", time.localtime(run.record.started))
                self.listing.item(at).setText(f"{run.record.title}\n{began} · {run.state[0].partition(' with')[0]}")
                if run is runs.selected and at != self.listing.currentRow():
                    self.listing.setCurrentRow(at)
        show_if(self.nothing, runs.selected is None)
        show_if(self.panel, runs.selected)
        if runs.selected is not None:
            self.panel.show_run(runs.selected, narrow)
