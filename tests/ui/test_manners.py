"""Themes, the keyboard, small screens, odd names, closing, a second launch and a node that dies."""

import asyncio
import re
import signal
import sys

import psutil
import pytest

import neargpu
from neargpu.api import actions
from neargpu.protocol.devices import Device
from testbed.machine import NEARGPU
from testbed.machine import until as wait_for
from testbed.patience import HANG_S
from testbed.user import until


def test_the_theme_follows_the_system_unless_chosen(drive, machine):
    async def scenario(user):
        from PySide6.QtCore import Qt
        from PySide6.QtWidgets import QApplication

        def is_dark():
            return user.window.grab().toImage().pixelColor(4, 4).lightness() < 128

        system = QApplication.styleHints().colorSchemeChanged
        for scheme, dark in ((Qt.ColorScheme.Dark, True), (Qt.ColorScheme.Light, False)):
            system.emit(scheme)
            assert is_dark() == dark
        user.window.theme.choose("dark")
        system.emit(Qt.ColorScheme.Light)
        assert is_dark()

    drive(scenario, machine("laptop"))


def test_text_has_enough_contrast_in_both_themes(qt):
    from neargpu.ui.theme import SCHEMES

    def luminance(colour):
        parts = [int(colour[at : at + 2], 16) / 255 for at in (1, 3, 5)]
        linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
        return 0.05 + sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    for colours in SCHEMES.values():
        for ink in ("text", "muted", "blue", "green", "amber", "purple", "rose", "teal"):
            for paper in ("page", "card", "raised"):
                dim, bright = sorted(luminance(colours[name]) for name in (ink, paper))
                assert bright / dim >= 4.5, (ink, paper)


def unnamed(root):
    from PySide6.QtCore import Qt
    from PySide6.QtGui import QAccessible
    from PySide6.QtWidgets import QComboBox, QWidget

    return [
        each
        for each in root.findChildren(QWidget)
        if each.isVisible() and each.focusPolicy().value & Qt.FocusPolicy.TabFocus.value
        if not isinstance(each.parent(), QComboBox)
        if not (each.accessibleName() or QAccessible.queryAccessibleInterface(each).text(QAccessible.Text.Name))
    ]


def test_the_keyboard_reaches_everything_in_reading_order_and_all_has_a_name(drive, pair, machine):
    (den, laptop), other = pair, machine("other")
    other.ask(actions.Share("cpu"))

    async def scenario(user):
        await until(lambda: user.panel.export.isEnabled() and user.line(den.name) and user.line(other.name))
        await user.activate()
        window, page, line, panel = user.window, user.nearby, user.line(den.name), user.panel
        order = [window.share, window.help, window.troubleshoot, window.settings, *window.tabs.values()]
        order += [page.search, page.groups, page.add, line, line.action, panel.copy, panel.export]
        order += [*panel.examples.values(), panel.run, panel.notebook, panel.terminal, panel.chat, panel.drive]
        order[0].setFocus()
        for widget in [*order[1:], order[0]]:
            user.press("Tab")
            assert user.window.focusWidget() is widget
        assert den.name in line.action.accessibleName()
        for number in "2341":
            user.press(f"Ctrl+{number}")
            await until(lambda number=number: user.model.page == [*window.tabs][int(number) - 1])
            assert unnamed(window) == []
        for keys in ("F1", "F2", "Ctrl+,", "Ctrl+N", "Ctrl+R", "Ctrl+T"):
            await user.activate()
            user.press(keys)
            dialog = await user.dialog()
            await until(dialog.isActiveWindow)
            assert unnamed(dialog) == []
            user.press("Esc")
            assert dialog.closed
        await user.activate()
        line.action.setFocus()
        user.press("Return")
        await until(lambda: line.action.text() == "Attach" and line.action.hasFocus())

    drive(scenario, laptop)


def test_there_is_a_version_and_help_and_no_label_is_jargon(drive, pair):
    async def scenario(user):
        from PySide6.QtWidgets import QLabel, QPushButton

        await until(lambda: user.line(pair[0].name))
        await user.own()
        labels = [each.text() for kind in (QLabel, QPushButton) for each in user.window.findChildren(kind)]
        assert not re.findall(r"lease|p99|dispatch|wall time|matmul", " ".join(labels), re.IGNORECASE)
        await user.click(user.window.help, "Help")
        dialog = await user.dialog()
        assert dialog.heading.text() == f"NearGPU {neargpu.__version__}" and "Lease: one" in dialog.text.toPlainText()

    drive(scenario, pair[1])


