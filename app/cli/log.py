"""`neargpu log`: the owner's record of who borrowed, and who was turned away."""

import datetime
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from ..api import actions, formatting
from ..api.records import Loan, Total
from ..control.tables import as_csv, write_export
from ..protocol.times import format_duration
from ..store.outputs import checked_output
from ..text import counted, plain_text
from .common import AsJson, node
from .output import print_json, print_table

commands = typer.Typer()

_USUAL_COUNT = 50
_COLUMNS = "peer peer_id started ended seconds program device device_name model turned_away outcome lease".split()


def _row(loan: Loan) -> dict[str, object]:
    times = {
        name: datetime.datetime.fromtimestamp(at).astimezone().isoformat(timespec="seconds") if at else None
        for name, at in (("started", loan.started), ("ended", loan.ended))
    }
    return msgspec.structs.asdict(loan) | times | {"seconds": loan.ended and round(loan.ended - loan.started, 3)}


def _print_totals(totals: list[Total]) -> None:
    print_table(
        ["PEER", "ID", "LEASES", "IN ALL", "TURNED AWAY"],
        (
            [
                plain_text(each.peer),
                each.peer_id,
                str(each.leases),
                format_duration(each.seconds),
                str(each.turned_away),
            ]
            for each in totals
        ),
    )


@commands.command()
def log(
    count: Annotated[
        int | None, typer.Option("--count", "-n", min=0, help="How many of the latest lines; 0 for all.")
    ] = None,
    totals: Annotated[bool, typer.Option("--totals", help="Only each borrower's totals.")] = False,
    turned_away: Annotated[bool, typer.Option("--turned-away", help="Only those who were turned away.")] = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it all for a spreadsheet.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say who borrowed what from this machine and when, and who was turned away."""
    file = csv and checked_output(csv, "a log", "peer,peer_id,")
    record = node()(actions.GetLoans(None, turned_away=totals or turned_away or file is not None or not as_json))
    chosen = [loan for loan in record if loan.turned_away or not turned_away]
    chosen = chosen[: (None if file or totals else _USUAL_COUNT) if count is None else count or None]
    summed = formatting.totals(chosen if totals else record)
    if file:
        rows = [*map(msgspec.structs.asdict, summed)] if totals else [*map(_row, reversed(chosen))]
        write_export(file, as_csv(Total.__struct_fields__ if totals else _COLUMNS, rows))
        print(f"Wrote {counted(len(rows), 'row')} to {file}.")
    elif as_json:
        print_json(summed if totals else chosen)
    elif not chosen:
        print("Nobody has been turned away." if turned_away else "Nobody has borrowed from this machine.")
    elif totals:
        _print_totals(summed)
    else:
        print_table([title.upper() for title in formatting.LOAN_COLUMNS], map(formatting.loan_row, reversed(chosen)))
        if count is None and not turned_away:
            print()
            _print_totals(summed)
