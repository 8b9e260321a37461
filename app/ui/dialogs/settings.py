"""The settings: this machine's name, networks and port, the look, start at login, and whom it is paired with."""

import html
from collections.abc import Callable
from typing import Any, Literal

from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QBoxLayout, QCheckBox, QComboBox, QWidget

from ...api import actions, formatting, records
from ...errors import BadInput
from ...protocol.limits import DEFAULT_CACHE_BYTES, INVITATION_MINUTES
from ...sizes import format_size
from ...system.login import start_at_login, starts_at_login
from ...text import MAX_NAME
from ..layouts import Stack, column, row, scrolling
from ..model import Model, Work
from ..theme import Theme
from ..widgets import Button, Name, Text, WorkButton, field, show_if
from .base import Dialog
from .consent import ConsentDialog, ask_about_kernels

_THEMES: dict[str, Literal["system", "light", "dark"]] = {"As the system": "system", "Light": "light", "Dark": "dark"}
_ROLES = {"lender": "lends to this machine", "borrower": "may borrow from this machine"}


class PairingRow(QWidget):
    def __init__(
        self,
        model: Model,
        pairing: records.Pairing,
        unpair: Callable[[], object],
        permit: Callable[[bool], None],
        clear: Callable[[], Work],
    ) -> None:
        super().__init__()
        self.name = Name(pairing.name)
        self.unpair = Button("Unpair…", unpair, "link")
        self.unpair.setAccessibleName(f"Unpair {pairing.name}")
        role = Text(f"{_ROLES[pairing.role]} · {pairing.id[:6]}", "muted")
        self.kernels = QCheckBox("May send kernels of its own")
        self.kernels.setAccessibleName(f"{pairing.name} may send kernels of its own")
        self.kernels.setChecked(bool(pairing.kernels))
        self.kernels.clicked.connect(self._on_click)
        self._permit = permit
        self.kept = Text("Asking what it keeps…", "muted", wrap=True)
        self.clear = WorkButton("Clear it", model, clear, "link")
        self.clear.setAccessibleName(f"Clear what {pairing.name} keeps")
        details = row(self.kernels, self.kept, self.clear, stretch=[0, 1])
        self.setLayout(column(row(self.name, role, self.unpair, stretch=[0]), details, spacing=4))
        show_if(self.kernels, pairing.role == "borrower")
        show_if(self.kept, pairing.role == "lender")
        show_if(self.clear, False)

    def show_kept(self, kept: records.Kept) -> None:
        held = format_size(kept.size) if kept.size else "none"
        self.kept.setText("What it keeps is unknown now." if kept.problem else f"It keeps {held} of your weights.")
        self.kept.setToolTip(html.escape(kept.problem or ""))
        show_if(self.clear, kept.size)

    def _on_click(self, wanted: bool) -> None:
        self.kernels.setChecked(not wanted)  # it shows what the node has confirmed
        self._permit(wanted)


