"""Every allowlisted operation, through a real lease, against NumPy."""

import re
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import neargpu
from neargpu.protocol.ops.arrays import DTYPES
from neargpu.protocol.ops.operations import OPERATIONS
from testbed.effort import turns

RANDOM = np.random.default_rng(0)
SQUARE = RANDOM.random((4, 4))
HOST = {
    "a": RANDOM.random((3, 4)),
    "b": RANDOM.random((4, 2)).astype(np.float32),
    "t": RANDOM.random((2, 3, 4)).astype(np.float32),
    "v": RANDOM.random(4),
    "c": RANDOM.random((3, 4)) + 1j * RANDOM.random((3, 4)),
    "i": RANDOM.integers(1, 3, (3, 4)),
    "k": np.array([2, 0, 1, 2]),
    "m": RANDOM.random((3, 4)) > 0.5,
    "s": SQUARE @ SQUARE.T + np.eye(4),
    "z": np.array(0.5),
}

ON_INTEGERS = "bitwise_count bitwise_invert bitwise_not invert bitwise_and bitwise_left_shift bitwise_or gcd lcm"
ON_INTEGERS += " bitwise_right_shift bitwise_xor left_shift right_shift"
UFUNCS = [
    f"xp.{name}({', '.join((['i', 'k'] if name in ON_INTEGERS.split() else ['a', 'k'])[: len(operation.required)])})"
    for name, operation in OPERATIONS.items()
    if "casting" in operation.marks and operation.family == "elementwise"
]
REDUCTIONS = [
    f"xp.{name}(t{options})"
    for name, operation in OPERATIONS.items()
    if operation.family == "reduction"
    for options in ["", ", axis=-2", *[", axis=1, keepdims=True"] * ("keepdims" in operation.marks)]
]


def transform_input(name, options):
    """A transform to real values gets a true half spectrum: for any other, libraries may differ."""
    if to_real := re.fullmatch(r"fft\.(?:irfft(.?)|hfft)", name):
        return f"xp.fft.rfft{to_real[1] or ''}(a{options})"
    return "t" if re.match(r"fft\.(rfft|ihfft)", name) else "c"


