"""Every function of `cupyx.scipy`, through a real lease, against SciPy."""

import functools
import re
import warnings

import numpy as np
import pytest

import neargpu
from neargpu.api import actions
from neargpu.protocol.ops.operations import OPERATIONS

scipy = pytest.importorskip("scipy")

RANDOM = np.random.default_rng(0)
HOST = {
    "im": RANDOM.random((9, 12)).astype(np.float32),
    "w": RANDOM.random((3, 3)).astype(np.float32),
    "m": RANDOM.random((9, 12)) > 0.45,
    "labels": np.repeat([[0, 1, 1, 3]], 27, 1).reshape(9, 12),
    "x": RANDOM.standard_normal(300),
    "v": np.sort(RANDOM.random(5)) * 0.8 + 0.1,
    "s": RANDOM.random((4, 4)) + 4 * np.eye(4),
    "b": np.array([0.2, 0.3, 0.1]),
    "a": np.array([1.0, -0.5, 0.2]),
    "sos": np.array([[0.2, 0.3, 0.1, 1, -0.5, 0.2]]),
    "k": np.array([1, 3]),
}
# By the name of a required parameter, for the families whose functions are all called alike.
USUAL = {"weights": "w", "sigma": "1.5", "size": "3", "percentile": "30", "rank": "2", "shift": "0.5", "M": "8"}
SPECIAL = {"bdtr": "2, 5, v", "expn": "2, v", "yn": "2, v", "zeta": "v + 1, v", "lpmv": "1, 2, v"}
SPECIAL |= dict.fromkeys(("bdtrc", "bdtri", "nbdtr", "nbdtrc", "nbdtri"), "2, 5, v") | {"pdtri": "2, v"}


def usual_call(name, operation):
    if operation.family == "special":
        return SPECIAL.get(name.rpartition(".")[2]) or ", ".join(["v"] * len(operation.required))
    if operation.family in ("image_like", "mask_like"):
        rest = [USUAL[each] + "[0]" * (each == "weights" and "1d" in name) for each in operation.required[1:]]
        return ", ".join(
            ["im" if operation.family == "image_like" else "m", *rest, *["size=3"] * ("footprint" in operation.marks)]
        )
    return {"cosine": "im", "convolution": "im, w, 'same'", "filtering": "sos, x" if "sos" in name else "b, a, x"}.get(
        operation.family
    )


