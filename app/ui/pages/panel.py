"""The live panel on the right: the selected device's link, and what the programs that use it are paying."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from PySide6.QtWidgets import QBoxLayout, QSizePolicy, QWidget

from ...api import formatting
from ...api.records import TEST_DRIVE, Activity
from ...control.export import export
from ...text import counted
from ..breakdown import Sites, TimeSplit
from ..dialogs.drive import DriveDialog
from ..dialogs.files import choose_file
from ..layouts import Stack, column, holder, row
from ..model import Model
from ..nearby import Nearby
from ..plots import Plot
from ..widgets import Button, Card, CopyButton, Name, Text, WorkButton, show_if
from .pools import PoolCard

_RECENT_STEPS = 4  # a tile averages two seconds, so that it can be read
_FORMATS = {"CSV, for a spreadsheet (*.csv)": "csv", "JSON (*.json)": "json"}


class Tile(Card):
    def __init__(self, title: str) -> None:
        super().__init__()
        self.figure, self.detail = Text(style="figure"), Name(style="muted")
        self.fill(Text(title, "muted"), self.figure, self.detail, spacing=2)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def show_figure(self, figure: str = formatting.UNKNOWN, detail: str = "") -> None:
        self.figure.setText(figure)
        self.detail.setText(detail)


class Panel(QWidget):
    def __init__(self, model: Model, run_script: Callable[[Nearby], object]) -> None:
        super().__init__()
        self.heading, self.path = Name(style="heading"), Name(style="muted")
        self.drive = Button("Test drive", lambda: DriveDialog(self.window(), model, self._nearby), keys="Ctrl+T")
        self.copy = CopyButton("Copy command", self._command, "Ctrl+Shift+C")
        self.export = WorkButton("Export…", model, self._export, keys="Ctrl+E")
        self.run = Button("Run a script…", lambda: run_script(self._nearby), "primary", "Ctrl+R")
        self.round_trip, self.throughput = Tile("Round trip"), Tile("Throughput")
        self.calls, self.overhead = Tile("Calls"), Tile("Overhead")
        self.tokens, self.first_token = Tile("Tokens"), Tile("First token")
        self._of_a_model = holder(row(self.tokens, self.first_token, stretch=[0, 1]))
        self.latency = Plot("Latency, ms", {"median": "blue", "p99": "purple"}, least_top=1.0)
        self.traffic = Plot("Throughput, MB/s", {"up": "blue", "down": "green"}, least_top=1.0)
        self.usage = Plot("Device, %", {"load": "green", "memory": "blue"}, least_top=100.0)
        self.split, self.sites = TimeSplit(), Sites()
        self.pools = Stack(lambda pool_id: PoolCard(model, pool_id))
        self._model = model
        self._nearby: Nearby
        self._narrow = False
        buttons = row(self.drive, self.copy, self.export, self.run, None, spacing=8)
        buttons.setStretch(4, 0)
        tiles = row(self.round_trip, self.throughput, stretch=[0, 1]), row(self.calls, self.overhead, stretch=[0, 1])
        self._rows = (
            row(column(self.heading, self.path, spacing=3), buttons, stretch=[0]),
            row(*tiles, stretch=[0, 1]),
            row(self.latency, self.traffic, stretch=[0, 1]),
            row(self.sites, self.usage, stretch=[0, 1]),
        )
        top = self.pools, self._rows[0], self._of_a_model
        self.setLayout(column(*top, *self._rows[1:3], self.split, self._rows[3], spacing=12, stretch=[4, 6]))

    def set_narrow(self, narrow: bool) -> None:
        """Stack what stood side by side, for a small screen, or put it back."""
        if narrow != self._narrow:
            self._narrow = narrow
            self.split.set_narrow(narrow)
            for layout in self._rows:
                layout.setDirection(QBoxLayout.Direction.TopToBottom if narrow else QBoxLayout.Direction.LeftToRight)

    def recolour(self) -> None:
        for plot in (self.latency, self.traffic, self.usage):
            plot.recolour()

    def _command(self) -> str:
        return f"neargpu run --on {self._nearby.typed_target} your_script.py"

    async def _export(self) -> None:
        nearby, snapshot = self._nearby, self._model.snapshot  # as they are now, however long the choosing takes
        path = await choose_file(self.window(), "Export the figures", Path.home() / "neargpu-figures", _FORMATS, True)
        if path is not None and snapshot is not None:
            await asyncio.to_thread(export, snapshot, nearby.peer, nearby.device_id, path)
            self._model.tell(f"Wrote {path}.", good=True)

    def show_nearby(self, nearby: Nearby) -> None:
        self._nearby, peer, activity, samples = nearby, nearby.peer, nearby.activity, nearby.samples
        pools = self._model.pools
        for card, pool in zip(self.pools.arrange([pool.id for pool in pools]), pools, strict=True):
            card.show_pool(pool, nearby.key, self._narrow)
        for button in (self.drive, self.copy, self.run):
            show_if(button, nearby.usable)
        show_if(self.export, samples or activity)
        self.heading.setText(nearby.label)
        self.path.setText(formatting.joined(peer.interface, peer.address, "encrypted" if peer.online else "offline"))
        if activity is not None:
            others = f" and {activity.running - 1} more" if activity.running > 1 else ""
            doing = f"{'running' if activity.running else 'last ran'} {activity.program}{others}"
            self.path.setText(formatting.joined(doing, self.path.text()))
        p99 = f"p99 {formatting.milliseconds(peer.rtt_p99_ms)}" if peer.online else "it does not answer"
        self.round_trip.show_figure(formatting.milliseconds(peer.rtt_ms), p99)
        ages, total = [each.age_s for each in samples], nearby.device.memory_total if nearby.device else None
        self.latency.show_series(ages, [each.median_ms for each in samples], [each.p99_ms for each in samples])
        memory = [100 * used / total if total and (used := each.memory_used) is not None else None for each in samples]
        self.usage.show_series(ages, [each.utilization for each in samples], memory)
        self._show_traffic(activity, nearby.trial.up_bytes_per_s if nearby.trial else None)
        self._show_model(nearby)
        report = activity.report if activity else None
        self.overhead.show_figure(*((f"{report.overhead:.0%}", "of wall time, at most") if report else ()))
        self.split.show_report(report, self._sentence(nearby))
        self.sites.show_report(None if activity and activity.program == TEST_DRIVE else report)

    def _show_model(self, nearby: Nearby) -> None:
        loaded = self._model.snapshot.loaded if self._model.snapshot else []
        here = (each for each in loaded if (each.peer_id, each.device) == (nearby.peer.id, nearby.device_id))
        latest = max(here, key=lambda each: (each.requests, each.first_token_s is not None), default=None)
        show_if(self._of_a_model, latest)
        if latest is not None:
            self.tokens.show_figure(formatting.tokens_a_second(latest), f"{latest.name} is {latest.state}")
            self.first_token.show_figure(formatting.first_token(latest), "of its latest streamed answer")

    @staticmethod
    def _sentence(nearby: Nearby) -> str:
        if trouble := nearby.held_up or nearby.peer.problem:
            return trouble
        if nearby.activity is None:
            start = "Run a program" if nearby.usable else "Attach this device and run a program"
            return f"{start}, from here or from a terminal, and its figures appear."
        if nearby.activity.program == TEST_DRIVE:
            verdict = nearby.trial and not nearby.activity.running and formatting.trial_verdict(nearby.trial)
            return verdict or "A test drive fills the link on purpose."
        if nearby.partners and nearby.activity.pool is None:
            others = counted(nearby.partners, "other device")
            return f"{nearby.activity.program} also uses {others}. Here, its time on those counts as Your script."
        return formatting.advice(nearby.activity.report)

    def _show_traffic(self, activity: Activity | None, link: float | None) -> None:
        traffic = activity.traffic if activity else []
        self.traffic.show_series(
            [each.age_s for each in traffic],
            [each.bytes_up / 1e6 for each in traffic],
            [each.bytes_down / 1e6 for each in traffic],
        )
        if not (activity and activity.running):
            self.throughput.show_figure(detail=f"link measured at {formatting.megabytes(link)} MB/s" if link else "")
            self.calls.show_figure(detail="no program is running")
            return
        recent = [(each.bytes_up, each.bytes_down, each.ops, each.waits) for each in traffic[-_RECENT_STEPS:]]
        up, down, ops, waits = (sum(rates) / len(recent) for rates in zip(*recent, strict=True))
        self.throughput.show_figure(
            f"{formatting.megabytes(up + down)} MB/s",
            f"{formatting.megabytes(up)} up, {formatting.megabytes(down)} down",
        )
        self.calls.show_figure(f"{ops:,.0f} /s", f"{counted(waits, 'wait')} a second")