TRANSFORMS = [
    f"xp.{name}({transform_input(name, options)}{options})"
    for name, operation in OPERATIONS.items()
    if operation.family == "fft"
    for options in (["", ", 5, 0, 'ortho'"] if "n" in operation.marks else ["", ", s=(5, 6), axes=(1, 0)"])
]
# These must not wait. Each is an expression, or statements and then an expression.
PREDICTED = """
    xp.frexp(a) | xp.modf(a) | xp.sinc(a) | xp.i0(a) | xp.isneginf(a) | xp.isposinf(a) | xp.isreal(c) | xp.iscomplex(c)
    xp.divmod(a, 0.25) | xp.angle(c, deg=True) | xp.round(a, 2) | xp.around(a) | xp.clip(a, 0.2, v) | a.clip(max=0.5)
    xp.where(m, a, 0) | xp.where(m, 1.0, b[0, 0]) | xp.isclose(a, v, atol=0.3) | xp.nan_to_num(xp.log(a - 0.5), nan=7.0)
    xp.sqrt(2.0) | xp.add(i, 1, dtype=xp.float32) | xp.negative(a, a); a | xp.exp(v, out=a); a
    t.sum((0, 2)) | i.mean() | m.sum() | t.std(ddof=1) | xp.sum(t, 0, xp.float64) | xp.max(a, axis=0, out=v); v
    xp.average(a, 1, v) | xp.linalg.norm(a, 2) | xp.linalg.norm(t, 1, (1, 2)) | xp.sum(a, out=v[1, ...]); v
    xp.cumsum(a) | xp.cumprod(a, 0) | xp.nancumsum(a, 1) | xp.nancumprod(v) | xp.sort(a, None) | xp.argsort(a, axis=0)
    xp.partition(v, 2)[2] | xp.argpartition(v, 1)[1] | a.sort(); a | xp.copy(a) | xp.astype(a * 9, 'int8')
    xp.empty_like(a).shape | xp.ones_like(a, 'i4') | xp.zeros_like(a, shape=5) | xp.full_like(i, 2.5)
    xp.roll(a, (1, 2), (0, 1)) | xp.tril(t) | xp.triu(a, 1) | xp.fft.fftshift(a) | xp.fft.ifftshift(a, 0)
    a[1] | a[-1, 2] | a[::-1, None, 1:3] | t[..., 0] | a[i[0], k] | t[:, k, 1] | t[[1, 0], :, [3, 2]] | a[[]] | z[()]
    xp.reshape(t, (4, -1)) | a.reshape(2, 6, order='F') | xp.ravel(a.T) | a.T.flatten() | a.view('int64') | t.mT
    xp.ascontiguousarray(a.T) | xp.asfortranarray(a, 'f4') | xp.transpose(t, (1, 2, 0)) | xp.permute_dims(t)
    t.transpose(2, 0, 1) | xp.swapaxes(t, 0, 1) | xp.moveaxis(t, 0, -1) | xp.squeeze(a[:1]) | xp.flip(t, 1)
    xp.expand_dims(a, (0, 2)) | xp.broadcast_to(v, (2, 4)) | xp.diagonal(t, 1, 1, 2) | xp.rot90(a) | xp.real(c)
    xp.imag(c) | a.imag | xp.fliplr(a) | xp.flipud(a) | xp.matrix_transpose(t) | xp.split(a, 2, 1)
    xp.array_split(v, 3) | xp.hsplit(a, [1]) | xp.vsplit(a, 3) | xp.dsplit(t, 2) | xp.atleast_1d(z)
    xp.atleast_2d(v, z) | xp.atleast_3d(a) | xp.broadcast_arrays(a, v) | a[1:, ::2] = 5; a | a[m] = 0; a
    a[[2, 0], 1] = v[:2]; a | a[0] = [1, 2, 3, 4]; a | a[1:] += v; a | c.imag = a; c
    xp.copyto(a, v, where=m); a | xp.fill_diagonal(a, 9); a | xp.put(a, [0, 5], [7, 8]); a | a.fill(3); a | a @= s; a
    xp.put_along_axis(a, i[:, :1], 9.0, 1); a | w = a.T[1]; w *= 2; a | w = a.reshape(-1); a += 1; w
    w = a[k]; w += 1; a | xp.empty((2, 3)).shape | xp.ones(3, bool) | xp.zeros(()) | xp.full((2, 2), 7) | xp.full(4, v)
    xp.full(2, 2**63) | xp.full(2, 1j) | xp.eye(3, 4, 1) | xp.tri(3) | xp.identity(2, 'i2') | xp.arange(5)
    xp.arange(1, 2, 0.1) | xp.arange(5, 0, -2, 'f4') | xp.arange(3, 0) | xp.linspace(0, 1, 7, False)
    xp.linspace(np.float32(0), 1, 3) | xp.logspace(np.float32(0), 2, 3) | xp.linspace(np.int8(0), 1, 3)
    w = a.astype(float, 'C', copy=False); w += 1; a | w = a.astype(float, 'F', copy=False); w += 1; a
    xp.linspace(0, 1j, 3) | xp.logspace(0, 2, 3) | xp.bartlett(5) | xp.blackman(5) | xp.hamming(5) | xp.hanning(0)
    xp.fft.fftfreq(6, 0.1) | xp.fft.rfftfreq(7) | xp.array([v, v * 2]) | xp.array([[z, 1], [2, 3]])
    xp.array(3, ndmin=2) | w = xp.array(a); w += 1; a | xp.matmul(t, b) | v @ b | a @ v | v @ v | xp.dot(t, b)
    xp.dot(z, a) | xp.outer(a, v) | xp.inner(t, a) | xp.vdot(c, a) | xp.kron(a, v)
    xp.tensordot(t, a) | xp.tensordot(t, b, ([2], [0])) | xp.einsum('ij,jk', a, b) | xp.einsum('...j,j->j...', t, v)
    xp.einsum('ii', s) | xp.concatenate([a, i], 1) | xp.concat((a, v), axis=None) | xp.concatenate(t)
    xp.stack([a, a], -1) | xp.hstack([v, z]) | xp.hstack([a, a]) | xp.vstack([a, v]) | xp.dstack([a, a])
    xp.column_stack([v, b]) | xp.linalg.cholesky(s) | xp.linalg.inv(s) | xp.linalg.det(s)
    xp.linalg.slogdet(s).logabsdet | xp.linalg.pinv(a) | xp.linalg.matrix_power(s, 3)
    xp.linalg.solve(s, v) | xp.linalg.solve(s, b) | xp.linalg.eigh(s).eigenvalues | abs(xp.linalg.eigh(s)[1])
    xp.linalg.eigvalsh(s) | q, r = xp.linalg.qr(b); q @ r | abs(xp.linalg.qr(b, 'r'))
    xp.linalg.qr(b, 'complete').Q.shape | xp.linalg.svd(t, compute_uv=False)
    u, d, w = xp.linalg.svd(a, False); u * d @ w | [part.shape for part in xp.linalg.svd(a)]
    xp.take(a, k, 1) | xp.take(a, 5) | xp.take_along_axis(a, i[:, :2], 1) | xp.tile(a, (2, 1, 2)) | xp.repeat(a, 2, 0)
    a.repeat(2) | xp.diag(v, -1) | xp.diag(a) | xp.trace(t) | xp.diff(a, 2)
    xp.pad(a, ((1, 0), (2, 3)), constant_values=4) | xp.pad(v, 2, 'reflect') | xp.searchsorted(xp.sort(v), a)
    xp.interp(a, xp.sort(v), v) | xp.meshgrid(v, a[:, 0]) | xp.meshgrid(v, a[:, 0], indexing='ij')
    xp.allclose(a, a) | xp.array_equal(a, i) | xp.result_type(b, 'i1') | xp.finfo(b.dtype).eps
    (xp.ndim(t), xp.size(t), t.nbytes, len(t)) | b * 2.0 | b * np.float64(2) | np.float32(2) * i | 2 ** i | 1 / i
    7 // i | 7 % i | -a | +a | abs(c) | ~m | m ^ m[0] | i << 2 | b * 1j | a < v | 0.5 >= a | i == 1 | i != 1.0
    i + True | divmod(i, 2) | a + [1, 2, 3, 4] | xp.copysign(a, -0.0) | xp.copysign(a, 0.0)
"""
# Forms that CuPy by itself refuses or gets wrong.
PREDICTED += """\
    v[1:] = v[:-1]; v | v[[3, 0, 2, 1]] = v; v | xp.copyto(v[1:], v[:-1]); v | a[:] = a[::-1]; a | k[k] = k * 0; k
    s[...] = s.T; s | xp.matmul(s, s, out=s) | xp.cumsum(v[::-1], out=v) | xp.interp(a[:, 0], xp.sort(v), v)
    xp.sort(v, kind='quicksort') | xp.argsort(k, kind='mergesort') | xp.linalg.solve(xp.stack([s, s * 2]), b)
    xp.linalg.pinv(a, rcond=None) | xp.expand_dims(a, [0, 1]) | xp.ones_like(a, shape=()) | xp.zeros_like(i, shape=0)
    xp.full_like(i, 3, shape=[2, 1]) | xp.clip(i.astype('u1'), -5, 300)
"""
PREDICTED += """\
    xp.isin(k, i) | xp.append(a, v) | xp.append(a, i, 1) | xp.digitize(a, xp.sort(v)) | xp.polyval(v, a)
    w = xp.zeros(2, 'u8'); w[:] = [2**63 + 1, 1]; w | k[:2] = [2**60 + 1, 1.0]; k
    xp.put(k, [0, 1], [2**60 + 1, 1.0]); k
    w = xp.asarray(np.asfortranarray(np.ones((2, 3)))); w.T.ravel()[1] = 5; w
"""
# Made of other calls, for the array API standard or for NumPy's sake.
PREDICTED += """\
    xp.fix(a * -5) | xp.rollaxis(t, 2) | xp.kaiser(5, 2.0) | xp.putmask(a, m, v); a | xp.place(a, m, v); a
    xp.add.at(v, k, 1); v | w = i.astype('i4'); xp.subtract.at(w, (k, 0), 1); w | xp.maximum.at(v, k, a[0]); v
    xp.minimum.at(a, k, 0.5); a | xp.bitwise_and.at(k, [0], 1); k | xp.bitwise_or.at(k, [1, 1], [4, 8]); k
    xp.bitwise_xor.at(k, [2, 2], 3); k | xp.add.reduce(a) | xp.maximum.reduce(a, 1) | xp.multiply.accumulate(a, 1)
    xp.subtract.outer(a, v) | xp.unstack(t, axis=1) | xp.count_nonzero(m, 1, keepdims=True)
    xp.var(a, correction=1) | xp.argsort(k, stable=True) | xp.cumulative_sum(a, axis=1, include_initial=True)
    xp.cumulative_prod(v) | xp.clip(a) | xp.linalg.outer(v, v) | xp.linalg.trace(t, offset=1)
    xp.linalg.diagonal(t) | xp.linalg.matrix_rank(t, rtol=0.3) | xp.linalg.matrix_norm(t, ord=1)
    xp.linalg.svdvals(a) | xp.linspace(0, 1, 5, retstep=True) | a.partition(1); a[:, 1]
    xp.linalg.vector_norm(i, axis=(1, 0), keepdims=True) | xp.vecdot(i, k) | xp.linalg.cholesky(s, upper=True)
    w = xp.reshape(a, -1, copy=True); w += 1; a | xp.select([m, a > 0.5], [a, -a], 7) | xp.mgrid[0:3, 0:1:3j]
    xp.ogrid[:2, :3] | xp.r_[v, 1, 2:5] | xp.c_[v, v] | xp.r_[b[0], 1.0]
    xp.apply_along_axis(lambda row: row[:2], 1, t) | xp.apply_over_axes(xp.sum, t, [0, 2]) | a.flat[5]
    a.T.flat[1:3] | a.T.flat[::5] = 0; a
"""
PREDICTED += """\
    xp.linspace(t.min(), t.max(), 5) | xp.linspace(k[:1], k[:1] * 25, 49, dtype=int)
    xp.linspace(-v, 9, 4, False, axis=1) | xp.linspace(k * -3, 0, 5, dtype='i2') | xp.c_[t, t]
    w = a / 0; xp.nan_to_num(w, False, posinf=2); w | xp.meshgrid(v, k, copy=False)
    v[k[:2]] = np.array([8.0, 9]); v | xp.put(v, [5], 1, 'wrap'); v
"""
# The shape of each of these depends on the data, or is rare enough to be left to the lender.
WAITING = """
    xp.tril_indices(3, -1) | xp.triu_indices(2, 0, 3) | xp.diag_indices(2) | xp.indices((2, 3)) | a[xp.ix_(k, k)]
    xp.histogram2d(v, v, 2) | xp.histogram2d(v, v, [xp.sort(v), xp.sort(v)], weights=v)
    a[m] | a[True] | xp.nonzero(m) | xp.where(m) | xp.flatnonzero(m) | xp.argwhere(m) | xp.unique(i, return_counts=True)
    a.view('f4') | xp.bincount(k, v) | xp.histogram(a, 3, (0, 1)) | xp.histogram(a, xp.sort(v))
    xp.union1d(k, i) | xp.intersect1d(k, i) | xp.setdiff1d(k, i)
    xp.percentile(a, [10, 50], 1) | xp.quantile(a, 0.5) | xp.cov(a) | xp.corrcoef(a)
    xp.gradient(a) | xp.gradient([1.0, 2, 4]) | xp.trapezoid(a) | xp.unravel_index(k, (2, 2)) | xp.lexsort(a)
    xp.polyfit(v, v * v, 1) | xp.vander(v) | xp.linalg.lstsq(b, v, rcond=None)[0] | xp.linalg.matrix_rank(a)
    xp.linalg.cond(s) | xp.sort(xp.linalg.eig(s).eigenvalues.real) | xp.sort(xp.linalg.eigvals(s).real)
    xp.cross(a[:, :3], v[:3]) | xp.convolve(v, v) | xp.correlate(v, v, 'same')
    xp.diagflat(v) | xp.repeat(v, [1, 0, 2, 1]) | xp.diff(v, prepend=0.0) | a[: k[0]]
    xp.zeros(k[0]) | xp.setxor1d(k, i) | xp.sort_complex(c) | xp.sort(xp.roots(xp.array([1.0, -3, 2])))
    xp.linalg.tensorinv(s, 1) | xp.linalg.tensorsolve(s, v) | xp.compress(m[0], a, 1) | xp.extract(m, a) | xp.ediff1d(a)
    xp.resize(v, (3, 3)) | xp.trim_zeros(k[1:]) | xp.real_if_close(a + 0j) | xp.unwrap(v * 9) | xp.packbits(m)
    xp.unpackbits(i.astype('u1')) | xp.ravel_multi_index((k, k), (3, 3)) | xp.array_equiv(a, v) | xp.polyadd(v, k)
    xp.may_share_memory(a, a.T) | xp.shares_memory(a[0], a[1]) | xp.polymul(v, v) | xp.polysub(v, k)
    xp.add.reduceat(a, [0, 2], 1) | xp.delete(a, [0, -1]) | xp.gradient(a, 0.5, xp.sort(v)) | xp.unique_all(i)
    xp.piecewise(a, [a < 0.3, a > 0.6], [0, lambda x: -x, 5]) | xp.tril_indices_from(a, 1) | xp.mask_indices(3, xp.triu)
    xp.fromfunction(lambda y, x: y - x, (2, 3)) | a.T.strides | w = a[1:]; w.shape = 8; w | xp.choose(i - 1, t)
    [(w.flags.c_contiguous, w.flags['F']) for w in (a, a.T, a[:1], a[:, ::2], z)] | xp.delete(a, 1, 1)
"""


