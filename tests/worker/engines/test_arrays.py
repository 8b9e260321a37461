"""Views, assignment, reductions, products and whole programs give NumPy's answers on every engine."""

import operator

import numpy as np
import pytest

import neargpu

RNG = np.random.default_rng(1)
CUBE = RNG.standard_normal((4, 5, 6), np.float32)
WHOLE = RNG.integers(-9, 9, (4, 5, 6), np.int32)
LINE = np.arange(10, dtype=np.float32)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def test_transfers_keep_every_bit(xp):
    bits = RNG.integers(-(2**31), 2**31, (1200, 1001), np.int32)
    for host in (bits, bits.view(np.float32), bits > 0, bits[:3, :5] > 0):
        there = xp.asarray(host)
        assert there.get().tobytes() == host.tobytes()
        assert there.T[::-1].get().tobytes() == host.T[::-1].tobytes()


def test_creation(check):
    check(
        lambda xp: (
            *(xp.zeros(5), xp.ones((2, 3), "i4"), xp.full((2, 2), 7), xp.full(3, 0.5), xp.full(2, True), xp.zeros(())),
            *(xp.arange(10), xp.arange(9, -4, -3), xp.arange(0, 1, 0.125), xp.linspace(1, 3, 7), xp.linspace(2, 3, 1)),
            *(xp.eye(3, 4, 1), xp.identity(2), xp.asarray([1.5]), xp.asarray([[1, 2]]), xp.zeros_like(xp.arange(3))),
            *(xp.full_like(xp.ones(2), 3), *xp.meshgrid(xp.arange(2), xp.arange(3))),
        )
    )


def test_a_range_keeps_its_digits_near_zero_and_its_ends(check):
    check(lambda xp: [xp.linspace(-1000, 1, 100_000), xp.linspace(1e6, 0, 777), xp.linspace(-3e38, 3e38, 5)])
    check(lambda xp: [xp.arange(-1000.0625, 1, 0.1)[-20:], xp.arange(3.0, 3.0, -1.0)])
    check(lambda xp: xp.linspace(-0.7, 0.9, 1000)[::999], rtol=0)


def test_empty_holds_zeros_even_in_memory_that_was_used(xp):
    assert xp.full(4096, 7.0, "float32").get().all()
    assert not xp.empty(4096, "float32").get().any()


def test_views(check):
    def work(xp, a):
        return (
            *(a[1], a[-1, 2, 3], a[::-1, 1:4:2, ::-2], a[..., None, 2], a[3:1], a.T, a.transpose(1, 0, 2)),
            *(a.reshape(-1, 10), a[:, :, ::2].reshape(2, 2, 15), a.T.reshape(8, 15), a.reshape(6, 20, order="F")),
            *(a[:, ::2].ravel(), a.flatten("F"), a[:1].squeeze(), xp.expand_dims(a[::2, 1], 1), xp.flip(a, 1)),
            *(xp.moveaxis(a, 0, -1), xp.broadcast_to(a[0, 0], (3, 6)), a.diagonal(1), *xp.split(a, 2), xp.rot90(a)),
            *(xp.ascontiguousarray(a.T), xp.asfortranarray(a), a.view("int32"), xp.atleast_2d(a[0, :, 0])),
            (a * 2)[1:, ::-1].T + 1,
        )

    check(work, CUBE)


def test_an_array_shows_how_it_lies_in_memory(xp):
    a = xp.asarray(CUBE)
    assert a[::-1, :, ::2].strides == CUBE[::-1, :, ::2].strides and (a > 0).strides == (CUBE > 0).strides
    assert xp.zeros((2, 3), "float32", "F").flags.fnc and a.flags.c_contiguous
    assert [bool(xp.may_share_memory(a[1], other)) for other in (a[::-1], a[2], a[1] + 0)] == [True, False, False]
    a.shape = (20, 6)
    assert np.array_equal(a.get(), CUBE.reshape(20, 6))
    with pytest.raises(ValueError, match="needs a copy"):
        xp.reshape(a.T, -1, copy=False)


