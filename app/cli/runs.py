"""`neargpu runs`: the runs that the window has kept."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..api import formatting
from ..control.export import export_run
from ..errors import BadInput
from ..store.files import home
from ..store.runs import RunFigures, past_runs, read_log
from ..system import exec_program
from ..text import plain_lines, plain_text
from .common import AsJson
from .output import print_json, print_table

commands = typer.Typer()


@commands.command()
def runs(
    number: Annotated[int | None, typer.Argument(help="Print that run's log and report; 1 is the latest.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Run it again, in this terminal.")] = False,
    export: Annotated[Path | None, typer.Option(metavar="FILE", help="Write its figures as CSV or JSON.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs that were started in the window."""
    kept = past_runs(home())
    if number is None and not (again or export):
        rows = [
            [str(at), formatting.date(each.started), plain_text(each.title), each.outcome]
            for at, each in enumerate(kept.values(), 1)
        ]
        print_json([*kept.values()]) if as_json else print_table(["RUN", "BEGAN", "PROGRAM", "END"], rows)
        return
    if not 0 < (number := 1 if number is None else number) <= len(kept):
        raise BadInput(f"There is no run {number}. `neargpu runs` lists them.")
    folder, record = [*kept.items()][number - 1]
    if again:
        try:
            os.chdir(record.folder or folder)
        except OSError as error:
            raise BadInput(f"It ran in {record.folder}, which cannot be entered: {error.strerror}.") from None
        exec_program([sys.executable, "-P", "-m", "neargpu", "run", *record.arguments()], os.environ)
    figures = RunFigures.load(folder)
    if export:
        export_run(record, figures, export)
    elif as_json:
        print_json({"run": record, "report": figures.report})
    else:
        log = plain_lines(read_log(folder).decode(errors="replace")).rstrip("\n")
        print(record.line, log, figures.report or "It used no device.", sep="\n")
