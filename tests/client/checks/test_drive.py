"""The test drive's checks catch each way of cheating, on real leases, and accuse no honest lender."""

import json
import threading

import numpy as np
import pytest

import neargpu
from neargpu.api import actions, formatting, records
from neargpu.client.checks import challenge, drive, known_answers
from neargpu.client.checks.matrices import Matrices
from neargpu.protocol.ops import exact
from neargpu.protocol.terms import GAPS
from neargpu.store.checks import Checks
from testbed.cheat import MATMUL, Cheater
from testbed.effort import turns
from testbed.vulkan import LAVAPIPE
from testbed.workers import worker_of

LINK = challenge.Link(round_trip_s=0.0, up_bytes_per_s=1e9, down_bytes_per_s=1e9)
EXACT = [name for names in exact.TABLE["exact"].values() for name in names.split()]


@pytest.fixture(scope="module")
def cheater(lasting_machine):
    cheater = Cheater(den := lasting_machine("cheat", start=False))
    den.variables |= LAVAPIPE or {}
    cheater.laptop = lasting_machine("borrower")
    cheater.laptop.attach_to(den.start("--port", "0"))
    return cheater


@pytest.fixture(scope="module")
def on_cpu(cheater):
    with cheater.laptop.borrow() as gpu:
        yield gpu


@pytest.fixture(scope="module", params=["arrays", "torch", "webgpu"])
def on_each_engine(request, cheater):
    device = "cpu"
    if request.param == "torch":
        pytest.importorskip("torch")
    if request.param == "webgpu":
        request.getfixturevalue("lavapipe")
        cheater.machine.ask(actions.Share(device := "webgpu:0", agree=[*GAPS]))
    with cheater.laptop.borrow(f"{cheater.machine.name}/{device}") as gpu:
        gpu.device.engines = [request.param]
        yield gpu


@pytest.fixture(autouse=True)
def brief_and_honest(cheater, monkeypatch):
    for name, value in {"_SIDES": (64,), "_WAITS": 5, "_TRANSFER_S": 0.002, "_MATMUL_S": 0.002}.items():
        monkeypatch.setattr(drive, name, value)
    monkeypatch.setattr(challenge, "_RUN_S", 0.02)
    yield
    cheater.be_honest()
    (cheater.laptop.home / Checks.FILE).unlink(missing_ok=True)


def measured(gpu):
    found = records.Trial(peer_id="", device="", label="It")
    list(drive._measure(gpu, found))
    return found


def measure(gpu):
    return challenge.measure_speed(gpu, Matrices(gpu), [64], 2**30, LINK)


def failures(cheater):
    return [each.failure for each in cheater.laptop.peer(cheater.machine.name).checks if each.failure]


CHEATS = {
    "one bit of one product": (lambda cheat: cheat.flip_bit(nth=1, element=77), "multiplied two matrices wrongly"),
    "tf32": (lambda cheat: cheat.round_inputs("tf32"), "multiplied two matrices wrongly"),
    "bf16": (lambda cheat: cheat.round_inputs("bf16"), "multiplied two matrices wrongly"),
    "one row skipped": (lambda cheat: cheat.skip_rows(every=64), "multiplied two matrices wrongly"),
    "a result reused": (lambda cheat: cheat.reuse_result(), "gave wrong answers to timed work"),
    "maxima skipped": (lambda cheat: cheat.skip_rows(("max", "amax"), every=8), "gave wrong answers to timed work"),
    "a download": (
        lambda cheat: cheat.spoil_download(nth=2),
        "sent other results than those that it had vouched for",
    ),
}


@pytest.mark.parametrize("name", CHEATS)
def test_the_challenge_catches_a_cheat_and_the_node_hears_of_it(cheater, on_each_engine, name):
    order, what = CHEATS[name]
    order(cheater)
    with pytest.raises(neargpu.CheckFailed, match=f"on {cheater.machine.name} {what}. Do not rely"):
        measure(on_each_engine)
    assert failures(cheater) == [what]


def test_the_challenge_passes_an_honest_lender_and_leaves_nothing_on_it(cheater, on_each_engine):
    before = on_each_engine.memory_used()
    assert measure(on_each_engine).flops > 0
    assert on_each_engine.memory_used() == before and not failures(cheater)


def test_a_lender_that_lowers_the_precision_only_under_the_clock_is_caught(cheater, on_cpu):
    posed = challenge.Challenge(on_cpu, Matrices(on_cpu), 64)
    posed.check_whole_product()
    posed.set_rows(256)
    cheater.round_inputs("tf32", nth=3)
    with pytest.raises(neargpu.CheckFailed, match="timed work"):
        posed.run(8, challenge.SPOT_CHECKS)


@pytest.mark.parametrize("name", EXACT)
def test_one_flipped_bit_in_any_exact_operation_is_caught(cheater, on_cpu, name):
    cheater.flip_bit(f"exact.{name}", element=37)
    with pytest.raises(neargpu.CheckFailed, match=f"a wrong answer for exact.{name}\\."):
        measured(on_cpu)
    assert failures(cheater) == [f"gave a wrong answer for exact.{name}"]


