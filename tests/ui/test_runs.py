"""Programs that are started in the window: their environment, devices, input, output, report and record."""

import csv
import json
import sys
import time
from pathlib import Path

import psutil
import pytest

from neargpu.api import actions
from neargpu.api.report import Parts, Report
from neargpu.store import runs as stored
from neargpu.ui import pythons
from neargpu.ui.runs import EXAMPLES, example
from testbed.user import until
from testbed.workers import Rig

COUNTS = """
import os, sys, time, neargpu
with neargpu.borrow() as gpu:
    print("\\x1b[31m<b>sum</b>\\x1b[0m", gpu.xp.arange(5).sum().item(), sys.argv[1:], os.listdir(".").count("job.py"))
    print(sys.prefix, *os.environ.keys() & {"NEARGPU_DETERMINISTIC"}, file=sys.stderr)
    print("10%\\r50%", end="")
    try:
        while True: gpu.synchronize(); time.sleep(0.05)
    except KeyboardInterrupt:
        print("\\nsaved")
"""


async def stop(user):
    await user.click(user.runs.panel.action, "Stop…")
    await user.agree("Stop it")
    await ends(user, "stopped")


async def ends(user, state):
    await until(lambda: not user.dialogs() and user.runs.panel.state.text().startswith(state), 90)


def test_a_script_runs_in_its_projects_environment_and_the_next_one_does_not(drive, pair, tmp_path, numpy_only):
    den, laptop = pair
    (project := tmp_path / "a" / "b" / "my project").mkdir(parents=True)
    (project / "job.py").write_text(COUNTS)
    (project / "needs.py").write_text("import torch")
    (project / ".venv").symlink_to(numpy_only, target_is_directory=True)

    async def scenario(user):
        await user.click(user.panel.run, "Run a program…")
        dialog = await user.dialog()
        await user.click(dialog.browse, "Browse…")
        await user.choose_file(project / "job.py")
        await until(lambda: dialog.python.currentText() == str(project / ".venv"))
        dialog.arguments.setText('--name "two words" #1')
        dialog.deterministic.click()
        await user.click(dialog.confirm, "Run")
        expected = [
            "<b>sum</b> 10 ['--name', 'two words', '#1'] 1",
            f"{project / '.venv'} NEARGPU_DETERMINISTIC",
            "50%",
        ]
        await until(lambda: user.output().splitlines()[1:] == expected)
        await stop(user)
        await until(lambda: user.output().endswith("50%\nsaved\n"))  # and no summary pushes it away
        await until(lambda: not den.ask(actions.GetStatus()).leases)

        await user.start(project / "needs.py")
        await ends(user, "failed")
        await until(lambda: "has no torch. Install it with" in user.output() and "did not use" not in user.output())
        await user.click(user.runs.start, "Run a program…")
        dialog = await user.dialog()
        assert dialog.script.text() == str(project / "needs.py")
        dialog.script.setText(str(tmp_path / "other.py"))
        assert dialog.python.currentText() == pythons.known()[0]
        dialog.script.setText("needs.py"), dialog.folder.setText(str(project))
        await user.click(dialog.confirm, "Run")
        await until(lambda: len(user.model.runs.all) == 3)
        record = user.model.runs.all[0].record
        assert record.command == [str(project / "needs.py")] and record.python.startswith(str(project / ".venv"))

    drive(scenario, laptop)


def test_a_script_that_cannot_start_fails_floods_or_will_not_stop(drive, pair, tmp_path):
    _, laptop = pair
    script = tmp_path / "job.py"
    script.write_text("for n in range(400_000): print(n)\nprint('x' * 5000)\n1 / 0")
    stubborn = "import os, signal, time\nsignal.signal(2, signal.SIG_IGN)\nprint(os.getpid())\ntime.sleep(100)"
    refusals = [
        ((tmp_path / "missing.py",), "There is no file"),
        (("",), "Choose a script"),
        ((script, "'open"), "inside a quotation"),
        ((script, "", tmp_path), "There is no Python at"),
        ((script, "", "~venvs/torch"), "There is no Python at"),
    ]

    async def scenario(user):
        for choices, says in refusals:
            dialog = await user.start(*choices)
            await until(lambda dialog=dialog, says=says: says in dialog.message.text())
            await user.click(dialog.cancel, "Cancel")
        await user.start(f' "{script.as_uri()}" ', python=sys.executable)
        await ends(user, "failed with exit code 1")
        await until(lambda: user.output().endswith("ZeroDivisionError: division by zero\n"))
        assert "399998\n399999\n" in (text := user.output()) and "x" * 5000 in text.replace("\n", "")
        log = stored.read_log(user.model.runs.selected.folder)
        assert user.runs.panel.console.output.blockCount() <= 5000 and 2**20 < len(log) < 2.2 * 2**20

        script.write_text(stubborn)
        await user.click(user.runs.panel.action, "Run again")
        pid = int(
            (
                await until(lambda: user.model.runs.running and len(user.output().splitlines()) == 2 and user.output())
            ).split()[-1]
        )
        await stop(user)
        assert not psutil.pid_exists(pid)

    drive(scenario, laptop)


