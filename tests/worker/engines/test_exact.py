"""Exact arithmetic gives the same bits on every engine as on the borrower, which tests/exact holds to fractions."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import neargpu
from testbed.effort import turns
from testbed.rational import EDGES, FAMILIES, assert_same_bits, hard_matrices, product

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "exact_training.py"))


@pytest.fixture
def agree(lease):
    def agree(function, *hosts):
        found, expected = (function(exact, *map(exact.asarray, hosts)) for exact in (lease.exact, neargpu.exact))
        assert_same_bits(found.get(), expected.get())

    return agree


def any_bits(seed, count):
    return np.random.default_rng(seed).integers(0, 2**32, count, np.uint32).view(np.float32)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "maximum"])
def test_binary_operations(agree, name):
    def function(exact, a, b):
        return getattr(exact, name)(a, b)

    a = any_bits(0, 100_000)
    near = (a.view(np.uint32) ^ (any_bits(1, len(a)).view(np.uint32) & 0x81FFFFFF)).view(np.float32)
    for operands in ((EDGES[:, None], EDGES), (a, any_bits(2, len(a))), (a, near), (a[:0], a[:1])):
        agree(function, *operands)


@pytest.mark.parametrize("name", ["sqrt", "exp", "tanh"])
def test_unary_operations(agree, name):
    ranges = [np.linspace(-end, end, 50_000, dtype=np.float32) for end in (1e-3, 11, 110)]
    agree(lambda exact, x: getattr(exact, name)(x), np.concatenate([EDGES, any_bits(3, 50_000), *ranges]))


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=turns(4, 8))
@given(seed=st.integers(0, 2**32), sizes=st.tuples(st.integers(1, 12), st.integers(1, 70), st.integers(1, 12)))
def test_products_and_sums_of_hard_inputs_equal_fractions(lease, family, seed, sizes):
    a, b = hard_matrices(family, seed, *sizes)
    assert_same_bits(lease.exact.matmul(a, b).get(), product(a, b))
    assert_same_bits(lease.exact.sum(a, 1).get(), product(a, np.ones((sizes[1], 1), np.float32))[:, 0])
    assert_same_bits(lease.exact.max(b, 0).get(), neargpu.exact.max(b, 0).get())


@pytest.mark.parametrize("family", ["plain", "cancelling", "wide", "orthogonal"])
def test_an_inner_dimension_over_65535(lease, family):
    a, b = hard_matrices(family, 0, 2, 70_001, 2)
    expected = product(a, b)
    assert_same_bits(lease.exact.matmul(a, b).get(), expected)
    assert_same_bits(lease.exact.dot(a[1], b[:, 0]).get(), expected[1, 0, ...])
    assert_same_bits(lease.exact.sum(a).get(), product(a.reshape(1, -1), np.ones((a.size, 1), np.float32))[0, 0, ...])


def test_q_transposed_times_q(agree):
    agree(lambda exact, q: q.T @ q, hard_matrices("orthogonal", 1, 96, 96, 96)[1])


CASES = [
    lambda exact, t: t @ t.transpose(0, 2, 1)[:1],
    lambda exact, t: exact.dot(t[0].T, t) - t[1, 2] @ t[0].T[:, 1],
    lambda exact, t: t.sum((2, 0), keepdims=True) * t.max(-2, keepdims=True),
    lambda exact, t: 1 / (2 - t[::-1, None, 1:, ::2]) + -t.sum(),
    lambda exact, t: t[:, :0].sum(1) + t[0, :, :0].T.sum(0)[0] + (t[0, :1, :0] @ t[0, :0]),
]


@pytest.mark.parametrize("case", range(len(CASES)))
def test_views_batches_and_broadcasting(agree, case):
    agree(CASES[case], np.random.default_rng(4).standard_normal((2, 3, 4), np.float32))


def test_arranging_keeps_every_bit(lease):
    host = np.stack([EDGES, EDGES[::-1]])
    assert_same_bits(lease.exact.asarray(host).T.reshape(-1)[::-1].get(), host.T.reshape(-1)[::-1])


def test_it_takes_and_gives_ordinary_arrays_without_waiting(lease):
    waits, a = lease.report().waits, lease.xp.ones((2, 2), np.float32)
    result = lease.exact.matmul(a + a, a).array + 1
    kept = lease.exact.asarray(a)
    a += 1
    assert lease.report().waits == waits and result.tolist() == [[5, 5], [5, 5]] and kept.sum().item() == 4
    with pytest.raises(neargpu.Unsupported, match="is on float32, and this array is bool"):
        lease.exact.add(a, a > 0)


def test_100_training_steps_end_in_identical_weights(lease):
    data = EXAMPLE["spirals"]()
    found, expected = (
        [each.get() for each in EXAMPLE["train"](exact, *data)] for exact in (lease.exact, neargpu.exact)
    )
    for pair in zip(found, expected, strict=True):
        assert_same_bits(*pair)
    assert (found[2].argmax(1) == data[1].argmax(1)).mean() > 0.95
