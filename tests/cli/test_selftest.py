"""How the self-test judges, what its report leaves out, and its ways of not getting going."""

import json
import socket

import numpy as np
import pytest

from neargpu.selftest.judging import judge
from neargpu.selftest.privacy import anonymous
from neargpu.selftest.records import BORROWED, CPU, DIRECT, OUT_OF_MEMORY, Record, Result


def result(*values, outline="float32 [2]", strides=(1,), exact=False):
    return Result(outline, strides, np.array(values, complex).tobytes(), exact)


def judged(borrowed, **others):
    sides = {BORROWED: borrowed, **others}
    records = {
        side: Record(side, "", 1e-3, **{"error": each} if isinstance(each, str) else {"results": each})
        for side, each in sides.items()
    }
    return judge("", records)


RIGHT = [result(3, 4)]


@pytest.mark.parametrize(
    ("borrowed", "direct", "cpu"),
    [
        ([result(3, 4.001)], "same", "same"),
        ([result(3, 4.01)], "wrong values", "wrong values"),
        ([result(3, np.nan)], "wrong values", "wrong values"),
        ([result(3, 4.001, exact=True)], "wrong values", "wrong values"),
        ([result(3, 4, outline="float16 [2]")], "other layout", "other layout"),
        ([result(3, 4, strides=(2,))], "other layout", "same"),
        ("RuntimeError: no", "failed", "failed"),
    ],
)
def test_a_row_passes_only_if_both_comparisons_do(borrowed, direct, cpu):
    row = judged(borrowed, **{DIRECT: RIGHT, CPU: RIGHT})
    assert (row.direct, row.cpu) == (direct, cpu) and row.passed == (row.detail is None) == (direct == "same")


def test_a_fault_that_direct_use_shares_is_still_a_failure_and_is_told_apart():
    row = judged([result(0, 0)], **{DIRECT: [result(0, 0)], CPU: RIGHT})
    assert not row.passed and row.direct == "same" and "direct use disagrees with the CPU too" in row.detail


def test_running_out_of_memory_is_held_to_cudas_ways_where_direct_use_cannot_be_limited():
    assert judged([*map(Result, OUT_OF_MEMORY)]).cells[1] == "as expected"
    assert not judged([Result("no error"), Result(OUT_OF_MEMORY[1])]).passed


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ('File "/home/ada lovelace/env/torch/x.py", line 3', 'File "…/x.py", line 3'),
        (r"cannot open C:\Users\José\AppData\nvrtc.dll", "cannot open …/nvrtc.dll"),
        ("GPU-5f1c2a9e-77aa-4b1d-9c3e-0123456789ab is lost", "ID is lost"),
        (f"on {socket.gethostname()}, or Den-PC", "on NAME, or NAME"),
        ("a ratio of 1/2, and/or 12345678 bytes", "a ratio of 1/2, and/or 12345678 bytes"),
    ],
)
def test_no_text_names_a_machine_a_user_or_a_card(text, cleaned):
    assert anonymous(text, ["den-pc"]) == cleaned


@pytest.mark.parametrize(
    ("arguments", "says"),
    [(["cuda:7"], "This machine has: cpu"), (["--report", "/no/where.json"], "folder that exists")],
)
def test_bad_input_is_named_and_leaves_no_report(machine, arguments, says):
    den = machine("den", start=False)
    done = den.attempt("selftest", *arguments)
    assert done.returncode == 1 and says in done.stderr and not (den.home / "selftest.json").exists()


def test_a_device_that_cannot_be_shared_still_gets_a_report(bare_gpu):
    done = bare_gpu.attempt("selftest", "--json")
    found = json.loads(done.stdout)
    assert done.returncode == 1 and found == json.loads((bare_gpu.home / "selftest.json").read_text())
    assert (found["device"], found["rows"]) == ("Hollow GPU", []) and "CuPy is not installed" in found["failure"]


def test_a_gpu_that_only_webgpu_reaches_is_held_against_the_cpu(machine, lavapipe):
    den = machine("den", start=False)
    den.variables |= lavapipe
    rows = json.loads(den.cli("selftest", "webgpu:0", "--json"))["rows"]
    assert [(row["direct"], row["cpu"]) for row in rows] == [(None, "same")] * 3 + [("as expected", None)]
