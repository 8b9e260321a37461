"""This computer's groups and their members, and creating or joining one."""

import functools

from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QWidget

from ...api import actions, formatting, records
from ...protocol.limits import GROUP_INVITATION_MINUTES
from ...protocol.times import format_duration
from ...text import counted
from ..layouts import column, holder, order_tabs, row, scrolling
from ..model import Model, Work
from ..widgets import MIDDLE, Button, Name, Text, WorkButton, field
from .base import Dialog
from .consent import ConsentDialog
from .pairing import pair

_ALLOWS = (
    "In a group, every member may compute on whatever any member shares, this computer's shares too, with no further "
    "pairing. Its admin decides who is in it. The terms of a share can keep it from the group."
)
_OUT = {"leaving": "You have left it.", "out": "You are no longer in it.", "ended": "Its admin has ended it."}


class CreateDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model) -> None:
        super().__init__(parent, model, "Create a group", "Create", "Cancel")
        self.name = field("The group's name", hint="Its name, such as lab")
        self._show(self.name, Text(f"This computer will be its admin. {_ALLOWS}", "muted", wrap=True))
        self.name.setFocus()

    async def _confirmed(self) -> None:
        await self._model.ask(actions.CreateGroup(self.name.text()))
        self._done()


class JoinDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, invitation: str = "") -> None:
        super().__init__(parent, model, "Join a group", "Join", "Cancel", width=520)
        self.invitation = field("Invitation, or the admin's computer", invitation, "neargpu1-…")
        ask = "Paste the group's invitation. Or type the name of its admin's computer, and give them six digits."
        warning = Text(f"{_ALLOWS} {formatting.PAIRING_WARNING}", "muted", wrap=True)
        self._show(Text(ask, wrap=True), self.invitation, warning)
        self.invitation.setFocus()

    async def _confirmed(self) -> None:
        if await pair(self, self._model, actions.JoinGroup(self.invitation.text())):
            self._model.tell("You have joined. What the members share appears under Nearby.", good=True)
            self._done()


class GroupsDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model) -> None:
        super().__init__(parent, model, "Groups", "Close", "", width=560)
        self.new = Button("Create a group…", lambda: CreateDialog(self, model))
        self.join = Button("Join a group…", lambda: JoinDialog(self, model))
        self._area = scrolling(column(), "Groups")
        self._shown: list[records.Group] | None = None
        self._show(self._area, others=(self.new, self.join), height=460)
        self.cancel.hide()
        self._refresh()
        self.finished.connect(lambda: model.unsubscribe(self._refresh))
        model.subscribe(self._refresh)

    def _refresh(self) -> None:
        groups = self._model.snapshot.groups if self._model.snapshot else []
        if groups != self._shown:
            self._shown, scrolled = groups, self._area.verticalScrollBar().value()
            parts = [*map(self._group, groups)] or [Text(f"This computer is in no group. {_ALLOWS}", wrap=True)]
            if (before := self._area.takeWidget()) is not None:
                before.deleteLater()  # not at once, since one of its buttons may be at work
            self._area.setWidget(inside := holder(column(*parts, None, spacing=20)))
            inside.setAutoFillBackground(False)
            self._area.verticalScrollBar().setValue(scrolled)
            order_tabs(self)

    def _group(self, group: records.Group) -> QWidget:
        title, model, admin = Name(group.name, "title"), self._model, group.state == "admin"
        if group.state in _OUT:
            return holder(column(title, Text(_OUT[group.state], "muted")))
        links: list[QWidget] = []
        own = model.snapshot and model.snapshot.status.id
        if admin:
            links.append(WorkButton("Copy an invitation", model, lambda: self._guarded(self._invite(group)), "link"))
        if admin and group.invitations:
            text = f"Withdraw {counted(len(group.invitations), 'invitation')}"
            links.append(WorkButton(text, model, lambda: self._guarded(self._withdraw(group)), "link"))
        leave = Button("End the group…" if admin else "Leave…", functools.partial(self._leave, group), "link")
        lines = [row(title, leave, stretch=[0]), row(*links, None)]
        for member in group.members:
            about = formatting.joined(
                "admin" if member.admin else None,
                "this computer" if member.id == own else "online" if member.online else None,
            )
            line = row(
                Name(member.name, cut=MIDDLE), Text(formatting.joined(about, member.id[:6]), "muted"), stretch=[0]
            )
            if admin and not member.admin:
                line.addWidget(remove := Button("Remove…", functools.partial(self._remove, group, member), "link"))
                remove.setAccessibleName(f"Remove {member.name}")
            lines.append(line)
        return holder(column(*lines, spacing=8))

    async def _invite(self, group: records.Group) -> None:
        QGuiApplication.clipboard().setText(await self._model.ask(actions.InviteToGroup(group.name)))
        lasts = format_duration(60 * GROUP_INVITATION_MINUTES)
        self._say(f"Copied. It lets in anyone who has it for {lasts}, so treat it as a password.", "blue")

    async def _withdraw(self, group: records.Group) -> None:
        await self._model.ask(actions.WithdrawInvitations(group.name))
        self._say("Withdrawn. Those who have joined stay.", "green")

    def _remove(self, group: records.Group, member: records.Member) -> None:
        def remove() -> Work:
            return self._model.ask(actions.RemoveMember(member.id, group.name))

        risk, advice = "Its programs on the members' devices end.", "The open invitations are withdrawn too."
        ConsentDialog(self, self._model, f"Remove {member.name} from {group.name}?", "Remove", risk, advice, remove)

    def _leave(self, group: records.Group) -> None:
        def leave() -> Work:
            return self._model.ask(actions.LeaveGroup(group.name, end=ends))

        ends = group.state == "admin"
        question, yes = (f"End {group.name} for everyone?", "End it") if ends else (f"Leave {group.name}?", "Leave")
        risk = "The pairings that it made end, and with them the programs that are borrowing by them."
        ConsentDialog(self, self._model, question, yes, risk, "Pairings that were made by hand stay.", leave)
