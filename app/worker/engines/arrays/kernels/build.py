"""Turns a borrower's source into CuPy's kernel object. Every text passes the guard here, and none goes round it."""

import re
from typing import Any, NamedTuple

from .....errors import Unsupported
from .....protocol.ops.arrays import wire_dtype
from .....protocol.ops.kernels import Elementwise, Module, Parameter, Reduction, Source
from .guard import check_words, guard, prologue
from .listing import Listing
from .options import sort_options

# The first of each comes first in the text that CuPy compiles.
_FIELDS = {
    Module: ("code",),
    Elementwise: ("preamble", "operation", "loop_prep", "after_loop"),
    Reduction: ("preamble", "map_expr", "reduce_expr", "post_map_expr", "identity", "reduce_type"),
}
# CuPy's own translation edits the text after the guard has seen it, and then affects every later kernel.
_FOR_CUCOMPLEX = [f"cupy/{name}" for name in ("complex.cuh", "carray.cuh", "atomics.cuh", "math_constants.h")]
_BRIDGE = "cupy/cuComplex_bridge.h"
_NAME_EXPRESSION = re.compile(r"[\w :<>,&*()\[\].+-]+", re.ASCII)  # NVRTC adds these to the code as they are


class Plan(NamedTuple):
    kind: str  # the name of CuPy's class
    arguments: dict[str, Any]
    listing: Listing


def plan(source: Source) -> Plan:
    options, listing, fields = sort_options(source.options), Listing(), _FIELDS[type(source)]
    pieces = {"options": guard("options", options.macros)} | {
        name: guard(name, getattr(source, name)) for name in fields
    }
    check_words([*(piece.text for piece in pieces.values()), *_names(source)], options.modules)
    headers = [header for piece in pieces.values() for header in piece.headers]
    if isinstance(source, Module) and source.translate_cucomplex:
        headers = [*_FOR_CUCOMPLEX, _BRIDGE, *(header for header in headers if header != "cuComplex.h")]
    arguments: dict[str, Any] = {name: listing.mark(name, piece.text) for name, piece in pieces.items()}
    arguments[fields[0]] = f"\n{prologue(headers)}{arguments['options']}\n{arguments[fields[0]]}\n"
    arguments["options"] = options.passed
    if isinstance(source, Module):
        arguments["name_expressions"] = source.name_expressions or None
        arguments["enable_cooperative_groups"] = source.enable_cooperative_groups
        return Plan("RawModule", arguments, listing)
    arguments["name"], arguments["reduce_dims"] = source.name, source.reduce_dims
    arguments["in_params"] = ", ".join(map(_declaration, source.in_params))
    arguments["out_params"] = ", ".join(map(_declaration, source.out_params))
    if isinstance(source, Elementwise):
        return Plan("ElementwiseKernel", arguments, listing)
    arguments["reduce_type"] = arguments["reduce_type"] or None
    return Plan("ReductionKernel", arguments, listing)


def _names(source: Source) -> list[str]:
    if not isinstance(source, Module):
        parameters = source.in_params + source.out_params
        return [source.name, *(word for each in parameters for word in (each.name, each.type))]
    for expression in source.name_expressions:
        if not _NAME_EXPRESSION.fullmatch(expression):
            raise Unsupported(f"{expression[:80]!r} is not a name expression. Write it like scale<float, 4>.")
    return [*source.name_expressions]


def _declaration(parameter: Parameter) -> str:
    kind = parameter.type if len(parameter.type) == 1 else wire_dtype(parameter.type).name
    return f"{'raw ' if parameter.raw else ''}{'' if parameter.is_const else '_non_const '}{kind} {parameter.name}"
