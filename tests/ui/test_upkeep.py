"""Troubleshoot and Settings."""

import asyncio

import pytest

from neargpu.api import actions, formatting
from testbed.user import until
from tests.broker.test_copied_home import copy_home
from tests.node.test_kept import keep_for


def findings(dialog):
    return {row.finding.code: row for row in dialog.rows.widgets.values()}


def test_an_empty_list_leads_through_the_troubleshooter_to_the_lender(drive, lan):
    den, laptop = lan.host("den").start(), lan.host("laptop").start()
    laptop.drop("udp dport 5353")

    async def scenario(user):
        from PySide6.QtGui import QGuiApplication

        async def check(text, code):
            dialog.address.setText(text)
            await user.click(dialog.confirm, "Check")
            return await until(lambda: findings(dialog).get(code))

        nobody = user.nearby.nobody
        await user.click(nobody.troubleshoot, "Find out why")
        await until(lambda: laptop.address in nobody.address.text())
        dialog = await user.dialog()
        await until(lambda: {"maybe-not-sharing", "maybe-multicast", "maybe-firewall"} <= findings(dialog).keys())
        dialog.address.setText("10.77.0")
        await user.click(dialog.confirm, "Check")
        await until(lambda: "is not an address" in dialog.message.text())
        await check(den.address, "not-sharing")
        den.ask(actions.Share("cpu"))
        den.drop("tcp dport 24816")
        await user.click((await check(den.address, "port-blocked")).copy, "Copy")
        assert "ufw allow 24816/tcp" in QGuiApplication.clipboard().text()
        den.drop_nothing()
        await check(den.address, "not-announced")
        await user.click(dialog.cancel, "Close")

        await user.click(user.nearby.add, "Add a computer…")
        dialog = await user.dialog()
        dialog.address.setText(den.address)
        await user.click(dialog.confirm, "Add")
        card = await until(lambda: dialog.closed and user.line("den"))
        assert not nobody.isVisible()
        den.ask(actions.Unshare())
        await until(
            lambda: any(each.peer.problem for each in user.model.nearby) and user.line("den") not in (None, card)
        )
        await user.click(user.panel.troubleshoot, "Troubleshoot")
        dialog = await user.dialog()
        await until(lambda: "not-sharing" in findings(dialog))

    drive(scenario, laptop)


def test_settings_refuse_bad_values_apply_good_ones_invite_and_unpair(drive, pair, machine):
    (den, laptop), guest = pair, machine("guest")

    async def scenario(owner):
        from PySide6.QtGui import QGuiApplication

        await owner.click(owner.window.settings, "Settings")
        dialog = await owner.dialog()
        await owner.click(dialog.invite, "Copy an invitation")
        await until(lambda: "Copied" in dialog.message.text())
        assert "Paired" in await asyncio.to_thread(guest.cli, "pair", QGuiApplication.clipboard().text())
        (row,) = dialog.paired.widgets.values()
        assert row.name.text() == laptop.name
        await owner.click(row.unpair, "Unpair…")
        await owner.agree("Unpair")
        await until(lambda: row not in dialog.paired.widgets.values())

        dialog.name.setText("Büro")
        dialog.theme.setCurrentText("Dark")
        for wrong, text, says in ((dialog.port, "http", "not a port"), (dialog.worker, "/nowhere", "no Python at")):
            before = wrong.text()
            wrong.setText(text)
            await owner.click(dialog.confirm, "Save")
            await until(lambda says=says: says in dialog.message.text())
            wrong.setText(before)
        dialog.everywhere.setChecked(False)
        await owner.click(dialog.confirm, "Save")
        await until(lambda: "at least one network" in dialog.message.text())
        assert den.ask(actions.GetStatus()).name == den.name and owner.window.theme.scheme == "light"
        dialog.interfaces[next(iter(dialog.interfaces))].setChecked(True)
        dialog.port.setText("24900 ")
        await owner.click(dialog.confirm, "Save")
        await until(lambda: owner.window.identity.text() == "Büro · 127.0.0.1:24900")
        assert owner.window.theme.scheme == "dark" and len(den.ask(actions.GetPreferences()).interfaces) == 1

    drive(scenario, den)
    assert [pairing.name for pairing in den.ask(actions.GetStatus()).pairings] == [guest.name]


def test_the_owner_sees_sizes_and_clears_the_upload_cache(drive, pair):
    den, laptop = pair
    folder = den.home / "scratch" / den.ask(actions.GetStatus()).pairings[0].id / "uploads"
    folder.mkdir(parents=True)
    (folder / "entry").write_bytes(bytes(3 * 2**20))

    async def scenario(owner):
        await owner.click(owner.window.settings, "Settings")
        dialog = await owner.dialog()
        assert dialog.cache_size.text() == "64 GB" and f"3 MB for {laptop.name}" in dialog.cached.text()
        await owner.click(dialog.clear, "Clear it")
        await until(lambda: "holds nothing" in dialog.cached.text())
        dialog.cache_size.setText("2 gb")
        await owner.click(dialog.confirm, "Save")
        await until(lambda: dialog.closed)

    drive(scenario, den)
    assert den.ask(actions.GetPreferences()).cache_size == 2 * 2**30 and not any(folder.iterdir())


