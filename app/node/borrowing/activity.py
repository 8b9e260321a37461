"""Turns the reports that this machine's programs post into rates over time, for the live panel."""

import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...api.actions import PostFigures, PostSummary
from ...api.records import GONE_S, HISTORY_S, Activity, PoolFigures, Traffic, Trial
from ...api.report import Report
from ...text import plain_text
from .pools import Pools

_STEP_S = 0.5
_KEPT = 64
_LONGEST_PATH = 1024

Counts = tuple[int, int, int, int]


def _make_plain(report: Report | None) -> None:
    for site in report.wait_sites if report else ():
        site.site = plain_text(site.site, _LONGEST_PATH)


@dataclass
class _Program:
    figures: PostFigures
    counts: deque[tuple[float, Counts]] = field(default_factory=lambda: deque(maxlen=4 * HISTORY_S))
    summary: Report | None = None  # that its run has ended with

    def rates_at(self, moments: list[float]) -> list[tuple[float, ...]]:
        """Return the rates between the two posts around each moment, and zeros outside the program's life."""
        posts, at, rates = list(self.counts), 1, []
        for moment in moments:
            while at < len(posts) and posts[at][0] < moment:
                at += 1
            if at < len(posts) and posts[at - 1][0] < moment:
                (start, before), (end, after) = posts[at - 1], posts[at]
                rates.append(tuple((new - old) / (end - start) for old, new in zip(before, after, strict=True)))
            else:
                rates.append((0.0,) * 4)
        return rates


class Activities:
    def __init__(self) -> None:
        self.trials: deque[Trial] = deque(maxlen=_KEPT)  # the newest first
        self._programs: dict[str, _Program] = {}
        self._pools = Pools()
        self._last_start = 0.0
        self.worked_at = -math.inf  # when a program last had a call under way

    def post(self, figures: PostFigures) -> None:
        report, now = figures.report, time.monotonic()
        _make_plain(report)
        _make_plain(figures.run_report)
        program = self._programs.setdefault(figures.lease, _Program(figures))
        if figures.pool is not None:
            self._pools.post(figures, figures.pool)
        if not program.counts:
            self._last_start = now
            program.counts.append((now - max(report.wall_s, 1e-3), (0, 0, 0, 0)))
        if not figures.running:
            # A program that lived between two steps of the plot is spread over one, so that its bytes still show.
            now = max(now, program.counts[-1][0] + _STEP_S)
        if figures.running and (figures.working or (report.ops, report.waits) != program.counts[-1][1][2:]):
            self.worked_at = now
        program.figures = figures
        program.counts.append((now, (report.bytes_up, report.bytes_down, report.ops, report.waits)))
        if len(self._programs) > _KEPT:
            del self._programs[min(self._programs, key=lambda lease: self._programs[lease].counts[-1][0])]

    def sum_up(self, posted: PostSummary) -> None:
        _make_plain(posted.report)
        for program in self._programs.values():
            if program.figures.run == posted.run:
                program.summary = posted.report

    def pools(self, names: Mapping[str, str]) -> list[PoolFigures]:
        return self._pools.listed(names, self._last_start)

    def listed(self) -> list[Activity]:
        by_device: dict[tuple[str, str], list[_Program]] = {}
        for program in self._programs.values():
            by_device.setdefault((program.figures.peer_id, program.figures.device), []).append(program)
        return [self._activity(programs) for programs in by_device.values()]

    @staticmethod
    def _activity(programs: list[_Program]) -> Activity:
        now = time.monotonic()
        running = [each for each in programs if each.figures.running and now - each.counts[-1][0] < GONE_S]
        # The plot ends where every running program has reported, on a grid that stands still between calls.
        end = min((each.counts[-1][0] for each in running), default=now) // _STEP_S * _STEP_S
        moments = [end - step * _STEP_S for step in range(int(HISTORY_S / _STEP_S), -1, -1)]
        rates = zip(*(program.rates_at(moments) for program in programs), strict=True)
        traffic = [
            Traffic(now - moment, *map(sum, zip(*at_moment, strict=True)))
            for moment, at_moment in zip(moments, rates, strict=True)
        ]
        figures, summary = (newest := (running or programs)[-1]).figures, newest.summary
        held_up = next((each.figures for each in running if each.figures.state != "borrowing"), None)
        return Activity(
            figures.peer_id,
            figures.device,
            plain_text(figures.program),
            figures.lease,
            len(running),
            summary or figures.run_report or figures.report,
            traffic,
            state=held_up.state if held_up else "borrowing",
            pool=figures.pool,
            pid=figures.pid,
            left_s=held_up.left_s if held_up else None,
            whole_run=bool(summary or figures.run_report),
        )
