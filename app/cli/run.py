"""`neargpu run`, `shell` and `env`: three ways to give programs the variables that activate NearGPU."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import NoReturn

from ..api.actions import GetStatus
from ..control.client import Control, post_summary
from ..environments import runs
from ..environments.interpreters import activated_python, environment_for, find_python, startup_path
from ..environments.variables import (
    ACTIVE,
    DETERMINISTIC,
    GRACE,
    LIBRARIES,
    MAIN,
    MEMORY,
    PYTHON,
    QUIET,
    REPORT,
    SYNC,
    TARGET,
    TURN,
    WAIT,
)
from ..errors import BadInput, Error
from ..link.choosing import means_any, trusted_lenders
from ..link.news import say
from ..link.queueing import Turn, take_turn
from ..protocol.lease import Open
from ..protocol.version import FEATURES, VERSIONS
from ..sizes import parse_need
from ..store.files import home
from ..store.local import LOCAL
from ..store.outputs import checked_output
from ..store.targets import resolve_target
from ..system import end_as, exec_program, run_in_front
from ..system.shells import Syntax, assignment, command_folders, user_shell, user_syntax, write_command
from .command import find_command
from .common import start_node
from .output import note, print_json

# Dask would poll our pynvml from its event loop, and under WSL would fail for want of a driver's version.
_DASK_NVML = "DASK_DISTRIBUTED__DIAGNOSTICS__NVML"


@dataclass(frozen=True)
class Options:
    targets: list[str]
    grace: float | None
    sync: bool
    deterministic: bool
    wait: bool
    memory: str | None

    @property
    def target(self) -> str | None:
        return next(iter(self.targets), None)

    def variables(self) -> dict[str, str]:
        for target in [self.target, *self.targets[1:]]:
            trusted_lenders(home()) if means_any(home(), target) else resolve_target(home(), target)
        chosen = {
            "NEARGPU_HOME": str(home()),
            "PYTHONPATH": startup_path(),
            PYTHON: sys.executable,
            ACTIVE: "\n".join(self.targets) or " ",  # never empty, since Windows would then delete the variable
            TARGET: self.target,
            GRACE: None if self.grace is None else str(self.grace),
            WAIT: "1" if self.wait else None,
            MEMORY: self.memory and str(parse_need(self.memory)),
            SYNC: "1" if self.sync else None,
            DETERMINISTIC: "1" if self.deterministic else None,
            _DASK_NVML: os.environ.get(_DASK_NVML, "False"),
        }
        return {name: value for name, value in chosen.items() if value}


def run(arguments: list[str], options: Options, python: str | None, report: Path | None, quiet: bool) -> NoReturn:
    """Become a Python program, which prints the summary itself. Wait for any other command, and print it here."""
    interpreter = find_python(python) if python else None
    variables = _inherited(interpreter)
    command = find_command(arguments, variables.get("PATH", os.defpath), interpreter)
    if report is not None:
        report = checked_output(report, "an overhead report", '"wall_s"', '"wait_sites"')
    variables |= options.variables()
    if command is None:
        interpreter = interpreter or activated_python() or sys.executable
        if libraries := environment_for(interpreter, home()).get(LIBRARIES):
            variables[LIBRARIES] = libraries
        _start_node()
        if turn := _take_turn(options.target, variables, arguments):
            turn.connection.set_inheritable(True)  # it is the program's until that ends, or has used it
        runs.begin(variables)
        with _starting(interpreter):
            summary = {MAIN: "1", REPORT: str(report or ""), QUIET: "1" * quiet}
            exec_program([interpreter, *arguments], variables | summary)
    _start_node()
    turn = _take_turn(options.target, variables, arguments)
    folder, began = runs.begin(variables), perf_counter()
    try:
        with _starting(command[0]):
            code = run_in_front(command, variables)
    finally:
        wall_s, processes = perf_counter() - began, runs.collect(folder)
    unused = None if code else runs.UNUSED
    post_summary(folder.name, runs.summarise([*processes.values()], wall_s, report, quiet, unused))
    end_as(code)


def _take_turn(target: str | None, variables: dict[str, str], arguments: list[str]) -> Turn | None:
    """Choose a device or wait for one before the command starts, and name the turn in its variables."""
    anywhere, waits = means_any(home(), target), bool(variables.get(WAIT))
    named = None if anywhere else resolve_target(home(), target)
    if named and (not waits or named[0].name == LOCAL):
        return None
    program = next((Path(word).name for word in arguments if word.endswith(".py")), Path(arguments[0]).name)
    request = Open(VERSIONS, [*FEATURES], program=program, memory=int(variables.get(MEMORY) or 0), waits=waits)
    turn = take_turn(home(), named, request)
    variables[TURN] = f"{turn.target[0].fingerprint} {turn.ticket.hex()} {turn.target[1]}"
    say(f"Running on {turn.label}.")
    return turn


def shell(options: Options, python: str | None) -> NoReturn:
    variables = _inherited(find_python(python) if python else None) | options.variables()
    if (program := shutil.which(user_shell())) is None:
        raise BadInput(f"There is no shell at {user_shell()}. Set SHELL to the path of yours.")
    _start_node()
    devices = ", ".join(options.targets) or "the attached devices"
    note(f'In this shell, "cuda" stands for {devices}. Leave it with `exit`.')
    with _starting(program):
        exec_program([program], variables)


def env(options: Options, syntax: Syntax | None, as_json: bool) -> None:
    if syntax and as_json:
        raise BadInput("--format and --json are two ways to print the same. Give one of them.")
    earlier = {name: "" for name in (TARGET, GRACE, WAIT, MEMORY, SYNC, DETERMINISTIC) if os.environ.get(name)}
    variables = earlier | options.variables() | {"PATH": _inherited(None)["PATH"]}
    _start_node()
    if as_json:
        print_json(variables)
    else:
        print("\n".join(assignment(syntax or user_syntax(), name, value) for name, value in variables.items()))


def _inherited(python: str | None) -> dict[str, str]:
    """Return this process's variables, with our `nvidia-smi` and the environment of `python` first on the PATH."""
    variables, folders = dict(os.environ), [home() / "commands"]
    with contextlib.suppress(OSError):  # a home that cannot be written to can still borrow
        write_command(folders[0], "nvidia-smi", [sys.executable, "-P", "-m", "neargpu.client.nvml.smi"])
    if python:
        folders += command_folders(Path(python))
        variables.pop("VIRTUAL_ENV", None)
        if ((environment := Path(python).parent.parent) / "pyvenv.cfg").is_file():
            variables["VIRTUAL_ENV"] = str(environment)
    variables["PATH"] = os.pathsep.join(dict.fromkeys([*map(str, folders), *os.get_exec_path()]))
    return variables


def _start_node() -> None:
    """A program needs no node, but one finds a lender whose address has changed."""
    with contextlib.suppress(Error):
        if start_node(control := Control()):
            control(GetStatus(settled=True))


@contextlib.contextmanager
def _starting(program: str) -> Iterator[None]:
    sys.stderr.flush()
    try:
        yield
    except OSError as error:
        advice = "Check that it is a program for this machine, and that any interpreter on its first line exists."
        raise BadInput(f"Cannot start {program}: {error.strerror}. {advice}") from None
