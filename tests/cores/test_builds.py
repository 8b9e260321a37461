"""How a core comes to be built, and what happens without one."""

import json
import os
import sys

import pytest

from neargpu.api import actions
from neargpu.cores.builds import BORROWER, Core
from testbed.environments import CORES
from testbed.machine import until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="there are no cores for Windows")
pytest.importorskip("torch")

SUM = "import torch; print(torch.ones(3, device='cuda').sum().item())"

# It waits to be let go, and then copies the build that the tests have, or fails.
COMPILER = """#!/bin/sh
while [ ! -e {folder}/go ]; do sleep 0.1; done
[ -e {folder}/fail ] && echo 'no such header' >&2 && exit 1
while [ "$1" != -o ]; do shift; done
cp {built}/$(basename "$2" .partial).so "$2"
"""


@pytest.fixture
def slow_pair(machine, tmp_path):
    (compiler := tmp_path / "c++").write_text(COMPILER.format(folder=tmp_path, built=CORES))
    compiler.chmod(0o755)
    den, laptop = machine("den", start=False), machine("laptop", start=False)
    for each in (den, laptop):
        each.variables |= {"NEARGPU_CORES": "", "CXX": str(compiler)}
    laptop.start().attach_to(den.start("--port", "0"))
    yield den, laptop
    (tmp_path / "go").touch()


def run(laptop, report):
    done = laptop.attempt("run", "--report", report, "-c", SUM)
    assert done.stdout == "3.0\n", done.stderr
    return json.loads(report.read_text())["cores"], done.stderr


def findings(machine):
    return {each.text.split()[0]: each.text for each in machine.ask(actions.Diagnose()) if "core" in each.code}


def test_a_first_run_does_not_wait_for_the_builds_and_a_later_one_uses_them(slow_pair, tmp_path):
    den, laptop = slow_pair
    cores, summary = run(laptop, tmp_path / "report.json")
    assert cores == {"borrower": False, "lender": False} and "no compiled core on the borrower or the lender" in summary
    (tmp_path / "go").touch()
    until(lambda: all(any((each.home / "cores").glob("*.so")) for each in slow_pair))
    cores, summary = run(laptop, tmp_path / "report.json")
    assert cores == {"borrower": True, "lender": True} and "compiled core" not in summary
    assert "uses the compiled core" in findings(den)["Lending"]


def test_after_a_failed_build_all_works_in_python_and_the_doctor_says_why(slow_pair, tmp_path):
    den, laptop = slow_pair
    for name in ("fail", "go"):
        (tmp_path / name).touch()
    (words,) = until(lambda: list((den.home / "cores").glob("*.failed")))
    assert run(laptop, tmp_path / "report.json")[0] == {"borrower": False, "lender": False}
    assert str(words) in findings(den)["Lending"] and words.read_text() == "no such header\n"


def test_a_damaged_build_is_passed_over(slow_pair, tmp_path):
    (tmp_path / "go").touch()
    run(laptop := slow_pair[1], tmp_path / "report.json")
    for each in slow_pair:
        (build,) = until(lambda each=each: list((each.home / "cores").glob("*.so")))
        build.unlink()
        build.write_text("not a library")
    slow_pair[0].stop()
    slow_pair[0].start()
    until(lambda: (peer := laptop.peer(slow_pair[0].name)) and peer.online)
    assert run(laptop, tmp_path / "report.json")[0] == {"borrower": False, "lender": False}


def test_a_build_serves_one_minor_version_and_needs_a_compiler(tmp_path, monkeypatch):
    def core(version):
        return Core(BORROWER, version, "", tmp_path)

    assert core("2.13.0+cpu").file_name == core("2.13.2+cu130").file_name != core("2.14.0").file_name
    assert core("2.13.0a0+git12").file_name != core("2.13.0").file_name
    monkeypatch.delenv("NEARGPU_CORES")
    monkeypatch.setenv("PATH", os.devnull)
    assert core("2.13.0").find_or_start() is None and "Install one" in core("2.13.0").obstacle()
    assert "not been tested" in core("9.0.0").obstacle()
