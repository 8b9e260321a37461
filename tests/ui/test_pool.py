"""A pool's devices are shown together, in the window, by `neargpu status` and in an export."""

import asyncio
import csv
import json
import time

import pytest

from neargpu.api import actions, formatting, records
from neargpu.api.report import Parts, Report
from neargpu.node.borrowing.activity import Activities
from testbed.user import until


def posted(lease, peer, done=None, finished=0, pool="one", **rest):
    counts = dict.fromkeys(("overhead", "device_busy_s", "ops", "waits", "bytes_up", "bytes_down"), 0)
    report = Report(devices=[f"RTX on {peer}-pc"], wall_s=1.0, seconds=Parts(), wait_sites=[], **counts)
    share = None if done is None else records.PoolShare(pool, done, done / 4, 100, finished)
    return actions.PostFigures(lease, peer, "cuda:0", "sweep.py", **{"running": True} | rest, report=report, pool=share)


def test_a_device_that_came_back_has_one_line_and_an_ended_pool_stays_until_the_next_program(monkeypatch):
    now, activities = [100.0], Activities()
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def after(seconds, *posts):
        now[0] += seconds
        for each in posts:
            activities.post(each)
        return [
            [formatting.pool_progress(pool), formatting.pool_standing(pool), *map(formatting.pool_device, pool.devices)]
            for pool in activities.pools({"den": "den-pc", "lab": "lab-pc"})
        ]

    after(0, posted("a", "lab", 0), posted("b", "den", 0))
    assert after(2, posted("a", "lab", 30, 40), posted("b", "den", 10, 38, running=False, lost=True)) == [
        [
            "40 of 100 tasks",
            "2 devices, 1 lost, running for 2 s",
            "RTX on den-pc/cuda:0: 10 tasks, 25% of the work, 250 ms each, lost",
            "RTX on lab-pc/cuda:0: 30 tasks, 75% of the work, 250 ms each",
        ]
    ]
    (lines,) = after(2, posted("c", "den", 20, 60), posted("a", "lab", 30, 60, state="reconnecting"))
    assert lines[1:3] == ["2 devices, running for 4 s", "RTX on den-pc/cuda:0: 30 tasks, 50% of the work, 250 ms each"]
    assert lines[3].endswith("reconnecting")
    assert after(60)[0][:2] == ["60 of 100 tasks", "2 devices, stopped after 4 s"]  # it was killed
    assert after(1, posted("d", "den")) == []


POOL = """
import neargpu
with neargpu.Pool() as pool:
    for _ in range(2):
        pool.map(lambda gpu, n: float(gpu.xp.ones(n).sum()), range(20))
        input()
"""


def test_the_window_and_the_command_line_show_each_devices_share(drive, machine, tmp_path):
    pytest.importorskip("distributed")
    den, lab, laptop = machine("den"), machine("lab"), machine("laptop")
    for lender in (den, lab):
        laptop.attach_to(lender)
    (tmp_path / "sweep.py").write_text(POOL)

    async def scenario(user):
        from PySide6.QtCore import Qt

        from testbed.machine import NEARGPU

        program = laptop.spawn(*NEARGPU, "run", tmp_path / "sweep.py")
        (card,) = await until(lambda: [*user.figures.pools.widgets.values()], 60)

        def done():
            return [int(row.done.text()) for row in card.rows.values()]

        await until(lambda: card.count.text() == "20 of 20 tasks" and len(done()) == 2 and sum(done()) == 20)
        first, second = sorted(card.rows.values(), key=lambda row: row.title.text())
        assert card.title.text() == "Pool of sweep.py" and not card.dismiss.isVisible()
        assert first.title.text().startswith(den.name) and first.share.text() == f"{5 * int(first.done.text())}%"
        user.qtbot.mouseClick(second, Qt.MouseButton.LeftButton)
        await until(lambda: lab.name in user.panel.owner.text())

        await asyncio.to_thread(den.ask, actions.Unshare())
        print(file=program.stdin, flush=True)
        await until(
            lambda: card.count.text() == "40 of 40 tasks" and first.state.text() == "lost" and sum(done()) == 40
        )
        print(file=program.stdin, flush=True)
        await until(lambda: card.summary.text().startswith("2 devices, 1 lost, ended after"))
        there = int(second.done.text())
        assert there >= 20 and second.state.text().endswith(" each") and card.progress.shares == [(1, "green")]

        printed = await asyncio.to_thread(laptop.cli, "status")
        assert "Pool of sweep.py: 40 of 40 tasks" in printed
        assert first.accessibleName() in printed and second.accessibleName() in printed
        for name in ("f.json", "f.csv"):
            await user.click(user.panel.export, "Export…")
            await user.choose_file(tmp_path / name)
            await user.told(name)
        pool = json.loads((tmp_path / "f.json").read_text())["pool"]
        assert [(each["state"], each["done"]) for each in pool["devices"]] == [("lost", 40 - there), ("ended", there)]
        *_, last = csv.DictReader((tmp_path / "f.csv").read_text("utf-8-sig").splitlines())
        assert (last["pool_finished"], last["pool_done_here"]) == ("40", str(there))

        await user.click(card.dismiss, "Dismiss")
        await until(lambda: not user.figures.pools.isVisible())
        with laptop.borrow(lab.name):
            await asyncio.to_thread(laptop.attach_to, den)
            with laptop.borrow(den.name):
                await until(lambda: "also uses 1 other device" in user.figures.split.advice.text())
                assert not user.figures.pools.isVisible() and user.model.snapshot.status.pools == []

    drive(scenario, laptop)
