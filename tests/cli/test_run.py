import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from neargpu.system import python_in
from testbed.machine import NEARGPU

SCRIPT = """
import sys
heavy = "numpy" in sys.modules
import app, neargpu
with neargpu.borrow() as gpu:
    total = int(gpu.xp.arange(int(input())).sum())
print(__name__, sys.argv[1:], app.OWNER, heavy, total, sys.version_info[1], sys.prefix, sep="|")
sys.exit(7)
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "app.py").write_text("OWNER = 'the user'")
    (tmp_path / "job.py").write_text(SCRIPT)
    (tmp_path / "notes.ipynb").write_text('{"cells": []}')
    return tmp_path


def run(laptop, project, *arguments, **options):
    result = laptop.attempt("run", *arguments, typed="5\n", cwd=project, **options)
    assert result.returncode == 7, result.stderr
    return result.stdout.strip().split("|"), result.stderr


def contents(folder):
    return {path for path in Path(folder).rglob("*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"]])
def test_streams_arguments_and_exit_code_are_the_programs(laptop, project, program):
    out, errors = run(laptop, project, "--report", "report.json", *program, "--python", "--help", "-m")
    assert out[:5] == ["__main__", "['--python', '--help', '-m']", "the user", "False", "10"]
    report = json.loads((project / "report.json").read_text())
    assert (report["ops"], report["waits"], report["wait_sites"][0]["site"]) == (2, 1, "job.py:6")
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_s"])
    assert errors.startswith("NearGPU: ") and "overhead at most" in errors


def test_the_activated_environment_is_used_and_left_unchanged(laptop, project, numpy_only):
    before = contents(numpy_only)
    out, _ = run(laptop, project, "job.py", env={"VIRTUAL_ENV": str(numpy_only)})
    assert (out[4], out[6]) == ("10", str(numpy_only))
    assert contents(numpy_only) == before


def test_another_python_version_with_only_numpy(laptop, project):
    """.ci/run makes this folder: `env` is the environment, and `wheels` stands in for the package index."""
    folder = Path(os.environ.get("NEARGPU_TEST_OTHER_PYTHON", "unset"))
    if not folder.is_dir():
        pytest.skip("needs NEARGPU_TEST_OTHER_PYTHON, as .ci/run sets it")
    python, before = python_in(folder / "env"), contents(folder / "env")
    assert subprocess.run([python, "-c", "import msgspec"], capture_output=True).returncode
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(project), "PIP_CONFIG_FILE": os.devnull}
    failed = laptop.attempt("run", "--python", python, "job.py", cwd=project, env=offline)
    assert failed.returncode == 1 and "Could not fetch msgspec" in failed.stderr and "Traceback" not in failed.stderr
    for links in (folder / "wheels", project):  # the second run needs no index
        out, errors = run(laptop, project, "--python", python, "job.py", env=offline | {"PIP_FIND_LINKS": str(links)})
        assert out[4] == "10" and int(out[5]) != sys.version_info[1] and "overhead at most" in errors
    assert contents(folder / "env") == before


def test_child_processes_can_borrow_and_print_no_summary(laptop, project, numpy_only):
    child = "import neargpu; print(neargpu.borrow().xp.ones(3).sum())"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    result = laptop.attempt("run", "--python", numpy_only, "-c", parent, cwd=project)
    assert (result.stdout, result.stderr.count("NearGPU:")) == ("3.0\n", 1)


def test_a_missing_lender_is_one_line_and_the_programs_own_error_keeps_its_traceback(pair):
    lender, laptop = pair
    assert "Traceback" in laptop.attempt("run", "-c", "import neargpu; neargpu.borrow().xp.ones(2)[5]").stderr
    lender.cli("unshare")
    result = laptop.attempt("run", "-c", "import neargpu; neargpu.borrow()")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and "is not sharing" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file name that is not UTF-8")
def test_the_report_outlives_a_path_that_is_not_unicode_and_a_reader_that_has_gone(laptop, tmp_path):
    script = tmp_path / os.fsdecode(b"caf\xe9.py")
    script.write_text(
        "import neargpu, os; neargpu.borrow().synchronize()\n"
        "reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1); print('unread')"
    )
    buffered = {"PYTHONUNBUFFERED": ""}
    errors = laptop.attempt("run", "--report", "report.json", script.name, cwd=tmp_path, env=buffered).stderr
    assert "overhead at most" in errors and "Traceback" not in errors
    assert json.loads((tmp_path / "report.json").read_text())["wait_sites"][0]["site"] == "caf?.py:1"


def test_an_import_hook_with_no_find_spec_is_passed_over(laptop, numpy_only):
    script = (
        "import importlib.util, sys\n"
        "class Old: find_module = staticmethod(lambda *_: None)\n"
        "sys.meta_path.append(Old)\n"
        "import neargpu; print(importlib.util.find_spec('torch'))"
    )
    assert laptop.cli("run", "--python", numpy_only, "-c", script) == "None\n"


def test_the_environments_own_sitecustomize_still_runs(laptop, project):
    (project / "sitecustomize.py").write_text("print('mine')")
    assert laptop.cli("run", "-c", "pass", env={"PYTHONPATH": str(project)}).split() == ["mine", "mine"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_are_the_programs(laptop, number):
    # Short sleeps: Python itself misses a signal that comes just before a long blocking call.
    waits = "import neargpu, time; neargpu.borrow(); print(flush=True)\nwhile True: time.sleep(0.05)"
    program = laptop.spawn(*NEARGPU, "run", "-c", waits)
    program.stdout.readline()
    program.send_signal(number)
    assert program.wait(20) == -number


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "Name a script"),
        (["missing.py"], "no file missing.py"),
        (["--python", "nowhere/python", "job.py"], "no Python at nowhere/python"),
        (["--report", "nowhere/report.json", "job.py"], "Cannot write an overhead report"),
        (["notes.ipynb"], "%load_ext neargpu"),
        (["--reprot", "report.json", "job.py"], "no option --reprot"),
    ],
)
def test_bad_arguments_are_refused_before_the_program_starts(laptop, project, arguments, says):
    result = laptop.attempt("run", *arguments, cwd=project)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and says in result.stderr


FAILS_LAST = """
import sys, neargpu
gpu, kept = neargpu.borrow(), open(sys.argv[1], "w")
kept.write("never flushed by the program")
gpu.xp.linalg.inv(gpu.xp.zeros((2, 2)))
print("finished")
"""


def test_a_failure_after_the_last_wait_gives_exit_code_1_and_loses_no_output(laptop, tmp_path):
    done = laptop.attempt("run", "--report", tmp_path / "r.json", "-c", FAILS_LAST, tmp_path / "log")
    assert (done.returncode, done.stdout) == (1, "finished\n")
    assert "neargpu: linalg.inv of (2, 2) failed" in done.stderr and "Singular" in done.stderr
    assert (tmp_path / "log").read_text() == "never flushed by the program" and (tmp_path / "r.json").exists()


ON_A_SIGNAL = """
import signal, neargpu
x, seen = neargpu.borrow().xp.ones(9), []
signal.signal(signal.SIGALRM, lambda *_: seen.append(x.sum().item()))
for trial in range(30):
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    while len(seen) <= trial:
        (x + x).sum().item()