@pytest.mark.parametrize("figures", [{}, {"memory_free": 2**30, "memory_total": 1001 * 2**30, "utilization": 100}])
def test_long_figures_leave_a_card_inside_the_narrowest_column(drive, pair, figures):
    async def scenario(user):
        from PySide6.QtCore import QEvent
        from PySide6.QtWidgets import QApplication

        own, area = await user.own(), user.my_gpus.area
        user.window.resize(user.window.minimumSize())
        await until(lambda: area.width() < 350)
        own.show_usage(Device(id="cuda:0", name="", kind="cuda", **figures), "blue")
        QApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)
        assert own.minimumSizeHint().width() <= area.viewport().width()

    drive(scenario, pair[1])


@pytest.mark.parametrize("name", ["<h1>W" + "W" * 90, "\x1b[2J\u202eمكتب 研究室 🙂\r\n&lt;"])
def test_odd_names_stay_plain_and_everything_fits_a_small_screen(drive, machine, name):
    den, laptop = machine(name), machine(name)
    laptop.attach_to(den)
    shown = den.ask(actions.GetStatus()).name
    for command in ("peers", "status", "settings", "doctor"):
        assert not set(laptop.attempt(command).stdout) & set("\x1b\r\u202e")

    async def scenario(user):
        from PySide6.QtCore import QEvent, QPoint, Qt
        from PySide6.QtGui import QHelpEvent, QTextDocumentFragment
        from PySide6.QtWidgets import QApplication, QLabel, QScrollArea, QToolTip

        window = user.window
        await user.start("true")
        await until(user.runs.panel.isVisible)
        window.resize(837, 432)  # as it opens on 1280 by 720 at 150%
        for page in reversed(window.tabs):
            await user.turn_to(page)
            areas = [area for area in window.findChildren(QScrollArea) if area.isVisible()]
            await until(lambda areas=areas: all(area.widget().width() <= area.viewport().width() for area in areas))
        assert (window.width(), window.height()) == (837, 432)
        assert {label.textFormat() for label in window.findChildren(QLabel)} == {Qt.TextFormat.PlainText}
        QApplication.sendEvent(user.line(shown).owner, QHelpEvent(QEvent.Type.ToolTip, QPoint(), QPoint()))
        assert QTextDocumentFragment.fromHtml(QToolTip.text()).toPlainText() == shown

    drive(scenario, laptop)


def test_the_layout_is_remembered_and_a_damaged_file_is_left_alone(drive, machine):
    laptop = machine("laptop")

    async def arrange(user):
        await user.own()
        user.window.resize(900, 500)

    async def look(user):
        await until(user.my_gpus.isVisible)
        assert user.window.height() == 500

    async def warned(user):
        await user.told("window.json is damaged")

    drive(arrange, laptop)
    drive(look, laptop)
    (laptop.home / "window.json").write_text("{oops")
    drive(warned, laptop)
    assert (laptop.home / "window.json").read_text() == "{oops"


def test_with_no_tray_closing_while_sharing_asks(drive, machine):
    den = machine("den")

    async def scenario(owner):
        await owner.click((await owner.own()).action, "Share")
        await until(lambda: owner.model.shared)
        assert not owner.window.close()
        dialog = await owner.dialog()
        assert not dialog.leave_on.isVisible()
        await owner.click(dialog.minimise, "Minimise")
        assert owner.window.isMinimized() and den.ask(actions.GetStatus()).shared
        owner.window.close()
        await owner.click((await owner.dialog()).confirm, "Stop sharing and quit")
        await until(owner.attending.done)

    async def started_outside(owner):
        await until(lambda: owner.model.shared)
        owner.window.close()
        await owner.click((await owner.dialog()).leave_on, "Leave it on")
        await until(owner.attending.done)

    drive(scenario, den)
    assert not den.ask(actions.GetStatus()).shared
    den.ask(actions.Share("cpu"))
    drive(started_outside, den)
    assert den.ask(actions.GetStatus()).shared


def test_with_a_tray_closing_hides_only_while_sharing_and_while_the_tray_lasts(drive, machine, tray):
    den = machine("den")

    async def scenario(owner):
        window = owner.window
        await owner.click((await owner.own()).action, "Share")
        await until(lambda: window.tray.badge == "green" and owner.model.shared and not owner.model._offers_under_way)
        window.close()
        assert not window.isVisible() and tray.messages[0][0] == "NearGPU is still sharing"
        tray.present = False
        await until(window.isVisible)
        tray.present = True
        window.tray.unshare.trigger()
        await until(lambda: window.tray.badge is None)
        window.close()
        await until(owner.attending.done)

    drive(scenario, den)


@pytest.mark.parametrize("landed", [True, False])
def test_a_window_that_is_ended_unasked_takes_back_what_it_shared(drive, machine, landed):
    den = machine("den")

    async def scenario(owner):
        card = await owner.own()
        if not landed:
            (node := psutil.Process(den.node.pid)).suspend()
            asyncio.get_running_loop().call_later(0.5, node.resume)
        await owner.click(card.action, "Share")
        await until(lambda: owner.model.shared if landed else owner.model.sharing)

    drive(scenario, den)
    assert not den.ask(actions.GetStatus(settled=True)).shared and "Sharing" in den.log.read_text()