ASKS = """
import sys, cupy
print(cupy.cuda.runtime.getDeviceCount(), "device(s)")
print("Got", cupy.arange(int(input("How many? "))).sum().item(), repr(sys.stdin.read()))
"""


def test_runs_go_side_by_side_with_their_devices_and_input_and_are_kept(drive, pair, machine, tray, tmp_path):
    (den, laptop), other = pair, machine("other")
    laptop.attach_to(other)
    (script := tmp_path / "asks.py").write_text(ASKS)

    async def answer(user, number):
        await until(lambda: user.output().endswith("How many? "))
        user.qtbot.keyClicks(field := user.runs.panel.console.input, number)
        field.returnPressed.emit()
        await user.click(user.runs.panel.console.end_input, "End input")

    async def scenario(user):
        await until(lambda: len(user.model.nearby) == 2)
        await user.start(script)
        await until(lambda: "2 device(s)" in user.output())
        await user.click(user.runs.start, "Run a program…")
        next(iter((dialog := await user.dialog()).devices.values())).click()
        await user.click(dialog.confirm, "Run")
        await until(lambda: "1 device(s)" in user.output() and user.window.tabs["Runs"].text() == "Runs · 2")
        await answer(user, "5")
        await until(
            lambda: user.output().endswith("How many? 5\nGot 10 ''\n") and other.name in user.runs.panel.where.text()
        )
        user.runs.listing.setCurrentRow(1)
        await until(lambda: "2 device(s)" in user.output())
        await answer(user, "4")
        await user.turn_to("Nearby")
        await until(lambda: not user.model.runs.running and tray.messages[-1][0] == "asks.py finished")

        await user.select(den.name)
        report = user.model.runs.selected.figures.report
        await until(
            lambda: (work := user.model.selected.activity) and work.report == report
        )  # the panel has the very same account
        in_panel = [each.text() for each in (user.figures.split.advice, *user.figures.split.legend.values())]
        await user.turn_to("Runs")
        split = user.runs.panel.split
        await until(lambda: [each.text() for each in (split.advice, *split.legend.values())] == in_panel)

    async def next_day(user):
        await until(lambda: user.runs.listing.count() == 2 and user.output().endswith("How many? \nGot 10 ''\n"))
        for name in ("run.csv", "run.json"):
            await user.click(user.runs.panel.export, "Export…")
            await user.choose_file(tmp_path / name)
            await user.told(name)
        await user.click(user.runs.panel.forget, "Delete…")
        await user.agree("Delete it")
        await until(lambda: user.runs.listing.count() == 1 and "Got 6" in user.output())

    drive(scenario, laptop)
    drive(next_day, laptop)
    record = json.loads((tmp_path / "run.json").read_text())
    *_, last = csv.DictReader((tmp_path / "run.csv").read_text("utf-8-sig").splitlines())
    assert record["run"]["code"] == 0 and float(last["wall_s"]) == record["report"]["wall_s"] and record["samples"]
    assert "asks.py" in laptop.cli("runs") and "Got 6" in (shown := laptop.cli("runs", "1")) and "overhead" in shown
    assert laptop.attempt("runs", "1", "--again", typed="3\n").stdout.endswith("Got 3 ''\n")
    assert "There is no run 2" in laptop.attempt("runs", "2").stderr


def test_a_terminals_run_has_one_account_in_the_panel_and_the_summary(pair, tmp_path):
    _, laptop = pair
    source = "import time, neargpu; time.sleep(0.5); print(neargpu.borrow().xp.ones(3).sum().item())"
    for command in (["-c", source], ["env", sys.executable, "-c", source]):
        laptop.cli("run", "--report", path := tmp_path / "report.json", *command)
        (activity,) = laptop.ask(actions.GetSnapshot()).activity
        assert activity.report.to_json() + "\n" == path.read_text() and activity.report.seconds.script > 0.5


