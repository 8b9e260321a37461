"""A run's folder, where each process beneath the command leaves its report, and the summary that is made of them."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter

import msgspec

from ..api.formatting import advice
from ..api.merging import ProcessReport, merge
from ..api.report import Report
from ..errors import SetupError
from ..system import retry_on_windows
from .variables import RUNS

UNUSED = 'NearGPU: the program did not use a borrowed device. Use PyTorch\'s "cuda", CuPy, or neargpu.borrow().'

_BEGAN = "began"  # a file with the time, by `perf_counter`


def folders(variables: Mapping[str, str]) -> list[Path]:
    """Return the folders of the runs that a process is beneath, the innermost first."""
    return [Path(each) for each in variables.get(RUNS, "").split(os.pathsep) if each]


def begin(variables: dict[str, str]) -> Path:
    """Make a run's folder, and name it in the command's variables."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="neargpu-run-")).absolute()
    except OSError as error:
        raise SetupError(f"Cannot make a temporary folder: {error.strerror}. Set TMPDIR to one of yours.") from None
    variables[RUNS] = os.pathsep.join(map(str, [folder, *folders(variables)]))
    for each in folders(variables):  # the window's own has no time yet
        with contextlib.suppress(OSError), (each / _BEGAN).open("x") as file:
            file.write(repr(perf_counter()))
    return folder


def leave(folder: Path, name: str, process: ProcessReport) -> None:
    """Replace a process's report. One that outlives its run finds no folder, and goes on."""
    draft = folder / f"{name}.draft"
    with contextlib.suppress(OSError):
        draft.write_bytes(msgspec.json.encode(process))
        retry_on_windows(lambda: draft.replace(folder / f"{name}.json"))


def _read(folder: Path) -> dict[str, ProcessReport]:
    found = {}
    for path in folder.glob("*.json"):
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            found[path.stem] = msgspec.json.decode(retry_on_windows(path.read_bytes), type=ProcessReport)
    return found


def so_far(folder: Path) -> Report | None:
    """Report on a run that is under way. Its time stands still in a long call, whose parts are not known yet."""
    with contextlib.suppress(OSError, ValueError):  # it may just have ended
        if borrowers := [process for process in _read(folder).values() if process.report.devices]:
            now = perf_counter()
            until = max((each.call_began or now for each in borrowers if not each.final), default=now)
            return merge(borrowers, until - float((folder / _BEGAN).read_text()))
    return None


def final(path: Path) -> Report | None:
    """Read what `summarise` has written, if the command got that far and used a device."""
    with contextlib.suppress(OSError, msgspec.MsgspecError):
        report = msgspec.json.decode(path.read_bytes(), type=Report)
        return report if report.devices else None
    return None


def collect(folder: Path) -> dict[str, ProcessReport]:
    """Return the reports by name, and delete the folder."""
    found = _read(folder)
    shutil.rmtree(folder, ignore_errors=True)
    return found


def summarise(
    processes: list[ProcessReport], wall_s: float, path: str | Path | None, quiet: bool, if_unused: str | None = UNUSED
) -> Report:
    """Write the report and print the summary. If every try at a lease failed, the errors have said enough."""
    borrowers = [process for process in processes if process.report.devices]
    report = merge(borrowers, wall_s)
    if path:
        try:
            Path(path).write_text(report.to_json() + "\n", "utf-8")
        except OSError as error:
            print(f"neargpu: Cannot write the report to {path}: {error.strerror}.", file=sys.stderr)
    lines = [str(report)]
    if len(borrowers) > 1:
        lines.append(f"{len(borrowers)} processes borrowed")
    if unfinished := sum(not process.final for process in borrowers):
        lines.append(f"the last calls may be missing for {unfinished} that did not end normally before the command")
    with contextlib.suppress(OSError):  # its reader may have gone
        if borrowers and not quiet:
            print("\n  ".join([*lines, advice(report)]), file=sys.stderr, flush=True)
        elif if_unused and not processes:
            print(if_unused, file=sys.stderr, flush=True)
    return report
