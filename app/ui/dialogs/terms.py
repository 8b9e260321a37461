"""Sets the terms on which a device is lent."""

import msgspec
import psutil
from PySide6.QtWidgets import QCheckBox, QLineEdit, QWidget

from ...errors import NeedsConsent
from ...protocol.devices import Device
from ...protocol.limits import DEFAULT_LEASES
from ...protocol.terms import (
    OWN_SERVER_RISK,
    Terms,
    parse_away,
    parse_compute,
    parse_idle,
    parse_leases,
    parse_limit,
    parse_server,
)
from ...protocol.times import format_duration, format_hours, parse_hours
from ...sizes import format_size
from ..layouts import Item, column, holder, row, scrolling
from ..model import Model
from ..widgets import Text, explained, field, show_if
from .base import Dialog
from .consent import ConsentDialog


def _size(limit: int | None) -> str:
    return "" if limit is None else format_size(limit)


def _titled(line: QLineEdit) -> QWidget:
    return holder(column(Text(line.accessibleName(), "caption"), line))


class TermsDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, device: Device) -> None:
        super().__init__(parent, model, f"Terms for {device.name}", "Save", "Cancel", width=560)
        terms, cpu = model.terms(device), not device.is_gpu
        self.limit = field("Memory", _size(terms.memory_limit), "Half of it" if cpu else "No limit")
        self.leases = field("Programs at a time", str(terms.leases), str(DEFAULT_LEASES))
        self.host = field("Main memory", _size(terms.host_memory_limit), "Half of it")
        self.compute = field("Cores for each program, %", str(terms.compute_percent or ""), "No limit")
        self.hours = field(
            "Lending hours", format_hours(terms.hours) if terms.hours else "", "Always, or such as Mon-Fri 18:00-08:00"
        )
        self.away = field("Keep a vanished borrower's work for", format_duration(terms.away_s))
        self.idle = field("Let a program idle for", format_duration(terms.idle_s) if terms.idle_s else "No limit")
        self.group = QCheckBox("Lend it to the members of my groups too")
        self.group.setChecked(terms.group)
        explained(self.host, "The computer's ordinary memory, which borrowed work needs beside the GPU's")
        explained(self.away, "As when a laptop's lid is closed. It gives way at once to anyone who needs the room")
        explained(self.idle, "After that it is warned, and makes way, but only if someone is waiting")
        self.pause = QCheckBox("Pause lending while my own programs use it")
        self.pause.setChecked(terms.pause_for_owner)
        self.server = field("Also lend my own server", terms.server or "", "Such as localhost:11434")
        self.server_models = field("Which of its models", ", ".join(terms.server_models), "Names, with commas")
        self.risk, self.agree = Text(OWN_SERVER_RISK, "muted", wrap=True), QCheckBox("Lend it all the same")
        self.server.textChanged.connect(self._ask_about_the_server)
        self._device, self._terms = device, terms
        self._shown = {line: line.text() for line in (self.limit, self.host, self.away, self.idle)}
        whole = f", of its {format_size(device.memory_total)}" if device.memory_total else ""
        ask = f"How much may all borrowers together take{whole}? Write it like 8 GB or 50%, or leave it empty."
        later = "Programs that are borrowing now keep the memory that they hold."
        for_gpu = [self.host, self.compute] if device.mps else [self.host]
        lines = [[self.limit, self.leases], *([] if cpu else [for_gpu]), [self.hours], [self.away, self.idle]]
        lines.append([self.server, self.server_models])
        rows = [row(*map(_titled, pair), stretch=range(len(pair))) for pair in lines]
        parts: list[Item] = [Text(ask, wrap=True), *rows[:-1], self.pause, self.group, rows[-1], self.risk, self.agree]
        self._show(
            scrolling(column(*parts, Text(later, "muted", wrap=True), None, spacing=12)), height=540 if cpu else 610
        )
        self._ask_about_the_server()
        self.limit.setFocus()
        self.limit.selectAll()

    def _ask_about_the_server(self) -> None:
        for widget in (self.risk, self.agree):
            show_if(widget, self.server.text().strip() not in ("", self._terms.server))

    def _typed_size(self, line: QLineEdit, before: int | None, total: int | None) -> int | None:
        """Return the size in a field. What was shown is rounded, so it counts only if it has been changed."""
        return before if line.text() == self._shown[line] else parse_limit(line.text(), total)

    async def _confirmed(self) -> None:
        before, main_memory = self._terms, psutil.virtual_memory().total
        server = parse_server(self.server.text())
        names = [name.strip() for name in self.server_models.text().split(",") if server and name.strip()]
        if server not in (None, before.server) and not self.agree.isChecked():
            raise NeedsConsent("Tick the box to lend your server, or empty its address.")
        terms = msgspec.structs.replace(
            before,
            memory_limit=self._typed_size(self.limit, before.memory_limit, self._device.memory_total),
            host_memory_limit=self._typed_size(self.host, before.host_memory_limit, main_memory),
            leases=parse_leases(self.leases.text()),
            compute_percent=parse_compute(self.compute.text()),
            pause_for_owner=self.pause.isChecked(),
            hours=parse_hours(self.hours.text()),
            away_s=before.away_s if self.away.text() == self._shown[self.away] else parse_away(self.away.text()),
            idle_s=before.idle_s if self.idle.text() == self._shown[self.idle] else parse_idle(self.idle.text()),
            group=self.group.isChecked(),
            server=server,
            server_models=names,
        )
        if before.group and not terms.group and (members := self._borrowing_members()):
            risk = f"That ends the programs of {members} at once, and they lose what they have on it."
            question, advice = "Stop lending it to the group?", "Take it back can give them time to save their work."
            ConsentDialog(self, self._model, question, "End them", risk, advice, lambda: self._save(terms))
        else:
            await self._save(terms)

    def _borrowing_members(self) -> str:
        if (snapshot := self._model.snapshot) is None:
            return ""
        members = {each.id for each in snapshot.status.pairings if each.by_group}
        leases = [each for each in snapshot.status.leases if each.device == self._device.id and each.peer_id in members]
        return ", ".join(dict.fromkeys(each.peer for each in leases))

    async def _save(self, terms: Terms) -> None:
        if terms != self._terms:
            await self._model.set_terms(self._device, terms)
        self._done()
