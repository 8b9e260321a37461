"""`neargpu run COMMAND`, `neargpu shell` and `neargpu env`."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from neargpu.api.merging import ProcessReport, merge
from neargpu.api.report import Parts, Report, WaitSite
from neargpu.system import python_in
from neargpu.system.shells import Syntax, assignment
from testbed.machine import NEARGPU, until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs sh")

SUM = "import neargpu, sys\nprint(int(neargpu.borrow().xp.arange(5).sum()), sys.prefix)\n"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "sum.py").write_text(SUM)
    return tmp_path


def on_path(environment):
    return {"PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def reported(laptop, project, *command, **options):
    done = laptop.attempt("run", "--report", "r.json", *command, cwd=project, **options)
    report = json.loads((project / "r.json").read_text())
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_s"]) and min(report["seconds"].values()) >= 0
    return done, report


def test_a_shell_script_keeps_its_streams_and_code_and_has_one_summary(laptop, project, numpy_only):
    (project / "job.sh").write_text(f'read word; echo "$word $1"; python sum.py; {sys.executable} sum.py; exit 7')
    (scratch := project / "tmp").mkdir()
    before, variables = {*numpy_only.rglob("msgspec*")}, on_path(numpy_only) | {"TMPDIR": str(scratch)}
    done, report = reported(laptop, project, "job.sh", "--help", typed="hello\n", env=variables)
    assert (done.returncode, done.stdout) == (7, f"hello --help\n10 {numpy_only}\n10 {sys.prefix}\n"), done.stderr
    assert done.stderr.count("NearGPU:") == 1 and "2 processes borrowed" in done.stderr and "missing" not in done.stderr
    assert (report["ops"], [(site["site"], site["waits"]) for site in report["wait_sites"]]) == (4, [("sum.py:2", 2)])
    assert {*numpy_only.rglob("msgspec*")} == before and not [*scratch.iterdir()]


def test_python_is_the_shells_or_the_chosen_one(laptop, project, numpy_only):
    (project / "python").write_text("#!/usr/bin/env python\nprint('the file')")
    here = on_path(Path(sys.prefix)) | {"VIRTUAL_ENV": str(numpy_only)}
    assert laptop.cli("run", "python", "sum.py", cwd=project, env=here) == f"10 {sys.prefix}\n"
    for command in (["python", "sum.py"], ["sh", "-c", "python sum.py"]):
        assert laptop.cli("run", "--python", numpy_only, *command, cwd=project, env=here) == f"10 {numpy_only}\n"


def test_a_file_or_folder_named_like_a_command(laptop, project):
    (project / "echo").mkdir()
    (project / "printf").write_text("print('data')")
    (project / "true").write_text("#!/usr/bin/env python3\nprint('script')")
    assert laptop.cli("run", "echo", "command", cwd=project) == "command\n"
    done = laptop.attempt("run", "printf", "command", cwd=project)
    assert done.stdout == "command" and "write ./printf" in done.stderr
    assert laptop.cli("run", "./printf", cwd=project) == "data\n"
    assert laptop.cli("run", "true", cwd=project) == "script\n"


FAMILY = """
import multiprocessing, os, subprocess, sys, neargpu
def work():
    neargpu.borrow().xp.arange(5).sum().item()
