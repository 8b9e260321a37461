"""Shows who borrowed what from this machine, and when."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from ...api.actions import GetLoans
from ...api.formatting import UNKNOWN, joined, loan_row
from ...api.records import Loan
from ..layouts import column, row, scrolling
from ..model import Model
from ..widgets import Name, Text
from .base import Dialog

_SHOWN = 100


class LoansDialog(Dialog):
    def __init__(self, parent: QWidget, model: Model, loans: list[Loan]) -> None:
        super().__init__(parent, model, "Who has borrowed", "Close", "", width=620)
        entries = [
            column(
                row(Name(joined(who, program.strip(UNKNOWN), what)), Text(joined(when, lasted), "muted"), stretch=[0]),
                Name(end, "muted"),
                spacing=2,
            )
            for when, who, _, program, what, lasted, end in map(loan_row, loans[:_SHOWN])
        ]
        more = "Nobody has borrowed from this machine." if not loans else "`neargpu log -n 0` has the older ones."
        remark = [] if 0 < len(loans) <= _SHOWN else [Text(more, "muted")]
        area = scrolling(column(*entries, *remark, None, spacing=12))
        area.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self._show(area, height=460)
        self.cancel.hide()


async def open_loans(parent: QWidget, model: Model) -> None:
    LoansDialog(parent, model, await model.ask(GetLoans(_SHOWN + 1)))
