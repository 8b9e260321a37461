"""From Share to a first result, and the ways in which pairing fails."""

import asyncio
import sys
from pathlib import Path

import pytest

from neargpu.api import actions
from testbed.user import until

EXAMPLE = Path(__file__).parents[2] / "examples" / "conjugate_gradient.py"


def test_four_clicks_and_six_digits_lead_to_a_result_and_a_second_enter_does_no_harm(drive, machine):
    den, laptop = machine("den"), machine("laptop")

    async def scenario(owner, borrower):
        from PySide6.QtCore import Qt

        def enter_on(dialog):
            owner.qtbot.keyClick(dialog.focusWidget(), Qt.Key.Key_Return)

        await owner.click(owner.window.share, "Share my CPU")
        line = await until(lambda: borrower.line(den.name))
        await until(
            lambda: line.title.text().startswith("CPU") and "GB" in line.memory.text() and "ms" in line.latency.text()
        )
        await borrower.click(line.action, "Attach")
        showing, asking = await borrower.dialog(), await owner.dialog()
        assert laptop.name in asking.heading.text() and "NumPy" in borrower.panel.path.text()
        enter_on(asking)  # a reflex admits nobody
        await until(lambda: "six digits" in asking.message.text() and asking.confirm.ready)
        owner.qtbot.keyClicks(asking.code, showing.code.text())
        enter_on(asking)
        await until(lambda: "The code is right" in asking.message.text() and asking.confirm.ready)
        enter_on(asking)
        await borrower.click(showing.confirm, "They have typed it")
        await until(lambda: "attached as cuda:0" in borrower.panel.path.text())
        await borrower.click(borrower.panel.examples["Waves"], "Waves")
        await until(borrower.runs.panel.picture.isVisible)
        await borrower.model.runs.stop_all()

        out, errors = await asyncio.to_thread(laptop.spawn(sys.executable, EXAMPLE).communicate)
        assert float(out.split()[-1]) < 1e-9, errors
        await borrower.turn_to("Nearby")
        panel = borrower.figures
        await until(lambda: "last ran conjugate_gradient.py" in borrower.panel.path.text())
        await until(lambda: max(panel.traffic.curves["sent"].getData()[1]) > 1)  # 8 MB went up
        assert min(panel.latency.curves["usual"].getData()[1]) > 0 and panel.overhead.figure.text().endswith("%")
        assert "%" in panel.split.advice.text() and max(panel.usage.curves["memory"].getData()[1]) > 0
        assert any("conjugate_gradient.py:" in row.site.text() for row in panel.sites.rows.widgets.values())

        await owner.click((await owner.own()).action, "Stop sharing")
        await until(lambda: "not sharing" in borrower.panel.problem.text() and panel.round_trip.figure.text() == "–")
        await borrower.click(line.action, "Detach")
        await until(lambda: not borrower.model.snapshot.status.attached)

    drive(scenario, den, laptop)


@pytest.mark.parametrize(
    ("ending", "says"), [("wrong", "not the one shown"), ("decline", "declined"), ("cancel", "cancelled")]
)
def test_a_failed_pairing_closes_both_dialogs_and_says_why(drive, machine, ending, says):
    den, laptop = machine("den"), machine("laptop")
    den.ask(actions.Share("cpu"))

    async def scenario(owner, borrower):
        await owner.own()
        card = await until(lambda: borrower.line(den.name))
        await borrower.click(card.action, "Attach")
        showing, asking = await borrower.dialog(), await owner.dialog()
        if ending == "wrong":
            owner.qtbot.keyClicks(asking.code, "000000" if showing.code.text() != "000 000" else "111111")
            await owner.click(asking.confirm, "Pair")
        else:
            await (
                owner.click(asking.cancel, "Decline")
                if ending == "decline"
                else borrower.click(showing.cancel, "Cancel")
            )
        await until(lambda: showing.closed and asking.closed and says in owner.banner.message.text())
        await until(lambda: not card.action.busy and (ending == "cancel" or says in borrower.banner.message.text()))
        assert "not paired yet" in borrower.panel.path.text() and "The owner of" not in owner.banner.message.text()

    drive(scenario, den, laptop)


def test_add_by_address_explains_bad_input_and_takes_an_invitation(drive, machine):
    den, laptop = machine("<b>den"), machine("laptop")
    den.ask(actions.Share("cpu"))

    async def scenario(user):
        for text in ("127.0.0.1:1", den.ask(actions.Invite())):
            await user.click(user.nearby.add, "Add a computer…")
            dialog = await user.dialog()
            user.qtbot.keyClicks(dialog.address, "1.2.3")
            await user.click(dialog.confirm, "Add")
            await until(lambda dialog=dialog: "is not an address" in dialog.message.text())
            dialog.address.setText(text)
            await user.click(dialog.confirm, "Add")
            await until(lambda dialog=dialog: dialog.closed)
        await until(lambda: user.line(den.name) and user.panel.path.text().startswith("paired"))
        assert (
            user.line(den.name).owner.text() == den.name and user.line(den.name).owner.textFormat().name == "PlainText"
        )
        assert user.line("127.0.0.1:1").state.text() == "Not shared"
        await user.click(user.line("127.0.0.1:1").action, "Forget")
        await until(lambda: not user.line("127.0.0.1:1"))

    drive(scenario, laptop)


def test_a_request_to_a_window_in_the_tray_notifies_and_waits_to_be_opened(drive, machine, tray):
    den, laptop = machine("den"), machine("<img src=x>")
    den.ask(actions.Share("cpu"))

    async def scenario(owner):
        await until(lambda: owner.model.shared)
        owner.window.close()
        await asyncio.to_thread(laptop.ask, actions.StartPairing(den.name))
        await until(lambda: len(tray.messages) == 2)
        title, body = tray.messages[1]
        assert title == f"{laptop.name} asks to pair" and "compute on whatever you share" in body and "<" not in body
        assert not owner.window.isVisible() and not owner.dialogs()
        owner.window.tray.icon.messageClicked.emit()
        assert laptop.name in (await owner.dialog()).heading.text()

    drive(scenario, den)


@pytest.mark.skipif(sys.platform != "linux", reason="the other systems always have a tray")
def test_with_no_tray_the_desktop_still_gets_a_notification(drive, machine, tmp_path, monkeypatch):
    den, laptop = machine("den"), machine("--help")
    den.ask(actions.Share("cpu"))
    sent, program = tmp_path / "sent", tmp_path / "notify-send"
    program.write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {sent}\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    async def scenario(owner):
        await asyncio.to_thread(laptop.ask, actions.StartPairing(den.name))
        await until(lambda: sent.exists() and "unpair" in sent.read_text())
        assert sent.read_text().splitlines()[1:3] == ["--", f"{laptop.name} asks to pair"]

    drive(scenario, den)
