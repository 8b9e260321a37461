"""Predicts the shapes and dtypes of a call's results, so that the call need not wait.

A rule returns one type, a tuple of types, or None where the result depends on the data; the call then waits and the
lender describes it. A rule raises what NumPy would for bad arguments. The lender checks every prediction.
"""

import contextlib
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...exact.namespace import shape_of
from ...protocol.ops.arrays import as_shape, wire_dtype
from . import shapes
from .signature import ArrayType, Shape, Signature, array_type

Prediction = Any
Rule = Callable[[Signature], Prediction]

_RULES: dict[str, Rule] = {}  # by operation, or else by family
_quiet = threading.RLock()  # catch_warnings changes state that threads share. A signal's handler may come in here too


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    with _quiet, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def predict(call: Signature) -> Prediction:
    rule = _RULES.get(call.name) or _RULES.get(call.operation.family)
    if rule is None:
        return None
    with quietly():
        prediction = rule(call)
    for result in (prediction,) if isinstance(prediction, ArrayType) else prediction or ():
        wire_dtype(result.dtype.name)
    return prediction


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _each(results: Any, result_shapes: list[Shape]) -> Prediction:
    """Give NumPy's results new shapes, in the kind of tuple that it returned."""
    if not isinstance(results, tuple | list):
        return array_type(result_shapes[0], np.asarray(results).dtype)
    types = [array_type(shape, result.dtype) for result, shape in zip(results, result_shapes, strict=True)]
    return getattr(results, "_make", type(results))(types)


@_rule("elementwise")
def _elementwise(call: Signature) -> Prediction:
    shape = np.broadcast_shapes(*(array.shape for array in call.arrays))
    results = call.in_miniature()
    return _each(results, [shape] * (len(results) if isinstance(results, tuple) else 1))


@_rule("reduction")
def _reduction(call: Signature) -> Prediction:
    return call.shaped(shapes.reduced(call.arrays[0].shape, call.option("axis"), call.option("keepdims", False)))


@_rule("allclose array_equal")
def _verdict(call: Signature) -> Prediction:
    return array_type((), bool)


@_rule("scan")
def _scan(call: Signature) -> Prediction:
    a = call.positional[0]
    if not a.ndim:
        return None
    axis = call.option("axis", None if "cum" in call.name else -1)
    shape = (a.size,) if axis is None else a.shape
    if "partition" not in call.name:
        return call.shaped(shape)
    length = shape[shapes.axis_index(axis or 0, a.ndim)]
    if a.size and not all(-length <= kth < length for kth in np.ravel(call.positional[1])):
        raise ValueError(f"kth({call.positional[1]}) out of bounds ({length})")
    return array_type(shape, np.int64 if call.name == "argpartition" else a.dtype)


@_rule("alike")
def _alike(call: Signature) -> Prediction:
    shape = call.arrays[0].shape
    if call.name in ("tril", "triu") and len(shape) < 2:
        return None
    if call.option("shape") is not None:
        return array_type(as_shape(call.option("shape")), call.in_miniature(shape=()).dtype)
    return call.shaped(shape)


@_rule("view")
def _views(call: Signature) -> Prediction:
    if call.name == "view":
        return _reinterpreted(call)
    results = call.on_phantoms()
    return _each(results, [np.shape(one) for one in (results if isinstance(results, tuple | list) else (results,))])


def _reinterpreted(call: Signature) -> Prediction:
    a, dtype = call.positional
    # Between item sizes it depends on strides, which only the lender knows.
    return array_type(a.shape, dtype) if dtype.itemsize == a.itemsize else None


@_rule("ravel flatten")
def _flat(call: Signature) -> Prediction:
    return call.shaped((call.positional[0].size,))


@_rule("ascontiguousarray asfortranarray imag")
def _same_shape(call: Signature) -> Prediction:
    return call.shaped(call.arrays[0].shape or call.in_miniature().shape)


@_rule("getitem")
def _getitem(call: Signature) -> Prediction:
    a, index = call.positional
    shape = shapes.indexed(a.shape, index)
    return None if shape is None else array_type(shape, a.dtype)


@_rule("in_place")
def _in_place(call: Signature) -> Prediction:
    if call.name == "setitem" or call.name.endswith(".at"):
        a, index, value = call.positional
        if (shape := shapes.indexed(a.shape, index)) is not None:
            shapes.check_fits(np.shape(value), shape)
    elif call.name == "copyto":
        shapes.check_fits(np.shape(call.positional[1]), call.positional[0].shape)
        call.in_miniature()
    return ()


