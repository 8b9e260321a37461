"""Reads just enough of a kernel's WGSL to know how it is called. The lender's compiler has the last word."""

import re
from typing import NamedTuple

from ...errors import BadInput
from .webgpu import READ, UNIFORM, WRITE

_COMMENT_MARKS = re.compile(r"//|/\*|\*/|\n")
_DECLARATION = re.compile(r"((?:@\s*\w+\s*\([^()]*\)\s*)+)var\s*(?:<([^<>]*)>)?\s*(\w+)\s*:([^;]*);")
_UNIFORM_TYPE = re.compile(r"([fiu])32|vec([234])(?:([fiu])|<([fiu])32>)")
_SPACES = {"storage": READ, "storage,read": READ, "storage,read_write": WRITE, "uniform": UNIFORM}


class Binding(NamedTuple):
    name: str
    role: str  # READ, WRITE or UNIFORM
    scalar: str  # f, i or u; empty for an array of structures
    width: int = 0  # a uniform's count of numbers


def without_comments(source: str) -> str:
    """Replace comments with spaces, so that everything else stays where it is. Block comments nest."""
    pieces, depth, in_line, done = [], 0, False, 0
    for mark in _COMMENT_MARKS.finditer(source):
        was_inside = bool(depth) or in_line
        if in_line or mark[0] == "\n":
            in_line = in_line and mark[0] != "\n"
        elif mark[0] == "//":
            in_line = not depth
        else:
            depth = depth + 1 if mark[0] == "/*" else max(0, depth - 1)
        pieces.append(" " * (mark.start() - done) if was_inside else source[done : mark.start()])
        pieces.append("  " if mark[0] != "\n" and (was_inside or depth or in_line) else mark[0])
        done = mark.end()
    return "".join(pieces) + (" " * (len(source) - done) if depth or in_line else source[done:])


def bindings_of(source: str) -> list[Binding]:
    code, found = without_comments(source), {}
    for declared in _DECLARATION.finditer(code):
        attributes, space, name, kind = ("".join((part or "").split()) for part in declared.groups())
        where = f"`{name}`, on line {code.count(chr(10), 0, declared.start(3)) + 1} of the kernel,"
        number, role = re.search(r"@binding\((\d+)[iu]?\)", attributes), _SPACES.get(space.rstrip(","))
        if not (number and role and re.search(r"@group\(0[iu]?\)", attributes)) or int(number[1]) in found:
            raise BadInput(f"{where} must be a var<storage> or var<uniform> in @group(0), with a @binding of its own.")
        if role != UNIFORM:
            scalar = re.search(r"\b([fiu])32\b|\b(?:vec\d|mat\dx\d)([fiu])\b", kind)
            found[int(number[1])] = Binding(name, role, (scalar[1] or scalar[2]) if scalar else "")
        elif parts := _UNIFORM_TYPE.fullmatch(kind):
            found[int(number[1])] = Binding(name, role, parts[1] or parts[3] or parts[4], int(parts[2] or 1))
        else:
            raise BadInput(f"{where} must be an f32, i32 or u32, or a vector of them. Pass more in an array.")
    if missing := [number for number in range(len(found)) if number not in found]:
        raise BadInput(
            f"The kernel has no @binding({missing[0]}). Number its bindings from 0, in the order of its call."
        )
    return [found[number] for number in range(len(found))]
