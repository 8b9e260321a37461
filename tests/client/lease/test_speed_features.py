"""What makes a lease quick, shown without a clock: the spare worker, uploads during compute, the bar, the forecast."""

import io
import json
import sys

import numpy as np
import psutil
import pytest

import neargpu
from neargpu.api import actions
from neargpu.api.formatting import advice
from neargpu.api.report import Parts, Report
from neargpu.client.lease import progress
from neargpu.protocol.limits import READ_AHEAD_BYTES
from testbed.machine import until
from testbed.workers import is_gone, worker_of


def test_a_lease_takes_a_spare_worker_that_is_confined_to_its_own_pairing(pair, machine):
    den, laptop = pair
    node = psutil.Process(den.node.pid)

    def spare(but=None):
        return until(lambda: [child for child in node.children() if child != but and not is_gone(child)])[0]

    first = spare()
    assert den.ask(actions.GetStatus()).leases == [] and den.ask(actions.GetLoans()) == []
    with laptop.borrow() as gpu:
        assert worker_of(den) == first and gpu.xp.ones(2).sum() == 2
        second = spare(but=first)
    second.kill()
    until(lambda: is_gone(second))
    with laptop.borrow() as gpu:
        assert gpu.xp.ones(2).sum() == 2
        third, other = spare(but=worker_of(den)), machine("other")
    other.attach_to(den)
    with other.borrow():
        assert worker_of(den) != third
    den.ask(actions.Unshare())
    assert node.children() == []


def test_uploads_go_on_while_the_worker_is_busy_up_to_a_limit(laptop):
    batch = np.arange(READ_AHEAD_BYTES // 8)
    with laptop.borrow(grace=120) as gpu:
        worker = worker_of(laptop.lender, gpu)
        worker.suspend()
        sent = gpu.xp.asarray(batch)
        worker.resume()
        assert np.array_equal(sent.get(), batch)
    with laptop.borrow(grace=2) as gpu:
        worker_of(laptop.lender, gpu).suspend()
        with pytest.raises(neargpu.LenderLost, match="frozen"):
            gpu.xp.asarray(np.arange(READ_AHEAD_BYTES // 4))


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_long_upload_shows_a_bar_on_a_terminal_and_rubs_it_out(gpu, monkeypatch, capsys):
    host = np.ones(2**20)
    gpu.xp.asarray(host).get()
    monkeypatch.setattr(progress, "_LONG_S", 0)
    monkeypatch.setattr(progress, "_REDRAW_S", 0)
    gpu.xp.asarray(host).get()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    gpu.xp.asarray(host).get()
    *_, full, blank, rest = lines = terminal.getvalue().split("\r")
    assert f"[{'#' * 12:24}] 4 MB of 8 MB" in lines[16] and f"{gpu.peer} [{'#' * 24}] 8 MB of 8 MB" in full
    assert blank == " " * len(full.rstrip()) and rest == ""


def report(**changes):
    parts = Parts(startup=0.1, script=1, dispatch=0.4, transfer=4, network=2, lender=0.5, device=2)
    counts = {"ops": 900, "waits": 400, "bytes_up": 80_000_000, "bytes_down": 20_000_000, "round_trip_s": 0.005}
    usual = {"devices": ["a"], "wall_s": 10, "seconds": parts, "overhead": 0.7, "device_busy_s": 2, "wait_sites": []}
    return Report(**usual | counts | changes)


def test_the_forecast_moves_only_what_the_link_costs():
    assert report().predict(0.005, 25e6) == pytest.approx(10)
    assert report().predict(0.001, 100e6, 10e6) == pytest.approx(4 - 0.016 + 0.4 + 0.8 + 2)
    hidden = report(bytes_behind=80_000_000)  # the device's two seconds passed behind the uploads
    assert hidden.predict(0.005, 25e6) == pytest.approx(10)
    assert hidden.predict(0.005, 1e12) == pytest.approx(10 - 4 + 2, abs=0.01)
    assert "Over a gigabit cable it would take about 5.0 s, 50% less." in advice(report())
    for link in ((0.001, 0), (-1, 1e6), (float("nan"), 1e6), (0.001, 1e6, -1)):
        with pytest.raises(neargpu.BadInput, match="no link"):
            report().predict(*link)


def test_a_recorded_report_gives_a_forecast_for_a_typed_or_a_measured_link(laptop, tmp_path):
    (path := tmp_path / "report.json").write_text(report().to_json(), "utf-16")
    assert "would take about 10.2 s" in laptop.cli("predict", path, "--ms", "5", "--mbit", "200")
    bench = json.loads(laptop.cli("bench", "--json", "--report", path))
    link = bench["round_trip_ms"] / 1000, bench["up_bytes_per_s"], bench["down_bytes_per_s"]
    assert bench["predicted_s"] == pytest.approx(report().predict(*link))
    path.write_text(report(version=2).to_json())
    assert "from a newer NearGPU" in laptop.attempt("bench", "--report", path).stderr
    path.write_text("[1]")
    assert "is not an overhead report" in laptop.attempt("bench", "--report", path).stderr