def test_the_figures_of_a_long_run_span_it_within_a_bound_and_so_do_the_runs(tmp_path):
    figures, hours = stored.RunFigures(), 3
    for tick in range(1, 7200 * hours + 1):
        counts = {"ops": tick, "waits": 0, "bytes_up": 1000 * tick, "bytes_down": 0, "device_busy_s": tick // 100 * 25}
        figures.note(tick / 2, Report(devices=["a"], wall_s=0, seconds=Parts(), overhead=0, wait_sites=[], **counts))
    rates = figures.rates()
    assert 300 <= len(rates) <= 600 and rates[0].at_s < 60 and rates[-1].at_s == 3600 * hours
    assert {each.bytes_up_per_s for each in rates} == {2000} and max(each.busy_percent for each in rates) <= 100
    assert sum(each.busy_percent for each in rates) / len(rates) == pytest.approx(50, abs=1)

    folders = [stored.new_run(tmp_path, stored.RunRecord(title=str(number))) for number in range(53)]
    (folders[-1] / "run.json").write_text("{oops")
    assert stored.forget_oldest(tmp_path, running=[folders[0]]) == [folders[2], folders[1]]
    assert [each.title for each in stored.past_runs(tmp_path).values()] == [*map(str, range(51, 2, -1)), "0"]


def test_an_outage_shows_the_time_that_is_left_and_is_reported_as_an_outage(drive, lan, tmp_path):
    den, laptop = lan.host("den").start(), lan.host("laptop").start()
    laptop.attach_to(den)
    source = "import neargpu, numpy\ngpu = neargpu.borrow()\nwhile True: gpu.xp.asarray(numpy.ones(10**5)).sum().item()"
    program = laptop.spawn(sys.executable, "-c", source)

    async def scenario(user):
        await until(lambda: "running" in user.panel.path.text())
        den.drop("tcp dport 24816")
        cut = time.monotonic()
        await until(lambda: "s more, and loses its work" in user.panel.problem.text())
        first, before = user.model.selected.activity.left_s, user.model.selected.activity.report.seconds
        await until(lambda: user.model.selected.activity.left_s < first - 1)
        assert user.line("den").state.text() == "Reconnecting · attached" and first < 30
        den.drop_nothing()
        cut_s = time.monotonic() - cut
        await until(lambda: "The link was down for" in user.figures.split.advice.text())
        after = user.model.selected.activity.report.seconds
        assert (
            after.outage > cut_s - 1
            and after.transfer + after.network - before.transfer - before.network < after.outage / 2
        )
        assert user.figures.split.legend["outage"].isVisible() and program.poll() is None

    drive(scenario, laptop)


def test_a_pytorch_program_on_a_device_with_only_cupy_is_told_so(machine, hollow, cuda_python):
    pytest.importorskip("torch")
    laptop = machine("laptop")
    laptop.attach_to(den := Rig(machine("den", start=False), cuda_python).machine.start("--port", "0"), "cuda:0")
    errors = laptop.attempt("run", "-c", "import torch; torch.ones(1, device='cuda')").stderr
    assert den.name in errors and "PyTorch" in errors and "Traceback" not in errors, errors


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_leaves_a_picture(drive, pair, monkeypatch, name):
    if name == "Learner":
        pytest.importorskip("torch")

    def briefly(*arguments):
        (record := example(*arguments)).command.append("0.2")
        return record

    async def scenario(user):
        monkeypatch.setattr("neargpu.ui.pages.panel.example", briefly)
        await user.click(user.panel.examples[name], name)
        await ends(user, "finished")
        image = (await until(lambda: user.runs.panel.picture.isVisible() and user.runs.panel.picture)).image
        colours = {image.pixel(x, image.height() // 2) for x in range(image.width())}
        assert len(colours) > 8 and (name != "Fractal" or "100.0% of the points" in user.output())

    drive(scenario, pair[1])


@pytest.mark.skipif(sys.platform != "linux", reason="stands in for a Linux terminal")
def test_a_terminal_and_a_notebook_open_with_the_device(drive, pair, tmp_path, monkeypatch):
    den, laptop = pair
    uses = "import cupy, os; print(cupy.ones(4).sum().item(), os.getcwd())"
    (terminal := tmp_path / "xdg-terminal-exec").write_text(
        f'#!/bin/sh\necho "{sys.executable} -c \'{uses}\' > {tmp_path}/said" | "$@"\n'
    )
    terminal.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    async def scenario(user):
        await user.click(user.panel.terminal, "Open a terminal")
        await until(lambda: (tmp_path / "said").exists() and (tmp_path / "said").read_text() == f"4.0 {Path.home()}\n")
        await user.click(user.panel.notebook, "Open a notebook…")
        (dialog := await user.dialog()).folder.setText(str(tmp_path))
        dialog.python.setEditText(sys.executable)
        await user.click(dialog.confirm, "Open")
        await until(lambda: "has no JupyterLab" in dialog.message.text())
        (tmp_path / "jupyterlab.py").write_text(uses)
        await user.click(dialog.confirm, "Install and open")
        await ends(user, "finished")
        await until(lambda: user.output().endswith(f"4.0 {tmp_path}\n") and den.name in user.runs.panel.where.text())

    drive(scenario, laptop)
