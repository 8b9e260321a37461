"""CuPy's rules for the parameters of elementwise and reduction kernels: how they are written, and their dtypes."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...protocol.ops.arrays import wire_dtype
from ...protocol.ops.kernels import IDENTIFIER, Parameter
from ..arrays.array import mistake
from .base import text

Dtype = np.dtype[Any]


def identifier(what: str, name: str) -> str:
    if not re.match(IDENTIFIER, text(what, name)):
        raise mistake(ValueError, f"{name!r} cannot be a kernel's {what}. Use letters, digits and underscores.")
    return name


def parse_parameters(declarations: str, is_const: bool) -> tuple[Parameter, ...]:
    written = text("parameters", declarations)
    return tuple(_parse(each, is_const) for each in written.split(",")) if written.strip() else ()


def _parse(declaration: str, is_const: bool) -> Parameter:
    words = declaration.split()
    if len(words) < 2 or not set(words[:-2]) <= {"raw", "_non_const"}:
        raise mistake(ValueError, f"{declaration!r} is not a parameter. Write it like `float32 x` or `raw T y`.")
    *keywords, kind, name = words
    if len(kind) > 1:
        try:
            dtype = np.dtype(kind)
        except (TypeError, ValueError, SyntaxError):
            raise mistake(TypeError, f"{kind!r} in {declaration!r} is neither a dtype nor one letter.") from None
        kind = wire_dtype(dtype.name).name
    is_const = is_const and "_non_const" not in keywords
    return Parameter(identifier("parameter", name), identifier("type", kind), "raw" in keywords, is_const)


def decide_dtypes(parameters: Sequence[Parameter], given: Sequence[Dtype | None]) -> list[Dtype]:
    """Return each parameter's dtype. Arrays decide, and must agree; None is a scalar or an output to be made."""
    letters: dict[str, Dtype] = {}
    for parameter, dtype in zip(parameters, given, strict=True):
        if dtype is not None:
            kind = parameter.type
            wanted = letters.setdefault(kind, dtype) if len(kind) == 1 else wire_dtype(kind)
            if dtype != wanted:
                raise mistake(
                    TypeError, f"`{kind} {parameter.name}` takes {wanted} here, not {dtype}. Convert it with astype()."
                )
    for parameter in parameters:
        if len(parameter.type) == 1 and parameter.type not in letters:
            raise mistake(
                TypeError,
                f"No array says what {parameter.type} is in `{parameter.type} {parameter.name}`. "
                "Pass an array for it, or name its dtype.",
            )
    return [letters[each.type] if len(each.type) == 1 else wire_dtype(each.type) for each in parameters]
