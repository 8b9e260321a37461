"""Compares what the borrowed device gave with what direct use and the CPU did."""

import numpy as np

from ..api.selftest import AS_EXPECTED, SAME, Row
from .records import BORROWED, CPU, DIRECT, OUT_OF_MEMORY, Record, Result

_WRONG, _OTHER_LAYOUT = "wrong values", "other layout"

Verdict = tuple[str, str | None]
"""A word for the table, and the detail."""


def _compare_results(found: Result, right: Result, tolerance: float, same_device: bool) -> Verdict:
    if found.outline != right.outline:
        return _OTHER_LAYOUT if right.values else _WRONG, f"{found.outline} in place of {right.outline}"
    if same_device and found.strides != right.strides:
        return _OTHER_LAYOUT, f"strides {found.strides} in place of {right.strides}"
    ours, theirs = (np.frombuffer(each.values, np.complex128) for each in (found, right))
    if found.values == right.values:
        return SAME, None
    with np.errstate(all="ignore"):
        gap = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    return (SAME, None) if gap <= (0 if found.exact else tolerance) else (_WRONG, f"off by {gap:.2g} of its length")


def _compare(found: Record, right: Record) -> Verdict:
    if found.error:
        return "both fail" if right.error else "failed", found.error
    if right.error:
        return "no reference", right.error
    for at, (ours, theirs) in enumerate(zip(found.results, right.results, strict=True), 1):
        word, detail = _compare_results(ours, theirs, found.tolerance, right.side == DIRECT)
        if word != SAME:
            return word, f"result {at}: {detail}"
    return SAME, None


def judge(title: str, sides: dict[str, Record]) -> Row:
    borrowed, direct, cpu = sides[BORROWED], sides.get(DIRECT), sides.get(CPU)
    row, details = Row(title, borrowed_s=borrowed.seconds, direct_s=direct.seconds if direct else None), []
    if direct is not None:
        row.direct, detail = _compare(borrowed, direct)
        details.append(detail)
    elif cpu is None:  # it ran out of memory, on a device whose direct use cannot be limited
        word, detail = _compare(borrowed, Record(DIRECT, title, 0, [*map(Result, OUT_OF_MEMORY)]))
        row.direct = AS_EXPECTED if word == SAME else word
        details.append(detail)
    if cpu is not None:
        row.cpu, detail = _compare(borrowed, cpu)
        if row.cpu != SAME and direct is not None and _compare(direct, cpu)[0] != SAME:
            detail = f"{detail} (direct use disagrees with the CPU too)"
        details.append(detail)
    row.detail = next(filter(None, details[::-1] if borrowed.error else details), None)
    return row
