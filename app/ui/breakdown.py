"""The cards that show a program's report: where its time goes, and the lines that wait the most."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QGridLayout, QSizePolicy, QWidget

from ..api import formatting
from ..api.report import MEANINGS, Report
from ..text import counted
from .gauges import Bar
from .layouts import Stack, holder, row
from .widgets import Card, Name, Text, show_if

_PARTS = {
    "device": ("Computing there", "green"),
    "script": ("Your own code", "grey"),
    "transfer": ("Moving data", "blue"),
    "dispatch": ("Sending commands", "purple"),
    "network": ("Waiting for answers", "amber"),
    "lender": ("Reading commands", "rose"),
    "startup": ("Starting", "teal"),
    "outage": ("Link down", "text"),
}
_SITES_SHOWN = 4


class TimeSplit(Card):
    def __init__(self) -> None:
        super().__init__()
        self.advice, self.span = Text(wrap=True), Text(style="muted")
        self.legend = {part: Text(style="muted") for part in _PARTS}
        self._bar = Bar(20)
        self._grid = QGridLayout()
        self._grid.setHorizontalSpacing(14)
        self._entries: list[QWidget] = []
        for part, (_, colour) in _PARTS.items():
            swatch = Bar(10)
            swatch.setFixedWidth(10)
            swatch.show_shares([(1.0, colour)])
            self._entries.append(holder(row(swatch, self.legend[part], None, spacing=5)))
            self._entries[-1].setToolTip(f"Time spent on {MEANINGS[part]}. A printed report calls it {part}.")
        self.fill(
            row(Text("Where the time goes", "caption"), None, self.span), self._bar, self._grid, self.advice, spacing=8
        )
        self.set_narrow(False)

    def set_narrow(self, narrow: bool) -> None:
        for position, entry in enumerate(self._entries):
            self._grid.addWidget(entry, *divmod(position, 2 if narrow else 4))

    def show_report(self, report: Report | None, sentence: str) -> None:
        shares = {part: report.seconds[part] / (report.wall_s or 1) for part in _PARTS} if report else {}
        self._bar.show_shares([(share, _PARTS[part][1]) for part, share in shares.items()])
        for part, (name, _) in _PARTS.items():
            self.legend[part].setText(f"{name} {shares[part]:.0%}" if report else name)
        show_if(self._entries[-1], shares.get("outage"))
        self.span.setText(f"over {formatting.duration(report.wall_s)}" if report else "")
        self.advice.setText(sentence)


class SiteRow(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.site, self.waits, self.seconds = Name(cut=Qt.TextElideMode.ElideLeft), Text(style="muted"), Text()
        self.setLayout(row(self.site, self.waits, self.seconds, spacing=14, stretch=[0]))


class Sites(Card):
    def __init__(self) -> None:
        super().__init__()
        self.rows = Stack(lambda _: SiteRow(), spacing=7)
        self._none = Text("No line has waited yet.", "muted")
        self.fill(Text("Lines that wait the most", "caption"), self.rows, self._none, None, spacing=10)
        self.setToolTip("Lines of your program that stop to read a result. Fewer such stops make it faster.")
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)

    def show_report(self, report: Report | None) -> None:
        sites = report.wait_sites[:_SITES_SHOWN] if report else []
        show_if(self._none, not sites)
        for line, site in zip(self.rows.arrange([str(at) for at in range(len(sites))]), sites, strict=True):
            line.site.setText(site.site)
            line.waits.setText(counted(site.waits, "wait"))
            line.seconds.setText(f"{site.seconds:,.2f} s")
