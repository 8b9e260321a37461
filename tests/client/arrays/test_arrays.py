import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import neargpu
from neargpu.client.arrays.random import DISTRIBUTIONS
from neargpu.protocol.limits import MAX_TEMPLATES


def test_host_and_device_arrays_never_mix_in_silence(gpu):
    a, host = gpu.xp.ones(3), np.ones(3)
    for mix in (lambda: a + host, lambda: host + a, lambda: gpu.xp.sum(host), lambda: a.__setitem__(..., host)):
        with pytest.raises(TypeError, match=r"gpu\.xp\.asarray"):
            mix()
    with pytest.raises(TypeError, match=r"\.get\(\)"):
        np.asarray(a)
    assert isinstance(a.sum(), gpu.xp.ndarray)


def test_arrays_of_two_leases_do_not_mix(gpu, laptop):
    with laptop.borrow() as other, pytest.raises(neargpu.Unsupported, match="another lease"):
        gpu.xp.ones(3) + other.xp.ones(3)


def test_an_unknown_operation_or_argument_is_named_with_the_next_step(gpu):
    with pytest.raises(neargpu.Unsupported, match=r"xp\.linalg\.expm is not an operation.*NumPy"):
        gpu.xp.linalg.expm  # noqa: B018
    assert not hasattr(gpu.xp, "load")
    for owner, name, says in ((gpu.xp.random, "foo", "xp.random.foo"), (gpu.xp.ones(1), "data", "ndarray.data")):
        with pytest.raises(neargpu.Unsupported, match=says):
            getattr(owner, name)
    with pytest.raises(neargpu.Unsupported, match=r"multiply\.at"):
        gpu.xp.multiply.at(gpu.xp.ones(2), [0], 2)
    with pytest.raises(neargpu.Unsupported, match=r"sum does not take initial=.*axis"):
        gpu.xp.ones(3).sum(initial=1)
    with pytest.raises(neargpu.Unsupported, match="function"):
        gpu.xp.pad(gpu.xp.ones(3), 1, lambda *args: None)
    with pytest.raises(neargpu.Unsupported, match="dtype object"):
        gpu.xp.zeros(3, dtype=object)


def test_a_bad_shape_raises_at_once_as_numpy_would_and_spoils_nothing(gpu):
    a = gpu.xp.ones(3)
    with pytest.raises(ValueError, match="broadcast"):
        a += gpu.xp.ones(4)
    with pytest.raises(IndexError):
        a[3] = 0
    assert a.tolist() == [1, 1, 1]


def test_a_number_that_does_not_fit_raises_at_once_and_spoils_nothing(gpu):
    a = gpu.xp.ones(2, "uint8")
    for misfit in (lambda: a.fill(300), lambda: a.__iadd__(-1), lambda: a.__setitem__(..., [1, 300])):
        with pytest.raises(OverflowError):
            misfit()
    assert a.tolist() == [1, 1]


def test_numpy_1_is_refused_since_it_would_predict_other_dtypes(laptop, monkeypatch):
    monkeypatch.setattr(np, "__version__", "1.26.4")
    with pytest.raises(neargpu.Error, match="needs NumPy 2"), laptop.borrow():
        pass


def test_one_and_one_point_zero_and_true_are_different_calls(gpu):
    a = gpu.xp.ones(2, bool)
    assert [(a + number).dtype for number in (1, 1.0, True)] == [np.int64, np.float64, bool]
    assert [gpu.xp.arange(0, 3, step).dtype for step in (1, 1.0)] == [np.int64, np.float64]


def test_python_protocols(gpu):
    a = gpu.xp.arange(6.0).reshape(2, 3)
    assert (float(a[1, 1]), int(a[0, 2]), complex(a[0, 1]), bool(a[0, 0]), a.item(4)) == (4, 2, 1, False, 4)
    assert ([row.tolist() for row in a], 5 in a, 6 in a) == ([[0, 1, 2], [3, 4, 5]], True, False)
    assert ("abc"[a.argmin()], f"{a.mean():.2f}", math.sqrt(a[1, 1])) == ("a", "2.50", 2)
    assert (round(a.mean() / 3, 2), round(a[1, 2])) == (0.83, 5)
    duplicate = copy.deepcopy(a)
    duplicate += 1
    assert a.sum() == 15
    with pytest.raises(ValueError, match="any"):
        bool(a)


def test_printing_a_large_array_downloads_only_its_corners(gpu):
    host = np.arange(500_000).reshape(5, 1000, 100)
    on_device, before = gpu.xp.asarray(host), gpu.report().bytes_down
    assert str(on_device) == str(host)
    assert gpu.report().bytes_down - before < 4000


def test_memory_is_freed_when_the_last_view_dies(gpu):
    before = gpu.memory_used()
    a = gpu.xp.zeros(2**20)
    view = a[::2]
    del a
    assert gpu.memory_used() == before + 8 * 2**20
    del view
    assert gpu.memory_used() == before


def test_new_memory_reads_as_zeros(gpu):
    for _ in range(5):
        gpu.xp.ones(1000)
        assert not gpu.xp.empty(1000).any()
        gpu.xp.ones(1000)
        assert not gpu.xp.pad(gpu.xp.zeros(2), 499, "empty").any()


def test_more_shapes_than_templates_stay_right(gpu):
    a, total = gpu.xp.arange(2 * MAX_TEMPLATES), gpu.xp.zeros((), int)
    for at in range(2 * MAX_TEMPLATES):
        total += a[at]
    assert total == sum(range(2 * MAX_TEMPLATES))


