"""Lengths of time and lending hours, as people type them."""

import datetime
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from neargpu import BadInput
from neargpu.protocol.times import Span, format_duration, format_hours, open_for_s, parse_duration, parse_hours
from neargpu.sizes import parse_need

MONDAY = datetime.datetime(2026, 1, 5)


@pytest.mark.parametrize(
    "text", ["90m", "90 min", " 1h30m ", "1 h 30 min", "1.5h", "1,5 Hours", "5400s", "９０ｍ", '"90 mins."']
)
def test_one_length_of_time_in_many_spellings(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize("text", ["", "5", "5ms", "-5m", "m", "5m3", "1,000s", "31d", "soon", "1e3s", "5 months"])
def test_what_is_no_length_of_time_is_refused_with_an_example(text):
    with pytest.raises(BadInput, match=r"like 90s|shorter"):
        parse_duration(text)


@given(st.integers(0, 30 * 86400))
def test_a_length_of_time_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("means", "spellings"),
    [
        (
            "18:00-08:00",
            ["18-8", "6pm to 8am", "18.00 – 8.00", "1800-0800", "6 PM-8 a.m.", "daily 18h-8h", "18h00-08h00"],
        ),
        (
            "Mon-Fri 18:00-08:00; Sat-Sun",
            ["weekdays 18-8, weekends", "Monday to Friday 18-8 and sat, sun", "18-8 mo-fr; sat-sun"],
        ),
        (
            "Mon,Wed 09:00-12:00; Mon,Wed 13:00-00:00",
            ["mon, wed 9-12, 13-24", "Mondays & Wednesdays 9am-12pm 1pm-12am"],
        ),
        ("Mon,Sat-Sun", ["sat-mon", "Sat-Mon 0-24"]),
        ("", ["always", " ", "24/7"]),
    ],
)
def test_lending_hours_in_many_spellings(means, spellings):
    assert [format_hours(parse_hours(text)) for text in [means, *spellings]] == [means] * (1 + len(spellings))


@pytest.mark.parametrize("text", ["18", "25-3", "9-5pm", "9-9", "18:60-8", "t 9-17", "nights", "mon-", "13pm-2pm", ";"])
def test_hours_that_could_be_misread_are_refused(text):
    with pytest.raises(BadInput, match="not lending hours"):
        parse_hours(text)


SPANS = st.builds(
    Span, st.sets(st.integers(0, 6), min_size=1).map(sorted).map(tuple), st.integers(0, 1439), st.integers(1, 1439)
)


@given(st.lists(SPANS, min_size=1, max_size=3), st.integers(0, 7 * 1440 - 1))
def test_hours_read_back_and_end_when_a_count_by_the_minute_says(hours, minute):
    assert parse_hours(format_hours(hours)) == hours
    week = 7 * 1440
    lent = {(day * 1440 + span.start + at) % week for span in hours for day in span.days for at in range(span.minutes)}
    left = next((at for at in range(week) if (minute + at) % week not in lent), math.inf)
    assert open_for_s(hours, MONDAY + datetime.timedelta(minutes=minute, seconds=20)) == max(0, left * 60 - 20)


def test_a_programs_need_is_a_size_or_bytes():
    assert {parse_need(each) for each in ("2G", "2 GiB", 2**31, 2.0**31, str(2**31))} == {2**31}
    for wrong in ("50%", 8, -1, True, [], "lots", math.nan, 10**19):
        with pytest.raises(BadInput, match="8G"):
            parse_need(wrong)