print(seen == [9] * 30)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGALRM")
def test_a_signals_handler_can_use_arrays_at_any_moment(laptop):
    assert laptop.cli("run", "-c", ON_A_SIGNAL) == "True\n"


@pytest.mark.parametrize(
    ("command", "name", "content"),
    [
        (["run", "--report", "FILE", "-c", "pass"], "train.py", "print('wall_s')"),
        (["run", "--report", "FILE", "-c", "pass"], "config.json", '{"version": 1}'),
        (["selftest", "--report", "FILE"], "notes.txt", "mine"),
        (["export", "FILE"], "data.csv", "time,value\n1,2\n"),
        (["export", "FILE"], "config.json", '{"peer": 1}'),
    ],
)
def test_no_option_replaces_a_file_of_another_kind(laptop, tmp_path, command, name, content):
    (path := tmp_path / name).write_text(content)
    done = laptop.attempt(*(path if word == "FILE" else word for word in command))
    assert done.returncode == 1 and "It was left alone" in done.stderr and path.read_text() == content


def test_a_report_and_an_export_replace_their_own_kind(laptop, tmp_path):
    (tmp_path / "r.json").touch()
    for _ in range(2):
        laptop.cli("run", "--report", tmp_path / "r.json", "-c", "import neargpu; neargpu.borrow().xp.ones(1).get()")
        for name in ("e.csv", "e.json"):
            laptop.cli("export", tmp_path / name)
    assert json.loads((tmp_path / "r.json").read_text())["ops"] == 1
