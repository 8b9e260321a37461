"""`neargpu run`: checks that the program can start, then becomes it."""

import contextlib
import sys
from pathlib import Path
from typing import NoReturn

from ..api.actions import GetStatus
from ..control.client import Control
from ..environments.interpreters import activated_python, environment_for, find_python
from ..environments.variables import ACTIVE, DETERMINISTIC, GRACE, MAIN, NOTEBOOK, REPORT, SYNC, TARGET
from ..errors import BadInput, Error
from ..store.outputs import checked_output
from ..store.targets import resolve_target
from ..system import exec_program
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
        raise BadInput(NOTEBOOK)
    if report is not None:
        report = checked_output(report, "an overhead report", '"wall_s"', '"wait_sites"')
    control = Control()
    resolve_target(control.home, target)
    interpreter = find_python(python) if python else activated_python() or sys.executable
    variables = environment_for(interpreter, control.home)
    variables |= {MAIN: "1", REPORT: str(report or ""), ACTIVE: target or ""}
    if sync:
        variables[SYNC] = "1"
    if deterministic:
        variables[DETERMINISTIC] = "1"
    if target is not None:
        variables[TARGET] = target
    if grace is not None:
        variables[GRACE] = str(grace)
    # A program needs no node, but one finds a lender whose address has changed.
    with contextlib.suppress(Error):
        if start_node(control):
            control(GetStatus(settled=True))
    sys.stderr.flush()
    exec_program([interpreter, *arguments], variables)