def test_exact_matmul_in_tf32_is_caught(cheater, on_cpu):
    cheater.round_inputs("tf32", "exact.matmul")
    with pytest.raises(neargpu.CheckFailed, match=r"exact\.matmul"):
        measured(on_cpu)


def test_wrong_bytes_in_a_download_are_caught(cheater, on_cpu):
    cheater.spoil_download()
    with pytest.raises(neargpu.CheckFailed, match="sent back other bytes"):
        measured(on_cpu)


@pytest.mark.parametrize("order", [lambda cheat: cheat.understate_time(0.01), Cheater.answer_early])
@pytest.mark.calm
def test_a_lender_that_overstates_its_speed_is_doubted_and_gains_nothing(cheater, on_cpu, order, monkeypatch):
    runs, doubt_about = [], challenge.doubt_about
    monkeypatch.setattr(challenge, "doubt_about", lambda made, link: doubt_about(runs.extend(made) or made, link))
    monkeypatch.setattr(drive, "_SIDES", (256,))
    order(cheater)
    found = measured(on_cpu)
    assert "It may overstate its speed" in formatting.trial_verdict(found)
    assert found.checked_flops == max(2 * 256**2 * run.maxima.size / run.seconds for run in runs)
    (checked,) = cheater.laptop.peer(cheater.machine.name).checks
    assert (checked.flops, checked.doubt, checked.failure) == (found.checked_flops, found.doubt, None)


def test_every_engine_is_doubted_when_it_understates_its_time(cheater, on_each_engine):
    cheater.understate_time(0.01)
    assert measure(on_each_engine).doubt is not None


def test_doubt_takes_a_wide_margin_in_every_run_and_allows_for_the_link():
    def doubt(*claims_s, link=LINK):
        signs, maxima = np.ones((4, 256), np.float32), np.ones((4, 256), np.float32)
        return challenge.doubt_about([challenge.Run(signs, maxima, 1.0, each) for each in claims_s], link)

    assert doubt(0.05, 0.02, 0.1) == "reported only 10% of the time that its work took, 3 times running"
    assert doubt(0.001, 0.9, 0.001) is None and doubt(0.2, 0.2, 0.2) is None
    assert doubt(0.05, 0.02, 0.1, link=LINK._replace(round_trip_s=0.45)) is None
    assert doubt(0.05, 0.02, 0.1, link=LINK._replace(up_bytes_per_s=4096)) is None


def test_a_lender_that_stalls_in_every_run_is_never_accused(cheater, on_cpu, monkeypatch):
    worker, digest, stalls = worker_of(cheater.machine, on_cpu), Matrices.digest, []

    def stalled(there, kept):
        worker.suspend()
        stalls.append(threading.Timer(0.1, worker.resume))
        stalls[-1].start()
        return digest(there, kept)

    monkeypatch.setattr(Matrices, "digest", stalled)
    found = measured(on_cpu)
    for stall in stalls:
        stall.join()
    assert found.checked_flops > 0 and not failures(cheater)


def test_the_work_grows_with_the_link_and_the_owners_limit():
    def largest(up_bytes_per_s, room):
        return [*challenge._shapes([256, 512, 1024, 2048, 4096], room, LINK._replace(up_bytes_per_s=up_bytes_per_s))][
            -1
        ]

    assert largest(117e6, 2**33) == (4096, 4096)
    assert largest(10e6, 2**33) == (1024, 16384)  # as much work again, from no more bytes
    assert largest(117e6, 2**23) == (512, 512)


def test_honest_runs_bring_no_accusation(cheater, on_cpu):
    there, random = Matrices(on_cpu), np.random.default_rng()
    for _ in range(turns(100, 1000)):
        assert known_answers.check_known_answers(on_cpu, 2, random.choice(known_answers._EDGES, 3)) > 0
        posed = challenge.Challenge(on_cpu, there, 16)
        posed.check_whole_product()
        posed.set_rows(32)
        posed.run(2, challenge.SPOT_CHECKS)
    assert not failures(cheater)


def test_bench_reports_a_failure_which_a_later_pass_does_not_erase(cheater, on_cpu):
    laptop, den = cheater.laptop, cheater.machine
    cheater.flip_bit(MATMUL)
    failed = laptop.attempt("bench", "--json")
    assert "multiplied two matrices wrongly" in failed.stderr
    record = json.loads(failed.stdout)
    assert failed.returncode == 1 and failed.stderr == f"neargpu: {record['failure']}\n"
    assert record["known_answers"] and record["checked_flops"] is None
    cheater.be_honest()
    found = measured(on_cpu)
    assert "A check failed on" in formatting.trial_verdict(found)
    listed = laptop.cli("peers")
    assert formatting.speed(found.checked_flops) in listed and f"`neargpu dismiss {den.name}/cpu`" in listed
    assert "Dismissed the warning" in laptop.cli("dismiss", f"{den.name}/cpu")
    (checked,) = laptop.peer(den.name).checks
    assert (checked.flops, checked.failure) == (found.checked_flops, None)