def test_joining_and_repeating(check):
    def work(xp, a, i):
        return (
            *(xp.concatenate([a, i, a[:0]]), xp.concatenate([a, a], None), xp.stack([a, a * 2], -1)),
            *(
                xp.vstack([a[0, 0], a[1, 1]]),
                xp.hstack([a, a]),
                xp.dstack([a[0], a[1]]),
                xp.column_stack([a[0], a[1, :, 0]]),
            ),
            *(
                xp.append(i, i),
                xp.tile(a[0], (2, 1, 3)),
                xp.repeat(i, 2, 1),
                xp.roll(a, 7),
                xp.roll(a, (1, -2), (0, 2)),
            ),
            *(xp.diff(i, 2, 1), xp.tril(a), xp.triu(i, 1), xp.diag(a[0, 0], -1), xp.diag(a[0])),
        )

    check(work, CUBE, WHOLE)


def test_indexing_by_arrays(check):
    def work(xp, a, i):
        return (
            *(a[i], a[:, i], a[i, :, i], a[:, i, i], a[1, :, i], a[..., i], a[i[:, :1], None, i], a[[0, -1]]),
            *(a[a > 0], a[a[:, 0, 0] > 0], a[:, a[0] > 0], (a * 2)[i] + 1, a[i[:0]], *xp.nonzero(a > 1)),
            *(xp.take(a, i), a.take(i, 2), xp.take_along_axis(a, a.argmax(1)[:, None], 1), xp.flatnonzero(i)),
        )

    check(work, CUBE, np.array([[0, -1, 2], [3, 3, -4]], np.int32))


def test_assignment(check):
    def work(xp, a, i):
        a[0] = 1
        a[1, ::2] = i[0, 0]
        a[a < -1] = 0
        a[[2, 3], :, [0, 5]] = a[:2, :, 1]
        a[a > 1] *= 2
        i[i[:, 0, 0] > 0] = -3
        i[..., 1] = a[..., 2] * 3
        i[1:] //= 2
        xp.copyto(a, 5, where=i > 3)
        xp.add(a[0], 1, out=a[3])
        return a, i

    check(work, CUBE, WHOLE)


def test_assignment_between_overlapping_views(check):
    def work(xp, a, b, c, m, order):
        a[1:] = a[:-1]
        b[1:] += b[:-1] * 2
        c[::-1] = c
        m += m.T
        m[:] = m[0] - m
        order[order] = order
        return a, b, c, m, order

    long = np.arange(70_000, dtype=np.float32)
    check(work, long, long, long, floats(300, 300), RNG.permutation(5000).astype(np.int32))


def test_a_result_is_of_its_inputs_as_they_were(check):
    def work(xp, a):
        doubled, picked, copied = a * 2 + 1, a[[1, 2]], a.copy()
        further = doubled * doubled
        a[::2][1:] = -1
        doubled[3:] += 1
        fresh = xp.zeros(4, "float32")
        view, earlier = fresh[1:], fresh + 1
        view += 5
        return a, doubled, picked, copied, further, fresh, earlier

    check(work, LINE)


@pytest.mark.parametrize("name", "sum prod max min mean var std any all argmax argmin".split())
def test_reductions(check, name):
    def work(xp, a):
        reduce = getattr(xp, name)
        several = [] if "arg" in name else [reduce(a, axis=(0, 2))]
        return reduce(a), reduce(a, axis=1, keepdims=True), reduce(a[::-1, :, ::2].T, axis=-1), *several

    whole = np.where(abs(WHOLE) == 8, 2, np.sign(WHOLE) | 1).astype(np.int32) if name == "prod" else WHOLE
    for host in (CUBE, whole, WHOLE > 6):
        check(work, host, rtol=1e-5, atol=1e-6, label=str(host.dtype))


