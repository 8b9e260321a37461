"""The test drive, with its progress."""

import contextlib

from PySide6.QtWidgets import QWidget

from ...api import formatting
from ...api.records import Trial
from ...errors import Error
from ..gauges import Bar
from ..jobs import Job
from ..layouts import row
from ..model import Model
from ..nearby import Nearby
from ..widgets import Text, explained
from .base import Dialog

_MEANINGS = (
    "How long a program stops each time that it reads a result",
    "How fast data goes to the device",
    "How fast data comes back",
    "At multiplying matrices. A GFLOPS is a billion operations a second",
    "Sums whose exact results this computer knows",
    "At multiplying matrices, by this computer's clock. A TFLOPS is a thousand GFLOPS",
    "Parts of that work which this computer did again",
)


class DriveDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, nearby: Nearby) -> None:
        super().__init__(parent, model, f"Test drive: {nearby.label}", "Again", "Cancel", width=520)
        self.results = {title: Text(style="caption") for title in formatting.trial_rows(None)}
        self.progress = Bar(6)
        self._target = nearby.key
        named = zip(self.results.items(), _MEANINGS, strict=True)
        lines = [row(explained(Text(title), tip), None, result) for (title, result), tip in named]
        self._show(self.progress, *lines)
        self.cancel.setFocus()
        self.confirm.click()

    async def _confirmed(self) -> None:
        job = Job(self._model.home, ["bench", "--progress", self._target])
        trial = None
        self.cancel.setText("Cancel")
        self._say("Starting…", "blue")
        self._show_trial(None, over=False)
        async with contextlib.aclosing(job):
            async for trial in job.steps(Trial, lambda: self.closed):
                self._say("Measuring…", "blue")
                self._show_trial(trial, over=False)
        if self.closed:
            return
        self._show_trial(trial, over=True)
        self.cancel.setText("Close")
        if job.code or trial is None:
            raise Error(job.last_words or f"The test drive stopped with exit code {job.code}. Try again.")
        self._say(formatting.trial_verdict(trial) or "", "amber" if trial.doubt or trial.warning else "")

    def _show_trial(self, trial: Trial | None, over: bool) -> None:
        rows = formatting.trial_rows(trial)
        done = sum(words is not None for words in rows.values())
        for position, (title, words) in enumerate(rows.items()):
            self.results[title].setText(
                words or ("…" if trial and position == done and not over else formatting.UNKNOWN)
            )
        if trial and trial.failure and done < len(rows):
            self.results[[*rows][done]].setText("failed")
        colour = "amber" if trial and trial.failure else "blue"
        self.progress.show_shares([((done + (trial is not None)) / (len(rows) + 1), colour)])