PREDICTED = [
    f"{name}({call})"
    for name, each in OPERATIONS.items()
    if name.startswith("scipy.") and (call := usual_call(name, each))
]
PREDICTED += """scipy.ndimage.gaussian_filter(im, (1, 2), 0, 'f8', 'wrap') | scipy.ndimage.sobel(im, 0, im * 0)
    scipy.ndimage.uniform_filter(im, output=im) | scipy.signal.convolve(x, v) | scipy.signal.correlate(v, x, 'valid')
    scipy.special.erf(v, out=x[:5]) | scipy.special.softmax(im, 1) | scipy.fft.fftshift(v)""".replace(
    "\n", " | "
).split(" | ")
WAITING = [f"{name}(8)" for name, each in OPERATIONS.items() if "windows" in name and each.required == ("M",)]
CASES = {
    "ndimage": """affine_transform(im, w[:2, :2], 1.0, (4, 5)) | map_coordinates(im, im[:2] * 5, order=1)
        rotate(im, 30) | zoom(im, 1.5, order=1) | spline_filter(im) | spline_filter1d(im)
        fourier_ellipsoid(im, 2) | fourier_shift(im, 1) | fourier_uniform(im, 2) | fourier_gaussian(im, 1)
        distance_transform_edt(m) | generate_binary_structure(2, 1) | iterate_structure(w > 0.3, 2) | label(m)
        label(m, None, labels * 0) | find_objects(labels) | sum(im, labels, k) | center_of_mass(im)
        center_of_mass(im, labels, k) | maximum(im, labels, k) | minimum(im) | mean(im, labels, 1)
        maximum_position(im) | minimum_position(im, labels, k) | median(im, labels, k)
        standard_deviation(im, labels) | sum_labels(im, labels, k) | variance(im) | extrema(im, labels, k)
        gaussian_filter(im * 1j, 1)""",
    "signal": """correlation_lags(5, 3) | deconvolve(v, a)
        medfilt(x, 5)
        medfilt2d(im) | wiener(x) | order_filter(im, w > 0, 2) | sepfir2d(s, b, a) | savgol_filter(x, 7, 2)
        detrend(x) | hilbert(x) | hilbert2(im) | decimate(x, 3) | resample(x, 50) | resample_poly(x, 2, 3)
        upfirdn(v, x, 2) | cspline1d(x) | qspline1d(x) | cspline1d_eval(x, v) | qspline1d_eval(x, v)
        gauss_spline(v, 3) | butter(4, [0.1, 0.3], 'band', output='sos') | cheby1(3, 1, 0.2) | cheby2(3, 30, 0.2)
        ellip(3, 1, 30, 0.2) | iirfilter(3, 0.2, btype='low') | iirpeak(0.2, 9) | iirdesign(0.2, 0.3, 1, 30)
        buttord(0.2, 0.3, 1, 30) | cheb1ord(0.2, 0.3, 1, 30) | cheb2ord(0.2, 0.3, 1, 30)
        ellipord(0.2, 0.3, 1, 30) | iirnotch(0.2, 9) | iircomb(0.25, 9) | firwin(9, 0.3, window=('kaiser', 4.0))
        firwin2(9, k // 3, a[:2]) | firls(9, v[:4], v[1:]) | kaiserord(50, 0.1) | kaiser_atten(50, 0.1)
        kaiser_beta(50) | minimum_phase(v + v[::-1]) | savgol_coeffs(5, 2) | freqz(b, a, 8) | freqz_sos(sos, 8)
        sosfreqz(sos, v) | freqs(b, a, v) | normalize(b, a) | tf2zpk(b, a) | bilinear(b, a)
        tf2sos(b, a) | sos2tf(sos) | sos2zpk(sos) | zpk2tf(b, v, 2.0) | zpk2sos(b, v, 2.0)
        periodogram(x) | welch(x, nperseg=64) | csd(x, -x, window=v) | coherence(x, x * x, nperseg=32)
        spectrogram(x, nperseg=32) | stft(x, nperseg=32) | istft(im + 0j) | lombscargle(v, v, v) | czt(v)
        zoom_fft(x, [0.1, 0.2], 5) | argrelmax(x) | argrelmin(x) | find_peaks(x, height=0, width=1) | find_peaks(x)
        peak_prominences(s[1], k[:1]) | peak_widths(s[1], k[:1]) | chirp(v, 1, 1, 5) | gausspulse(v / 999)
        sawtooth(x) | square(x, 0.3) | unit_impulse(5, 2) | get_window('hann', 8)
        windows.get_window('hamming', 8) | windows.chebwin(8, 50) | windows.gaussian(8, 2) | windows.kaiser(8, 2)
        find_peaks(x, height=(x * 0, None)) | savgol_filter(x, 5, 2, mode='interp') | butter(2, 0.2, 'Low')
        argrelmax(x[::-2]) | convolve(k, k) | fftconvolve(im, im[:, :3], axes=1)""",
    "special": """shichi(v) | sici(v) | sinc(v) | ellipj(v, v) | logsumexp(im, 0) | lambertw(v) | multigammaln(v + 2, 2)
        polygamma(k, v[:2]) | spherical_yn(k, v[:2]) | gamma(k) | erf(v * 1j) | erf(0.5)
        xlogy(1j, v) | xlogy(v, 1j)""",
    "fft": "hfft2(im) | hfftn(im) | ihfft2(im) | ihfftn(im) | fht(v, 0.1, 1) | ifht(v, 0.1, 1) | dct(x, 2, 9)",
    "linalg": """solve_triangular(s, s, lower=True) | lu(s) | lu_factor(s) | lu_solve(scipy.linalg.lu_factor(s), v[:4])
        expm(s) | bandwidth(s) | circulant(v) | companion(v) | fiedler(v) | fiedler_companion(v) | khatri_rao(s, s)
        leslie(v, v[1:]) | hankel(v) | toeplitz(v, b) | block_diag(s, w) | convolution_matrix(v, 3) | dft(3)
        hadamard(4) | helmert(3) | hilbert(3)""",
}
WAITING += [f"scipy.{module}.{case}" for module, text in CASES.items() for case in re.split(r" \| |\n +", text)]


def evaluate(case, library, to_device):
    names = {name: to_device(value) for name, value in HOST.items() if re.search(rf"\b{name}\b", case)}
    with warnings.catch_warnings(action="ignore"):
        return eval(case.strip(), {"scipy": library, **names})


def assert_close(found, expected, gpu):
    if isinstance(found, gpu.xp.ndarray):
        assert found.shape == np.shape(expected)
        if gpu.device.kind == "cpu" and isinstance(expected, np.ndarray):
            assert found.dtype == expected.dtype
        exact = gpu.device.kind == "cpu"
        np.testing.assert_allclose(found.get(), expected, rtol=0 if exact else 1e-3, atol=0 if exact else 1e-4)
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        assert_close([*map(found.get, expected)], [*expected.values()], gpu)
    elif isinstance(expected, tuple | list):
        assert isinstance(found, tuple | list) and len(found) == len(expected)
        for one, other in zip(found, expected, strict=True):
            assert_close(one, other, gpu)
    else:
        assert found == pytest.approx(expected) and not isinstance(expected, np.ndarray)