class SettingsDialog(Dialog):
    def __init__(
        self,
        parent: QWidget,
        model: Model,
        now: records.Preferences,
        status: records.Status,
        cached: list[records.CacheUse],
        theme: Theme,
    ) -> None:
        super().__init__(parent, model, "Settings", "Save", "Cancel", width=600)
        self.name, self.port = field("Name", now.name, "The host name"), field("Port", str(now.port))
        self.worker = field("Python environment for lending", now.worker_python or "", "NearGPU's own")
        self.llama = field("llama-server for lending", now.llama_server or "", "None yet: click Install on a card")
        size = format_size(now.cache_size) if now.cache_size else "off"
        self.cache_size = field("Upload cache for each borrower", size, format_size(DEFAULT_CACHE_BYTES))
        self.cached = Text(style="muted", wrap=True)
        self.clear = WorkButton("Clear it", model, lambda: self._guarded(self._clear()), "link")
        self.theme = QComboBox()
        self.theme.setAccessibleName("Theme")
        self.theme.addItems(list(_THEMES))
        self.theme.setCurrentIndex(list(_THEMES.values()).index(model.memory.remembered.theme))
        self.name.setMaxLength(2 * MAX_NAME)  # Qt counts an emoji as two
        self.port.setFixedWidth(90)
        self.cache_size.setFixedWidth(90)
        self.at_login = QCheckBox("Start in the tray when I log in, sharing as before")
        self.at_login.setChecked(starts_at_login())
        self._at_login_as_opened = self.at_login.isChecked()
        self.everywhere = QCheckBox("All networks, new ones too")
        self.interfaces = {
            name: QCheckBox(f"{name}  ({', '.join(now.available.get(name, ['not connected'])[:1])})".replace("&", "&&"))
            for name in dict.fromkeys([*now.available, *now.interfaces])
        }
        for name, box in self.interfaces.items():
            box.setChecked(name in now.interfaces)
            self.everywhere.toggled.connect(box.setDisabled)
        self.everywhere.setChecked(not now.interfaces)
        self.invite = WorkButton("Copy an invitation", model, lambda: self._guarded(self._invite()), "link")
        self.paired = Stack(self._pairing_row, spacing=12)
        self._nobody = Text("None yet.", "muted")
        self._pairings = {pairing.id: pairing for pairing in status.pairings}
        self._set_theme = theme.choose
        self._as_opened = self._values()
        self._show_pairings()
        notes = []
        if now.confined_to:
            notes.append(f"NEARGPU_INTERFACE confines NearGPU to {now.confined_to}, whatever is chosen here.")
        if status.leases:
            notes.append("A new port, or fewer networks, ends the programs that are borrowing now.")

        def titled(title: str, widget: QWidget) -> QBoxLayout:
            return column(Text(title, "caption"), widget)

        form = column(
            row(titled("Name", self.name), titled("Port", self.port), titled("Theme", self.theme), stretch=[0]),
            self.at_login,
            column(Text("Networks", "caption"), self.everywhere, *self.interfaces.values()),
            *(Text(note, "muted", wrap=True) for note in notes),
            titled("Python environment for lending", self.worker),
            titled("llama-server for lending", self.llama),
            column(
                Text("Upload cache for each borrower", "caption"),
                row(self.cache_size, self.cached, self.clear, stretch=[1]),
            ),
            column(row(Text("Paired machines", "caption"), None, self.invite), self.paired, self._nobody, spacing=8),
            None,
            spacing=16,
        )
        self._show(scrolling(form), height=660)
        self._show_cache(cached)
        self.name.setFocus()
        model.spawn(self._guarded(self._show_kept()))

    def _show_cache(self, cached: list[records.CacheUse]) -> None:
        held = ", ".join(f"{format_size(each.size)} for {each.peer}" for each in cached if each.size)
        self.cached.setText(f"It keeps weights and models on this disk, and holds {held or 'nothing'}.")
        show_if(self.clear, held)

    async def _clear(self) -> None:
        await self._model.ask(actions.ClearCache())
        cached = await self._model.ask(actions.GetCache())
        if not self.closed:
            self._show_cache(cached)

    async def _show_kept(self, clearing: str | None = None) -> None:
        if clearing is not None:
            await self._model.ask(actions.ClearKept(clearing))
        for kept in await self._model.ask(actions.GetKept()):
            if not self.closed and (shown := self.paired.widgets.get(kept.peer_id)):
                shown.show_kept(kept)

    def _pairing_row(self, pairing_id: str) -> PairingRow:
        pairing = self._pairings[pairing_id]

        def permit(allowed: bool) -> None:
            if allowed:
                ask_about_kernels(self, self._model, pairing, lambda: self._permit(pairing, True))
            else:
                self._model.spawn(self._guarded(self._permit(pairing, False)))

        return PairingRow(
            self._model,
            pairing,
            unpair=lambda: self._ask_to_unpair(pairing),
            permit=permit,
            clear=lambda: self._guarded(self._show_kept(pairing_id)),
        )

    # Permitting, inviting and unpairing take effect at once, with or without Save.

    async def _permit(self, pairing: records.Pairing, allowed: bool) -> None:
        await self._model.ask(actions.PermitKernels(pairing.id, allowed))
        self._say(f"{pairing.name} may {'now' if allowed else 'no longer'} send kernels.", "green")
        if not self.closed and (shown := self.paired.widgets.get(pairing.id)):
            shown.kernels.setChecked(allowed)

    async def _invite(self) -> None:
        QGuiApplication.clipboard().setText(await self._model.ask(actions.Invite()))
        how = f"Copied. Pasted into Add a computer, it pairs one machine, within {INVITATION_MINUTES} minutes."
        self._say(f"{how} {formatting.PAIRING_WARNING}", "blue")

    def _ask_to_unpair(self, pairing: records.Pairing) -> None:
        risk = "Programs that are borrowing between the two computers end at once, and lose what they have there."
        question, advice = f"Unpair {pairing.name}?", "To pair again takes six digits, or an invitation."
        ConsentDialog(self, self._model, question, "Unpair", risk, advice, lambda: self._unpair(pairing.id))

    async def _unpair(self, pairing_id: str) -> None:
        gone = await self._model.ask(actions.Unpair(pairing_id))
        self._pairings = {each.id: each for each in (await self._model.ask(actions.GetStatus())).pairings}
        self._say(formatting.unpaired(gone), "green")
        if not self.closed:
            self._show_pairings()

    def _show_pairings(self) -> None:
        self.paired.arrange(list(self._pairings))
        show_if(self._nobody, not self._pairings)

    def _values(self) -> dict[str, Any]:
        chosen = [name for name, box in self.interfaces.items() if box.isChecked() and not self.everywhere.isChecked()]
        typed = {"name": self.name, "port": self.port, "worker_python": self.worker, "cache_size": self.cache_size}
        typed["llama_server"] = self.llama
        return {key: edit.text() for key, edit in typed.items()} | {"interfaces": chosen}

    async def _confirmed(self) -> None:
        if not (self._values()["interfaces"] or self.everywhere.isChecked()):
            raise BadInput("Choose at least one network.")
        theme = _THEMES[self.theme.currentText()]
        # Only what was edited, since an installation or a command may have changed the rest meanwhile.
        edited = {key: value for key, value in self._values().items() if value != self._as_opened[key]}
        await self._model.ask(actions.ChangePreferences(**edited))
        if self.at_login.isChecked() != self._at_login_as_opened:
            start_at_login(self.at_login.isChecked())
        self._model.memory.remembered.theme = theme
        self._model.remember()
        self._set_theme(theme)
        self._done()


async def open_settings(parent: QWidget, model: Model, theme: Theme) -> None:
    now, status = await model.ask(actions.GetPreferences()), await model.ask(actions.GetStatus())
    SettingsDialog(parent, model, now, status, await model.ask(actions.GetCache()), theme)