work()
forks = [multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
[fork.start() for fork in forks]
[fork.join() for fork in forks]
subprocess.run([sys.executable, "-P", "-m", "neargpu", "run", "sum.py"], stderr=subprocess.DEVNULL)
"""


def test_parents_forks_and_inner_runs_count_once_each(laptop, project):
    done, report = reported(laptop, project, "-c", FAMILY)
    assert (report["ops"], report["waits"]) == (8, 4), done.stderr
    assert "4 processes borrowed" in done.stderr and "missing" not in done.stderr


def test_a_child_that_is_killed_counts_and_is_pointed_out(laptop, project):
    (project / "killed.py").write_text(
        f"{SUM}import os, pathlib, time\n"
        "folder = pathlib.Path(os.environ['NEARGPU_RUNS'])\n"
        "while '\"waits\":1' not in next(folder.glob('*.json')).read_text(): time.sleep(0.02)\n"
        "os.kill(os.getpid(), 9)"
    )
    done, report = reported(laptop, project, sys.executable, "killed.py")
    assert (done.returncode, report["ops"]) == (-9, 2) and "may be missing for 1" in done.stderr


def test_a_launchers_child_gives_the_summary_of_pytorch(laptop, project):
    pytest.importorskip("torch")
    child = "import torch; print(torch.ones(2, device='cuda').sum().item())"
    launcher = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    done, report = reported(laptop, project, "-c", launcher)
    assert done.stdout == "2.0\n" and report["ops"] >= 2 and "overhead at most" in done.stderr


def test_processes_add_up_in_turn_and_share_the_time_in_which_they_overlap():
    def process(began):
        counts = {"device_busy_s": 1.0, "ops": 3, "waits": 1, "bytes_up": 5, "bytes_down": 7}
        parts, sites = Parts(script=1.0, network=2.0, device=1.0), [WaitSite("a.py:1", 1, 3.0)]
        report = Report(devices=["CPU on den"], wall_s=4.0, seconds=parts, overhead=0.5, wait_sites=sites, **counts)
        return ProcessReport(began, report, True)

    in_turn, together = merge([process(105), process(100)], 10), merge([process(100), process(100.5)], 10)
    assert (in_turn.seconds, in_turn.overhead) == (Parts(script=4, network=4, device=2), 0.4)
    assert (together.seconds, together.overhead) == (Parts(script=5.5, network=3, device=1.5), 0.3)
    assert (together.ops, together.devices, together.wait_sites) == (6, ["CPU on den"], [WaitSite("a.py:1", 2, 6.0)])


WAITS = "import os, time; print(os.getpid(), flush=True)\nwhile True: time.sleep(0.05)"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", *["SIGKILL"] * (sys.platform == "linux")])
def test_signals_reach_the_command(laptop, name):
    program = laptop.spawn(*NEARGPU, "run", sys.executable, "-c", WAITS)
    child = psutil.Process(int(program.stdout.readline()))
    program.send_signal(signal.Signals[name])
    assert program.wait(20) == -signal.Signals[name]
    with contextlib.suppress(psutil.NoSuchProcess):
        until(lambda: child.status() == psutil.STATUS_ZOMBIE)


COUNTS = """
import signal
watched, count = {signal.SIGINT, signal.SIGTERM}, 0
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print("ready", flush=True)
while signal.sigwait(watched) == signal.SIGINT:
    print(count := count + 1, flush=True)
"""


def test_ctrl_c_at_a_terminal_arrives_once(laptop):
    keyboard, terminal = os.openpty()
    login = "import os, sys; out = os.dup(1); os.login_tty(0); os.dup2(out, 1); os.execv(sys.argv[1], sys.argv[1:])"
    program = laptop.spawn(sys.executable, "-c", login, *NEARGPU, "run", sys.executable, "-c", COUNTS, stdin=terminal)
    assert program.stdout.readline() == "ready\n"
    os.write(keyboard, b"\x03")
    assert program.stdout.readline() == "1\n"
    program.terminate()
    assert (program.stdout.read(), program.wait(20)) == ("", 0)
    os.close(keyboard)
    os.close(terminal)


def test_another_version_is_supplied_only_when_it_borrows(pair, project):
    laptop, folder = pair[1], Path(os.environ.get("NEARGPU_TEST_OTHER_PYTHON", "unset"))
    if not folder.is_dir():
        pytest.skip("needs NEARGPU_TEST_OTHER_PYTHON, as .ci/run sets it")
    python = python_in(folder / "env")
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(project), "PIP_CONFIG_FILE": os.devnull}
    idle = "import sys; print({'msgspec', 'neargpu', 'typing', 'subprocess'} & set(sys.modules))"
    assert laptop.cli("run", python, "-c", idle, env=offline) == "set()\n" and not (laptop.home / "libraries").exists()
    failed = laptop.attempt("run", python, "sum.py", cwd=project, env=offline)
    assert failed.returncode == 1 and "Could not fetch msgspec" in failed.stderr and "Traceback" not in failed.stderr
    for links in (folder / "wheels", project):  # the second run needs no index
        done, report = reported(laptop, project, python, "sum.py", env=offline | {"PIP_FIND_LINKS": str(links)})
        assert done.stdout.startswith("10 ") and report["ops"] == 2


def test_an_old_python_runs_until_it_imports_what_borrows(laptop, project):
    found = [*Path.home().glob(".pyenv/versions/3.[6-9].*/bin/python"), *Path("/usr/bin").glob("python3.[6-9]")]
    if not found:
        pytest.skip("needs a Python from 3.6 to 3.9")
    (project / "torch.py").write_text("print('imported')")
    (project / "asks.py").write_text("import importlib.util as u; print(u.find_spec('torch').name)")
    lines = "\n".join(f"{min(found)} -c 'import {name}'" for name in ("asks", "torch", "cupy", "neargpu"))
    done = laptop.attempt("run", "sh", "-c", lines, cwd=project)
    assert done.stdout == "torch\n" and "Traceback" not in done.stderr
    assert done.stderr.count("Use an environment with Python 3.11 or later.\n") == 3


def test_a_shell_borrows_and_a_node_that_starts_in_it_does_not(pair, project, numpy_only):
    lender, laptop = pair
    neargpu = " ".join(NEARGPU)
    typed = f"python sum.py; yes | head -1; {neargpu} quit >/dev/null; {neargpu} status --json >status; exit 3"
    options = "--python", numpy_only, "--on", lender.name
    done = laptop.attempt("shell", *options, typed=typed, cwd=project, env={"SHELL": "/bin/sh"})
    node = psutil.Process(json.loads((project / "status").read_text())["pid"]).environ()
    laptop.stop()
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (3, f"10 {numpy_only}\ny\n", 1), done.stderr
    assert not {"NEARGPU_ACTIVE", "NEARGPU_TARGET"} & set(node)


def test_the_printed_variables_are_enough(laptop, project, numpy_only):
    bare = {name: value for name, value in os.environ.items() if not name.startswith("NEARGPU_")}
    script = laptop.cli("env", "--format", "sh") + f"{python_in(numpy_only)} sum.py"
    commands = {("sh", "-c", script): bare, (python_in(numpy_only), "sum.py"): bare | laptop.json("env")}
    for command, variables in commands.items():
        with laptop.inside():
            assert subprocess.check_output(command, env=variables, cwd=project, text=True) == f"10 {numpy_only}\n"
    assert "NEARGPU_GRACE=5.0\n" in laptop.cli("env", "--format", "dotenv", "--grace", "5")


@pytest.mark.parametrize(
    ("syntax", "line", "reader"),
    [
        (Syntax.SH, r"""export A='it'"'"'s $a\b'""", ["sh", "-c"]),
        (Syntax.FISH, r"set -gx A 'it\'s $a\\b';", ["fish", "-c"]),
        (Syntax.POWERSHELL, r"$env:A = 'it''s $a\b'", ["pwsh", "-Command"]),
        (Syntax.DOTENV, r'''A="it's $a\\b"''', None),
    ],
)
def test_values_are_quoted(syntax, line, reader):
    assert assignment(syntax, "A", r"it's $a\b") == line
    if reader and shutil.which(reader[0]):
        assert subprocess.check_output([*reader, f"{line}\nprintenv A"], text=True) == "it's $a\\b\n"


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["run", "no-such-tool"], "no file or command no-such-tool"),
        (["run", "python sum.py"], "without quotes"),
        (["run", "."], "no __main__.py"),
        (["run", "./stale"], "Cannot start"),
        (["shell"], "no shell at /nowhere"),
        (["env", "--on", "nobody"], "not paired with 'nobody'"),
        (["env", "--json", "--format", "sh"], "Give one"),
    ],
)
def test_bad_input_is_one_line(laptop, project, arguments, says):
    (project / "stale").write_text("#!/nowhere/python\n")
    (project / "stale").chmod(0o755)
    done = laptop.attempt(*arguments, cwd=project, env={"SHELL": "/nowhere"})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and says in done.stderr