@pytest.mark.parametrize("case", PREDICTED + WAITING)
def test_it_equals_scipy_and_waits_only_for_a_shape(gpu, case):
    waits = gpu.report().waits
    found = evaluate(case, gpu.xp._scipy, gpu.xp.array)
    assert (gpu.report().waits == waits) == (case in PREDICTED)
    assert_close(found, evaluate(case, scipy, np.array), gpu)


def test_every_function_has_a_case():
    covered = set(re.findall(r"(scipy\.[\w.]+)\(", " ".join(PREDICTED + WAITING)))
    assert {name for name in OPERATIONS if name.startswith("scipy.")} <= covered


@pytest.mark.parametrize("option", ["cval", "mode", "origin", "axes"])
def test_no_text_of_the_borrowers_reaches_a_function_that_writes_kernels(gpu, option):
    text = "0); asm(" if option != "axes" else (0, ["0); asm("])
    with pytest.raises(neargpu.Unsupported, match=r"no option '0\); asm\('"):
        gpu.xp._scipy.ndimage.uniform_filter(gpu.xp.ones((3, 3)), **{option: text}).get()


@pytest.mark.parametrize("case", ["rfft(im, 8, 0, None, True)", "ifft2(im, overwrite_x=True)", "irfftn(x, workers=2)"])
def test_the_transforms_that_numpy_has_too_agree_to_rounding(gpu, case):
    found, expected = (
        evaluate(f"scipy.fft.{case}", *way) for way in ((gpu.xp._scipy, gpu.xp.array), (scipy, np.array))
    )
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found.get(), expected, atol=1e-5)


def test_scipys_own_ufuncs_reach_the_lender(gpu):
    assert scipy.special.erf(gpu.xp.asarray(HOST["v"])).tolist() == pytest.approx(scipy.special.erf(HOST["v"]))
    assert [*map(gpu.xp._scipy.fft.next_fast_len, (0, 1, 11, 97, 1021))] == [0, 1, 12, 98, 1024]


def test_a_lender_without_scipy_says_what_its_owner_should_run(machine, numpy_only):
    den, laptop = machine("den"), machine("laptop")
    den.ask(actions.ChangePreferences(worker_python=str(numpy_only)))
    laptop.attach_to(den)
    with laptop.borrow() as gpu:
        blur = functools.partial(gpu.xp._scipy.ndimage.gaussian_filter, gpu.xp.ones(3), 1)
        with pytest.raises(neargpu.Unsupported, match=r"gaussian_filter failed on den.*pip install -U scipy"):
            blur().get()
        assert gpu.xp.ones(2).sum() == 2


def test_a_filters_state_is_cupys_and_carries_on_from_block_to_block(gpu):
    signal, xp = gpu.xp._scipy.signal, gpu.xp
    sos = scipy.signal.butter(4, 0.3, output="sos")
    b, a, host = np.array([0.2, 0.3]), 2 * HOST["a"], HOST["x"].reshape(100, 3)
    for name, filters, state in (("lfilter", (b, a), xp.zeros((3, 3))), ("sosfilt", (sos,), xp.zeros((2, 4, 3)))):
        blocks = []
        for block in np.split(host, [1, 40]):
            y, state = getattr(signal, name)(*map(xp.asarray, (*filters, block)), 0, state)
            blocks.append(y.get())
        np.testing.assert_allclose(np.concatenate(blocks), getattr(scipy.signal, name)(*filters, host, 0), atol=1e-12)
        steady, x = f"{name}_zi", HOST["v"]
        found = getattr(signal, name)(
            *map(xp.asarray, (*filters, x)), zi=getattr(signal, steady)(*map(xp.asarray, filters))
        )
        expected = getattr(scipy.signal, name)(*filters, x, zi=getattr(scipy.signal, steady)(*filters))
        np.testing.assert_allclose(found[0].get(), expected[0])
    state = signal.lfiltic(xp.asarray(b), xp.asarray(a), xp.asarray([5.0]), xp.asarray([7.0, 8]))
    assert state.tolist() == [7, 0, 5]
    with pytest.raises(neargpu.BadInput, match=r"state has \(3,\)"):
        signal.lfilter(xp.asarray(b), xp.asarray(a), xp.ones(4), zi=xp.zeros(2))


@pytest.mark.parametrize(
    "case", ["ndimage.map_coordinates(im, im[:1])", "linalg.lu_solve((s, k), s)", "signal.lombscargle(x, v, v)"]
)
def test_arguments_that_would_have_cupy_read_outside_an_array_are_stopped_first(gpu, case):
    with pytest.raises(ValueError, match=r"need a row|not those of this|of one length"):
        evaluate(f"scipy.{case}", gpu.xp._scipy, gpu.xp.array)
