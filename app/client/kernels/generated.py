"""`ElementwiseKernel` and `ReductionKernel`. Their results are worked out here, so that a launch need not wait."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ...errors import OperationFailed, blended, familiar_type
from ...protocol.ops import kernels as wire
from ..arrays.array import Array, mistake
from ..arrays.shapes import reduced
from ..arrays.signature import ArrayType, Shape, array_type
from .base import Compiled, not_an_argument, numbers_of, text, texts, whole
from .parameters import Dtype, decide_dtypes, identifier, parse_parameters
from .remote import Launch, remote_of

Given = tuple[ArrayType | None, ...]  # None for a scalar
_SCALARS = (bool, int, float, complex, np.number, np.bool_)
_PLANS = 4096


class Plan(NamedTuple):
    launch: Launch
    scalars: list[tuple[int, Dtype]]  # by position


def _loop_shape(source: wire.Generated, given: Given) -> Shape | None:
    """Broadcast the arrays that are not raw, if there are any."""
    pairs = zip(source.in_params + source.out_params, given, strict=False)
    shapes = [each.shape for parameter, each in pairs if each is not None and not parameter.raw]
    try:
        return np.broadcast_shapes(*shapes) if shapes else None
    except ValueError:
        listed = " ".join(map(str, shapes))
        raise mistake(ValueError, f"{source.name}: operands could not be broadcast together: {listed}") from None


def _plan(source: wire.Generated, given: Given, shape: Shape, operation: str, *options: Any) -> Plan:
    """Check the outputs against `shape`, decide the dtypes, and describe the launch."""
    parameters, inputs = source.in_params + source.out_params, len(source.in_params)
    for parameter, each in zip(source.out_params, given[inputs:], strict=False):
        if each is None:
            raise mistake(TypeError, f"The output {parameter.name} of {source.name} must be an array on the device.")
        if not parameter.raw and each.shape != shape:
            raise mistake(ValueError, f"The output {parameter.name} of {source.name} needs shape {shape}.")
    missing = [None] * (len(parameters) - len(given))
    dtypes = decide_dtypes(parameters, [*(each and each.dtype for each in given), *missing])
    forms = tuple(wire.ON_DEVICE if each else dtype.name for each, dtype in zip(given, dtypes, strict=False))
    results = tuple(array_type(shape, dtype) for dtype in dtypes[len(given) :])
    arrays = [parameter for parameter, each in zip(parameters, given, strict=False) if each]
    written = tuple(at for at, parameter in enumerate(arrays) if not parameter.is_const)
    variant = (*forms[:inputs], *dtypes) if math.prod(shape) else None  # CuPy compiles nothing for an empty result
    launch = Launch(f"{operation} {source.name}", (forms, *options), results, written, variant)
    return Plan(launch, [(at, dtypes[at]) for at, each in enumerate(given) if each is None])


def _check_outputs_have_shapes(source: wire.Generated, given: Given) -> None:
    if len(given) == len(source.in_params) and any(each.raw for each in source.out_params):
        raise mistake(ValueError, f"The size of a raw output of {source.name} is undecided. Pass the outputs in.")


@functools.lru_cache(maxsize=_PLANS)
def plan_map(source: wire.Elementwise, given: Given, size: int | None, block_size: int) -> Plan:
    shape = _loop_shape(source, given)
    if block_size <= 0 or (size or 0) < 0:
        raise mistake(ValueError, f"{source.name} needs a block_size above 0, and a size that is not negative.")
    if size is not None:
        if shape is not None:
            raise mistake(ValueError, f"{source.name} takes a size only if all of its arrays are raw.")
        shape = (size,)
    elif shape is None:
        raise mistake(ValueError, f"The loop size of {source.name} is undecided. Give it size=.")
    else:
        _check_outputs_have_shapes(source, given)
    return _plan(source, given, shape, wire.MAP, size, block_size)


@functools.lru_cache(maxsize=_PLANS)
def plan_reduce(source: wire.Reduction, given: Given, axis: tuple[int, ...] | None, keepdims: bool) -> Plan:
    loop = _loop_shape(source, given[: len(source.in_params)])
    if loop is None:
        raise mistake(ValueError, f"The loop size of {source.name} is undecided. One input must not be raw.")
    try:
        axes = sorted(np.lib.array_utils.normalize_axis_tuple(range(len(loop)) if axis is None else axis, len(loop)))
    except ValueError as error:
        raise blended(OperationFailed, familiar_type(error), f"{source.name}: {error}") from None
    shape = reduced(loop, axes, keepdims)
    _check_outputs_have_shapes(source, given)
    plan = _plan(source, given, shape, wire.REDUCE, tuple(axes), keepdims)
    if math.prod(shape) and not source.identity and not math.prod(loop):
        raise mistake(ValueError, f"{source.name} has no identity, so it cannot reduce an empty array.")
    if math.prod(shape) and axes != [*range(len(axes))] and any(each.raw for each in source.in_params):
        raise mistake(NotImplementedError, f"With a raw input, {source.name} reduces only its first axes.")
    return plan


class _Generated(Compiled):
    def __init__(self, source: wire.Generated) -> None:
        self._source: Any = source
        self.name = self.__name__ = source.name
        self.in_params, self.out_params = source.in_params, source.out_params
        self.nin, self.nout = len(source.in_params), len(source.out_params)
        self.nargs = self.nin + self.nout
        self.reduce_dims, self.preamble, self.options = source.reduce_dims, source.preamble, source.options

    def _run(self, args: tuple[Any, ...], planner: Callable[..., Plan], *options: Any) -> list[Array]:
        """Return the outputs, whether they were passed in or made."""
        if len(args) not in (self.nin, self.nargs):
            counts = f"{self.nin} arguments, or {self.nargs} with its outputs"
            raise mistake(TypeError, f"{self.name} takes {counts}, not {len(args)}.")
        for value in args:
            if not isinstance(value, (Array, *_SCALARS)):
                raise not_an_argument(value)
        arrays = [value for value in args if isinstance(value, Array)]
        given = tuple([value._type if isinstance(value, Array) else None for value in args])
        launch, scalars = planner(self._source, given, *options)
        numbers = [number for at, dtype in scalars for number in numbers_of(args[at], dtype)]
        dispatcher = self._dispatcher(arrays)
        made = remote_of(dispatcher).launch(dispatcher, self._source, launch, arrays, numbers)
        return made or [*args[self.nin :]]


class ElementwiseKernel(_Generated):
    def __init__(
        self,
        in_params: str,
        out_params: str,
        operation: str,
        name: str = "kernel",
        reduce_dims: bool = True,
        preamble: str = "",
        no_return: bool = False,
        return_tuple: bool = False,
        *,
        options: Iterable[str] = (),
        loop_prep: str = "",
        after_loop: str = "",
    ) -> None:
        source = wire.Elementwise(
            identifier("name", name),
            parse_parameters(in_params, is_const=True),
            parse_parameters(out_params, is_const=False),
            bool(reduce_dims),
            text("preamble", preamble),
            text("operation", operation),
            text("loop_prep", loop_prep),
            text("after_loop", after_loop),
            options=texts("options", options),
        )
        if any(each.name == "i" for each in source.in_params + source.out_params):
            raise mistake(ValueError, f"A parameter of {name} cannot be called i, which is the index. Rename it.")
        super().__init__(source)
        self.operation, self.no_return, self.return_tuple = operation, no_return, return_tuple

    def __call__(self, *args: Any, size: int = -1, block_size: int = 128, stream: Any = None) -> Any:
        count = whole("size", size)
        outputs = self._run(args, plan_map, None if count == -1 else count, whole("block_size", block_size))
        if self.no_return:
            return None
        return outputs[0] if self.nout == 1 and not self.return_tuple else tuple(outputs)


class ReductionKernel(_Generated):
    def __init__(
        self,
        in_params: str,
        out_params: str,
        map_expr: str,
        reduce_expr: str,
        post_map_expr: str,
        identity: object,
        name: str = "reduce_kernel",
        reduce_type: str | None = None,
        reduce_dims: bool = True,
        preamble: str = "",
        options: Iterable[str] = (),
    ) -> None:
        source = wire.Reduction(
            identifier("name", name),
            parse_parameters(in_params, is_const=True),
            parse_parameters(out_params, is_const=False),
            bool(reduce_dims),
            text("preamble", preamble),
            str(map_expr),
            str(reduce_expr),
            str(post_map_expr),
            "" if identity is None else str(identity),
            text("reduce_type", reduce_type or ""),
            options=texts("options", options),
        )
        if not source.out_params:
            raise mistake(ValueError, f"{name} needs an output.")
        super().__init__(source)
        self.map_expr, self.reduce_expr, self.post_map_expr = map_expr, reduce_expr, post_map_expr
        self.identity = source.identity

    def __call__(
        self, *args: Any, out: Array | None = None, axis: Any = None, keepdims: bool = False, stream: Any = None
    ) -> Array:
        if out is not None:
            if self.nout != 1:
                raise mistake(NotImplementedError, f"{self.name} has several outputs. Pass them by position.")
            if len(args) > self.nin:
                raise mistake(ValueError, f"{self.name} was given its output both by position and as out=.")
            if len(args) == self.nin:
                args = (*args, out)
        if axis is not None:
            axis = tuple(whole("axis", each) for each in (axis if isinstance(axis, Iterable) else (axis,)))
        return self._run(args, plan_reduce, axis, bool(keepdims))[0]
