"""Reads and writes amounts of memory the way people do."""

import re
from fractions import Fraction

from .errors import BadInput
from .text import typed

_SIZE = re.compile(r"([0-9]{1,20}(?:[.,][0-9]{0,20})?|[.,][0-9]{1,20}) ?(%|([kmgt])(?:i?b?|i?bytes?)|b|bytes?|)")
_GROUPED = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_SMALLEST = 2**20
_HINT = "Write it like 8G, 7.5 GB, 512 MiB or 50%."


def parse_size(text: str, total: int | None) -> int:
    """Return bytes. Units are powers of 1,024, as on a GPU's box, so 8G, 8 GB and 8 GiB are equal."""
    match = _SIZE.fullmatch(typed(text).lower())
    if not match:
        raise BadInput(f"{text!r} is not a size. {_HINT}")
    digits, unit, prefix = match.groups()
    if _GROUPED.fullmatch(digits):
        raise BadInput(f"{text!r} could mean {digits.replace(',', '')} or {digits.replace(',', '.')}. Write either.")
    number = Fraction(digits.replace(",", "."))
    if unit == "%":
        if total is None:
            raise BadInput("This device does not report its memory, so a percentage has no meaning. Write it like 8G.")
        size = int(number * total / 100)
    else:
        size = int(number * 1024 ** ("kmgt".index(prefix) + 1 if prefix else 0))
    if size < _SMALLEST:
        raise BadInput(f"{text!r} is only {format_size(size)}, too little to compute in. {_HINT}")
    if total is not None and size > total:
        # A card sold as 24 GB reports a little less.
        if unit == "%" or size > total * 1.05:
            raise BadInput(f"{text!r} is more than the device's {format_size(total)}. Give a smaller size.")
        return total
    return size


def parse_need(value: object) -> int:
    """Return the memory that a program says it needs, as bytes or as a size."""
    if isinstance(value, str) and "%" in value:
        raise BadInput(f"{value!r} depends on the device. Say what the program needs, like 8G.")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadInput(f"{value!r} is not a size. Write it like 8G.")
    size = parse_size(value if isinstance(value, str) else f"{value:.0f}", None)
    if size > 2**60:
        raise BadInput(f"{value!r} is more than any device has. Write it like 8G.")
    return size


def format_size(size: int) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "KB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size} bytes"
