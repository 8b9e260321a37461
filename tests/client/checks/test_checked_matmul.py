"""The Freivalds check of an ordinary matmul."""

import numpy as np
import pytest

import neargpu
from neargpu.exact import freivalds
from testbed.effort import turns
from testbed.rational import FAMILIES, assert_same_bits, hard_matrices

A, B = hard_matrices("plain", 0, 64, 2048, 64)


def test_an_honest_product_comes_back_after_one_wait(room):
    gpu = room.gpus[0]
    waits = gpu.report().waits
    np.testing.assert_allclose(gpu.checked_matmul(A, B), A @ B, atol=1e-3)
    assert gpu.report().waits == waits + 1


def test_honest_runs_on_hard_inputs_bring_no_accusation(room):
    for seed in range(turns(110, 1000)):
        sizes = np.random.default_rng(seed).integers(0 if seed % 50 == 0 else 1, 24, 3)
        a, b = hard_matrices(FAMILIES[seed % len(FAMILIES)] if sizes.all() else "plain", seed, *sizes)
        assert room.gpus[0].checked_matmul(a, b).shape == (sizes[0], sizes[2])
    assert not room.warnings()


def test_honest_rounding_that_fails_the_check_is_repeated_exactly(room, monkeypatch):
    a, b = np.full((4, 20_000), 0.1, np.float32), np.ones((20_000, 4), np.float32)
    in_order = np.full((4, 4), np.cumsum(a[0])[-1])  # as a device that adds one term after another gives it
    assert len(freivalds.suspicious_rows(a, b, in_order)) == 4
    answers, multiplied = [in_order], neargpu.client.exact.matmul._multiplied
    monkeypatch.setattr(
        neargpu.client.exact.matmul, "_multiplied", lambda *args: answers.pop() if answers else multiplied(*args)
    )
    assert_same_bits(room.gpus[0].checked_matmul(a, b), neargpu.exact.matmul(a, b).get())
    assert not room.warnings()


CHEATS = {
    "a high bit": (lambda cheat: cheat.flip_bit(nth=1, element=100, bit=27), "matrices wrongly"),
    "tf32": (lambda cheat: cheat.round_inputs("tf32"), "less than float32's precision"),
    "bf16": (lambda cheat: cheat.round_inputs("bf16"), "multiplied two matrices"),
    "skipped rows": (lambda cheat: cheat.skip_rows(every=64), "matrices wrongly"),
    "a middle bit": (lambda cheat: cheat.flip_bit(bit=15), "less than float32's precision, or wrongly"),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_caught_and_its_card_warns(room, name):
    CHEATS[name][0](room.cheat)
    with pytest.raises(neargpu.CheckFailed, match=f"on {room.shady.name} .*{CHEATS[name][1]}"):
        room.gpus[0].checked_matmul(A, B)
    assert room.warnings() == [room.shady.name]


def test_one_small_slip_that_proves_nothing_is_mended_without_an_accusation(room):
    room.cheat.flip_bit(nth=1, bit=15)
    assert_same_bits(room.gpus[0].checked_matmul(A, B), neargpu.exact.matmul(A, B).get())
    assert not room.warnings()


def test_one_large_column_does_not_hide_errors_in_the_others():
    b = B * np.float32([1e7, *[1] * 63])
    product = A @ b
    assert not len(freivalds.suspicious_rows(A, b, product))
    product[:, 1:] = 0
    assert len(freivalds.suspicious_rows(A, b, product)) == len(A)


def test_a_wrong_exact_repeat_is_an_accusation(room, monkeypatch):
    monkeypatch.setattr(freivalds, "suspicious_rows", lambda a, b, c: np.array([0]))
    room.cheat.flip_bit("exact.matmul")
    with pytest.raises(neargpu.CheckFailed, match="got an exact matmul wrong"):
        room.gpus[0].checked_matmul(A, B)


def test_it_takes_only_what_it_can_check(room):
    for a in (A.astype(float), A[0], room.gpus[0].xp.asarray(A)):
        with pytest.raises(neargpu.BadInput, match="two float32 NumPy matrices"):
            room.gpus[0].checked_matmul(a, B)
