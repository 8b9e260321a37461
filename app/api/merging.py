"""Makes one overhead report of those that a command's processes leave."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from .report import LocalOperator, Parts, Report, WaitSite, cores_of_all

_SUMMED = ("device_busy_s", "ops", "waits", "bytes_up", "bytes_down", "bytes_cached", "bytes_behind")
_SITES_KEPT = 10

T = TypeVar("T", WaitSite, LocalOperator)


class ProcessReport(msgspec.Struct):
    """One process's report, which runs from its first try at a lease."""

    began: float  # by `perf_counter`, which all of a machine's processes share
    report: Report
    final: bool  # False while it runs, and if it was killed
    call_began: float | None = None  # of one that is under way, and not in the report yet


def merge(processes: Sequence[ProcessReport], wall_s: float) -> Report:
    """Report on a command that took `wall_s`. Time in which no process was inside a lease is the script's.

    Processes that follow one another add up. Those that overlap add up to no more than the time that they span
    together, which keeps the overhead an upper bound.
    """
    seconds = Counter[str]()
    for span_s, group in _overlapping(processes):
        seconds.update(_within(span_s, _inside(group)))
    parts = Parts(**_within(wall_s, dict(seconds)))
    inside_s = sum(parts.values())
    parts.script = max(0.0, wall_s - inside_s)
    reports = [process.report for process in sorted(processes, key=lambda process: process.began)]
    trips = [report.round_trip_s for report in reports if report.round_trip_s is not None]
    fields: dict[str, Any] = {name: sum(getattr(report, name) for report in reports) for name in _SUMMED}
    return Report(
        devices=list(dict.fromkeys(device for report in reports for device in report.devices)),
        wall_s=wall_s,
        seconds=parts,
        overhead=max(0.0, inside_s - parts.device) / wall_s if wall_s > 0 else 0.0,
        round_trip_s=statistics.fmean(trips) if trips else None,
        wait_sites=_by_name(WaitSite, (site for report in reports for site in report.wait_sites)),
        local_operators=_by_name(LocalOperator, (each for report in reports for each in report.local_operators)),
        cores=cores_of_all(report.cores for report in reports),
        **fields,
    )


def _overlapping(processes: Iterable[ProcessReport]) -> Iterator[tuple[float, list[Report]]]:
    """Yield each group of reports that overlap in time, after the seconds that it spans."""
    group: list[Report] = []
    began = ended = 0.0
    for process in sorted(processes, key=lambda process: process.began):
        if group and process.began >= ended:
            yield ended - began, group
            group = []
        if not group:
            began = ended = process.began
        group.append(process.report)
        ended = max(ended, process.began + process.report.wall_s)
    yield ended - began, group


def _inside(reports: Sequence[Report]) -> dict[str, float]:
    return {part: sum(report.seconds[part] for report in reports) for part in Parts() if part != "script"}


def _within(limit_s: float, seconds: dict[str, float]) -> dict[str, float]:
    total_s = sum(seconds.values())
    scale = limit_s / total_s if total_s > limit_s else 1.0
    return {part: value * scale for part, value in seconds.items()}


def _by_name(kind: type[T], records: Iterable[T]) -> list[T]:
    """Add up records of a name, a count and seconds."""
    counts, seconds = Counter[str](), defaultdict[str, float](float)
    for name, count, taken_s in map(msgspec.structs.astuple, records):
        counts[name] += count
        seconds[name] += taken_s
    longest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_SITES_KEPT]
    return [kind(name, counts[name], seconds[name]) for name in longest]
