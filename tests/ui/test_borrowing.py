"""What a borrower does after Attach: a test drive, a script, the command, and the panel's figures."""

import asyncio
import csv
import json
import shlex
import sys

import psutil
import pytest

from neargpu.api import actions
from neargpu.client.exact.record import accuse
from neargpu.client.gpu import lease_of
from testbed.crowd import gather
from testbed.user import until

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


async def start_script(user, script, arguments="", python=None):
    await user.click(user.panel.run, "Run a script…")
    dialog = await user.dialog()
    dialog.script.setText(str(script))
    dialog.arguments.setText(arguments)
    if python is not None:
        dialog.python.setEditText(str(python))
    await user.click(dialog.confirm, "Run")
    return dialog


def test_a_test_drive_fills_in_its_figures_and_reports_a_lender_that_goes(drive, pair):
    den, laptop = pair

    async def scenario(user):
        await user.click(user.panel.drive, "Test drive")
        dialog = await user.dialog()
        await until(lambda: dialog.progress.shares and 0 < dialog.progress.shares[0][0] < 1)
        await until(lambda: "The results agree" in dialog.message.text(), 60)
        units = [result.text().split()[-1] for result in dialog.results.values()]
        assert units == ["ms", "MB/s", "MB/s", "GFLOPS", "correct", "GFLOPS", "correct"]
        assert dialog.progress.shares[0][0] == 1
        card = user.card(den.name)
        measured = dialog.results["Matmul there"].text().removeprefix("at least ")
        await until(lambda: card.measured.isVisible() and card.measured.text() == f"{measured} measured")
        await until(lambda: "link measured at" in user.panel.throughput.detail.text())

        await user.click(dialog.confirm, "Again")
        await until(lambda: dialog.message.text() == "Measuring…")
        await asyncio.to_thread(den.ask, actions.Unshare())
        await until(lambda: "stopped sharing" in dialog.message.text())
        assert dialog.results["Matmul there"].text() == "–"

    drive(scenario, laptop)


def test_a_failed_check_stays_on_the_card_until_it_is_dismissed(drive, pair):
    den, laptop = pair

    async def scenario(user):
        card = await until(lambda: user.card(den.name))
        assert not card.warning.isVisible() and not card.measured.isVisible()
        with laptop.borrow() as gpu:
            accuse(lease_of(gpu), "added <b>wrongly</b>")
        await until(lambda: card.warning.isVisible() and "it added <b>wrongly</b>." in card.warning.text())
        await user.click(card.dismiss, "Dismiss")
        await until(lambda: not card.warning.isVisible())

    drive(scenario, laptop)


def test_a_script_runs_in_its_projects_environment_shows_its_output_and_stops(drive, pair, tmp_path, numpy_only):
    den, laptop = pair
    (project := tmp_path / "my project").mkdir()
    (project / "job.py").write_text(COUNTS)
    (project / ".venv").symlink_to(numpy_only, target_is_directory=True)

    async def scenario(user):
        await user.click(user.panel.run, "Run a script…")
        dialog = await user.dialog()
        await user.click(dialog.browse, "Browse…")
        await user.choose_file(project / "job.py")
        await until(lambda: dialog.python.currentText() == str(project / ".venv"))
        dialog.arguments.setText('--name "two words" #1')
        dialog.deterministic.click()
        await user.click(dialog.confirm, "Run")
        output = user.console.output.toPlainText
        expected = [
            "<b>sum</b> 10 ['--name', 'two words', '#1'] 1",
            f"{project / '.venv'} NEARGPU_DETERMINISTIC",
            "50%",
        ]
        await until(lambda: output().splitlines() == expected)
        await until(
            lambda: "running job.py" in user.panel.path.text() and user.panel.calls.figure.text().endswith("/s")
        )
        await user.click(user.panel.run, "Run a script…")
        await user.told("already running")
        await user.click(user.console.stop, "Stop")
        await until(lambda: user.console.state.text() == "stopped")
        assert "50%\nsaved\nNearGPU:" in output()
        await until(lambda: not den.ask(actions.GetStatus()).leases)
        await user.click(user.panel.run, "Run a script…")
        assert (await user.dialog()).script.text() == str(project / "job.py")

    drive(scenario, laptop)


