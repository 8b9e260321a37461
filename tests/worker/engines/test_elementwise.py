"""Elementwise operations give NumPy's answers on every engine, at the edges of float32 and int32 too."""

import numpy as np
import pytest

from neargpu.protocol.ops.webgpu import UFUNCS

RNG = np.random.default_rng(0)
TINIEST = 2 * float(np.finfo(np.float32).tiny)  # a GPU may flush what is smaller to zero

EDGES = [0, 1e-20, 1e-5, 0.1, 0.5, 0.99999, 1, 1.00001, 2, 2.5, 3, 7, 20, 88.5, 89.3, 104, 1e4, 1e10, 1e30, np.inf]
SPECIAL = np.array([*EDGES, *(-float(edge) for edge in EDGES), np.nan], np.float32)
SPREAD = RNG.choice([-1, 1], 3000) * 10 ** RNG.uniform(-4, 4, 3000)
FLOATS = np.concatenate([SPECIAL, RNG.uniform(-2, 2, 1000), SPREAD, [3e38, -3e38]]).astype(np.float32)
FEWER_FLOATS = np.concatenate([SPECIAL, RNG.uniform(-9, 9, 60)]).astype(np.float32)
INTEGERS = np.array([0, 1, -1, 2, -2, 3, -3, 7, -7, 31, 32, 33, 1000, 2**24 + 1, 2**31 - 1, -(2**31)], np.int32)
BOOLEANS = np.array([False, True])

DISTINCT = sorted({getattr(np, name).__name__ for name in UFUNCS})
# By CuPy's source, these rest on floor(x / y), or leave a case to the hardware. docs/arrays.md says so.
CUPY_DIFFERS = {"floor_divide": "f", "remainder": "f", "left_shift": "i", "right_shift": "i"}


def takes(name, kind):
    return any(loop.startswith(kind * getattr(np, name).nin) for loop in getattr(np, name).types)


def operands(name, values, others=None):
    if getattr(np, name).nin == 1:
        return (values,)
    return (values if others is None else others)[:, None], (values if others is None else others)[None, :]


@pytest.mark.parametrize("name", [name for name in DISTINCT if takes(name, "f")])
def test_float_functions(check, lease, name):
    hosts = operands(name, FLOATS, FEWER_FLOATS)
    if lease.kind == "cupy" and CUPY_DIFFERS.get(name) == "f":
        hosts = operands(name, np.array([-7, -2.5, -2, 0.5, 2, 3, 20], np.float32))
    # Near its zero, logaddexp is the difference of two rounded numbers.
    atol = 2e-7 if name == "logaddexp" else TINIEST
    check(lambda xp, *x: getattr(xp, name)(*x), *hosts, rtol=6e-7, atol=atol)


def test_integer_functions(check, lease):
    for name in (name for name in DISTINCT if takes(name, "i")):
        hosts = operands(name, INTEGERS)
        if name == "power" or (lease.kind == "cupy" and CUPY_DIFFERS.get(name) == "i"):
            hosts = hosts[0], np.array([[0, 1, 2, 5, 31]], np.int32)
        check(lambda xp, *x, name=name: getattr(xp, name)(*x), *hosts, label=name)


def test_boolean_functions(check):
    for name in (name for name in DISTINCT if takes(name, "?")):
        check(lambda xp, *x, name=name: getattr(xp, name)(*x), *operands(name, BOOLEANS), label=name)


def test_signs_of_zero_are_kept(check):
    zeros = np.array([0.0, -0.0], np.float32)
    check(lambda xp, z: [xp.signbit(x) for x in (-z, abs(z), xp.sqrt(z), xp.sin(z), xp.tanh(z), z * -3, z**3)], zeros)


def test_mixed_dtypes_and_numbers_promote(check):
    def work(xp, f, i, b):
        return f + i, i / 2, i // 2, i * 1.5, b + 1, b * f, 2 - i, 2.0**i, i**2, f**2, (-f) ** 3, i > 1.5, ~b, f**0.5

    check(work, np.array([1.5, -2, 9], np.float32), np.array([3, -5, 0], np.int32), np.array([True, False, True]))


def test_a_chain_rounds_each_step_as_numpy_does(check):
    def work(xp, x, y):
        return (x + y) - y, x - x, x * 0, x / x, x * x - y, (x * 1e30) * 1e-30

    x = np.array([1, 1 + 2**-12, np.inf, np.nan, 0, 1e10], np.float32)
    check(work, x, np.array([1e10, 1, 1, 1, 1, 1], np.float32), rtol=2e-7)


def test_choosing_and_converting(check):
    def work(xp, x, i):
        return (
            xp.where(x > 0, x, 0),
            xp.where(i, 1, i),
            xp.clip(x, -1, 2),
            i.clip(None, 3),
            xp.nan_to_num(x, nan=5),
            x.astype(bool),
            i.astype("float32"),
            xp.clip(xp.nan_to_num(x), -1e9, 1e9).astype("int32"),
            xp.isclose(x, x * 1.000001),
            xp.allclose(x, x, equal_nan=True),
            xp.array_equal(i, i + 1),
            xp.round(x.clip(-100, 100), 1),
            xp.round(i // 4, -1),
            xp.reciprocal(x),
            *divmod(i, 7),
        )

    check(work, SPECIAL, INTEGERS)


def test_broadcasting(check):
    shapes = [(4, 1, 3), (5, 1), (), (1, 1, 1, 3)]
    check(lambda xp, a, b, c, d: a * b + c - d, *(RNG.standard_normal(shape, np.float32) for shape in shapes))


def test_a_long_chain_over_many_arrays(check):
    def work(xp, *arrays):
        total = arrays[0]
        for step in range(120):
            total = total * 0.5 + arrays[step % len(arrays)]
        return total

    check(work, *RNG.standard_normal((12, 50), np.float32))


def test_a_function_of_integers_drops_its_fraction_whatever_it_is_stored_in(check):
    def work(xp, whole, real):
        return xp.power(real, 2, dtype="int32", casting="unsafe"), xp.reciprocal(whole, out=real)

    check(work, np.int32([-2, -1, 1, 3]), np.float32([-2.5, 0.5, 1.5, 3.75]))