DIES = """
import os
from neargpu.ui import launch
async def attend(window, model, *more, attend=launch.run_window):
    from PySide6.QtWidgets import QApplication
    def act():
        if model.shared:
            {ending}
        elif model.snapshot and not model.shared_here:
            model.spawn(model.share(model.snapshot.gpus[-1]))
    model.subscribe(act)
    await attend(window, model, *more)
launch.run_window = attend
from neargpu.cli.main import main
main()
"""


@pytest.mark.parametrize(
    ("ending", "says"),
    [("os._exit(1)", ""), ("QApplication.exit(1)", "lost its screen")],  # the second is what Qt does when X11 goes
)
def test_a_window_that_dies_leaves_nothing_shared_on_a_node_that_outlives_it(qt, machine, ending, says):
    den = machine("den")
    window = den.spawn(sys.executable, "-c", DIES.format(ending=ending))
    errors = window.stderr.read()  # and it is left a zombie
    assert says in errors and "Traceback" not in errors and "Sharing" in den.log.read_text()
    wait_for(lambda: den.ask(actions.GetStatus()).port is None)
    den.stop()
    assert not den.start().ask(actions.GetStatus(settled=True)).shared


QUITS = """
from neargpu.ui import launch
async def attend(window, model, *more, attend=launch.run_window):
    from PySide6.QtWidgets import QApplication
    model.subscribe(lambda: model.snapshot and QApplication.quit())
    await attend(window, model, *more)
launch.run_window = attend
from neargpu.cli.main import main
main()
"""


def test_the_systems_own_quit_goes_through_the_window(qt, machine):
    window = machine("den").spawn(sys.executable, "-c", QUITS)
    errors = window.communicate(timeout=HANG_S)[1]
    assert window.returncode == 0 and "Traceback" not in errors, errors


def test_a_node_that_crashes_or_freezes_is_replaced_and_one_that_quits_is_not(drive, machine):
    den = machine("den")
    den.ask(actions.Share("cpu"))

    async def scenario(user):
        async def node():
            return psutil.Process((await until(lambda: user.model.snapshot)).status.pid)

        await user.own()
        (await node()).kill()
        await user.told("stopped unexpectedly")
        await until(lambda: user.model.snapshot and user.model.snapshot.status.port and user.model.shared)
        (await node()).suspend()
        await user.told("does not answer")
        assert user.model.sharing and user.window.tray.icon.toolTip() == "NearGPU: not answering"
        await user.click(user.banner.restart, "Start it again")
        await until(lambda: not user.model.node_problem and not user.banner.restart.busy)
        await asyncio.to_thread(den.cli, "quit")
        await user.told("not running")
        assert not user.my_gpus.cards.widgets
        await user.click(user.banner.restart, "Start it again")
        await user.own()

    drive(scenario, den)
    assert not den.running()


def test_a_second_launch_raises_the_first_window(drive, machine):
    from neargpu.store.window import claim_window

    laptop = machine("laptop")

    async def scenario(user):
        await user.own()
        user.window.showMinimized()
        assert await asyncio.to_thread(laptop.cli) == ""
        assert not user.window.isMinimized()

    with claim_window(laptop.home):
        drive(scenario, laptop)


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals")
@pytest.mark.parametrize(("already_running", "ending"), [(False, "SIGTERM"), (True, "SIGTERM"), (False, "SIGKILL")])
def test_a_node_ends_with_the_window_that_started_it_and_no_other(qt, machine, already_running, ending):
    laptop = machine("laptop", start=already_running)
    window = laptop.spawn(*NEARGPU)
    wait_for((laptop.home / "window.lock").exists)
    (knock := laptop.home / "window.knock").touch()  # a second launch would wait only so long for it to open
    wait_for(lambda: not knock.exists())
    laptop.cli()
    wait_for(laptop.running)
    window.send_signal(getattr(signal, ending))
    assert window.wait(HANG_S) == (0 if ending == "SIGTERM" else -9), window.stderr.read()
    wait_for(lambda: laptop.running() == already_running)


@pytest.mark.skipif(sys.platform != "linux", reason="needs X11")
def test_a_screen_that_cannot_be_opened_is_explained(qt, machine):
    laptop = machine("laptop", start=False)
    result = laptop.attempt(env={"QT_QPA_PLATFORM": "xcb", "DISPLAY": "unix:none"})
    assert result.returncode == 1 and "Qt cannot open a window here" in result.stderr
    wait_for((laptop.home / "identity.pem").exists)
    wait_for(lambda: "is running" in (laptop.home / "node.log").read_text() and not laptop.running())