def cases(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(" | ")]


def evaluate(case, xp, host=HOST):
    names = {
        "xp": xp,
        "np": np,
        **{name: xp.array(value) for name, value in host.items() if re.search(rf"\b{name}\b", case)},
    }
    statements, _, expression = case.rpartition("; ")
    with warnings.catch_warnings(action="ignore"):
        exec(statements, names)
        return eval(expression, names)


def assert_equal(result, expected, gpu):
    if isinstance(result, gpu.xp.ndarray):
        expected = np.asarray(expected)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        if gpu.device.kind == "cpu" or expected.dtype.kind in "biu":
            np.testing.assert_array_equal(result.get(), expected)
        else:  # a GPU rounds differently, and some inputs are float32
            np.testing.assert_allclose(
                result.get(), expected, rtol=max(1e-4, 8 * np.finfo(expected.dtype).eps), atol=1e-5
            )
    elif isinstance(expected, tuple | list):
        assert len(result) == len(expected)
        for one, other in zip(result, expected, strict=True):
            assert_equal(one, other, gpu)
    else:
        assert not isinstance(expected, np.ndarray) and result == expected


@pytest.mark.parametrize("case", UFUNCS + REDUCTIONS + TRANSFORMS + cases(PREDICTED))
def test_ordinary_operations_equal_numpy_and_do_not_wait(gpu, case):
    waits = gpu.report().waits
    result = evaluate(case, gpu.xp)
    assert gpu.report().waits == waits
    assert_equal(result, evaluate(case, np), gpu)