@_rule("creation")
def _creation(call: Signature) -> Prediction:
    first, dtype = call.positional[0], call.option("dtype")
    if call.name == "full":
        shapes.check_fits(np.shape(call.positional[1]), as_shape(first))
        dtype = np.asarray(call.positional[1]).dtype if dtype is None else dtype
    elif call.name in ("eye", "tri", "identity"):
        first = (first, first if call.option("M") is None else call.option("M"))
    elif call.name in ("linspace", "logspace"):
        if np.ndim(first) or np.ndim(call.positional[1]):
            return None
        first, dtype = call.option("num", 50), call.in_miniature(num=1).dtype
    elif call.name == "fft.rfftfreq":
        first = first // 2 + 1
    elif call.operation.required[0] == "M":
        first = max(first, 0)
    return array_type(as_shape(first), float if dtype is None else dtype)


@_rule("arange")
def _arange(call: Signature) -> Prediction:
    start, stop, step = call.positional
    if any(type(bound) not in (int, float) for bound in call.positional):
        return None
    dtype = call.option("dtype", np.result_type(*map(np.asarray, call.positional)))
    return array_type((max(0, math.ceil((stop - start) / step)),), dtype)


@_rule("matmul")
def _matmul(call: Signature) -> Prediction:
    a, b = (array.shape for array in call.positional)
    if not (a and b):
        raise ValueError("an operand has no dimensions; multiply by a scalar with *")
    shapes.check_aligned(a, -1, b, -min(len(b), 2))
    return call.shaped((*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())))


@_rule("dot inner")
def _dot(call: Signature) -> Prediction:
    a, b = (array.shape for array in call.positional)
    if not (a and b):
        return call.shaped(a or b)
    axis = -min(len(b), 2) if call.name == "dot" else -1
    shapes.check_aligned(a, -1, b, axis)
    return call.shaped(a[:-1] + shapes.replaced(b, axis))


@_rule("outer vdot kron")
def _pairwise(call: Signature) -> Prediction:
    a, b = call.positional
    if call.name == "vdot":
        shapes.check_aligned((a.size,), 0, (b.size,), 0)
        return call.shaped(())
    return call.shaped((a.size, b.size) if call.name == "outer" else _multiplied(a.shape, b.shape))