def test_reductions_meet_nan_and_infinity(check):
    def work(xp, a):
        names = "sum max min mean argmax argmin any nansum nanmean ptp count_nonzero".split()
        return [getattr(xp, name)(a, axis=1) for name in names]

    check(work, np.array([[1, np.nan, 3, np.nan], [np.inf, 0, -np.inf, 1], [-np.inf] * 4, [2, 5, 5, 2]], np.float32))


def test_long_reductions_miss_nothing(check):
    """Each is longer than the 65,535 turns after which lavapipe ends a loop."""

    def work(xp, i):
        tall, spiked = i.reshape(-1, 3), i.astype("float32")
        spiked[-2] = 99
        return i.sum(), tall.sum(0), tall.T.sum(1), spiked.argmax(), (spiked % 3).sum(), i.cumsum(), spiked.mean()

    check(work, RNG.integers(0, 9, 600_003, np.int32), rtol=1e-5)


def test_scans_and_norms(check):
    def work(xp, a, i):
        norms = [xp.linalg.norm(a, order, 1) for order in (None, 1, np.inf)]
        return a.cumsum(1), a.cumprod(-1), (i > 0).cumsum(), xp.linalg.norm(a), *norms, i.trace(), a.var(0, ddof=1)

    check(work, CUBE, WHOLE, rtol=1e-5, atol=1e-6)


def test_empty_arrays(check, xp):
    def work(xp, e, a):
        a[:0] = 5
        return e + 1, e.sum(), e.sum(0), e.prod(1), e.max(1), e.all(), e.T @ e, e @ e.T, e.cumsum(0), e.reshape(3, 0), a

    check(work, np.zeros((0, 3), np.float32), LINE)
    with pytest.raises(ValueError, match="zero-size"):
        xp.zeros((0, 3), "float32").max(0).get()


@pytest.mark.parametrize(
    "shapes",
    [
        ((65, 130), (130, 67)),
        ((5, 1), (1, 5)),
        ((2, 1, 9, 17), (3, 17, 70)),
        ((33,), (33, 5)),
        ((2, 40, 33), (33,)),
        ((70_001,), (70_001,)),
        ((6, 70_001), (70_001, 5)),
    ],
    ids=str,
)
def test_matmul(check, shapes):
    # Small whole numbers, so that every order of adding gives the same floats.
    check(lambda xp, a, b: a @ b, *(RNG.integers(-4, 5, shape).astype(np.float32) for shape in shapes), rtol=0)


def test_other_products(check):
    def work(xp, a, i):
        strided = a[0, ::-1] @ a[1].T, (a[0] * 2).T @ a[2]
        others = xp.dot(a, a[0].T), xp.inner(a, a), xp.tensordot(a, a, ([0, 1], [0, 1])), xp.outer(a[0, 0], i[0, 0])
        return *strided, *others, xp.vdot(a, a), i @ i[0].T, (i > 3) @ (i[0].T > 3), i[0] @ a[0].T

    check(work, CUBE, WHOLE, rtol=1e-5, atol=1e-5)


def test_infinity_in_a_product_stays_in_its_row(check):
    a = np.ones((7, 19), np.float32)
    a[2, 18], a[3, 0] = np.inf, np.nan
    check(lambda xp, a, b: a @ b, a, np.ones((19, 9), np.float32))


def test_random_numbers_have_their_distributions_and_follow_their_seed(xp):
    rng, count = xp.random.default_rng(5), 200_000
    error = 5 / count**0.5
    uniform, normal = rng.uniform(2, 4, count).get(), rng.normal(1, 2, count).get()
    assert 2 <= uniform.min() < 2.001 and 3.999 < uniform.max() <= 4 and abs(uniform.mean() - 3) < error
    assert abs(normal.mean() - 1) < 2 * error and abs(normal.std() - 2) < 2 * error
    assert abs((abs(normal - 1) > 4).mean() - 0.0455) < error / 4
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < error
    assert abs(rng.exponential(3, count).get().mean() - 3) < 3 * error
    assert abs(np.bincount(rng.integers(-3, 4, count).get() + 3) / count - 1 / 7).max() < error
    assert sorted(rng.permutation(50).tolist()) == [*range(50)]
    assert len(set(rng.choice(20, 20, replace=False).tolist())) == 20
    first, second = (xp.random.default_rng(9) for _ in range(2))
    assert first.random(5).tolist() == second.random(5).tolist() != second.random(5).tolist()


