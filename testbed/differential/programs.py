"""Writes a program by running it natively, line by line, and then holds another run of it to what happened."""

import contextlib
import random
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

LINES = 40
Names = dict[str, Any]


class Value(NamedTuple):
    facts: str  # such as its dtype and shape
    numbers: str  # as Python prints them, which is exact, and the same for every NaN


class Line(NamedTuple):
    text: str
    error: str | None
    read: list[Value]


class Program(NamedTuple):
    seed: int
    lines: list[Line]


class Library(Protocol):
    """Its lines have blanks such as `{x}`. A blank's first letter says what goes there, and `{new}` is a new name."""

    def start(self, borrowed: bool) -> contextlib.AbstractContextManager[Names]: ...

    def opening(self) -> Sequence[str]: ...

    def choose(self, chance: random.Random) -> str: ...

    def blanks(self) -> dict[str, Sequence[str]]: ...

    def read(self, value: Any) -> list[Value]: ...

    def settle(self) -> None:
        """Raise any error that is still on its way."""


def _run(library: Library, text: str, names: Names) -> Line:
    values: list[Value] = []
    names["read"] = lambda value: values.extend(library.read(value))
    try:
        exec(text, names)
    except Exception as error:
        return Line(text, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}", values)
    return Line(text, None, values)


def _variables(names: Names) -> list[str]:
    return [name for name in names if name[0] == "v" and name[1:].isdigit()]


def _filled(template: str, blanks: dict[str, Sequence[str]], names: Names, chance: random.Random) -> str:
    """`x` is any variable, most often a recent one. `y` has its shape if one does, and `z` its dtype too."""
    variables = _variables(names)
    first = chance.choice(variables[-chance.choice([3, 6, 99]) :] or [""])

    def alike(*facts: Callable[[Any], Any]) -> str:
        found = [each for each in variables if all(fact(names[each]) == fact(names[first]) for fact in facts)]
        return chance.choice(found if chance.random() < 0.85 else variables)

    chosen = {"x": first, "new": f"v{len(variables)}"}
    for _, blank, _, _ in string.Formatter().parse(template):
        if blank and blank not in chosen:
            facts = {"y": [np.shape], "z": [np.shape, lambda each: each.dtype]}.get(blank[0])
            chosen[blank] = alike(*facts) if facts else chance.choice(blanks[blank[0]])
    return template.format(**chosen)


def write(library: Library, seed: int) -> Program:
    """Nothing is read unless a line says so, so that an error which comes late shows at another line."""
    chance, blanks = random.Random(seed), library.blanks()
    with library.start(borrowed=False) as names:

        def texts() -> Iterator[str]:
            yield f"seed({seed})"
            yield from (_filled(each, blanks, names, chance) for each in library.opening())
            yield from (_filled(library.choose(chance), blanks, names, chance) for _ in range(LINES))
            yield from [f"read({name})" for name in _variables(names)]

        return Program(seed, [_run(library, text, names) for text in texts()])


def _differs(found: Line, expected: Line) -> str | None:
    """The types of errors are not compared, since many lines have two mistakes."""
    if bool(found.error) != bool(expected.error):
        return f"it raises {found.error}" if found.error else f"it does not raise {expected.error}"
    if found.read != expected.read:
        return f"it gives {[*map(tuple, found.read)]}, not {[*map(tuple, expected.read)]}"
    return None


def compare(library: Library, program: Program) -> str | None:
    """Return the program as far as its first difference, if it has one. Values must be equal to the last bit."""
    try:
        with library.start(borrowed=True) as names:
            for count, expected in enumerate(program.lines, 1):
                if difference := _differs(_run(library, expected.text, names), expected):
                    shown = [line.text + "  # refused" * bool(line.error) for line in program.lines[:count]]
                    return "\n".join([*shown, f"# Seed {program.seed}, at {expected.text}: {difference}"])
    finally:
        with contextlib.suppress(Exception):  # of a program that has differed already
            library.settle()
    return None
