"""The example, as a user runs it. On the stand-in GPU, this is also what compiles its kernels with NVRTC."""

import json
import re
from pathlib import Path

from tests.test_manual import run_examples

EXAMPLE = Path(__file__).parents[3] / "examples" / "stencil.py"


def test_the_stencil_fades_as_theory_says_and_its_loop_never_waits(borrower, tmp_path):
    said = borrower.cli("run", "--report", tmp_path / "report.json", EXAMPLE, "40", "100")
    peak, theory, gap = map(float, re.findall(r"\d\.\d+(?:e-\d+)?", said))
    assert peak == theory == 0.7894 and gap < 1e-5
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["ops"] > 100 and report["waits"] < 10


def test_without_the_grant_it_says_what_to_ask_for(borrower):
    borrower.permit(False)
    try:
        refused = borrower.attempt("run", EXAMPLE, "40", "1")
    finally:
        borrower.permit(True)
    assert refused.returncode == 1 and f"`neargpu allow {borrower.name} kernels`" in refused.stderr


def test_the_manuals_example(borrower, tmp_path):
    assert run_examples("kernels.md", borrower, tmp_path) == "[1. 0. 1. 4.]\n"
