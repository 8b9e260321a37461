"""The table of neighbours, and what it leads to: waiting, waking, detaching and groups."""

import asyncio
import signal
import sys

import pytest

from neargpu.api import actions, records
from neargpu.protocol.devices import Device
from neargpu.ui.nearby import list_nearby
from testbed.crowd import gather
from testbed.user import until
from testbed.workers import Rig

HOLDS = "import neargpu, time; gpu = neargpu.borrow()\nwhile True: gpu.synchronize(); time.sleep(0.1)"


def enter(widget, inside=True):
    from PySide6.QtCore import Qt

    widget.setAttribute(Qt.WidgetAttribute.WA_UnderMouse, inside)


def test_twelve_of_fifty_are_in_view_and_they_can_be_searched_and_walked_by_keyboard(drive, machine):
    laptop = machine("laptop")
    for addition in gather(machine("lab", start=False), 50):
        laptop.ask(addition)

    async def scenario(user):
        lines = lambda: list(user.nearby.table.lines.widgets.values())  # noqa: E731
        await until(lambda: len(lines()) == 50 and lines()[-1].y() == 49 * lines()[0].height())
        user.window.resize(1264, 672)  # as it opens on a screen of 1280 by 720
        await until(lambda: sum(each.visibleRegion().boundingRect() == each.rect() for each in lines()) == 12)
        assert (
            not user.panel.run.visibleRegion().isEmpty() and user.nearby.heading.text() == "50 of 50 devices are free"
        )
        await user.select("lab-01")
        for _ in range(49):
            user.press("Down")
        await until(lambda: user.panel.owner.text() == "lab-50" and lines()[-1].selected)
        assert not lines()[-1].visibleRegion().isEmpty()
        await until(lambda: lines()[-1].latency.text().endswith("ms"))
        user.press("Ctrl+F")
        user.qtbot.keyClicks(user.window.focusWidget(), "LAB-07")
        await until(lambda: [line.owner.text() for line in lines()] == ["lab-07"])

    drive(scenario, laptop)


def test_what_is_no_gpu_is_folded_away_and_nothing_moves_under_the_pointer(drive, machine, hollow):
    laptop, cpu, first = machine("laptop"), machine("cpu"), machine("a")
    den = Rig(machine("den", start=False)).machine.start("--port", "0")
    cpu.ask(actions.Share("cpu"))
    den.ask(actions.Share("cuda:0"))

    async def scenario(user):
        def places():
            return [each.mapTo(user.window, each.rect().center()) for each in (line.action, user.window.share)]

        line, table = await until(lambda: user.line(den.name)), user.nearby.table
        await until(lambda: user.nearby.unfold.isVisible() and not user.line(cpu.name))
        assert user.nearby.heading.text() == "1 of 1 GPU is free"
        before = places()
        enter(table)
        await user.click(user.nearby.unfold, "Show 1 with no GPU")
        await asyncio.to_thread(first.ask, actions.Share("cpu"))
        user.model.tell("A long message. " * 40)
        await until(lambda: user.line(first.name) and user.line(first.name).y() > line.y() and user.banner.isVisible())
        assert places() == before
        user.nearby.search.setText(den.name)
        assert [*table.lines.widgets.values()] == [line]
        user.nearby.search.clear()
        enter(table, False)
        await until(lambda: user.line(first.name) and user.line(first.name).y() < line.y())

    drive(scenario, laptop)


def test_twin_gpus_and_long_names_can_be_told_apart():
    cards = [Device(id=f"cuda:{number}", name="RTX 3090", kind="cuda") for number in (0, 1)]
    names = [
        "workstation-of-the-vision-group-north",
        "workstation-of-the-speech-group-north",
        "lab-10",
        "lab-9",
        "lab-9",
    ]
    peers = [
        records.Peer(id=f"{at}" * 16, name=name, address=None, online=True, paired=True, devices=cards[: 1 + (at == 2)])
        for at, name in enumerate(names)
    ]
    status = records.Status(
        name="", id="", pid=0, addresses=[], port=None, shared=[], attached=[], leases=[], pairings=[]
    )
    listed = list_nearby(records.Snapshot(0, status, [], peers, [], {}, [], [], None))
    assert [(each.short_owner, each.title) for each in listed] == [
        ("lab-9 (3333)", "RTX 3090"),
        ("lab-9 (4444)", "RTX 3090"),
        ("lab-10", "RTX 3090 #0"),
        ("lab-10", "RTX 3090 #1"),
        ("…speech-group-north", "RTX 3090"),
        ("…vision-group-north", "RTX 3090"),
    ]