def _multiplied(a: Shape, b: Shape) -> Shape:
    return tuple(x * y for x, y in zip((1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b, strict=True))


@_rule("tensordot")
def _tensordot(call: Signature) -> Prediction:
    a, b = (array.shape for array in call.positional)
    axes = call.option("axes", 2)
    sides = ([*range(-axes, 0)], [*range(axes)]) if isinstance(axes, int) else [np.ravel(one).tolist() for one in axes]
    for a_axis, b_axis in zip(*sides, strict=True):
        shapes.check_aligned(a, a_axis, b, b_axis)
    return call.shaped(shapes.reduced(a, sides[0], False) + shapes.reduced(b, sides[1], False))


@_rule("einsum")
def _einsum(call: Signature) -> Prediction:
    dtype = call.in_miniature().dtype
    return array_type(shapes.einsum_shape(call.positional[0], [array.shape for array in call.arrays]), dtype)


@_rule("joining")
def _joining(call: Signature) -> Prediction:
    arrays, axis = call.positional[0], call.option("axis", 0)
    if not arrays:
        raise ValueError("need at least one array to join")
    if call.name == "stack":
        arrays = [np.expand_dims(array, axis) for array in arrays]
    elif call.name == "vstack":
        arrays = [np.atleast_2d(array) for array in arrays]
    elif call.name == "dstack":
        arrays, axis = [np.atleast_3d(array) for array in arrays], 2
    elif call.name == "hstack":
        arrays, axis = [np.atleast_1d(array) for array in arrays], int(arrays[0].ndim > 1)
    elif call.name == "column_stack":
        arrays, axis = [array if array.ndim > 1 else np.atleast_2d(array).T for array in arrays], 1
    shape = shapes.joined([(array.size,) if axis is None else array.shape for array in arrays], axis or 0)
    return array_type(shape, call.option("dtype", np.result_type(*{array.dtype for array in arrays})))


@_rule("linalg")
def _linalg(call: Signature) -> Prediction:
    name, a = call.name.removeprefix("linalg."), call.arrays[0].shape
    results = call.in_miniature()
    batch, (m, n) = a[:-2], a[-2:]
    k = min(m, n)
    if m != n and name not in ("pinv", "qr", "svd"):
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    if name == "solve":
        b = call.arrays[1].shape
        shapes.check_aligned(a, -1, b, -min(len(b), 2))
        return _each(results, [(*np.broadcast_shapes(batch, b[:-2]), *b[-2:])])
    if name == "qr":
        name = f"qr {call.option('mode', 'reduced')}"
    elif name == "svd":
        name = "values" if not call.option("compute_uv", True) else f"svd {bool(call.option('full_matrices', True))}"
    tails: dict[str, list[Shape]] = {
        **{square: [(n, m)] for square in ("cholesky", "inv", "pinv", "matrix_power")},
        "det": [()],
        "slogdet": [(), ()],
        "eigh": [(n,), (n, n)],
        "eigvalsh": [(n,)],
        "qr reduced": [(m, k), (k, n)],
        "qr complete": [(m, m), (m, n)],
        "qr r": [(k, n)],
        "values": [(k,)],
        "svd True": [(m, m), (k,), (n, n)],
        "svd False": [(m, k), (k,), (k, n)],
    }
    return _each(results, [batch + tail for tail in tails[name]]) if name in tails else None


@_rule("fft")
def _fft(call: Signature) -> Prediction:
    name, a = call.name.removeprefix("fft."), call.positional[0]
    if name.endswith("fft"):
        axes, lengths = [call.option("axis", -1)], [call.option("n")]
    else:
        lengths = call.option("s")
        axes = call.option("axes", (-2, -1) if name.endswith("2") else None)
        axes = [*range(-(a.ndim if lengths is None else len(lengths)), 0)] if axes is None else axes
        lengths = [None] * len(axes) if lengths is None else lengths
    if len({shapes.axis_index(axis, a.ndim) for axis in axes}) != len(axes) or not axes or -1 in lengths:
        return None
    shape = list(a.shape)
    for axis, length in zip(axes, lengths, strict=True):
        shape[axis] = shape[axis] if length is None else length
    to_real = name.startswith(("irfft", "hfft"))
    if to_real and lengths[-1] is None:
        shape[axes[-1]] = 2 * (shape[axes[-1]] - 1)
    if min(shape[axis] for axis in axes) < 1:
        raise ValueError("Invalid number of FFT data points specified.")
    if name.startswith(("rfft", "ihfft")):
        shape[axes[-1]] = shape[axes[-1]] // 2 + 1
    smallest = {"n": 2} if name.endswith("fft") else {"s": [2] * len(axes), "axes": list(axes)}
    return array_type(shape, call.in_miniature(**smallest).dtype)


@_rule("random")
def _random(call: Signature) -> Prediction:
    name, size = call.name.removeprefix("random."), call.option("size")
    if name == "state":
        return array_type((), bool)  # a handle for the state; nothing ever reads it as an array
    if name == "permutation":
        size = call.positional[1]
    shape = np.broadcast_shapes(*(array.shape for array in call.arrays)) if size is None else as_shape(size)
    whole = name in ("poisson", "binomial", "geometric", "randint", "choice", "permutation")
    whole |= name in ("negative_binomial", "hypergeometric", "logseries", "zipf")
    return array_type(shape, call.option("dtype", np.int64 if whole else float))


@_rule("take repeat")
def _along_an_axis(call: Signature) -> Prediction:
    (a, second), axis = call.positional, call.option("axis")
    shape = (a.size,) if axis is None or not a.ndim else a.shape
    if call.name == "take":
        return array_type(shapes.replaced(shape, axis or 0, *second.shape), a.dtype)
    if not isinstance(second, int) or second < 0:
        return None
    length = shape[shapes.axis_index(axis or 0, len(shape))]
    return array_type(shapes.replaced(shape, axis or 0, length * second), a.dtype)


@_rule("take_along_axis")
def _take_along_axis(call: Signature) -> Prediction:
    a, indices, axis = call.positional
    if axis is None or a.ndim != indices.ndim:
        return None
    return array_type(np.broadcast_shapes(shapes.replaced(a.shape, axis, 1), indices.shape), a.dtype)


@_rule("tile")
def _tile(call: Signature) -> Prediction:
    a, repetitions = call.positional
    return array_type(_multiplied(a.shape, as_shape(repetitions)), a.dtype)


@_rule("diag")
def _diag(call: Signature) -> Prediction:
    v, k = call.positional[0], call.option("k", 0)
    return array_type((len(v) + abs(k),) * 2 if v.ndim == 1 else call.on_phantoms().shape, v.dtype)


@_rule("trace")
def _trace(call: Signature) -> Prediction:
    return call.shaped(shapes.reduced(call.arrays[0].shape, (call.option("axis1", 0), call.option("axis2", 1)), False))


@_rule("diff")
def _diff(call: Signature) -> Prediction:
    a, axis = call.arrays[0].shape, call.option("axis", -1)
    if call.option("prepend") is not None or call.option("append") is not None:
        return None
    return call.shaped(shapes.replaced(a, axis, max(0, a[shapes.axis_index(axis, len(a))] - call.option("n", 1))))


@_rule("pad")
def _pad(call: Signature) -> Prediction:
    a, widths = call.positional
    if np.asarray(widths).dtype.kind != "i" or np.min(widths) < 0:
        return None
    return array_type(np.add(a.shape, np.broadcast_to(widths, (a.ndim, 2)).sum(1)), a.dtype)


@_rule("searchsorted polyval")
def _like_the_second(call: Signature) -> Prediction:
    return call.shaped(call.positional[1].shape)


@_rule("append")
def _append(call: Signature) -> Prediction:
    axis = call.option("axis")
    return call.shaped(shapes.joined([(a.size,) if axis is None else a.shape for a in call.positional], axis or 0))


@_rule("interp digitize isin")
def _like_the_first(call: Signature) -> Prediction:
    return call.shaped(call.positional[0].shape)


@_rule("meshgrid")
def _meshgrid(call: Signature) -> Prediction:
    if call.option("sparse"):
        return None
    lengths = [array.size for array in call.positional]
    if call.option("indexing", "xy") == "xy":
        lengths[:2] = reversed(lengths[:2])
    return _each(call.in_miniature(), [tuple(lengths)] * len(lengths))


@_rule("exact")
def _exact(call: Signature) -> Prediction:
    return array_type(shape_of(call.name.partition(".")[2], [array.shape for array in call.arrays]), np.float32)


# The borrower need not have SciPy, so the rules below never call it. What they leave out, the lender describes.

_FLOATS = (np.float32, np.float64)


@_rule("image_like mask_like")
def _image(call: Signature) -> Prediction:
    image = call.arrays[0]
    if any(array.dtype.kind == "c" for array in call.arrays):
        return None
    return array_type(
        image.shape, call.option("output", image.dtype if call.operation.family == "image_like" else bool)
    )


def _floating(call: Signature) -> Any:
    """Return the dtype that CuPy and SciPy agree on, which they do where the arrays hold only floats."""
    dtypes = [array.dtype for at, array in enumerate(call.arrays) if at not in call.written]
    options = [call.option(name) for name in call.kwargs]
    if any(isinstance(each, complex | np.generic) for each in (*call.positional, *options)):
        return None
    return np.result_type(*dtypes) if dtypes and all(dtype in _FLOATS for dtype in dtypes) else None


@_rule("special")
def _special(call: Signature) -> Prediction:
    shape = np.broadcast_shapes(*(array.shape for array in call.arrays))
    return None if (dtype := _floating(call)) is None else array_type(shape, dtype)


@_rule("filtering")
def _filtering(call: Signature) -> Prediction:
    return None if (dtype := _floating(call)) is None else array_type(call.arrays[-1].shape, dtype)


@_rule("cosine")
def _cosine(call: Signature) -> Prediction:
    resized = call.option("n") is not None or call.option("s") is not None
    return None if resized or (dtype := _floating(call)) is None else array_type(call.arrays[0].shape, dtype)


@_rule("convolution")
def _convolution(call: Signature) -> Prediction:
    (a, b), mode = (array.shape for array in call.arrays), call.option("mode", "full")
    if (dtype := _floating(call)) is None or call.option("axes") is not None or len(a) != len(b) or 0 in (*a, *b):
        return None
    full = tuple(m + n - 1 for m, n in zip(a, b, strict=True))
    valid = tuple(abs(m - n) + 1 for m, n in zip(a, b, strict=True))
    return array_type(shape, dtype) if (shape := {"full": full, "same": a, "valid": valid}.get(mode)) else None
