import re

import pytest

from neargpu.api import formatting
from neargpu.api.report import Parts, Report, WaitSite
from neargpu.protocol.devices import Device
from neargpu.text import quoted


@pytest.mark.parametrize(
    ("seconds", "says"),
    [
        ({"device": 71, "script": 18, "transfer": 5, "dispatch": 4, "network": 2}, "device is the limit.*at most 7%"),
        ({"device": 10, "script": 90}, "own code takes 90%.*under 1%"),
        ({"device": 30, "transfer": 60, "network": 10}, r"Moving data takes 60% of the time \(3 MB up"),
        ({"device": 50, "network": 40, "dispatch": 10}, r"Round trips take 40%.*1,204 waits.*train\.py:88"),
        ({"device": 40, "network": 20, "dispatch": 25, "lender": 15}, "Handling 5,000 calls takes 40%"),
        ({"script": 20, "startup": 80}, "Starting takes 80%"),
    ],
)
def test_the_advice_names_what_costs_most(seconds, says):
    report = Report(
        devices=[],
        wall_s=100,
        seconds=Parts(**seconds),
        overhead=1 - (seconds.get("device", 0) + seconds.get("script", 0)) / 100,
        device_busy_s=0,
        ops=5000,
        waits=1204,
        bytes_up=3 * 2**20,
        bytes_down=0,
        wait_sites=[WaitSite("save.py:3", 4, 30.0), WaitSite("train.py:88", 1200, 10.0)],
    )
    assert re.search(says, formatting.advice(report))


@pytest.mark.parametrize(("count", "says"), [(1, "1 call, 1 wait, "), (1204, "1,204 calls, 1,204 waits, ")])
def test_a_report_counts_in_the_singular_and_the_plural(count, says):
    idle = {"overhead": 0, "device_busy_s": 0, "bytes_up": 0, "bytes_down": 0, "wait_sites": []}
    assert says in str(Report(devices=[], wall_s=1, seconds=Parts(), ops=count, waits=count, **idle))


def test_what_is_unknown_is_not_shown_as_zero():
    device = Device(id="cuda:0", name="", kind="cuda", memory_total=2**30)
    assert (formatting.memory(device), formatting.load(device)) == ((None, "memory unknown"), "load unknown")
    assert formatting.milliseconds(None) == "–" and set(formatting.trial_rows(None).values()) == {None}


@pytest.mark.parametrize(
    ("name", "written"),
    [("den-pc", "den-pc"), ("Mira's PC & co", '"Mira\'s PC & co"')]
    + [(name, "ID") for name in ("$(id)", "`id`", 'a"; id; "', "%PATH%", "!!", "a\\", "--help", "\u201d; id")],
)
def test_a_name_in_a_suggested_command_can_run_nothing(name, written):
    assert quoted(name, "ID") == written