def test_a_full_device_says_so_with_its_limit_and_one_can_wait_or_be_told(drive, pair, machine, tray, tmp_path):
    (den, ann), bob = pair, machine("bob")
    den.cli("share", "cpu", "--memory", "2G", "--leases", "1")
    holder = ann.spawn(sys.executable, "-c", HOLDS)
    (script := tmp_path / "job.py").write_text("import neargpu; print(neargpu.borrow().xp.ones(3).sum().item())")

    async def scenario(user):
        line = await until(lambda: user.line(den.name))
        await until(lambda: (line.state.text(), line.memory.text(), line.users.text()) == ("Full", "up to 2 GB", ""))
        assert "up to 2 GB" in (table := await asyncio.to_thread(bob.cli, "peers")) and "full" in table
        await asyncio.to_thread(bob.pair_with, den)
        await until(lambda: line.memory.text().endswith(" of 2 GB") and line.users.text() == ann.name)
        await user.click(user.panel.queue, "Wait for my turn…")
        (dialog := await user.dialog()).script.setText(str(script))
        await user.click(dialog.confirm, "Run")
        await until(lambda: "number 1 in the queue" in user.output())
        await user.turn_to("Nearby")
        await until(lambda: line.users.text() == f"{ann.name}, 1 waiting")
        await user.click(user.panel.tell_me, "Tell me when it is free")
        holder.kill()
        await until(lambda: len(tray.messages) == 2)
        assert {title for title, _ in tray.messages} == {"job.py finished", f"{user.model.nearby[0].label} is free"}
        await user.turn_to("Runs")
        await until(lambda: user.output().endswith("3.0\n"))

    drive(scenario, bob)


def test_a_device_that_is_taken_back_or_unpaired_has_one_state_and_can_be_detached(drive, pair, machine):
    (den, laptop), other = pair, machine("other")
    laptop.attach_to(other)

    async def scenario(user):
        line = await user.select(den.name)
        await asyncio.to_thread(den.ask, actions.Unshare())
        await until(lambda: user.line(den.name).state.text() == "Not shared · attached")
        assert "not sharing" in user.panel.problem.text() and user.figures.round_trip.detail.text() == "not shared"
        failed = await asyncio.to_thread(laptop.attempt, "run", "-c", "import neargpu; neargpu.borrow()")
        assert den.name in failed.stderr and "`neargpu detach cuda:0`" in failed.stderr
        await asyncio.to_thread(den.cli, "unpair", laptop.name)
        await asyncio.to_thread(den.ask, actions.Share("cpu"))
        await until(lambda: line.state.text() == "Unpaired · attached" and "has unpaired" in user.panel.problem.text())
        await user.click(line.action, "Detach")
        await until(lambda: [each.peer for each in user.model.snapshot.status.attached] == [other.name])

    drive(scenario, laptop)


@pytest.mark.parametrize("stop", [False, True])
def test_detaching_during_a_run_asks_whether_it_should_go_on(drive, pair, tmp_path, stop):
    den, laptop = pair
    (script := tmp_path / "job.py").write_text(HOLDS)

    async def scenario(user):
        await user.start(script)
        await until(lambda: user.runs.panel.export.isEnabled() and user.runs.panel.isVisible())
        line = await user.select(den.name)
        await until(lambda: "running job.py" in user.panel.path.text())
        await user.click(line.action, "Detach")
        dialog = await user.dialog()
        await user.click(*((dialog.stop, "Stop it too") if stop else (dialog.confirm, "Detach, and let it go on")))
        await until(lambda: line.action.text() == "Attach" and bool(user.model.runs.running) != stop)

    drive(scenario, laptop)


