"""Finds a `cupyx.scipy` function, or SciPy's on a CPU, and makes what it returns into arrays."""

from collections.abc import Callable, Iterator
from typing import Any

from ....errors import Unsupported
from ....protocol.lease import Define
from ....protocol.limits import MAX_NESTING
from ....protocol.ops.arguments import DTYPE, LONG, SCALAR
from ....protocol.ops.scipy_operations import PEAK_PROPERTIES, PREFIX, WORDS
from ....system import pip_command
from .backend import Backend


def _texts(item: Any, depth: int = 0) -> Iterator[str]:
    """Yield the strings in an argument, except what the decoder makes into a dtype or a number."""
    if isinstance(item, str):
        yield item
    elif isinstance(item, list) and item and item[0] not in (DTYPE, SCALAR, LONG) and depth <= MAX_NESTING:
        for part in item[1:]:
            yield from _texts(part, depth + 1)


def _peaks(xp: Any, found: Any) -> Any:
    peaks, properties = found
    return peaks, *(properties.get(name, False) for name in PEAK_PROPERTIES)


def _boxes(xp: Any, found: Any) -> Any:
    """Return a row for each label, of each axis's start and stop. They are -1 for a label that is not there."""
    rows = [[bound for part in box or () for bound in (int(part.start), int(part.stop))] for box in found]
    width = max(map(len, rows), default=0)
    return xp.asarray([row or [-1] * width for row in rows], "int64").reshape(len(rows), width)


def _stacked(xp: Any, found: Any) -> Any:
    """Make one array of what the libraries give: lists, tuples or arrays, of numbers or of 0-d arrays."""
    if isinstance(found, list | tuple) and found:
        return xp.stack([_stacked(xp, each) for each in found])
    return xp.asarray(found)


_MEASURES = "center_of_mass maximum maximum_position mean median minimum minimum_position"
_RESULTS: dict[str, Callable[[Any, Any], Any]] = {
    "signal.find_peaks": _peaks,
    "ndimage.find_objects": _boxes,
    **{f"ndimage.{name}": _stacked for name in _MEASURES.split()},
}


def _coordinates(image: Any, coordinates: Any) -> Any:
    if coordinates.shape[:1] != (image.ndim,):
        raise ValueError(f"the coordinates need a row for each of the input's {image.ndim} axes")
    return image, coordinates


def _factors(factors: Any, b: Any) -> Any:
    lu, pivots = factors
    if pivots.shape != lu.shape[:1] or pivots.dtype.kind not in "iu" or ((pivots < 0) | (pivots >= len(lu))).any():
        raise ValueError("the pivots are not those of this matrix")
    return (lu, pivots.astype("int32")), b


def _samples(x: Any, y: Any, frequencies: Any) -> Any:
    if x.ndim != 1 or x.shape != y.shape or frequencies.ndim != 1:
        raise ValueError("x and y must be vectors of one length, and the frequencies a vector")
    return x, y, frequencies


# Unchecked, these would have CuPy read outside an array.
_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "ndimage.map_coordinates": _coordinates,
    "linalg.lu_solve": _factors,
    "signal.lombscargle": _samples,
}


def scipy_function(backend: Backend, define: Define, lender: str) -> Callable[..., Any]:
    for item in (*define.args, *define.kwargs.values()):
        for text in _texts(item):
            if not (text.isascii() and text.lower() in WORDS):
                raise Unsupported(f"It takes no option {text[:40]!r} on a borrowed device. Use its usual spelling.")
    name = define.operation.removeprefix(PREFIX)
    module, _, member = name.rpartition(".")
    try:
        function: Callable[..., Any] = getattr(backend.scipy(module), member)
    except (ImportError, AttributeError) as error:
        on_cpu = type(backend) is Backend
        advice = f"run: {pip_command('-U', 'scipy')}" if on_cpu else "update CuPy and its CUDA libraries."
        raise Unsupported(f"{lender} does not have it ({str(error)[:200]}). Its owner should {advice}") from None
    xp, check, arrange = backend.xp, _ARGUMENTS.get(name), _RESULTS.get(name)

    def dense(value: Any) -> Any:
        # Some of CuPy's kernels for signals ignore strides.
        return value.copy() if isinstance(value, xp.ndarray) and not value.flags.c_contiguous else value

    def call(*args: Any, **kwargs: Any) -> Any:
        if module == "signal":
            args, kwargs = tuple(map(dense, args)), {keyword: dense(value) for keyword, value in kwargs.items()}
        with backend.zeroing():  # CuPy leaves parts of some results unwritten, given odd arguments
            found = function(*(check(*args) if check else args), **kwargs)
        return arrange(xp, found) if arrange else found

    return call
