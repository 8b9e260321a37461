"""The members of `cupyx.scipy`: the allowlist's, with the arguments and results that the wire has no form for."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from ...errors import BadInput
from ...protocol.ops.operations import OPERATIONS
from ...protocol.ops.scipy_operations import PEAK_PROPERTIES, PREFIX
from .array import Array

Function = Callable[..., Any]

_TRANSFORMS = "fft ifft rfft irfft hfft ihfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn"
# These allow a shortcut, or say how to reach the same result.
_HINTS = ("overwrite_x", "overwrite_a", "overwrite_b", "overwrite_data", "plan", "workers", "float64_distances")


def _without_hints(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{name: value for name, value in kwargs.items() if name not in _HINTS})

    return call


def _with_output(function: Function, position: int) -> Function:
    """Let a function's `output` be an array to fill, in place of a dtype."""

    def call(*args: Any, **kwargs: Any) -> Any:
        by_position = position < len(args)
        output = args[position] if by_position else kwargs.get("output")
        if not isinstance(output, Array):
            return function(*args, **kwargs)
        if by_position:
            result = function(*(output.dtype if at == position else arg for at, arg in enumerate(args)), **kwargs)
        else:
            result = function(*args, **kwargs | {"output": output.dtype})
        if result.shape != output.shape:
            raise BadInput(f"The output has shape {output.shape}, and the result {result.shape}. Give one that fits.")
        output[...] = result
        return output

    return call


def _positions(found: Array) -> Any:
    return tuple(found.tolist()) if found.ndim == 1 else [*map(tuple, found.tolist())]


def _boxes(found: Array) -> list[tuple[slice, ...] | None]:
    return [tuple(map(slice, row[::2], row[1::2])) if row and row[0] >= 0 else None for row in found.tolist()]


def _peaks(found: tuple[Array, ...]) -> Any:
    return found[0], {name: each for name, each in zip(PEAK_PROPERTIES, found[1:], strict=True) if each.ndim}


_RESULTS: dict[str, Function] = {
    "ndimage.center_of_mass": lambda found: tuple(found) if found.ndim == 1 else [*found],
    "ndimage.maximum_position ndimage.minimum_position": _positions,
    "ndimage.find_objects": _boxes,
    "signal.find_peaks": _peaks,
    "signal.buttord signal.cheb1ord signal.cheb2ord signal.ellipord": lambda found: (int(found[0]), found[1]),
    "signal.kaiserord": lambda found: (int(found[0]), float(found[1])),
    "signal.kaiser_atten signal.kaiser_beta": float,
    "linalg.bandwidth": lambda found: tuple(map(int, found)),
}


def _then(function: Function, arrange: Function) -> Function:
    return lambda *args, **kwargs: arrange(function(*args, **kwargs))


def _label(label: Function, input: Array, structure: Any = None, output: Any = None) -> Any:
    labels, count = label(input, structure)
    if not isinstance(output, Array):
        return labels if output is None else labels.astype(output), int(count)
    output[...] = labels
    return int(count)


def _transform(function: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs |= {name: (value,) for name, value in kwargs.items() if name in ("s", "axes") and isinstance(value, int)}
    return function(x, *args[:3], **kwargs)  # the fourth is overwrite_x


def _next_fast_len(target: int, real: bool = False) -> int:
    """Return the next length with no prime factor above 7, on which cuFFT is quickest."""

    def smooth(length: int) -> bool:
        for prime in (2, 3, 5, 7):
            while length > 1 and not length % prime:
                length //= prime
        return length <= 1

    return next(filter(smooth, itertools.count(target)))


def scipy_members(functions: dict[str, Any], filtering: dict[str, Any]) -> dict[str, Any]:
    members = {name.removeprefix(PREFIX): each for name, each in functions.items() if name.startswith(PREFIX)}
    for name in members:
        operation = OPERATIONS[PREFIX + name]
        if operation.marks.get("output") == "%":
            members[name] = _with_output(members[name], operation.ordered.index("output"))
    for names, arrange in _RESULTS.items():
        members |= {name: _then(members[name], arrange) for name in names.split()}
    members["ndimage.label"] = functools.partial(_label, members["ndimage.label"])
    members |= {f"fft.{name}": functools.partial(_transform, functions[f"fft.{name}"]) for name in _TRANSFORMS.split()}
    members = {name: each if name.startswith("special.") else _without_hints(each) for name, each in members.items()}
    extremes = [members[f"ndimage.{name}"] for name in ("minimum", "maximum", "minimum_position", "maximum_position")]
    return members | {
        **{f"fft.{name}": functions[f"fft.{name}"] for name in ("fftfreq", "rfftfreq", "fftshift", "ifftshift")},
        **{f"signal.{name}": function for name, function in filtering.items()},
        "fft.next_fast_len": _next_fast_len,
        "ndimage.extrema": lambda *args, **kwargs: tuple(each(*args, **kwargs) for each in extremes),
        "linalg.kron": functions["kron"],
        "special.round": functions["round"],
    }
