"""The test drive, with its progress."""

import asyncio

import msgspec
from PySide6.QtWidgets import QWidget

from ...api import formatting
from ...api.records import Trial
from ...errors import Error
from ..gauges import Bar
from ..jobs import Job
from ..layouts import row
from ..model import Model
from ..nearby import Nearby
from ..widgets import Text
from .base import Dialog

_POLL_S = 0.1


class DriveDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, nearby: Nearby) -> None:
        super().__init__(parent, model, f"Test drive: {nearby.label}", "Again", "Cancel", width=520)
        self.results = {title: Text(style="caption") for title in formatting.trial_rows(None)}
        self.progress = Bar(6)
        self._target = nearby.key
        self._show(self.progress, *(row(Text(title), None, result) for title, result in self.results.items()))
        self.cancel.setFocus()
        self.confirm.click()

    async def _confirmed(self) -> None:
        job = Job(self._model.home, ["bench", "--progress", self._target], whole_lines=True)
        trial, last_words = None, ""
        ending = asyncio.ensure_future(job.wait())
        self.cancel.setText("Cancel")
        self._say("Opening a lease…", "blue")
        try:
            while not self.closed:
                over = ending.done()
                for line in job.take()[0]:
                    try:
                        trial = msgspec.json.decode(line, type=Trial)
                        self._say("Measuring…", "blue")
                    except msgspec.MsgspecError:
                        last_words = line.removeprefix("neargpu: ")
                self._show_trial(trial, over)
                if over:
                    self.cancel.setText("Close")
                    if job.code or trial is None:
                        raise Error(last_words or f"The test drive stopped with exit code {job.code}. Try again.")
                    self._say(formatting.trial_verdict(trial) or "", "amber" if trial.doubt or trial.warning else "")
                    return
                await asyncio.sleep(_POLL_S)
        finally:
            ending.cancel()
            await asyncio.wait([ending])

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
