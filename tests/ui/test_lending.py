"""The owner's cards: limits, borrowers, and missing engines."""

import asyncio
import os
import sys

import pytest

import neargpu
from neargpu.api import actions
from neargpu.store.choices import Choices, StoredShare
from testbed.hollow import UUID
from testbed.machine import until as wait_for
from testbed.packages import BROKEN_CUPY
from testbed.user import until
from testbed.workers import Rig, without_landlock

HOLDS = """
import neargpu, time
gpu = neargpu.borrow()
held = gpu.xp.zeros(24 * 2**20, "uint8")
while True: gpu.synchronize(); time.sleep(0.1)
"""


SENDS = """
import neargpu, numpy, time
gpu = neargpu.borrow()
held = gpu.xp.ones(64 * 2**20, "uint8")
while True: gpu.xp.asarray(numpy.ones(10**5)).sum().item(); time.sleep(0.05)
"""


def double_click(user, button):
    from PySide6.QtCore import Qt

    user.qtbot.mouseClick(button, Qt.MouseButton.LeftButton)
    user.qtbot.mouseDClick(button, Qt.MouseButton.LeftButton)
    user.qtbot.mouseRelease(button, Qt.MouseButton.LeftButton)


def test_the_owner_sees_who_takes_how_much_who_waits_and_the_hours_and_can_end_one(drive, pair, tray, tmp_path):
    den, laptop = pair
    den.cli("share", "cpu", "--leases", "2")
    (script := tmp_path / "train.py").write_text(SENDS)
    programs = [laptop.spawn(sys.executable, script) for _ in range(2)]

    async def scenario(owner):
        card, panel, icon = await owner.own(), owner.my_gpus.panel, owner.window.tray
        lines = lambda: [*panel.leases.widgets.values()]  # noqa: E731

        def figures(line):
            return [float(each.text().split()[0].rstrip("%").replace("–", "0")) for each in (line.memory, line.data)]

        await until(lambda: len(lines()) == 2 and all(mb > 64 and rate > 0.5 for mb, rate in map(figures, lines())))
        assert (lines()[0].who.text(), lines()[0].program.text()) == (laptop.name, "train.py")
        await until(
            lambda: lines()[0].load.text().endswith("%") and [*panel.memory.curves][:2] == ["mine", laptop.name]
        )
        mine, both = (panel.memory.curves[name].getData()[1][-1] for name in ("mine", laptop.name))
        assert 0.125 < both - mine < 1 and panel.lent.text().startswith(f"{laptop.name}: ")
        assert (icon.badge, icon.icon.toolTip()) == ("amber", "NearGPU: 2 programs borrowing")
        assert (icon.state.text(), icon.unshare.text()) == (
            f"In use by {laptop.name}",
            "Take it back now, ending 2 programs",
        )
        waiting = laptop.spawn(sys.executable, "-c", "import neargpu; neargpu.borrow(wait=True)")
        await until(lambda: panel.waiting.text() == f"Waiting, in turn: {laptop.name} · Python")
        await owner.click(lines()[0].end, "End…")
        await owner.agree("End it")
        await until(lambda: waiting.poll() == 0 and len(lines()) == 1 and "in 3 runs" in panel.lent.text())
        await until(lambda: card.action.ready)
        double_click(owner, card.action)
        await owner.agree("Now")
        await until(lambda: not lines() and card.action.text() == "Share" and icon.badge is None)

    drive(scenario, den)
    reasons = "".join(program.communicate()[1] for program in programs)
    assert "ended this lease" in reasons and "stopped sharing" in reasons


def test_taking_it_back_can_be_put_off_from_the_card_and_the_tray(drive, pair, tray):
    den, laptop = pair
    program = laptop.spawn(sys.executable, "-c", HOLDS)

    async def scenario(owner):
        card, icon = await owner.own(), owner.window.tray
        await owner.click(card.action, "Take it back…")
        await owner.click((await owner.dialog()).soon, "In five minutes")
        await until(lambda: card.state.text().startswith("Yours again in 4 min"))
        assert "ends this lease in" in await asyncio.to_thread(program.stderr.readline)
        await owner.click(card.change, "Terms…")
        (await owner.dialog()).leases.setText("3")
        await owner.agree("Save")
        await owner.click(owner.my_gpus.panel.keep, "Keep sharing")
        await until(lambda: card.state.text().startswith("Shared") and owner.model.shared[0].terms.leases == 3)
        icon.drain.trigger()
        await until(lambda: card.state.text().startswith("Yours again when the work is done"))
        program.kill()
        await until(lambda: card.state.text().startswith("Not shared") and icon.share.isVisible())
        icon.share.trigger()
        await until(lambda: card.state.text().startswith("Shared") and not icon.share.isVisible())

    drive(scenario, den)