def test_a_borrower_sees_and_clears_what_a_lender_keeps(drive, pair):
    den, laptop = pair
    entry = keep_for(den, laptop, 3 * 2**20)

    async def scenario(user):
        await user.click(user.window.settings, "Settings")
        (row,) = (await user.dialog()).paired.widgets.values()
        await until(lambda: row.kept.text() == "It keeps 3 MB of your weights.")
        await user.click(row.clear, "Clear it")
        await until(lambda: "keeps none" in row.kept.text() and not row.clear.isVisible())

    drive(scenario, laptop)
    assert not entry.exists()


@pytest.mark.parametrize("new", [True, False])
def test_a_copied_home_is_offered_a_new_identity(drive, machine, new):
    den, copy = machine("den"), machine("copy", start=False)
    copy_home(den, copy)

    async def scenario(user):
        await user.told("has been copied")
        await user.click(user.banner.settle, "Decide…")
        dialog = await user.dialog()
        await user.click(*((dialog.confirm, "Give it a new identity") if new else (dialog.keep, "Keep this one")))
        await until(lambda: dialog.closed and user.model.snapshot and not user.banner.message.isVisible())

    drive(scenario, copy.start())
    assert (copy.ask(actions.GetStatus()).id != den.ask(actions.GetStatus()).id) == new and copy.node.poll() is None


def test_the_owner_is_warned_before_allowing_kernels_and_can_take_that_back(drive, pair):
    den, laptop = pair

    def granted():
        return den.ask(actions.GetStatus()).pairings[0].kernels

    async def scenario(owner, borrower):
        await owner.click(owner.window.settings, "Settings")
        (row,) = (await owner.dialog()).paired.widgets.values()
        for answer, allowed in (("Cancel", False), ("Allow kernels", True)):
            row.kernels.click()
            asking = await owner.dialog()
            assert asking.text.text() == formatting.KERNELS_WARNING and not row.kernels.isChecked() and not granted()
            await owner.click(asking.confirm if allowed else asking.cancel, answer)
            await until(lambda asking=asking: asking.closed)
            assert row.kernels.isChecked() == granted() == allowed
        row.kernels.click()
        await until(lambda: not row.kernels.isChecked())
        assert not granted() and row.kernels.isVisible()

        await borrower.click(borrower.window.settings, "Settings")
        (row,) = (await borrower.dialog()).paired.widgets.values()
        assert not row.kernels.isVisible()

    drive(scenario, den, laptop)


def test_start_at_login_is_a_setting(drive, machine, monkeypatch):
    wanted = [False]
    monkeypatch.setattr("neargpu.ui.dialogs.settings.starts_at_login", lambda: wanted[-1])
    monkeypatch.setattr("neargpu.ui.dialogs.settings.start_at_login", wanted.append)

    async def scenario(user):
        for button, tick in (("Cancel", True), ("Save", True), ("Save", True), ("Save", False)):
            await user.click(user.window.settings, "Settings")
            dialog = await user.dialog()
            assert dialog.at_login.isChecked() == wanted[-1]
            dialog.at_login.setChecked(tick)
            await user.click(dialog.confirm if button == "Save" else dialog.cancel, button)
            await until(lambda dialog=dialog: dialog.closed)

    drive(scenario, machine("den"))
    assert wanted == [False, True, False]


def test_the_self_test_passes_on_the_cpu_from_troubleshoot_and_its_report_is_saved(
    drive, machine, tmp_path, monkeypatch
):
    pytest.importorskip("torch")
    den = machine("den")

    async def scenario(user):
        from neargpu.ui.dialogs.selftest import SelfTestDialog

        await user.click(user.window.troubleshoot, "Troubleshoot")
        troubleshoot = await user.dialog()
        await user.click(troubleshoot.selftest, "Self-test a device…")
        dialog = await until(lambda: troubleshoot.findChild(SelfTestDialog))
        assert await until(dialog.device.currentData) == "cpu" and not dialog.save.isEnabled()
        await user.click(dialog.confirm, "Start")
        await until(lambda: dialog.rows.widgets, 350)
        await until(lambda: not dialog.confirm.busy, 350)
        assert dialog.save.isEnabled(), dialog.message.text()
        checks = [row.check for row in dialog.rows.widgets.values()]
        assert [check for check in checks if not check.passed] == [] and "passed all 21 checks" in dialog.message.text()
        assert sum(bool(check.direct_s and check.borrowed_s) for check in checks) == 5
        await user.click(dialog.save, "Save the report…")
        await user.choose_file(tmp_path / "saved.json")
        await until(lambda: "Saved" in dialog.message.text())
        await user.click(dialog.cancel, "Close")
        await user.click(troubleshoot.cancel, "Close")

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    drive(scenario, den)
    assert (tmp_path / "saved.json").read_bytes() == (den.home / "selftest.json").read_bytes()
