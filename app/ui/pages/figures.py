"""The live figures of a neighbour's device: its link, and what the programs that use it are paying."""

from PySide6.QtWidgets import QBoxLayout, QSizePolicy, QWidget

from ...api import formatting
from ...api.records import TEST_DRIVE, Activity
from ...text import counted
from ..breakdown import Sites, TimeSplit
from ..layouts import Stack, column, holder, row
from ..model import Model
from ..nearby import Nearby
from ..plots import Plot
from ..widgets import Card, Name, explained, show_if
from .pools import PoolCard

_RECENT_STEPS = 4  # a tile averages two seconds, so that it can be read
_DELAY = "How long a message takes to get there and back, over the last ten seconds"
_DATA = "The data that your programs send to the device, and get back"


class Tile(Card):
    def __init__(self, title: str, tip: str) -> None:
        super().__init__()
        self.figure, self.detail = Name(style="figure"), Name(style="muted")
        self.fill(explained(Name(title, "muted"), tip), explained(self.figure, tip), self.detail, spacing=2)
        explained(self, tip).setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def show_figure(self, figure: str = formatting.UNKNOWN, detail: str = "") -> None:
        self.figure.setText(figure)
        self.detail.setText(detail)


def _sentence(nearby: Nearby) -> str:
    if nearby.activity is None:
        start = "Run a program" if nearby.usable else "Attach this device and run a program"
        return f"{start}, from here or from a terminal, and its figures appear."
    if nearby.activity.program == TEST_DRIVE:
        verdict = nearby.trial and not nearby.activity.running and formatting.trial_verdict(nearby.trial)
        return verdict or "A test drive fills the link on purpose."
    if nearby.partners and nearby.activity.pool is None:
        others = counted(nearby.partners, "other device")
        return f"{nearby.activity.program} also uses {others}. Here, its time on those counts as Your own code."
    return formatting.advice(nearby.activity.report)


class Figures(QWidget):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.round_trip, self.throughput = Tile("Round trip", _DELAY), Tile("Throughput", _DATA)
        self.calls = Tile("Commands", "What your programs tell the device to do. A wait is a stop to read a result")
        self.overhead = Tile("Overhead", "The most of the program's time that borrowing has cost it")
        self.tokens = Tile("Tokens", "How fast the language model writes. A token is about three quarters of a word")
        self.first_token = Tile("First token", "How long the language model took to begin its answer")
        self._of_a_model = holder(row(self.tokens, self.first_token, stretch=[0, 1]))
        self.latency = Plot("Latency, ms", _DELAY, {"usual": "blue", "slowest": "purple"}, least_top=1.0)
        self.traffic = Plot("Throughput, MB/s", _DATA, {"sent": "blue", "received": "green"}, least_top=1.0)
        whole = "The whole device, with its owner's own programs and every borrower's"
        self.usage = Plot("Device, %", whole, {"load": "green", "memory": "blue"}, least_top=100.0)
        self.split, self.sites = TimeSplit(), Sites()
        self.pools = Stack(lambda pool_id: PoolCard(model, pool_id))
        self._model = model
        self._narrow = False
        tiles = row(self.round_trip, self.throughput, self.calls, self.overhead, stretch=range(4))
        self._rows = row(self.latency, self.traffic, stretch=[0, 1]), row(self.sites, self.usage, stretch=[0, 1])
        parts = self.pools, self._of_a_model, tiles, self._rows[0], self.split, self._rows[1]
        self.setLayout(column(*parts, spacing=12, stretch=[3, 5]))

    def show_nearby(self, nearby: Nearby, narrow: bool) -> None:
        if narrow != self._narrow:
            self._narrow = narrow
            for layout in self._rows:
                layout.setDirection(QBoxLayout.Direction.TopToBottom if narrow else QBoxLayout.Direction.LeftToRight)
        peer, activity, samples, pools = nearby.peer, nearby.activity, nearby.samples, self._model.pools
        for card, pool in zip(self.pools.arrange([pool.id for pool in pools]), pools, strict=True):
            card.show_pool(pool, nearby.key, narrow)
        slowest = f"slowest {formatting.milliseconds(peer.rtt_p99_ms)}" if peer.online else nearby.state.word.lower()
        self.round_trip.show_figure(formatting.milliseconds(peer.rtt_ms), slowest)
        ages, total = [each.age_s for each in samples], nearby.device.memory_total if nearby.device else None
        self.latency.show_series(ages, [each.median_ms for each in samples], [each.p99_ms for each in samples])
        memory = [100 * used / total if total and (used := each.memory_used) is not None else None for each in samples]
        self.usage.show_series(ages, [each.utilization for each in samples], memory)
        self._show_traffic(activity, nearby.trial.up_bytes_per_s if nearby.trial else None)
        self._show_model(nearby)
        report = activity.report if activity else None
        self.overhead.show_figure(*((f"{report.overhead:.0%}", "of the run's time, at most") if report else ()))
        self.split.show_report(report, _sentence(nearby))
        self.sites.show_report(None if activity and activity.program == TEST_DRIVE else report)

    def _show_model(self, nearby: Nearby) -> None:
        loaded = self._model.snapshot.loaded if self._model.snapshot else []
        here = (each for each in loaded if (each.peer_id, each.device) == (nearby.peer.id, nearby.device_id))
        latest = max(here, key=lambda each: (each.requests, each.first_token_s is not None), default=None)
        show_if(self._of_a_model, latest)
        if latest is not None:
            self.tokens.show_figure(formatting.tokens_a_second(latest), f"{latest.name} is {latest.state}")
            self.first_token.show_figure(formatting.first_token(latest), "of its latest streamed answer")

    def _show_traffic(self, activity: Activity | None, link: float | None) -> None:
        traffic = activity.traffic if activity else []
        self.traffic.show_series(
            [each.age_s for each in traffic],
            [each.bytes_up / 1e6 for each in traffic],
            [each.bytes_down / 1e6 for each in traffic],
        )
        if not (activity and activity.running):
            self.throughput.show_figure(detail=f"link measured at {formatting.megabytes(link)} MB/s" if link else "")
            self.calls.show_figure(detail="none of yours is running")
            return
        recent = [(each.bytes_up, each.bytes_down, each.ops, each.waits) for each in traffic[-_RECENT_STEPS:]]
        up, down, ops, waits = (sum(rates) / len(recent) for rates in zip(*recent, strict=True))
        self.throughput.show_figure(
            f"{formatting.megabytes(up + down)} MB/s",
            f"{formatting.megabytes(up)} sent, {formatting.megabytes(down)} received",
        )
        self.calls.show_figure(f"{ops:,.0f} /s", f"{counted(waits, 'wait')} a second")
