"""The programs that this window runs, and has run. No Qt here."""

import asyncio
import contextlib
import copy
import shutil
import sys
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from ..environments import runs as reports
from ..environments.variables import RUNS
from ..errors import StoreError
from ..store.files import writing
from ..store.runs import RunFigures, RunLog, RunRecord, forget_oldest, new_run, past_runs, read_log
from .jobs import Job
from .output import KEPT_LINES, Output

EXAMPLES = {
    "Fractal": "Zooms into the Mandelbrot set.",
    "Waves": "Sends waves through two slits.",
    "Learner": "Trains a small network to paint a flower. It needs PyTorch on both computers.",
}

_SAMPLE_S = 0.5
_SAVE_S = 30.0  # of figures that a crash can lose


def example(name: str, target: str, device: str) -> RunRecord:
    script = files("neargpu.resources") / "examples" / f"{name.lower()}.py"
    return RunRecord(
        title=name, command=[str(script)], python=sys.executable, targets=[target], devices=[device], wait=True
    )


class Run:
    def __init__(self, folder: Path, record: RunRecord, job: Job | None = None) -> None:
        self.folder, self.record, self.job = folder, record, job
        self.output, self.figures = job.output if job else Output(), RunFigures()
        self.is_stored = True  # or else what is in memory is all there is

    @property
    def running(self) -> bool:
        return self.job is not None

    @property
    def state(self) -> tuple[str, str]:
        """Its state in words, and their tone."""
        record = self.record
        if self.job is not None:
            return "stopping" if self.job.stopped else "running", "blue"
        return record.outcome, "" if record.stopped or record.code is None else "amber" if record.code else "green"

    def read_back(self) -> None:
        if self.is_stored:
            (output := Output()).add(b"\n".join(read_log(self.folder).rsplit(b"\n", KEPT_LINES + 1)[-KEPT_LINES - 1 :]))
            self.output = output
            self.figures = RunFigures.load(self.folder)

    def put_away(self) -> None:
        if self.is_stored and not self.running:
            self.output, self.figures = Output(), RunFigures()

    def save(self) -> None:
        self.figures.save(self.folder)
        self.record.save(self.folder)


class Runs:
    def __init__(self, home: Path, changed: Callable[[], None], complain: Callable[[str], None]) -> None:
        self.all: list[Run] = []  # the newest first
        self.selected: Run | None = None
        self.on_end: Callable[[Run], None] = lambda run: None
        self._home, self._changed, self._complain = home, changed, complain
        self._following: set[asyncio.Task[None]] = set()

    @property
    def running(self) -> list[Run]:
        return [run for run in self.all if run.running]

    async def read_past(self) -> None:
        found, known = await asyncio.to_thread(past_runs, self._home), {run.folder for run in self.all}
        self.all += [Run(folder, record) for folder, record in found.items() if folder not in known]
        if self.selected is None and self.all:
            await self.select(self.all[0])

    async def select(self, run: Run | None) -> None:
        """Only the selected run's output stays in memory once it has ended."""
        before, self.selected = self.selected, run
        if before is not None and before is not run:
            before.put_away()
        try:
            if run is not None and run is not before and not run.running:
                await asyncio.to_thread(run.read_back)
        finally:
            self._changed()

    async def start(self, record: RunRecord) -> None:
        folder = await asyncio.to_thread(new_run, self._home, record := copy.copy(record))
        with writing(live := folder / "live"):
            live.mkdir()
        arguments = ["run", "--quiet", "--report", str(folder / "report.json"), *record.arguments()]
        try:
            job = Job(
                self._home, arguments, Path(record.folder or folder), {RUNS: str(live)}, (log := RunLog(folder)).write
            )
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self.all.insert(0, run := Run(folder, record, job))
        self._following.add(following := asyncio.create_task(self._follow(run, job, live, log)))
        following.add_done_callback(self._following.discard)
        await self.select(run)
        gone = await asyncio.to_thread(forget_oldest, self._home, {each.folder for each in self.running})
        self.all = [each for each in self.all if each.folder not in gone]

    async def _follow(self, run: Run, job: Job, live: Path, log: RunLog) -> None:
        began = saved = time.monotonic()
        async with contextlib.aclosing(job):
            while job.code is None:
                await asyncio.wait([job.ending], timeout=_SAMPLE_S)
                if report := await asyncio.to_thread(reports.so_far, live):
                    run.figures.note(time.monotonic() - began, report)
                if time.monotonic() - saved > _SAVE_S:
                    saved = time.monotonic()
                    with contextlib.suppress(StoreError):  # which is said at its end
                        await asyncio.to_thread(run.save)
        run.record.ended, run.record.code, run.record.stopped = time.time(), job.code, job.stopped
        run.figures.report = reports.final(run.folder / "report.json") or run.figures.report
        shutil.rmtree(live, ignore_errors=True)
        try:
            await asyncio.to_thread(run.save)
            if log.gap:
                raise StoreError(f"Its log has a gap: {log.gap}")
        except StoreError as error:
            run.is_stored = False
            self._complain(f"This run of {run.record.title} is whole only until the window closes. {error.what}.")
        run.job = None
        self.on_end(run)
        if run is not self.selected:
            run.put_away()
        self._changed()

    async def stop(self, run: Run) -> None:
        if run.job is not None:
            await run.job.stop()

    async def stop_all(self) -> None:
        await asyncio.gather(*map(self.stop, self.running), *self._following)

    async def forget(self, run: Run) -> None:
        await asyncio.to_thread(shutil.rmtree, run.folder, ignore_errors=True)
        self.all = [each for each in self.all if each is not run]
        await self.select(next(iter(self.all), None))