@pytest.mark.parametrize("case", cases(WAITING))
def test_data_dependent_operations_equal_numpy(gpu, case):
    assert_equal(evaluate(case, gpu.xp), evaluate(case, np), gpu)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_a_python_number_and_an_empty_list_take_the_dtype_that_they_need(gpu, dtype):
    def changed(xp):
        a = xp.asarray([-1, 2, 3], dtype)
        xp.putmask(a, a < 0, 7.5)
        xp.place(a, a == 2, 0)
        xp.put(a, [], 0)
        return a.tolist()

    assert changed(gpu.xp) == changed(np)


def test_every_allowlisted_operation_has_a_case():
    covered = set(re.findall(r"xp\.([\w.]+)\(", " ".join([*UFUNCS, *REDUCTIONS, *TRANSFORMS, PREDICTED, WAITING])))
    elsewhere = {name for name in OPERATIONS if name.startswith(("random.", "scipy.", "exact."))}
    elsewhere |= {"getitem", "setitem", "view", "flatten"}
    assert set(OPERATIONS) - covered - elsewhere == set()


# Each is tried on arrays of any shape and dtype, so most calls are wrong in some way.
ANY_SHAPE = """
    x + y | x / y | x & y | x < y | x * 2.5 | x - 1 | xp.where(x, y, 0) | xp.maximum(x, y) | xp.sqrt(x) | x += y; x
    xp.add(x, 1, out=y) | x.sum(n) | x.mean((0, n)) | x.max(n, keepdims=True) | x.argmin(n) | x.var() | xp.median(x, n)
    xp.cumsum(x, n) | xp.sort(x, n) | x.any(n) | x @ y | xp.dot(x, y) | xp.inner(x, y) | xp.outer(x, y) | xp.kron(x, y)
    xp.vdot(x, y) | xp.tensordot(x, y, 1) | xp.einsum('...i,i...', x, y) | xp.concatenate([x, y], n)
    xp.stack([x, y], n) | xp.hstack([x, y]) | xp.vstack([x, y]) | xp.dstack([x, y]) | xp.column_stack([x, y])
    x.reshape(n, 2) | x.ravel() | xp.squeeze(x, n) | xp.tile(x, (2, 1)) | xp.repeat(x, 2, n) | xp.diag(x, n)
    xp.trace(x) | xp.diff(x, axis=n) | xp.roll(x, 1, n) | xp.tril(x) | xp.pad(x, 1) | xp.take(x, [0], n)
    xp.ascontiguousarray(x) | x.imag | x[n] = y; x | x[..., [0]] = y; x | xp.fft.fft(x, axis=n) | xp.fft.irfft(x)
    xp.fft.rfftn(x) | xp.fft.irfft2(x) | xp.fft.fftn(x) | xp.linalg.det(x) | xp.linalg.svd(x) | xp.linalg.qr(x)
    xp.linalg.solve(x, y) | xp.linalg.norm(x, axis=n) | xp.linalg.pinv(x) | xp.meshgrid(x, y) | xp.full(x.shape, y)
    xp.round(x) | xp.clip(x, y, 2)
"""
ARRAYS = st.builds(
    lambda shape, dtype: (np.arange(np.prod(shape, dtype=int)) ** 2 % 7).reshape(shape).astype(dtype),
    st.lists(st.sampled_from([2, 2, 3, 1, 0]), max_size=3),
    st.sampled_from(list(DTYPES)),
)


