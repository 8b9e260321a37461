"""`neargpu selftest`: runs the self-test in a terminal, and saves its report."""

import signal
import sys
from pathlib import Path

import msgspec

from .. import __version__
from ..api.selftest import COLUMNS, SelfTest
from ..selftest.run import self_test
from ..store.files import home, write_atomically
from ..store.outputs import checked_output
from ..system.streams import printable_json
from .output import note, print_json, print_table


def _print(found: SelfTest) -> None:
    print(", ".join(f"{name} {version}" for name, version in found.software.items()))
    for line in filter(None, [found.sandbox, found.problem and f"{found.problem}."]):
        print(line)
    if found.rows:
        print()
        print_table([title.upper() for title in COLUMNS], [row.cells for row in found.rows])
        print()
    for row in found.rows:
        if row.detail:
            print(f"{row.title}: {row.detail}")
    print(found.verdict)


def run_selftest(device: str | None, report: Path | None, as_json: bool, progress: bool) -> bool:
    """Run the self-test, print and save what it finds, and return whether it passed."""
    kind, marks = "a self-test's report", ('"software"', '"NearGPU"')
    path = checked_output(report, kind, *marks) if report else home() / SelfTest.FILE
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the nodes are stopped
    for latest in self_test(device, __version__):
        if latest.share == 1:
            write_atomically(path, latest.found.as_file())
        elif not progress:
            note(f"{latest.step}…")
        if progress:
            print(printable_json(msgspec.json.encode(latest)), flush=True)
    if not progress:
        (print_json if as_json else _print)(latest.found)
        sys.stdout.flush()
        note(f"The report is in {path}. It holds no names or keys, so it can be attached to a bug.")
    return latest.found.passed