def test_a_script_that_cannot_start_fails_floods_or_will_not_stop(drive, pair, tmp_path):
    _, laptop = pair
    script = tmp_path / "job.py"
    script.write_text("for n in range(200_000): print(n)\nprint('x' * 5000)\n1 / 0")
    stubborn = "import os, signal, time\nsignal.signal(2, signal.SIG_IGN)\nprint(os.getpid())\ntime.sleep(100)"
    refusals = [
        ((tmp_path / "missing.py",), "There is no file"),
        (("",), "Choose a script"),
        ((script, "'open"), "inside a quotation"),
        ((script, "", tmp_path), "There is no Python at"),
        ((script, "", "~venvs/torch"), "There is no Python at"),
    ]

    async def scenario(user):
        console = user.console
        for choices, says in refusals:
            dialog = await start_script(user, *choices)
            await until(lambda dialog=dialog, says=says: says in dialog.message.text())
            await user.click(dialog.cancel, "Cancel")
        await start_script(user, f' "{script.as_uri()}" ', python=sys.executable)
        await until(lambda: console.state.text() == "failed with exit code 1")
        text = console.output.toPlainText()
        assert "199998\n199999\n" in text and "ZeroDivisionError" in text and "x" * 5000 in text.replace("\n", "")
        assert console.output.blockCount() <= 5000

        script.write_text(stubborn)
        await start_script(user, script)
        pid = int(await until(lambda: console.running and console.output.toPlainText()))
        await user.click(console.stop, "Stop")
        await until(lambda: console.state.text() == "stopped")
        assert not psutil.pid_exists(pid)
        await user.click(console.dismiss, "Close")
        assert not console.isVisible()

    drive(scenario, laptop)


@pytest.mark.parametrize("name", ["Den PC", "=1+1;@$(touch x)"])
def test_the_copied_command_works_and_the_panel_follows_it_and_exports(drive, machine, tmp_path, name):
    first, den, laptop = machine("a"), machine(name), machine("laptop")
    laptop.attach_to(first)
    laptop.attach_to(den)
    (tmp_path / "your_script.py").write_text("import neargpu\nprint(neargpu.borrow().xp.ones(3).sum().item())")

    async def scenario(user):
        from PySide6.QtGui import QGuiApplication

        await until(lambda: user.card(den.name) and user.card(first.name))
        await user.activate()
        for card, shown in ((user.card(den.name), den), (user.card(first.name), first)):
            card.setFocus()
            await until(lambda shown=shown: user.panel.heading.text().endswith(shown.name))
            if shown is den:
                await user.click(user.panel.copy, "Copy command")
        command = QGuiApplication.clipboard().text()
        assert "$" not in command and ("Den PC" in command) == (name == "Den PC")
        assert await asyncio.to_thread(laptop.cli, *shlex.split(command)[1:], cwd=tmp_path) == "3.0\n"
        await until(lambda: user.panel.heading.text().endswith(den.name) and "last ran" in user.panel.path.text())
        await asyncio.to_thread(laptop.ask, actions.Detach(den.name))
        await asyncio.to_thread(den.ask, actions.Unshare())
        await until(lambda: "last ran" in user.panel.path.text() and "offline" in user.panel.path.text())
        for file, says in (("f", "f.csv."), ("f.json", "f.json."), ("f.txt", "neither .csv nor .json")):
            await user.click(user.panel.export, "Export…")
            await user.choose_file(tmp_path / file)
            await user.told(says)

    drive(scenario, laptop)
    record = json.loads((tmp_path / "f.json").read_text())
    assert (record["peer"], record["program"], record["report"]["ops"]) == (den.name, "your_script.py", 2)
    rows = list(csv.DictReader((tmp_path / "f.csv").read_text("utf-8-sig").splitlines()))
    assert rows[0]["peer"] == den.name.replace("=", "'=").replace(";@", ";'@")
    assert rows[-1]["longest_wait_site"] == "your_script.py:2" and any(row["rtt_median_ms"] for row in rows)


def test_fifty_neighbours_can_be_searched_and_walked_by_keyboard(drive, machine):
    laptop = machine("laptop")
    for addition in gather(machine("lab", start=False), 50):
        laptop.ask(addition)

    async def scenario(user):
        cards = lambda: list(user.sidebar.nearby.widgets.values())  # noqa: E731
        await until(lambda: len(cards()) == 50 and cards()[-1].y() > 49 * 100)
        await until(lambda: user.sidebar.nearby.height() >= user.sidebar.nearby.sizeHint().height())  # done growing
        await user.activate()
        cards()[0].setFocus()
        for _ in range(49):
            user.press("Down")
        await until(lambda: user.panel.heading.text().endswith("lab-50") and cards()[-1].property("selected"))
        assert not cards()[-1].visibleRegion().isEmpty()
        await until(lambda: cards()[-1].latency.text().endswith("ms"))
        user.press("Ctrl+F")
        user.qtbot.keyClicks(user.window.focusWidget(), "LAB-07")
        await until(lambda: [card.state.text() for card in cards()] == ["lab-07 · not paired yet"])

    drive(scenario, laptop)
