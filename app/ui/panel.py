"""The live panel on the right: the selected device's link, and what the programs that use it are paying."""

from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QSizePolicy, QWidget

from ..protocol.control import Activity, Traffic
from ..protocol.report import MEANINGS, Report
from ..protocol.text import quoted
from . import figures
from .model import Nearby
from .plots import Plot
from .widgets import Bar, Card, Stack, Text, button, column, row

_PARTS = {
    "device": ("Device", "green"),
    "script": ("Your script", "grey"),
    "transfer": ("Transfer", "blue"),
    "dispatch": ("Dispatch", "purple"),
    "network": ("Network", "amber"),
    "lender": ("Lender", "rose"),
    "startup": ("Start-up", "teal"),
}
_SITES_SHOWN = 3
_RECENT_STEPS = 4  # a tile averages two seconds, so that it can be read


class Tile(Card):
    def __init__(self, title: str) -> None:
        super().__init__()
        self.figure, self.detail = Text(style="figure"), Text(style="muted")
        self.fill(Text(title, "muted"), self.figure, self.detail, spacing=3)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def show_figure(self, figure: str = figures.UNKNOWN, detail: str = "") -> None:
        self.figure.setText(figure)
        self.detail.setText(detail)


class SiteRow(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.site, self.waits, self.seconds = Text(), Text(style="muted"), Text()
        self.setLayout(row(self.site, None, self.waits, self.seconds, spacing=28))


class Panel(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.heading, self.path = Text(style="heading"), Text(style="muted")
        self.copy = button("Copy command", lambda: QGuiApplication.clipboard().setText(self._command))
        self.round_trip, self.throughput = Tile("Round trip"), Tile("Throughput")
        self.calls, self.overhead = Tile("Calls"), Tile("Overhead")
        self.latency = Plot("Latency, ms", {"median": "blue", "p99": "purple"}, least_top=0.5)
        self.traffic = Plot("Throughput, MB/s", {"up": "blue", "down": "green"}, least_top=1.0)
        self.summary = Text(wrap=True)
        self.sites = Stack(lambda _: SiteRow(), spacing=6)
        self._command = ""
        self._split = Bar(22)
        self._legend = {part: Text(style="muted") for part in _PARTS}
        self._no_sites = Text("No line has waited yet.", "muted")
        swatches = []
        for part, (_, colour) in _PARTS.items():
            swatch = Bar(10)
            swatch.setFixedWidth(10)
            swatch.show_shares([(1.0, colour)])
            swatches.append(row(swatch, self._legend[part], spacing=5))
        top = row(column(self.heading, self.path, spacing=3), self.copy)
        top.setStretch(0, 1)
        layout = column(
            top,
            row(self.round_trip, self.throughput, self.calls, self.overhead),
            row(self.latency, self.traffic),
            Card().fill(
                Text("Where the time goes", "caption"), self._split, row(*swatches, None), self.summary, spacing=12
            ),
            Card().fill(Text("Lines that wait the most", "caption"), self.sites, self._no_sites, spacing=10),
            spacing=12,
        )
        layout.setStretch(2, 1)
        self.setLayout(layout)

    def show_nearby(self, nearby: Nearby | None) -> None:
        peer, activity = (nearby.peer, nearby.activity) if nearby else (None, None)
        usable = bool(nearby and nearby.device and nearby.peer.paired)
        self.copy.setVisible(usable)
        if nearby is None or peer is None:
            self.heading.setText("No GPU nearby yet")
            self.path.setText("Its latency and throughput will show here.")
        else:
            self._command = f"neargpu run --on {quoted(f'{peer.name}/{nearby.device_id}')} your_script.py"
            self.heading.setText(f"{nearby.title} on {peer.name}" if nearby.device_id else peer.name)
            program = f"{'running' if activity.running else 'last ran'} {activity.program}" if activity else None
            link = "encrypted" if peer.online else "offline"
            self.path.setText(figures.joined(peer.interface, peer.address, link, program))
        p99 = f"p99 {figures.milliseconds(peer.rtt_p99_ms)}" if peer and peer.online else ""
        self.round_trip.show_figure(figures.milliseconds(peer.rtt_ms if peer else None), p99)
        samples = nearby.latency if nearby else []
        self.latency.show_series(
            [each.age_s for each in samples], [each.median_ms for each in samples], [each.p99_ms for each in samples]
        )
        self._show_traffic(activity)
        self._show_report(activity.report if activity else None, usable)

    def _show_traffic(self, activity: Activity | None) -> None:
        traffic: list[Traffic] = activity.traffic if activity else []
        self.traffic.show_series(
            [each.age_s for each in traffic],
            [each.bytes_up / 1e6 for each in traffic],
            [each.bytes_down / 1e6 for each in traffic],
        )
        if not (activity and activity.running):
            self.throughput.show_figure(detail="no program is running")
            self.calls.show_figure()
            return
        recent = [(each.bytes_up, each.bytes_down, each.ops, each.waits) for each in traffic[-_RECENT_STEPS:]]
        up, down, ops, waits = (sum(rates) / len(recent) for rates in zip(*recent, strict=True))
        self.throughput.show_figure(
            f"{figures.megabytes(up + down)} MB/s", f"{figures.megabytes(up)} up, {figures.megabytes(down)} down"
        )
        self.calls.show_figure(f"{ops:,.0f} /s", f"{waits:,.0f} waits a second")

    def _show_report(self, report: Report | None, usable: bool) -> None:
        shares = {part: report.seconds[part] / (report.wall_s or 1) for part in _PARTS} if report else {}
        self._split.show_shares([(share, _PARTS[part][1]) for part, share in shares.items()])
        for part, (name, _) in _PARTS.items():
            self._legend[part].setText(f"{name} {shares[part]:.0%}" if report else name)
        if report is None:
            self.overhead.show_figure()
            start = "Run a program" if usable else "Attach a GPU, then run a program"
            self.summary.setText(f"{start} that calls neargpu.borrow(), and its figures appear here.")
        else:
            self.overhead.show_figure(f"{report.overhead:.0%}", "of wall time, at most")
            largest = max(shares, key=lambda part: shares[part])
            self.summary.setText(f"The largest part of these {report.wall_s:,.1f} s is {MEANINGS[largest]}.")
        sites = report.wait_sites[:_SITES_SHOWN] if report else []
        self._no_sites.setVisible(not sites)
        for line, site in zip(self.sites.arrange([site.site for site in sites]), sites, strict=True):
            line.site.setText(site.site)
            line.waits.setText(f"{site.waits:,} wait{'' if site.waits == 1 else 's'}")
            line.seconds.setText(f"{site.seconds:,.2f} s")
