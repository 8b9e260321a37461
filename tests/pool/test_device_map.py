"""An unchanged Hugging Face program spreads distilgpt2 over two lenders, neither of which could hold it."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from neargpu.api import actions
from neargpu.environments.startup.neargpu_imports import after_whole_import
from testbed.machine import NEARGPU
from testbed.models import is_cached

PROGRAM = Path(__file__).parent / "programs" / "split_model.py"
OFFLINE = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
LIMITS = [260 * 2**20, 220 * 2**20]

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def seen(lasting_machine):
    """What the program saw. Its two lenders go away in turn, when it says that it is ready."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "accelerate", "distributed"))):
        pytest.skip("needs the test-pytorch and pool extras")
    if not is_cached("distilbert/distilgpt2"):
        pytest.skip("needs the models that `python -m testbed.models` downloads")
    laptop, lenders = lasting_machine("laptop"), [lasting_machine("den", start=False) for _ in LIMITS]
    for lender, limit in zip(lenders, LIMITS, strict=True):
        lender.variables |= OFFLINE
        laptop.attach_to(lender.start("--port", "0"))
        lender.ask(actions.Share("cpu", memory=str(limit)))
    with (log := laptop.home / "program.log").open("w") as errors:
        program = laptop.spawn(*NEARGPU, "run", PROGRAM, env=OFFLINE, stderr=errors)
    found = {"lenders": [lender.name for lender in lenders]}
    for leaving in [*lenders, None]:
        found |= json.loads(program.stdout.readline() or pytest.fail(log.read_text()))
        if leaving is not None:
            leaving.ask(actions.Unshare())
            print(file=program.stdin, flush=True)
    assert program.wait() == 0, log.read_text()
    for each in (laptop, *lenders):
        each.stop()
    return found


def test_the_model_fits_neither_lender_alone(seen):
    assert seen["totals"] == LIMITS and seen["size"] > max(LIMITS)
    for name, error in zip(seen["lenders"], seen["alone"], strict=True):
        assert "CUDA out of memory" in error and name in error


def test_split_over_both_it_generates_the_tokens_of_a_local_run(seen):
    assert seen["auto"]["places"] == ["cuda:0", "cuda:1"] and sum(seen["held"]) >= seen["size"]
    assert seen["auto"]["tokens"] == seen["local"]["tokens"] and len(set(seen["local"]["tokens"])) > 8
    assert seen["pipeline"] == seen["local"]["tokens"][:-9]


def test_gradients_cross_the_split(seen):
    assert seen["gradients"] == pytest.approx(seen["local_gradients"], rel=1e-4) and min(seen["gradients"]) > 0


def test_a_token_costs_two_crossings_and_no_wait_for_each_layer(seen):
    """The waits are the hidden state each way, the positions, and whether to stop."""
    assert 2 * 768 * 4 <= seen["token"]["bytes_down"] < 2 * 768 * 4 + 64 and seen["token"]["waits"] == 4


def test_a_copy_between_devices_sees_every_change_to_its_source(seen):
    assert seen["copies"] == [[0, 1, 2, 3], [0, 2], [1, 2, 3, 4], [1, 9, 3, 4], [5, 5, 5, 5]]


def test_what_fits_on_neither_is_offloaded_and_then_comes_from_the_lenders_cache(seen):
    assert seen["offloaded"] == {"places": ["cuda:0", "cuda:1", "meta"], "tokens": seen["local"]["tokens"][:-10]}
    assert seen["offloaded_token"]["bytes_cached"] > 28e6 > 100 * seen["offloaded_token"]["bytes_up"]


def test_a_pools_task_places_a_model_on_its_own_device(seen):
    assert seen["in_a_task"] == [[0, "cpu"], [1, "cpu"]]


def test_a_lender_that_is_gone_is_named_and_with_none_left_the_model_does_not_run_here(seen):
    (warning,) = seen["warnings"]
    assert "without cuda:0" in warning and seen["lenders"][0] in warning and "cuda:1" in seen["left"]
    assert "stopped sharing" in seen["none_left"]


def test_a_callback_waits_for_a_module_that_is_half_imported(tmp_path, monkeypatch):
    (tmp_path / "half_imported.py").write_text("import sys\nsys.watch()\nwhole = True\n")
    said = []

    def watch():
        for number in (1, 2):
            after_whole_import(
                "half_imported", lambda number=number: said.append(number * sys.modules["half_imported"].whole)
            )

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "watch", watch, raising=False)
    importlib.import_module("half_imported")
    del sys.modules["half_imported"]
    assert said == [1, 2]