@pytest.fixture(scope="module")
def cpu(lasting_machine):
    lender, laptop = lasting_machine("lender"), lasting_machine("borrower")
    laptop.attach_to(lender)
    with laptop.borrow() as cpu:
        yield cpu


@pytest.mark.parametrize("case", cases(ANY_SHAPE))
@settings(max_examples=turns(25, 120))
@given(x=ARRAYS, y=ARRAYS, n=st.integers(-2, 2))
def test_predictions_agree_with_numpy_on_results_and_on_errors(cpu, case, x, y, n):
    case, host = re.sub(r"\bn\b", str(n), case), {"x": x, "y": y}
    try:
        expected = evaluate(case, np, host)
    except (ValueError, TypeError, IndexError, ZeroDivisionError):
        with pytest.raises(neargpu.OperationFailed):
            evaluate(case, cpu.xp, host)
            cpu.synchronize()
    else:
        assert_equal(evaluate(case, cpu.xp, host), expected, cpu)


@given(st.data())
def test_any_mix_of_slices_and_index_arrays_equals_numpy(gpu, data):
    host = np.arange(120).reshape(2, 3, 4, 5)
    parts = st.sampled_from([0, -1, slice(None), slice(1, 1), slice(None, None, -2), [1, 0], [[0], [1], [0]]])
    index = data.draw(st.lists(parts, max_size=4))
    for extra in data.draw(st.sets(st.sampled_from(["new", "rest"]))):
        index.insert(data.draw(st.integers(0, len(index))), None if extra == "new" else ...)
    waits = gpu.report().waits
    result = gpu.xp.asarray(host)[tuple(index)]
    assert gpu.report().waits == waits
    assert_equal(result, host[tuple(index)], gpu)
