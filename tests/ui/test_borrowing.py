"""What a borrower does after Attach: a test drive, the command, and the panel's figures."""

import asyncio
import csv
import json
import shlex

import pytest

from neargpu.api import actions
from neargpu.client.exact.record import accuse
from neargpu.client.gpu import lease_of
from testbed.user import until


def test_a_test_drive_fills_in_its_figures_and_reports_a_lender_that_goes(drive, pair):
    den, laptop = pair

    async def scenario(user):
        await until(lambda: "Not measured yet" in user.panel.verdict.text())
        await user.click(user.panel.drive, "Test drive")
        dialog = await user.dialog()
        await until(lambda: dialog.progress.shares and 0 < dialog.progress.shares[0][0] < 1)
        await until(lambda: "The results agree" in dialog.message.text(), 60)
        units = [result.text().split()[-1] for result in dialog.results.values()]
        assert units == ["ms", "MB/s", "MB/s", "GFLOPS", "correct", "GFLOPS", "correct"]
        assert dialog.progress.shares[0][0] == 1
        measured = dialog.results["Speed of the device"].text().removeprefix("at least ")
        await until(lambda: "this computer's CPU, by the last test drive" in user.panel.verdict.text())
        assert measured in user.panel.verdict.toolTip()
        await until(lambda: "link measured at" in user.figures.throughput.detail.text())

        await user.click(dialog.confirm, "Again")
        await until(lambda: dialog.message.text() == "Measuring…")
        await asyncio.to_thread(den.ask, actions.Unshare())
        await until(lambda: "stopped sharing" in dialog.message.text())
        assert dialog.results["Speed of the device"].text() == "–"

    drive(scenario, laptop)


def test_a_failed_check_stays_in_the_table_and_the_panel_until_it_is_dismissed(drive, pair):
    den, laptop = pair

    async def scenario(user):
        line, card = await until(lambda: user.line(den.name)), user.panel
        assert not card.warning.isVisible()
        with laptop.borrow() as gpu:
            accuse(lease_of(gpu), "added <b>wrongly</b>")
        await until(lambda: card.warning.isVisible() and "it added <b>wrongly</b>." in card.warning.text())
        assert line.state.text() == "Failed a check · attached"
        await user.click(card.dismiss, "Dismiss")
        await until(lambda: not card.warning.isVisible())

    drive(scenario, laptop)


@pytest.mark.parametrize("name", ["Den PC", "=1+1;@$(touch x)"])
def test_the_copied_command_works_and_the_panel_follows_it_and_exports(drive, machine, tmp_path, name):
    first, den, laptop = machine("a"), machine(name), machine("laptop")
    laptop.attach_to(first)
    laptop.attach_to(den)
    (tmp_path / "your_script.py").write_text("import neargpu\nprint(neargpu.borrow().xp.ones(3).sum().item())")

    async def scenario(user):
        from PySide6.QtGui import QGuiApplication

        await until(lambda: user.line(den.name) and user.line(first.name))
        for shown in (den, first):
            await user.select(shown.name)
            await until(lambda shown=shown: user.panel.owner.text().endswith(shown.name))
            if shown is den:
                await user.click(user.panel.copy, "Copy command")
        command = QGuiApplication.clipboard().text()
        assert "$" not in command and ("Den PC" in command) == (name == "Den PC")
        assert await asyncio.to_thread(laptop.cli, *shlex.split(command)[1:], cwd=tmp_path) == "3.0\n"
        await until(lambda: user.panel.owner.text().endswith(den.name) and "last ran" in user.panel.path.text())
        await asyncio.to_thread(laptop.ask, actions.Detach(den.name))
        await asyncio.to_thread(den.ask, actions.Unshare())
        await until(lambda: "last ran" in user.panel.path.text() and "not sharing" in user.panel.problem.text())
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
