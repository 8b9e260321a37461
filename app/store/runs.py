"""The runs that the window has started: a folder each, with its command, its log and its figures."""

import contextlib
import itertools
import secrets
import shlex
import shutil
import time
from collections.abc import Container
from pathlib import Path
from typing import ClassVar, NamedTuple

import msgspec

from ..api.report import Report
from ..errors import StoreError
from .files import StoredFile, read_if_present, writing

KEPT_RUNS = 50
PICTURE = "result.ppm"  # an example leaves it in its run's folder

_LOG_BYTES = 2**20  # in each of the two latest parts
_LOGS = ("output.earlier.log", "output.log")
_MOST_POINTS = 600


class RunRecord(StoredFile):
    FILE: ClassVar[str] = "run.json"
    IF_DELETED: ClassVar[str] = "with its folder, to forget that run"

    title: str = ""
    command: list[str] = msgspec.field(default_factory=list)
    folder: str = ""  # where it runs; empty for the run's own
    python: str = ""
    targets: list[str] = msgspec.field(default_factory=list)  # empty for all that are attached
    devices: list[str] = msgspec.field(default_factory=list)  # each as "NAME on PEER"
    deterministic: bool = False
    wait: bool = False
    memory: str = ""
    started: float = 0.0  # seconds since 1970
    ended: float | None = None
    code: int | None = None
    stopped: bool = False

    def arguments(self) -> list[str]:
        """Return what follows `neargpu run`."""
        options = [*(("--on", each) for each in self.targets), ("--python", self.python), ("--memory", self.memory)]
        flags = ["--deterministic"] * self.deterministic + ["--wait"] * self.wait
        return [*(word for option in options if option[1] for word in option), *flags, *self.command]

    @property
    def line(self) -> str:
        return shlex.join(["neargpu", "run", *self.arguments()])

    @property
    def outcome(self) -> str:
        if self.ended is None:
            return "no end recorded"
        return "stopped" if self.stopped else f"failed with exit code {self.code}" if self.code else "finished"


class Point(msgspec.Struct, array_like=True):
    """A run's counts so far."""

    at_s: float
    bytes_up: int
    bytes_down: int
    calls: int
    waits: int
    busy_s: float


class Rates(NamedTuple):
    """Of the time since the point before."""

    at_s: float
    bytes_up_per_s: float
    bytes_down_per_s: float
    calls_per_s: float
    waits_per_s: float
    busy_percent: float  # the mean of its devices


class RunFigures(StoredFile):
    FILE: ClassVar[str] = "figures.json"
    IF_DELETED: ClassVar[str] = "to see that run without its figures"

    report: Report | None = None
    points: list[Point] = msgspec.field(default_factory=lambda: [Point(0.0, 0, 0, 0, 0, 0.0)])
    step_s: float = 0.5  # it doubles whenever there are too many points, so that they span the whole run

    def note(self, at_s: float, report: Report) -> None:
        self.report = report
        if len(self.points) > 1 and self.points[-1].at_s - self.points[-2].at_s < self.step_s:
            self.points.pop()
        counts = report.bytes_up, report.bytes_down, report.ops, report.waits, report.device_busy_s
        self.points.append(Point(at_s, *counts))
        if len(self.points) > _MOST_POINTS:
            self.points, self.step_s = self.points[::2], 2 * self.step_s

    def rates(self) -> list[Rates]:
        """A device tells of its work only when that is done, so what a step cannot hold goes to those before it."""
        devices, untold_s, found = max(1, len(self.report.devices) if self.report else 0), 0.0, []
        for after, before in itertools.pairwise(reversed(self.points)):
            pairs = zip(msgspec.structs.astuple(after), msgspec.structs.astuple(before), strict=True)
            step_s, up, down, calls, waits, busy_s = (new - old for new, old in pairs)
            if step_s > 0:
                untold_s += busy_s / devices
                untold_s -= (busy_s := min(untold_s, step_s))
                found.append(Rates(after.at_s, *(each / step_s for each in (up, down, calls, waits, 100 * busy_s))))
        return found[::-1]


def new_run(home: Path, record: RunRecord) -> Path:
    record.started, record.ended, record.code, record.stopped = time.time(), None, None, False
    folder = home / "runs" / f"{time.time_ns()}-{secrets.token_hex(2)}"
    with writing(folder):
        record.save(folder)
    return folder


def _folders(home: Path) -> list[Path]:
    return sorted((path.parent for path in home.glob(f"runs/*/{RunRecord.FILE}")), reverse=True)


def past_runs(home: Path) -> dict[Path, RunRecord]:
    """List them, the newest first. One that cannot be read is passed over, and left as it is."""
    found = {}
    for folder in _folders(home):
        with contextlib.suppress(StoreError):
            found[folder] = RunRecord.load(folder)
    return found


def forget_oldest(home: Path, running: Container[Path]) -> list[Path]:
    for folder in (gone := [each for each in _folders(home)[KEPT_RUNS:] if each not in running]):
        shutil.rmtree(folder, ignore_errors=True)
    return gone


def read_log(folder: Path) -> bytes:
    return b"".join(read_if_present(folder / name) or b"" for name in _LOGS)


class RunLog:
    """Keeps the latest one or two megabytes of a run's output. A full disk only leaves a `gap`."""

    def __init__(self, folder: Path) -> None:
        self.gap: str | None = None  # why
        self._earlier, self._latest = (folder / name for name in _LOGS)

    def write(self, output: bytes) -> None:
        try:
            with self._latest.open("ab") as file:
                file.write(output)
                full = file.tell() > _LOG_BYTES
            if full:
                self._latest.replace(self._earlier)
        except OSError as error:
            self.gap = error.strerror
