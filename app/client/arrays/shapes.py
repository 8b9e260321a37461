"""Shape arithmetic that several predictions share. Each function raises what NumPy would."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .signature import Shape, phantom


def axis_index(axis: Any, ndim: int) -> int:
    if not -ndim <= operator.index(axis) < ndim:
        raise np.exceptions.AxisError(axis, ndim)
    return operator.index(axis) % ndim


def replaced(shape: Shape, axis: int, *lengths: int) -> Shape:
    axis = axis_index(axis, len(shape))
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def axes_of(axis: Any, ndim: int) -> list[int]:
    if axis is None:
        return [*range(ndim)]
    return [axis_index(each, ndim) for each in (axis if isinstance(axis, tuple | list) else (axis,))]


def reduced(shape: Shape, axis: Any, keepdims: bool) -> Shape:
    axes = axes_of(axis, len(shape)) if shape else []
    return tuple(1 if at in axes else length for at, length in enumerate(shape) if keepdims or at not in axes)


def joined(shapes: Sequence[Shape], axis: int) -> Shape:
    if len({replaced(shape, axis, 0) for shape in shapes}) != 1:
        raise ValueError(f"arrays of shapes {', '.join(map(str, shapes[:8]))} cannot be joined along axis {axis}")
    return replaced(shapes[0], axis, sum(shape[axis] for shape in shapes))


def check_aligned(a: Shape, a_axis: int, b: Shape, b_axis: int) -> None:
    if a[a_axis] != b[b_axis]:
        raise ValueError(f"shapes {a} and {b} are not aligned: {a[a_axis]} != {b[b_axis]}")


def check_fits(value: Shape, target: Shape) -> None:
    """Check that a value can be assigned to a target. Leading ones are dropped, as NumPy does."""
    extra = max(0, len(value) - len(target))
    pairs = zip(reversed(value), reversed((1,) * extra + target), strict=False)
    if any(length not in (1, wanted) for length, wanted in pairs):
        raise ValueError(f"could not broadcast input array from shape {value} into shape {target}")


def covered_by_arrays(shape: Shape, index: tuple[Any, ...]) -> list[Shape]:
    """Return the lengths of the axes that each array in an index selects from. A mask covers as many as it has."""

    def width(part: Any) -> int:
        if isinstance(part, np.ndarray):
            return part.ndim if part.dtype.kind == "b" else 1
        return int(not (part is None or part is ... or type(part) is bool))

    covered, axis, spare = [], 0, len(shape) - sum(map(width, index))
    if spare < 0:
        raise IndexError(f"too many indices for an array of shape {shape}")
    for part in index:
        if isinstance(part, np.ndarray):
            covered.append(shape[axis : axis + width(part)])
            lengths = zip(part.shape, covered[-1], strict=False)
            if part.dtype.kind == "b" and any(given not in (0, wanted) for given, wanted in lengths):
                raise IndexError(f"a boolean index of shape {part.shape} does not match axes of {covered[-1]}")
        elif type(part) is int and not -shape[axis] <= part < shape[axis]:
            raise IndexError(f"index {part} is out of bounds for axis {axis} with size {shape[axis]}")
        axis += spare if part is ... else width(part)
    return covered


def indexed(shape: Shape, index: tuple[Any, ...]) -> Shape | None:
    """Return the shape that an index selects, or None where a mask makes it depend on the data."""
    arrays = [part for part in index if isinstance(part, np.ndarray)]
    if any(array.dtype.kind not in "biu" for array in arrays):
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if any(type(part) is bool for part in index) or any(array.dtype.kind == "b" for array in arrays):
        return None
    source = phantom(shape, np.dtype(bool))
    if not arrays:
        return tuple(source[index].shape)
    try:
        selected = np.broadcast_shapes(*(array.shape for array in arrays))
    except ValueError as error:
        raise IndexError(f"indexing arrays do not fit each other: {error}") from None
    # Let NumPy place the indexed axes, using empty index arrays with a length that no other axis has.
    marker = max(shape, default=0) + 2
    probe = np.empty((0, marker), np.intp)
    result: Shape = source[tuple(probe if isinstance(part, np.ndarray) else part for part in index)].shape
    at = result.index(marker)
    return (*result[: at - 1], *selected, *result[at + 1 :])


def einsum_shape(subscripts: str, shapes: Sequence[Shape]) -> Shape:
    """Return the shape of an einsum's result. NumPy must have accepted the subscripts already."""
    terms, arrow, output = subscripts.replace(" ", "").partition("->")
    lengths: dict[str, int] = {}
    batch: Shape = ()
    for term, shape in zip(terms.split(","), shapes, strict=True):
        before, _, after = term.partition("...")
        end = len(shape) - len(after)
        batch = np.broadcast_shapes(batch, shape[len(before) : end])
        for label, length in zip(before + after, shape[: len(before)] + shape[end:], strict=True):
            (lengths[label],) = np.broadcast_shapes((lengths.get(label, 1),), (length,))
    if not arrow:
        output = "." + "".join(sorted(label for label in lengths if terms.count(label) == 1))
    return tuple(n for label in output.replace("...", ".") for n in (batch if label == "." else (lengths[label],)))
