"""The troubleshooter: what the node finds wrong with this machine, or with the way to another."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from ...api.actions import Diagnose
from ...api.records import Finding
from ..layouts import Stack, column, order_tabs, row, scrolling
from ..model import Model
from ..widgets import Button, CopyButton, Text, field
from .base import Dialog
from .selftest import SelfTestDialog

_MARKS = {"ok": ("OK", "green"), "hint": ("Maybe", "blue"), "problem": ("Problem", "amber")}


class FindingRow(QWidget):
    def __init__(self, finding: Finding) -> None:
        super().__init__()
        self.finding = finding
        mark = Text(style="mark")
        mark.say(*_MARKS[finding.level])
        mark.setFixedWidth(60)
        mark.setAlignment(Qt.AlignmentFlag.AlignTop)
        body = column(Text(finding.text, wrap=True))
        if command := finding.command:
            shown = field("Command", command)
            shown.setReadOnly(True)
            self.copy = CopyButton("Copy", lambda: command)
            body.addLayout(row(shown, self.copy, spacing=8))
        self.setLayout(row(mark, body, spacing=8, stretch=[1]))


class TroubleshootDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, peer: str = "") -> None:
        super().__init__(parent, model, "Troubleshoot", "Check", "Close", width=660)
        self.address = field("The machine to check", peer, "Another machine's address or name; empty for this one")
        self.rows = Stack(lambda at: FindingRow(self._findings[int(at)]), spacing=14)
        self._findings: list[Finding] = []
        area = scrolling(column(self.rows, None), "Findings")
        self.selftest = Button("Self-test a device…", lambda: SelfTestDialog(self, model))
        self._show(self.address, area, others=(self.selftest,), height=560)
        self.address.setFocus()
        self.confirm.click()

    async def _confirmed(self) -> None:
        peer = self.address.text().strip()
        self.rows.arrange([])
        self._say(f"Checking {peer or 'this machine'}…", "blue")
        findings = await self._model.ask(Diagnose(peer or None))
        if not self.closed:
            self._findings = sorted(findings, key=lambda finding: list(_MARKS).index(finding.level), reverse=True)
            self.rows.arrange([str(at) for at in range(len(findings))])
            self._say("")
            order_tabs(self)
