"""A seeded slice of PyTorch's OpInfo database. `python -m testbed.opinfo` runs all of it."""

import os
import random

import pytest
import torch

from testbed import opinfo

pytest.importorskip("expecttest")
if "NEARGPU_TEST_LENDER_PYTHON" in os.environ:
    pytest.skip("needs one PyTorch on both sides, since versions differ in their own faults", allow_module_level=True)
ENTRIES = opinfo.entries()

# What docs/pytorch.md lists as refused.
REFUSED = {"addbmm"}
REFUSED |= {f"nn.functional.linear_cross_entropy.{form}" for form in ("chunked", "chunked_none")}  # by a CPU lender


@pytest.fixture(autouse=True)
def no_stack_traces(monkeypatch):
    """PyTorch reads the source of the whole stack for each entry and each seed, which would take most of the time."""
    monkeypatch.setattr("inspect.stack", lambda context=1: [])
    monkeypatch.setattr("traceback.format_stack", list)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", opinfo.DTYPES)
def test_entries_match_the_cpu_forward_and_backward(cuda, dtype):
    chosen = random.Random(dtype).sample(ENTRIES, 120 if dtype == "float32" else 40)
    chosen += [entry for entry in ENTRIES if entry.name.startswith("fft.") and dtype == "complex64"]
    verdicts = [opinfo.judge(entry, getattr(torch, dtype), back, 2) for entry in chosen for back in (False, True)]
    verdicts = [verdict for verdict in verdicts if verdict]
    assert len(verdicts) >= 10
    allowed = {(entry, "refused") for entry in REFUSED}
    assert [each for each in verdicts if each.outcome != "matches" and (each.entry, each.outcome) not in allowed] == []


def test_the_judge_notices_a_wrong_number_and_a_refusal(cuda, monkeypatch):
    entry = next(entry for entry in ENTRIES if entry.name == "sin")
    monkeypatch.setattr(entry, "op", lambda x: x.sin() + 0.5 * x.is_cuda)
    assert opinfo.judge(entry, torch.float32, False).outcome == "wrong"
    monkeypatch.setattr(entry, "op", lambda x: torch.quantize_per_tensor(x, 1, 0, torch.qint8).dequantize())
    assert opinfo.judge(entry, torch.float32, False).outcome == "refused"