def test_a_seed_repeats_and_generators_are_independent(gpu):
    random = gpu.xp.random
    random.seed(3)
    first = random.randn(5).tolist()
    one, other = random.default_rng(2**70), random.default_rng(2**70)
    drawn = one.random(3).tolist()
    random.seed(3)
    assert random.randn(5).tolist() == first != random.randn(5).tolist()
    assert other.random(3).tolist() == drawn != one.random(3).tolist()


@pytest.mark.parametrize("seed", [0, 42, [1, 2]])
def test_the_device_and_the_host_draw_unrelated_numbers_from_one_seed(gpu, seed):
    gpu.xp.random.seed(seed)
    drawn = [gpu.xp.random.rand(10_000).get(), np.random.RandomState(seed).rand(10_000)]
    assert abs(np.corrcoef(drawn)[0, 1]) < 0.05


ARGUMENTS = {"beta": (2, 3), "binomial": (10, 0.3), "geometric": (0.3,), "normal": (5, 2), "uniform": (1, 3)}
ARGUMENTS |= dict.fromkeys(("weibull", "pareto", "gamma", "chisquare", "standard_t", "poisson"), (5,))
ARGUMENTS |= dict.fromkeys(("power", "zipf", "standard_gamma"), (3,)) | {"logseries": (0.6,), "triangular": (0, 1, 3)}
ARGUMENTS |= dict.fromkeys(("f", "vonmises", "wald"), (1, 9)) | {"noncentral_f": (5, 9, 1)}
ARGUMENTS |= {"hypergeometric": (8, 7, 6), "negative_binomial": (3, 0.55), "noncentral_chisquare": (1, 0.3)}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_each_distribution_has_numpys_quartiles_and_does_not_wait(gpu, name):
    arguments, waits = ARGUMENTS.get(name, ()), gpu.report().waits
    drawn = getattr(gpu.xp.random.RandomState(1), name)(*arguments, size=(200, 200))
    expected = getattr(np.random.RandomState(2), name)(*arguments, size=(200, 200))
    assert (drawn.shape, drawn.dtype.kind, gpu.report().waits) == (expected.shape, expected.dtype.kind, waits)
    np.testing.assert_allclose(*(np.percentile(each, [25, 50, 75]) for each in (drawn.get(), expected)), atol=0.1)


def test_the_distributions_of_vectors_have_their_means_and_covariances(gpu):
    generator, covariance = gpu.xp.random.default_rng(0), [[2, 1, 0], [1, 1, 0], [0, 0, 0]]
    normal = generator.multivariate_normal([1, 2, 3], covariance, 40_000).get()
    np.testing.assert_allclose([normal.mean(0), *np.cov(normal.T)], [[1, 2, 3], *covariance], atol=0.05)
    np.testing.assert_allclose(generator.dirichlet([1, 3], 40_000).mean(0).get(), [0.25, 0.75], atol=0.01)
    counts = generator.multinomial(10, [0.2, 0, 0.5, 0.3], 40_000).get()
    np.testing.assert_allclose([counts.mean(0), counts.var(0)], [[2, 0, 5, 3], [1.6, 0, 2.5, 2.1]], atol=0.05)
    assert set(counts.sum(1)) == {10}


def test_threads_that_draw_first_at_the_same_moment_get_different_numbers(gpu):
    a = gpu.xp.ones((300, 300))
    with ThreadPoolExecutor(4) as threads:
        for seed in range(30):
            gpu.xp.random.seed(seed)
            assert len(set(threads.map(lambda _: (a @ a).max().item() and gpu.xp.random.rand().item(), range(4)))) == 4


def test_neighbouring_seeds_are_unrelated(gpu):
    one, other = (gpu.xp.random.default_rng(seed).poisson(5, 1000).get() for seed in (0, 1))
    assert max((one[1:] == other[:-1]).mean(), (one[:-1] == other[1:]).mean()) < 0.3


def test_a_weighted_choice_without_replacement(gpu):
    generator = gpu.xp.random.default_rng(0)
    picks = np.array([generator.choice(4, 2, replace=False, p=[0.7, 0.2, 0.1, 0]).get() for _ in range(1000)])
    assert (picks[:, 0] != picks[:, 1]).all() and picks.max() == 2
    np.testing.assert_allclose(np.bincount(picks[:, 0]) / 1000, [0.7, 0.2, 0.1], atol=0.05)


def test_a_bound_may_be_a_float_and_a_bad_bound_or_seed_is_named(gpu):
    assert set(gpu.xp.random.randint(1.0, 3e0, 200).tolist()) == {1, 2}
    with pytest.raises(neargpu.Unsupported, match="one low and one high"):
        gpu.xp.random.randint(gpu.xp.arange(2), 5)
    for seed, familiar in ((-1, ValueError), (1.5, TypeError)):
        with pytest.raises(neargpu.BadInput, match="is not a seed") as raised:
            gpu.xp.random.seed(seed)
        assert isinstance(raised.value, familiar)


def test_integers_choices_and_shuffles(gpu):
    generator, a = gpu.xp.random.default_rng(0), gpu.xp.arange(50)
    assert set(generator.integers(1, 3, 200, endpoint=True).tolist()) == {1, 2, 3}
    assert set(gpu.xp.random.randint(2, size=200).tolist()) == {0, 1}
    assert generator.choice([5, 6, 7], 9, p=[0, 1, 0]).tolist() == [6] * 9
    assert sorted(generator.choice(50, 50, replace=False).tolist()) == [*range(50)]
    generator.shuffle(a)
    assert sorted(a.tolist()) == [*range(50)] != a.tolist()
    halves = generator.random(100_000, np.float16)
    assert halves.dtype == np.float16 and halves.max() < 1