def test_a_second_click_or_enter_never_undoes_the_first(drive, pair):
    den, _ = pair

    async def scenario(owner):
        from PySide6.QtCore import Qt

        card, clicks = await owner.own(), []
        await until(lambda: card.action.text() == "Stop sharing" and card.action.ready)
        card.action.clicked.connect(lambda: clicks.append(card.action.text()))

        def press_again():  # as soon as the window has drawn the change
            if card.action.text() == "Share" and clicks == ["Stop sharing"]:
                card.action.busy = False
                owner.qtbot.keyClick(card.action, Qt.Key.Key_Return)

        owner.model.subscribe(press_again)
        double_click(owner, card.action)
        await until(lambda: clicks == ["Stop sharing", "Share"] and card.action.ready)
        assert not owner.model.shared_here and not den.ask(actions.GetStatus()).shared

    drive(scenario, den)


def test_a_memory_limit_is_checked_enforced_and_kept_for_the_next_share(drive, pair):
    den, laptop = pair

    def overfill():
        wait_for(lambda: laptop.peer(den.name).online)  # at its new port
        with laptop.borrow() as gpu, pytest.raises(neargpu.OutOfMemory):
            gpu.xp.zeros(65 * 2**20, "uint8").sum().item()

    async def scenario(owner):
        card = await owner.own()
        await owner.click(card.change, "Terms…")
        dialog = await owner.dialog()
        for text, says in (("lots", "is not a size"), ("900 TB", "more than the device's")):
            dialog.limit.setText(text)
            await owner.click(dialog.confirm, "Save")
            await until(lambda says=says: says in dialog.message.text())
        dialog.limit.setText(" 64 mb")
        await owner.click(dialog.confirm, "Save")
        await until(lambda: card.limit.text() == "Up to 64 MB, 4 programs at a time")
        await owner.click(card.action, "Stop sharing")
        await until(lambda: not owner.model.shared)

    async def next_day(owner):
        await owner.click((await owner.own()).action, "Share")
        await until(lambda: owner.model.shared)
        await asyncio.to_thread(overfill)

    drive(scenario, den)
    drive(next_day, den)


@pytest.mark.skipif(sys.platform != "linux", reason="hides Landlock")
def test_a_gap_in_the_sandbox_is_asked_about_and_stays_on_the_card(drive, machine):
    den = machine("den", start=False).start("--port", "0", **without_landlock())

    async def scenario(owner):
        card = await owner.own()
        for answer, text in (("cancel", "Cancel"), ("confirm", "Share anyway")):
            await owner.click(card.action, "Share")
            dialog = await owner.dialog()
            assert "Landlock is not available" in dialog.text.text() and not owner.model.sharing
            await owner.click(getattr(dialog, answer), text)
        await until(lambda: card.state.text().startswith("Shared") and card.sandbox.isVisible())
        assert "read and change your files" in card.sandbox.text() and "sandboxed" not in card.state.text()

    drive(scenario, den)


