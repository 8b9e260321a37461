"""Marks the borrower's pieces of code, so that the compiler's line numbers can be turned back into theirs.

`#line` would not do: CuPy puts some pieces inside macros, and replaces a parameter's name wherever it occurs in others.
"""

import re

from .....protocol.limits import MAX_COMPILER_LOG

_MARK = re.compile(r"/\*\[(\d{1,2})\]\*/")
_FILE = r'(?:(?:[A-Za-z]:)?[/\\][^\n"]*[/\\])?(?P<file>[\w.+-]+)'
_HEADING = re.compile(rf"{_FILE}\((?P<line>\d+)\)(?=: (?P<kind>\w+))")
_REFERENCE = re.compile(rf"(?<= at )line (?P<line>\d+)(?: of {_FILE})?")  # with no file, in that of its heading
_SUMMARY = re.compile(r' in the compilation of ".*"')
_MOST_LINES = 400
_MACROS = {"REDUCE(": "reduce_expr", "POST_MAP(": "post_map_expr"}  # errors show where these are used


class Listing:
    def __init__(self) -> None:
        self._pieces: list[tuple[str, int]] = []  # each one's field, and its number of lines

    def mark(self, field: str, text: str) -> str:
        # To CuPy, no text means none. And it has quicker code for a map that is only the input's name.
        if not text or (field == "map_expr" and text.isidentifier()):
            return text
        self._pieces.append((field, text.count("\n") + 1))
        return f"/*[{len(self._pieces) - 1}]*/{text}"

    def translate(self, log: str, compiled: str) -> str:
        """Rewrite the log of the whole text that was `compiled`. It keeps none of the lender's folders."""
        places, lines, heading = self._places(compiled), [], ""

        def place(found: re.Match[str]) -> str:
            file, line = found["file"] or heading, int(found["line"])
            return places.get(line, "CuPy's code") if file.endswith(".cu") else f"{file}({line})"

        for line in _SUMMARY.sub("", log).splitlines()[:_MOST_LINES]:
            if found := _HEADING.match(line):
                heading = heading if found["kind"] == "note" else found["file"]
                line = place(found) + line[found.end() :]
            line = _REFERENCE.sub(place, line)
            lines.append(_MARK.sub(lambda mark: " " * len(mark[0]), line))
        return "\n".join(lines).strip()[:MAX_COMPILER_LOG]

    def _places(self, compiled: str) -> dict[int, str]:
        places: dict[int, str] = {}
        for number, line in enumerate(compiled.split("\n"), 1):
            for use, field in _MACROS.items():
                if use in line:
                    places.setdefault(number, f"{field}(1)")
            for mark in map(int, _MARK.findall(line)):
                for field, count in self._pieces[mark : mark + 1]:
                    places |= {number + offset: f"{field}({offset + 1})" for offset in range(count)}
        return places
