"""`neargpu run`: checks that the program can start, then becomes it."""

import contextlib
import sys
from pathlib import Path
from typing import NoReturn

from ..client import program
from ..client.control import Control
from ..client.environment import activated_python, environment_for, find_python
from ..client.target import resolve_target
from ..protocol.control import GetStatus
from ..protocol.errors import BadInput, Error
from ..store.outputs import checked_output
from ..system import become
from .common import start_node


def run(
    arguments: list[str],
    target: str | None,
    python: str | None,
    report: Path | None,
    grace: float | None,
    sync: bool,
    deterministic: bool,
) -> NoReturn:
    if not arguments or arguments == ["-m"]:
        raise BadInput("Name a script to run: `neargpu run train.py`, or `neargpu run -m MODULE`.")
    if arguments[0].startswith("--"):
        raise BadInput(f"`neargpu run` has no option {arguments[0]}. See `neargpu run --help`.")
    if not arguments[0].startswith("-") and not Path(arguments[0]).exists():
        advice = "Check the path, or use -m for a module."
        if arguments[0].startswith("python"):
            advice = "Name only the script, and choose its interpreter with --python."
        raise BadInput(f"There is no file {arguments[0]}. {advice}")
    if arguments[0].lower().endswith(".ipynb"):
        raise BadInput(program.NOTEBOOK)
    if report is not None:
        report = checked_output(report, "an overhead report", '"wall_s"', '"wait_sites"')
    control = Control()
    resolve_target(control.home, target)
    interpreter = find_python(python) if python else activated_python() or sys.executable
    variables = environment_for(interpreter, control.home)
    variables |= {program.MAIN: "1", program.REPORT: str(report or ""), program.ACTIVE: target or ""}
    if sync:
        variables[program.SYNC] = "1"
    if deterministic:
        variables[program.DETERMINISTIC] = "1"
    if target is not None:
        variables[program.TARGET] = target
    if grace is not None:
        variables[program.GRACE] = str(grace)
    # A program needs no node, but one finds a lender whose address has changed.
    with contextlib.suppress(Error):
        if start_node(control):
            control(GetStatus(settled=True))
    sys.stderr.flush()
    become([interpreter, *arguments], variables)
