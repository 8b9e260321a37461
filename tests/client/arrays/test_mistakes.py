"""A call that NumPy refuses is refused at its line, and leaves the data alone."""

import numpy as np
import pytest

from testbed.differential.__main__ import run
from testbed.effort import turns

MISTAKES = [
    ("uint8", "a *= 0.5"),
    ("uint8", "a += 300"),
    ("int8", "a[0] = 300"),
    ("int32", "a[a > 3] = float('nan')"),
    ("float32", "a[:] = 1j"),
    ("float32", "a[a > 3] = a[0]"),
    ("float32", "a[a[:2] > 3] = 0"),
    ("float32", "xp.bitwise_or.at(a, [0], a[:1])"),
    ("float32", "xp.fill_diagonal(a[0], 1)"),
    ("float32", "xp.putmask(a, a[0] > 1, 0)"),
    ("float32", "a.put([16], 0)"),
    ("float32", "a.partition(4)"),
]
# CuPy wraps these indices around, and gives 0 for this power.
ON_THE_CPU = [("float32", "a[[0, 4]] = 0"), ("float32", "a.take([-5], 1)"), ("int64", "a **= -1")]


@pytest.mark.parametrize(("dtype", "mistake"), MISTAKES + ON_THE_CPU)
def test_a_mistake_is_raised_at_its_line_each_time_and_harms_nothing(gpu, dtype, mistake):
    values = np.arange(16).reshape(4, 4).astype(dtype)
    with pytest.raises((TypeError, ValueError, IndexError, OverflowError)) as native:
        exec(mistake, {"xp": np, "a": values.copy()})
    for _ in range(2 * (gpu.device.kind == "cpu" or (dtype, mistake) in MISTAKES)):
        a = gpu.xp.asarray(values)
        with pytest.raises(next(kind for kind in native.type.__mro__ if kind.__module__ == "builtins")):
            exec(mistake, {"xp": gpu.xp, "a": a})
        assert a.tolist() == values.tolist()


def test_calls_that_only_resemble_mistakes_do_not_wait(gpu):
    a = gpu.xp.ones((300, 2), "uint8")
    before = gpu.report().waits
    a[a / 256 > -1] = 255
    a[[299, -300]] = 0
    a += a > 1000
    assert gpu.report().waits == before and a.sum() == 255 * 596


def test_an_index_that_only_the_lender_finds_wrong_leaves_the_array_alone(machine):
    laptop = machine("laptop")
    laptop.attach_to(machine("den"))
    with laptop.borrow() as gpu:
        a = gpu.xp.arange(4)
        a[a + 1] = 0
        with pytest.raises(IndexError):
            a.get()
        assert a.tolist() == [0, 1, 2, 3]


def test_views_that_cupy_can_write_through_are_writable_on_a_cpu_too(gpu):
    a = gpu.xp.zeros((2, 2))
    a.diagonal()[...] = 1
    gpu.xp.broadcast_to(a[0], (1, 2))[0, 1] = 2
    assert a.tolist() == [[1, 2], [0, 1]]


def test_random_programs_give_numpys_values_and_fail_at_its_lines(pair):
    same, printed = run(pair[1], "arrays", 0, count := turns(300, 2000))
    assert same and f"0 of {count:,} programs differ" in printed, printed