def test_k_means(check):
    def work(xp, points):
        centres = points[:4].copy()
        for _ in range(5):
            labels = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
            centres = xp.stack([points[labels == k].mean(0) for k in range(4)])
        return labels, centres

    check(work, floats(400, 3) + np.tile(np.eye(4, 3, dtype=np.float32) * 12, (100, 1)), rtol=1e-5, atol=1e-5)


def test_training_a_small_network(check):
    def work(xp, x, labels, first, second):
        rows = xp.arange(len(x))
        for _ in range(10):
            hidden = xp.tanh(x @ first)
            scores = hidden @ second
            odds = xp.exp(scores - scores.max(1, keepdims=True))
            odds /= odds.sum(1, keepdims=True)
            loss = -xp.log(odds[rows, labels]).mean()
            odds[rows, labels] -= 1
            first -= 0.005 * (x.T @ ((odds @ second.T) * (1 - hidden**2)))
            second -= 0.005 * (hidden.T @ odds)
        return loss, first, second

    check(work, floats(64, 10), RNG.integers(0, 5, 64, np.int32), floats(10, 16), floats(16, 5), rtol=1e-4, atol=1e-5)


def test_memory_counts_a_view_with_its_array_and_is_given_back(lease, xp):
    before = lease.memory_used()
    view = (xp.ones(2**18, "float32") * 2)[:10]
    assert lease.memory_used() - before == 2**20
    del view
    assert lease.memory_used() == before


def test_a_number_that_does_not_fit_is_refused_at_its_line_and_harms_nothing(xp):
    counts = xp.arange(3, dtype="int32")
    for change in (operator.iadd, operator.imul, lambda a, number: a.fill(number)):
        change(counts.copy(), 1)
        with pytest.raises(OverflowError):
            change(counts, 2**40)
    assert counts.tolist() == [0, 1, 2]


def test_a_failure_poisons_what_it_flows_into_and_nothing_else(xp):
    sound = xp.arange(3) + 1
    unrepeatable = xp.zeros(3, "int32")
    unrepeatable += xp.random.normal(0, -1.0, 3).astype("int32")
    for array in (unrepeatable, unrepeatable[1:] * 2):
        with pytest.raises(ValueError, match=r"random\.normal") as caught:
            array.get()
        assert isinstance(caught.value, neargpu.Error)
    assert sound.tolist() == [1, 2, 3]


def random_program(seed, steps):
    """Makes, views, overwrites and drops arrays in a random order. Integers, so that any difference is a fault."""

    def view(rng, a):
        start = int(rng.integers(3))
        choices = [a, a, a, a.T, a[::-1], a[:, ::-1], a[start][None][[0] * 4], a[:, [start, -1, 0, 2]]]
        return choices[rng.integers(len(choices))]

    def work(xp, *arrays):
        rng, live = np.random.default_rng(seed), list(arrays)
        for _ in range(steps):
            a, b = (view(rng, live[at]) for at in rng.integers(len(live), size=2))
            match rng.integers(9):
                case 0:
                    a += b
                case 1:
                    a[1:] = b[:-1] * 3
                case 2:
                    a[b > a] = 7
                case 3:
                    live.append(b - a.sum(0, dtype="int32"))
                case 4:
                    live.append(a)
                case _:
                    live.append((a ^ b) + 1)
            if len(live) > 6:
                del live[rng.integers(len(live))]
        return live

    return work


def test_a_random_program(check):
    check(random_program(0, 80), *RNG.integers(-99, 99, (3, 4, 4), np.int32))