def test_a_sleeping_lender_is_shown_so_and_woken(drive, lan):
    den, laptop = lan.host("den").start(), lan.host("laptop").start()
    laptop.attach_to(den)
    listens = "import socket; s = socket.socket(2, 2); s.bind(('', 9)); print(flush=True); print(len(s.recv(200)))"
    card = den.spawn(sys.executable, "-c", listens)
    card.stdout.readline()

    async def scenario(user):
        await until(lambda: user.line("den") and user.line("den").state.text().startswith("Free"))
        den.drop("tcp dport 24816")
        den.node.send_signal(signal.SIGTERM)  # whose goodbye spares the wait for its announcement to lapse
        await until(lambda: user.line("den").state.text() == "Asleep · attached", 90)
        await user.click(user.line("den").action, "Wake")
        assert await asyncio.to_thread(card.stdout.readline) == "102\n"
        den.drop_nothing()
        await asyncio.to_thread(den.start)
        await until(lambda: user.line("den").state.text() == "Free · attached" and user.line("den").action.ready)

    drive(scenario, laptop)


def test_a_group_is_created_joined_by_invitation_and_by_digits_and_kept(drive, machine):
    den, ann, bob = machine("den"), machine("ann"), machine("bob")
    den.ask(actions.Share("cpu"))

    async def scenario(admin, first, second):
        from PySide6.QtGui import QGuiApplication
        from PySide6.QtWidgets import QLabel, QPushButton

        async def link(dialog, name):
            buttons = lambda: [each for each in dialog.findChildren(QPushButton) if each.isVisible()]  # noqa: E731
            return (await until(lambda: [each for each in buttons() if name in (each.text(), each.accessibleName())]))[
                0
            ]

        await admin.click(admin.nearby.groups, "Group…")
        groups = await admin.dialog()
        await admin.click(groups.new, "Create a group…")
        (await admin.dialog()).name.setText("<b>lab")
        await admin.agree("Create")
        await admin.click(await link(groups, "Copy an invitation"), "Copy an invitation")
        await until(lambda: "Copied" in groups.message.text())

        await first.click(first.nearby.add, "Add a computer…")
        (await first.dialog()).address.setText(QGuiApplication.clipboard().text())
        await first.agree("Add")
        await first.agree("Join")
        await until(lambda: first.window.identity.text().endswith("group <b>lab") and first.panel.run.isEnabled())

        await second.click(second.nearby.groups, "Group…")
        await second.click((own := await second.dialog()).join, "Join a group…")
        (joining := await second.dialog()).invitation.setText(den.name)
        await second.click(joining.confirm, "Join")
        showing = (await until(lambda: [each for each in second.dialogs() if hasattr(each, "code")]))[0]
        asking = (await until(lambda: [each for each in admin.dialogs() if hasattr(each, "code")]))[0]
        asking.code.setText(showing.code.text())
        await admin.click(asking.confirm, "Let in")
        await second.click(showing.confirm, "They have typed it")
        await until(lambda: {den.name, ann.name, bob.name} <= {each.text() for each in own.findChildren(QLabel)})

        holder = ann.spawn(sys.executable, "-c", HOLDS.replace("borrow()", "borrow('any')"))
        await until(lambda: admin.model.snapshot.status.leases)
        await admin.click((await admin.own()).change, "Terms…")
        (terms := (await until(lambda: [each for each in admin.dialogs() if hasattr(each, "hours")]))[0]).group.click()
        await admin.click(terms.confirm, "Save")
        await until(lambda: [each for each in admin.dialogs() if each.confirm.text() == "End them"])
        assert holder.poll() is None
        await admin.agree("End them")
        await until(holder.poll)

        await admin.click(await link(groups, f"Remove {ann.name}"), "Remove…")
        await admin.agree("Remove")
        await until(lambda: "group" not in first.window.identity.text())
        await second.click(await link(own, "Leave…"), "Leave…")
        await second.agree("Leave")
        await until(lambda: len(admin.model.snapshot.groups[0].members) == 1)

    drive(scenario, den, ann, bob)
