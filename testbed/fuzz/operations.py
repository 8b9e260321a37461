"""Calls of allowed operations with any arguments that the wire can carry. Most fit well enough to reach the library."""

import math
from typing import Any

import numpy as np
from hypothesis import strategies as st

from neargpu.protocol.lease import Call, Command, Define, Spec, Upload
from neargpu.protocol.ops import arguments, tensors
from neargpu.protocol.ops.operations import OPERATIONS
from neargpu.protocol.ops.torch_operations import allowed

# No size in between: a call that fits in memory and takes an hour is a valid one.
_INTEGERS = st.integers(-3, 6) | st.sampled_from([2**62, 2**63 - 1, -(2**63)])
_FLOATS = st.sampled_from([0.0, -1.0, 0.5, 2.0, 1e300, math.inf, math.nan])
_NUMBERS = _INTEGERS | _FLOATS | st.booleans()
_WORDS = st.sampled_from("O S8 /etc/hostname C F wrap empty edge full none sum L ij,jk ...".split()) | st.text(
    max_size=3
)
_JUNK = st.recursive(
    st.none() | _NUMBERS | _WORDS | st.binary(max_size=2),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(_WORDS, inner, max_size=1),
    max_leaves=5,
)
_DTYPES = st.sampled_from(["float32", "float32", "float64", "int64", "int64", "bool", "uint8", "complex64"])
_SHAPES = st.lists(st.integers(0, 3), max_size=4).map(tuple)
_INPUTS = 6
FIRST_OUTPUT = 100

Work = tuple[list[Command], Call]


def _uploads(draw: st.DrawFn, engine: str) -> list[Upload]:
    made, usual = [], draw(_SHAPES)
    for handle in range(1, _INPUTS + 1):
        dtype, shape = draw(_DTYPES), draw(st.just(usual) | _SHAPES)
        with np.errstate(all="ignore"):
            array = np.resize(draw(st.lists(_INTEGERS, min_size=1, max_size=3)), shape).astype(dtype)
        strides = tuple(math.prod(max(size, 1) for size in shape[at + 1 :]) for at in range(len(shape)))
        made.append(Upload(handle, engine, Spec(dtype, shape, strides if engine == "torch" else ()), array.tobytes()))
    return made


def _tagged(tag: int, items: st.SearchStrategy[Any], least: int = 0, most: int = 3) -> st.SearchStrategy[Any]:
    return st.lists(items, min_size=least, max_size=most).map(lambda parts: [tag, *parts])


_ARRAY = st.just([arguments.ARRAY])
_INDEX = _ARRAY | _INTEGERS | st.just([arguments.ELLIPSIS]) | _tagged(arguments.SLICE, st.none() | _INTEGERS, 3)
_CONSTANT = _INTEGERS | _tagged(arguments.TUPLE, _INTEGERS) | _FLOATS | _WORDS | _ARRAY
_BY_MARK = {
    "@": _ARRAY,
    "!": _ARRAY,
    "*": _ARRAY,
    "#": _ARRAY | _NUMBERS | st.just([arguments.NUMBER]),
    "@@": _tagged(arguments.LIST, _ARRAY),
    "[": _tagged(arguments.TUPLE, _INDEX),
}


@st.composite
def array_calls(draw: st.DrawFn) -> Work:
    operation = OPERATIONS[draw(st.sampled_from(list(OPERATIONS)))]

    def argument(name: str) -> Any:
        fitting = _tagged(arguments.DTYPE, _DTYPES, 1, 1) if name == "dtype" else _BY_MARK.get(operation.marks[name])
        return draw(_JUNK if draw(st.integers(0, 11)) == 11 else _CONSTANT if fitting is None else fitting)

    optional = [name for name in operation.marks if name not in operation.required and draw(st.integers(0, 2)) == 2]
    args, kwargs = [*map(argument, operation.required)], {name: argument(name) for name in optional}
    inputs = draw(st.permutations(range(1, _INPUTS + 1)))
    define = Define(0, "arrays", operation.name, args, kwargs, None, draw(st.sampled_from([[], [], [0], [9]])))
    commands: list[Command] = [*_uploads(draw, "arrays"), define]
    if operation.family == "random":
        commands += [Define(1, "arrays", "random.state", [0], {}, None, []), Call(1, [], [], inputs[0])]
    return commands, Call(0, list(inputs), draw(st.lists(_NUMBERS, min_size=2, max_size=2)), FIRST_OUTPUT)


def torch_calls() -> st.SearchStrategy[Work]:
    import torch

    schemas = [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("aten::")]
    return _torch_call(sorted((each for each in schemas if allowed(each.name[6:])), key=str))


@st.composite
def _torch_call(draw: st.DrawFn, schemas: list[Any]) -> Work:
    schema, uploads = schemas[draw(st.integers(0, len(schemas) - 1))], _uploads(draw, "torch")
    call = Call(0, [], [], FIRST_OUTPUT)

    def value(kind: str) -> Any:
        if draw(st.integers(0, 30)) == 30:
            return draw(_JUNK)
        if kind.startswith("Optional["):
            return value(kind[9:-1]) if draw(st.booleans()) else None
        if kind.startswith("List["):
            return [tensors.LIST, *(value(kind[5:-1]) for _ in range(draw(st.integers(0, 3))))]
        if kind != "Tensor":
            return draw({"int": _INTEGERS, "float": _FLOATS, "bool": st.booleans(), "str": _WORDS}.get(kind, _NUMBERS))
        upload = draw(st.sampled_from(uploads))
        spec, stray = upload.spec, draw(st.integers(0, 15)) == 15
        if 0 not in spec.shape:
            call.inputs.append(upload.handle)
            call.numbers.append(draw(_INTEGERS) if stray else 0)
        return [tensors.TENSOR, spec.dtype, spec.shape, [draw(_INTEGERS) if stray else s for s in spec.strides], 0]

    args = [value(str(each.type)) for each in schema.arguments if not each.kwarg_only]
    kwargs = {each.name: value(str(each.type)) for each in schema.arguments if each.kwarg_only and each.is_out}
    name = f"{schema.name[6:]}.{schema.overload_name}".rstrip(".")
    return [*uploads, Define(0, "torch", name, args, kwargs, None, [])], call
