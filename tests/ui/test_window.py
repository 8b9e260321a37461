"""The window, by clicks and keys, against real nodes."""

import asyncio
import sys
import time
from pathlib import Path

import psutil
import pytest

from neargpu.client.control import Control
from neargpu.protocol import control as api
from testbed.machine import NEARGPU
from testbed.machine import until as wait_for

EXAMPLE = Path(__file__).parents[2] / "examples" / "conjugate_gradient.py"


class User:
    """Someone in front of one machine's window."""

    def __init__(self, qtbot, machine):
        from neargpu.ui.model import Model
        from neargpu.ui.window import Window

        self.qtbot, self.model = qtbot, Model(Control(machine.home))
        self.window = Window(self.model)
        qtbot.addWidget(self.window)
        self.window.show()
        self.following = asyncio.ensure_future(self.model.run())

    async def click(self, button, text):
        from PySide6.QtCore import Qt

        await until(lambda: button.text() == text and button.isVisible() and button.isEnabled())
        self.qtbot.mouseClick(button, Qt.MouseButton.LeftButton)

    async def dialog(self):
        from PySide6.QtWidgets import QDialog

        return await until(lambda: next((each for each in self.window.findChildren(QDialog) if each.isVisible()), None))

    async def own_cpu(self):
        return await until(lambda: self.window.own.widgets.get("cpu"))

    def card(self, name):
        keys = [each.key for each in self.model.nearby if each.peer.name == name]
        return self.window.nearby.widgets[keys[0]] if keys else None


async def until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.02)
    return value


@pytest.fixture
def drive(qt, request):
    """Runs a scenario on qasync's loop, with a window open on each of some machines."""
    import qasync

    qtbot, application = request.getfixturevalue("qtbot"), request.getfixturevalue("qapp")
    application.setQuitOnLastWindowClosed(False)

    def run(scenario, *machines):
        problems = []

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: problems.append(context))
            users = [User(qtbot, machine) for machine in machines]
            try:
                await scenario(*users)
            finally:
                for user in users:
                    user.following.cancel()
                    await until(user.following.cancelled)

        with asyncio.Runner(loop_factory=lambda: qasync.QEventLoop(application)) as runner:
            runner.run(main())
        assert problems == []

    return run


def test_share_attach_pair_compute_and_watch(drive, machine):
    den, laptop = machine("den"), machine("laptop")

    async def scenario(owner, borrower):
        await owner.click((await owner.own_cpu()).action, "Share")
        card = await until(lambda: borrower.card(den.name))
        assert card.title.text().startswith("CPU") and "GB" in card.memory.text() and "ms" in card.latency.text()
        await borrower.click(card.action, "Attach")
        showing, asking = await borrower.dialog(), await owner.dialog()
        assert laptop.name in asking.heading.text()
        await owner.click(asking.confirm, "Pair")  # a reflex click admits nobody
        await until(lambda: "six digits" in asking.message.text())
        owner.qtbot.keyClicks(asking.code, showing.code.text())
        await owner.click(asking.confirm, "Pair")
        await borrower.click(showing.confirm, "They have typed it")
        await until(lambda: "attached as cuda:0" in card.state.text())

        out, errors = await asyncio.to_thread(laptop.spawn(sys.executable, EXAMPLE).communicate)
        assert float(out.split()[-1]) < 1e-9, errors
        panel = borrower.window.panel
        await until(lambda: "last ran conjugate_gradient.py" in panel.path.text())
        await until(lambda: max(panel.traffic.curves["up"].getData()[1]) > 1)  # 8 MB went up
        assert min(panel.latency.curves["median"].getData()[1]) > 0 and panel.overhead.figure.text().endswith("%")
        assert any("conjugate_gradient.py:" in row.site.text() for row in panel.sites.widgets.values())

        await owner.click((await owner.own_cpu()).action, "Stop sharing")
        await until(lambda: "not sharing" in card.problem.text() and panel.round_trip.figure.text() == "–")
        await borrower.click(card.action, "Detach")
        await until(lambda: not borrower.model.snapshot.status.attached)

    drive(scenario, den, laptop)


@pytest.mark.parametrize(
    ("ending", "says"), [("wrong", "not the one shown"), ("decline", "declined"), ("cancel", "cancelled")]
)
def test_a_failed_pairing_closes_both_dialogs_and_says_why(drive, machine, ending, says):
    den, laptop = machine("den"), machine("laptop")
    den.ask(api.Share("cpu"))

    async def scenario(owner, borrower):
        await owner.own_cpu()
        card = await until(lambda: borrower.card(den.name))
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
        await until(lambda: showing.closed and asking.closed and says in owner.window.message.text())
        await until(lambda: card.action.isEnabled() and (ending == "cancel" or says in borrower.window.message.text()))
        assert "not paired yet" in card.state.text()

    drive(scenario, den, laptop)


def test_the_owner_sees_who_borrows_and_can_end_it(drive, pair):
    den, laptop = pair
    waits = "import neargpu, time\ngpu = neargpu.borrow()\nfor _ in range(600): gpu.synchronize(); time.sleep(0.1)"
    program = laptop.spawn(sys.executable, "-c", waits)

    async def scenario(owner):
        card = await owner.own_cpu()
        (row,) = await until(lambda: list(card.leases.widgets.values()))
        assert row.text.text().startswith(f"{laptop.name} is borrowing")
        await owner.click(row.end, "End")
        await until(lambda: not card.leases.widgets)

    drive(scenario, den)
    assert "LenderLost: The owner" in program.communicate()[1]


def test_add_by_address_explains_bad_input_and_takes_an_invitation(drive, machine):
    den, laptop = machine("<b>den"), machine("laptop")
    den.ask(api.Share("cpu"))

    async def scenario(user):
        for text in ("127.0.0.1:1", den.ask(api.Invite())):
            await user.click(user.window.add, "Add by address")
            dialog = await user.dialog()
            user.qtbot.keyClicks(dialog.address, "1.2.3")
            await user.click(dialog.confirm, "Add")
            await until(lambda dialog=dialog: "is not an address" in dialog.message.text())
            dialog.address.setText(text)
            await user.click(dialog.confirm, "Add")
            await until(lambda dialog=dialog: dialog.closed)
        await until(lambda: user.card(den.name) and user.card(den.name).state.text() == f"{den.name} · paired")
        assert user.card(den.name).state.textFormat().name == "PlainText"
        assert "not sharing" in user.card("127.0.0.1:1").problem.text()
        await user.click(user.card("127.0.0.1:1").action, "Forget")
        await until(lambda: not user.card("127.0.0.1:1"))

    drive(scenario, laptop)


def test_the_window_starts_a_node_and_says_when_it_has_gone(drive, machine):
    laptop = machine("laptop", start=False)

    async def scenario(user):
        await user.own_cpu()
        await asyncio.to_thread(laptop.stop)
        await until(lambda: "not running" in user.window.message.text() and not user.window.own.widgets)
        await user.click(user.window.restart, "Start it")
        await user.own_cpu()

    drive(scenario, laptop)


@pytest.mark.parametrize("already_running", [False, True])
def test_closing_the_window_stops_only_a_node_that_it_started(qt, machine, already_running):
    laptop = machine("laptop", start=already_running)
    window = laptop.spawn(*NEARGPU)
    wait_for(lambda: laptop.running() and psutil.Process(window.pid).num_threads() > 10)  # its event loop's pool is up
    window.terminate()
    assert (window.wait(30), laptop.running()) == (0, already_running), window.stderr.read()
