"""Lengths of time and lending hours, as people write them."""

import datetime
import math
import re
from collections.abc import Sequence
from typing import Annotated

import msgspec

from ..errors import BadInput
from ..text import folded, plain_text

_SECONDS_IN = {
    word: seconds
    for words, seconds in {"s sec second": 1, "m min minute": 60, "h hr hour": 3600, "d day": 86400}.items()
    for singular in words.split()
    for word in (singular, f"{singular}s")[: 1 + (len(singular) > 1)]
}
_AMOUNT = r"([0-9]{1,7}(?:[.,][0-9]{1,2})?) ?([a-z]+)\.?"
_LONGEST_S = 30 * 86400

_DAY, _WEEK = 24 * 60, 7 * 24 * 60  # minutes
_DAYS = "monday tuesday wednesday thursday friday saturday sunday".split()
_SETS = {"weekday": range(5), "weekend": range(5, 7), "daily": range(7)}
_CLOCK = r"([0-9]{1,2})(?:[:.h]?([0-9]{2}))?h?(?: ?([ap])\.?m\.?)?"
_WORD = re.compile(rf"{_CLOCK}-{_CLOCK}|([a-z]+)\.?(?:-([a-z]+)\.?)?|(\S)")
MAX_SPANS = 14


def is_time_unit(word: str) -> bool:
    return folded(word) in _SECONDS_IN


def parse_duration(text: str) -> int:
    """Return the seconds in 90s, 5 min, 1.5h or 1h30m. Only 0 needs no unit."""
    words = folded(text)
    parts = re.findall(_AMOUNT, words) if re.fullmatch(rf"(?:{_AMOUNT} ?)+", words) else []
    if words != "0" and not (parts and all(unit in _SECONDS_IN for _, unit in parts)):
        raise BadInput(f"{plain_text(text)!r} is not a length of time. Write it with its unit, like 90s, 5m or 2h.")
    seconds = round(sum(float(number.replace(",", ".")) * _SECONDS_IN[unit] for number, unit in parts))
    if seconds > _LONGEST_S:
        raise BadInput(f"{plain_text(text)!r} is more than 30 days. Give a shorter time.")
    return seconds


def format_duration(seconds: float) -> str:
    """Write it in full, so that `parse_duration` reads the same."""
    hours, rest = divmod(round(seconds), 3600)
    parts = {"h": hours, "min": rest // 60, "s": rest % 60}
    return " ".join(f"{count} {unit}" for unit, count in parts.items() if count) or "0 s"


class Span(msgspec.Struct, frozen=True):
    """A part of some days, in local time. One that passes midnight ends on the next day."""

    days: tuple[Annotated[int, msgspec.Meta(ge=0, le=6)], ...]  # on which it begins; Monday is 0
    start: Annotated[int, msgspec.Meta(ge=0, lt=_DAY)] = 0  # minutes after midnight
    minutes: Annotated[int, msgspec.Meta(ge=1, le=_DAY)] = _DAY

    def __str__(self) -> str:
        firsts = [day for day in self.days if day - 1 not in self.days]
        lasts = [day for day in self.days if day + 1 not in self.days]
        runs = zip(firsts, lasts, strict=True)
        days = ",".join("-".join(_DAYS[day][:3].title() for day in dict.fromkeys(run)) for run in runs)
        if (self.start, self.minutes) == (0, _DAY):
            return days
        clock = "-".join(f"{at // 60 % 24:02}:{at % 60:02}" for at in (self.start, self.start + self.minutes))
        return clock if len(self.days) == len(_DAYS) else f"{days} {clock}"


def format_hours(hours: Sequence[Span]) -> str:
    return "; ".join(map(str, hours))


def parse_hours(text: str) -> list[Span]:
    """Read the likes of 18:00-8:00, 6pm to 8am, or "Mon-Fri 18-8; weekends". An empty list is all the time."""
    words = re.sub(r" ?[-\u2010-\u2015\u2212] ?| (?:to|until) ", "-", folded(text))
    if words in ("", "always", "any", "none", "default", "24/7"):
        return []
    try:
        spans = [span for part in words.split(";") for span in _spans_in(re.sub(r"[,&]|\band\b", " ", part))]
    except ValueError:
        spans = []
    if not 0 < len(spans) <= MAX_SPANS:
        advice = 'Write them like 18:00-08:00, or "Mon-Fri 18:00-08:00; Sat-Sun", or always.'
        raise BadInput(f"{plain_text(text)!r} are not lending hours. {advice}")
    return spans


def _spans_in(words: str) -> list[Span]:
    """Times hold for the days before them, or, if they come first, for the days after them."""
    clauses: list[tuple[set[int], list[tuple[int, int]]]] = []
    found = _WORD.findall(words)
    times_lead = bool(found and found[0][0])
    for *clocks, first, last, stray in found:
        if stray:
            raise ValueError(stray)
        leads = bool(first) != times_lead
        if not clauses or (leads and all(clauses[-1])):
            clauses.append((set(), []))
        if first:
            clauses[-1][0].update(_days(first, last))
        else:
            clauses[-1][1].append(_times(clocks))
    return [Span(tuple(sorted(days or range(7))), *each) for days, times in clauses for each in times or [(0, _DAY)]]


def _days(first: str, last: str) -> Sequence[int]:
    if not last and first.removesuffix("s") in _SETS:
        return _SETS[first.removesuffix("s")]
    (start,), (end,) = (
        [day for day, name in enumerate(_DAYS) if len(word) > 1 and f"{name}s".startswith(word)]
        for word in (first, last or first)
    )
    return [day % 7 for day in range(start, start + (end - start) % 7 + 1)]


def _times(clocks: list[str]) -> tuple[int, int]:
    start, end = _minute(*clocks[:3]), _minute(*clocks[3:])
    if bool(clocks[2]) != bool(clocks[5]) or start == end:  # "9-5pm" could begin at either nine
        raise ValueError(clocks)
    return start % _DAY, (end - start) % _DAY or _DAY


def _minute(hour: str, minute: str, half: str) -> int:
    at = (int(hour) % 12 + 12 * (half == "p") if half else int(hour)) * 60 + int(minute or 0)
    if at > _DAY or int(minute or 0) > 59 or (half and not 1 <= int(hour) <= 12):
        raise ValueError(hour)
    return at


def open_for_s(hours: Sequence[Span], now: datetime.datetime) -> float:
    """Return the seconds until lending hours end: 0 outside them, and infinity if they never do."""
    began = at = now.weekday() * _DAY + now.hour * 60 + now.minute
    while hours and at - began < _WEEK:
        left = max(span.minutes - (at - day * _DAY - span.start) % _WEEK for span in hours for day in span.days)
        if left <= 0:
            return max(0, (at - began) * 60 - now.second)
        at += left
    return math.inf
