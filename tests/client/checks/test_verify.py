"""`neargpu.verify`, with a lender that is honest and one that is not."""

import hashlib
import math
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import neargpu
from neargpu.client.gpu import lease_of
from neargpu.exact.dispute import settle
from neargpu.exact.local import Local
from neargpu.exact.trace import trace
from testbed.effort import turns
from testbed.rational import FAMILIES, assert_same_bits, hard_matrices

A, B = hard_matrices("plain", 0, 6, 6, 6)


def layers(exact, a, b):
    for _ in range(3):
        a = exact.tanh(a @ b) + a.T
    return a, a.sum(0)


def here(function, *inputs):
    return [each.get() for each in function(neargpu.exact, *map(neargpu.exact.asarray, inputs))]


def test_honest_runs_bring_no_accusation(room):
    for seed in range(turns(100, 1000)):
        a, b = hard_matrices(FAMILIES[seed % len(FAMILIES)], seed, 2, 5, 2)
        assert_same_bits(
            neargpu.verify(lambda exact, a, b: a @ b, a, b, on=room.gpus), neargpu.exact.matmul(a, b).get()
        )
    assert not room.warnings()


CHEATS = {
    "one bit": (lambda cheat: cheat.flip_bit("exact.tanh", nth=2), 8, "tanh"),
    "precision": (lambda cheat: cheat.round_inputs("tf32", "exact.matmul"), 3, "matmul"),
    "skipped rows": (lambda cheat: cheat.skip_rows("exact.matmul", nth=3), 11, "matmul"),
    "an old result": (lambda cheat: cheat.reuse_result("exact.add"), 10, "add"),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", CHEATS)
def test_the_lender_that_was_wrong_is_named_with_the_first_operation(room, name, order):
    start, operation, called = CHEATS[name]
    start(room.cheat)
    with pytest.raises(
        neargpu.CheckFailed, match=rf"on {room.shady.name} got operation {operation} of 16 \({called}"
    ) as raised:
        neargpu.verify(layers, A, B, on=room.gpus[::order])
    assert raised.value.lenders == room.warnings() == [room.shady.name] and raised.value.operation == operation
    for pair in zip(raised.value.result, here(layers, A, B), strict=True):
        assert_same_bits(*pair)


def test_right_hashes_do_not_excuse_a_wrong_download(room):
    room.cheat.spoil_download()
    with pytest.raises(neargpu.CheckFailed, match="other results than those that it had hashed") as raised:
        neargpu.verify(layers, A, B, on=room.gpus)
    assert (raised.value.lenders, raised.value.operation) == ([room.shady.name], None)


def test_a_dispute_over_10000_operations_is_settled_by_computing_one(room):
    def long(exact, x):
        for _ in range(5000):
            x = x * 0.999 + 0.25
        return x

    room.cheat.flip_bit("exact.add", nth=3777)
    counted = mock.patch.object(Local, "apply", autospec=True, side_effect=Local.apply)
    with counted as apply, pytest.raises(neargpu.CheckFailed, match=r"7,557 of 10,003 \(add\)") as raised:
        neargpu.verify(long, A[0], on=room.gpus)
    assert apply.call_count == 1 and raised.value.lenders == [room.shady.name]
    assert raised.value.comparisons <= math.ceil(math.log2(10_003)) + 5  # the end, and the links of two inputs


class Liar(Local):
    """It spoils some results, some digests and some downloads. With nothing to spoil, it is honest."""

    def __init__(self, results=(), digests=(), downloads=()):
        self.unrepeatable = {"results": results, "digests": digests, "downloads": downloads}
        self.counts = dict.fromkeys(self.unrepeatable, 0)

    def lies(self, kind):
        self.counts[kind] += 1
        return self.counts[kind] in self.unrepeatable[kind]

    def apply(self, name, values, argument=None):
        return super().apply(name, values, argument) + np.float32(self.lies("results"))

    def get(self, value):
        return super().get(value) + np.float32(self.lies("downloads"))

    def digest(self, value, before):
        true = hashlib.sha256((before[0] if before else b"") + value.tobytes()).digest()
        return true, b"made up" if self.lies("digests") else true

    def reveal(self, digest):
        return digest[1]


@settings(max_examples=turns(100, 300))
@given(st.integers(0, 1), st.sets(st.integers(1, 30), max_size=2), *[st.sets(st.integers(1, 16), max_size=5)] * 2)
def test_whatever_one_lender_says_the_other_is_not_named_and_no_wrong_result_comes_back(
    liar, results, digests, downloads
):
    provers = [Liar(), Liar()]
    provers[liar] = Liar(results, digests, downloads)
    verdict = settle(trace(layers, [A, B]), provers)
    assert set(verdict.wrong) <= {liar} and (verdict.wrong or min(results, default=99) > 14)
    for pair in zip(verdict.results, here(layers, A, B), strict=True):
        assert_same_bits(*pair)


def test_two_lenders_that_are_wrong_in_different_ways_are_both_named():
    verdict = settle(trace(layers, [A, B]), [Liar(results={3}), Liar(digests={5})])
    assert (set(verdict.wrong), verdict.step, verdict.results) == ({0, 1}, 4, None)


def test_a_liar_does_not_escape_by_hanging_up():
    liar = Liar(results={3})
    liar.get = mock.Mock(side_effect=neargpu.LenderLost("gone"))
    assert set(settle(trace(layers, [A, B]), [liar, Liar()]).wrong) == {0}


def test_by_default_two_devices_of_one_machine_are_not_two_lenders(room, monkeypatch):
    den = lease_of(room.gpus[0]).lender
    monkeypatch.setattr(
        "neargpu.client.checks.verification.attached_devices", lambda home: [(den, "one"), (den, "other")]
    )
    with pytest.raises(neargpu.NotAttached, match="takes two lenders"):
        neargpu.verify(layers, A, B)


def test_mistakes_say_what_to_do(room):
    for function, on, says in (
        (layers, room.gpus[:1], "takes two devices"),
        (layers, room.gpus[:1] * 2, "would agree with itself"),
        (lambda exact, a, b: a.get(), room.gpus, "cannot read its own values"),
        (lambda exact, a, b: None, room.gpus, "returned nothing"),
    ):
        with pytest.raises(neargpu.BadInput, match=says):
            neargpu.verify(function, A, B, on=on)


def test_the_example_gets_the_same_weights_here_there_and_on_two_lenders(room):
    printed = room.laptop.cli("run", Path(__file__).parents[3] / "examples" / "exact_training.py")
    digests = re.findall(r"weights (\w+)", printed)
    assert len(digests) == 3 and len(set(digests)) == 1