def test_the_owner_sets_terms_and_both_windows_show_a_pause_and_the_log_shows_the_lease(drive, machine, cuda_python):
    rig, laptop = Rig(machine("den", start=False), cuda_python), machine("laptop")
    laptop.attach_to(rig.machine.start("--port", "0"), "cuda:0")
    laptop.spawn(sys.executable, "-c", HOLDS)
    terms = (
        "1.5 GB of main memory, 2 programs at a time, paused while you use it, a vanished borrower's work kept for "
        "1 h, idle programs stay, not for groups"
    )

    async def scenario(owner, borrower):
        card = await owner.own(UUID)
        await until(lambda: owner.my_gpus.panel.leases.widgets and "sandboxed" in card.state.text())
        await owner.click(card.change, "Terms…")
        dialog = await owner.dialog()
        dialog.leases.setText("two")
        await owner.click(dialog.confirm, "Save")
        await until(lambda: "not a number of programs" in dialog.message.text())
        dialog.leases.setText("2"), dialog.host.setText("1,5 gb"), dialog.pause.setChecked(True)
        dialog.hours.setText("nights"), dialog.away.setText("1 h"), dialog.idle.setText("never"), dialog.group.click()
        await owner.click(dialog.confirm, "Save")
        await until(lambda: "nights" in dialog.message.text())
        dialog.hours.setText("")
        await owner.click(dialog.confirm, "Save")
        await until(lambda: card.limit.text() == terms)
        rig.card.pretend({os.getpid(): (0, 90)})
        await until(lambda: card.state.text().startswith("Paused") and borrower.line(rig.machine.name))
        await until(lambda: "Paused while the owner" in borrower.panel.problem.text())
        await owner.click(card.action, "Take it back…")
        await owner.agree("Now")
        await until(lambda: not owner.my_gpus.panel.leases.widgets)
        await owner.click(owner.my_gpus.panel.log, "Who has borrowed")
        lines = [line.text() for line in (await owner.dialog()).findChildren(type(card.title))]
        assert f"{laptop.name} · Python · Hollow GPU (cuda:0)" in lines and "stopped sharing" in lines[-1]

    drive(scenario, rig.machine, laptop)


def test_a_share_that_fails_says_why(drive, machine):
    den, other = machine("den"), machine("other")
    den.ask(actions.ChangePreferences(port="24999"))
    other.ask(actions.Share("cpu", port=24999))

    async def scenario(owner):
        card = await owner.own()
        await owner.click(card.action, "Share")
        await owner.told("another program is using it")
        assert card.state.text().startswith("Not shared")
        await owner.click(owner.banner.dismiss, "Dismiss")
        assert not owner.banner.message.isVisible()

    drive(scenario, den)


def test_a_shared_gpu_that_has_vanished_is_shown_and_can_be_withdrawn(drive, machine):
    den = machine("den", start=False)
    Choices(shares=[StoredShare("GPU-gone")]).save(den.home)
    assert "no longer listed" in den.start("--port", "0").cli("status")

    async def scenario(owner):
        await owner.own()
        await until(lambda: owner.model.sharing and owner.model.snapshot.status.port)
        await owner.click(owner.my_gpus.forget, "Stop sharing it")
        await until(lambda: not owner.my_gpus.missing.isVisible() and owner.model.snapshot.status.port is None)

    drive(scenario, den)


def test_a_gpu_with_no_engine_says_so_and_installs_one_with_progress(drive, bare_gpu, index, numpy_only):
    before = bare_gpu.ask(actions.GetPreferences()).worker_python
    offer = "Install PyTorch, CuPy and llama.cpp"

    def unchanged():
        return bare_gpu.ask(actions.GetPreferences()).worker_python == before and not any(
            bare_gpu.home.glob("engines/*")
        )

    async def scenario(owner):
        card = await owner.own(UUID)
        await until(lambda: "CuPy is not installed" in card.problem.text())
        assert (card.state.text(), card.memory.text(), card.load.text()) == (
            "Not shared · 40 °C",
            "3.0 of 12 GB in use",
            "61% busy",
        )
        assert not card.action.isVisible()

        await owner.click(card.install, offer)
        await until(lambda: "No matching distribution" in card.problem.text() and unchanged())

        index.offer(BROKEN_CUPY)
        index.flowing.clear()
        await owner.click(card.install, offer)
        await until(lambda: "% · Downloading torch" in card.step.text() and 0 < card.progress.shares[0][0] < 1)
        await owner.click(card.cancel, "Cancel")
        await until(lambda: card.install.isVisible() and unchanged())

        index.flowing.set()
        await owner.click(card.install, offer)
        await until(lambda: "the driver is too old" in card.problem.text() and unchanged(), 60)

        index.offer()
        await owner.click(card.install, offer)
        await owner.click(owner.window.settings, "Settings")
        settings = await owner.dialog()
        await until(lambda: card.install.text() == "Install PyTorch and llama.cpp" and card.install.isVisible(), 60)
        await owner.click(settings.confirm, "Save")  # which must not bring the old environment back
        await until(lambda: settings.closed)
        assert card.problem.text() == "PyTorch is a build without CUDA."
        await owner.click(card.action, "Share")
        await until(lambda: [device.engines for device in owner.model.shared] == [["arrays"]])

    drive(scenario, bare_gpu)
    assert not any(numpy_only.glob("**/cupy*"))
