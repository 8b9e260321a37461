"""Each release's names, arguments, flags and keys still exist. More may have been added."""

import csv
import json

import msgspec
import pytest

from neargpu.api import actions, records
from tests.compatibility.interface import broken, commands, python_names, takes_the_calls_of, word_lists
from tests.compatibility.scenes import json_keys


@pytest.fixture(scope="module")
def promised(samples):
    return json.loads((samples / "interface.json").read_bytes())


@pytest.fixture(scope="module")
def gpu(den, laptop):
    with laptop.borrow() as gpu:
        gpu.xp.ones(1).get()  # its report may be the one that is exported, and needs a wait
        yield gpu


def test_only_additions_count_as_compatible():
    before = "(a, b=..., *, c=...)"
    assert all(takes_the_calls_of(now, before) for now in (before, "(a=..., b=..., new=..., *, more=..., c=...)"))
    for now in ("(a, *, c=...)", "(a, b, *, c=...)", "(a, new=..., b=..., c=...)", "(a, b=..., *, c=..., new)", "(a)"):
        assert not takes_the_calls_of(now, before), now


def test_python_names_take_the_same_arguments(promised, gpu):
    """tests/pool does the same for those that need Dask or PyTorch, which it has loaded anyway."""
    assert broken(python_names(gpu), promised["python"]) == {}


def test_array_names_operations_and_errors_remain(promised, gpu):
    now = word_lists(gpu)
    for title, words in promised["words"].items():
        assert {*words.split()} - {*now[title].split()} == set(), title


def test_commands_take_the_same_flags_and_require_no_more(promised):
    now = commands()
    for name, before in promised["commands"].items():
        assert {*before.replace("!", "").split()} <= {*now[name].replace("!", "").split()}, name
        assert {word for word in now[name].split() if "!" in word} <= {*before.split()}, name


def test_json_and_exports_keep_their_keys(samples, den, laptop, tmp_path, monkeypatch):
    drive = msgspec.convert(json.loads((samples / "export.json").read_bytes())["test_drive"], records.Trial)
    monkeypatch.setattr("neargpu.client.checks.drive.test_drive", lambda target: [drive])  # a real one takes seconds
    laptop.start()
    laptop.ask(actions.PostTrial(drive))
    now = json_keys(den, laptop, samples / "report.json", tmp_path)
    for name, keys in json.loads((samples / "keys.json").read_bytes()).items():
        assert keys.keys() - now[name].keys() == set(), name
        assert {key for key, kind in keys.items() if kind and now[name][key] not in (kind, None)} == set(), name
    before, after = (
        next(csv.reader((folder / "export.csv").read_text("utf-8-sig").splitlines())) for folder in (samples, tmp_path)
    )
    assert after[: len(before)] == before
