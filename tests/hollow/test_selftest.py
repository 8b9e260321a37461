"""The self-test on a card that computes nothing."""

import getpass
import json
import socket

import pytest

from testbed.hollow import NAME, UUID
from testbed.hollow.lender import fit_card

# Their shapes or their errors follow from computed values.
DEPEND_ON_VALUES = {"Indexing", "Sorting", "Linear algebra", "CuPy: sorting, indexing", "CuPy: linear algebra"}


@pytest.mark.timeout(900)
def test_it_runs_through_and_reports_each_wrong_value(machine, cuda_python, tmp_path):
    den = machine("den", start=False)
    fit_card(den, cuda_python)
    process = den.spawn(cuda_python.with_name("neargpu"), "selftest", env={"OMP_NUM_THREADS": "1"})
    printed, errors = process.communicate()
    assert process.returncode == 1 and f"{NAME} failed 19 of 21 checks." in printed, errors
    assert "× direct" in printed and "kept from your files and keys, the network" in printed
    text = (den.home / "selftest.json").read_text()
    rows = {row["title"]: (row["direct"], row["cpu"]) for row in json.loads(text)["rows"]}
    assert rows.pop("Out of memory in PyTorch") == rows.pop("Out of memory in CuPy") == ("same", None)
    assert {rows[title] for title in rows.keys() - DEPEND_ON_VALUES} <= {
        ("same", "wrong values"),
        ("wrong values",) * 2,
    }
    assert not any(rows[title][1] == "same" for title in DEPEND_ON_VALUES)
    for private in (str(tmp_path), str(cuda_python.parents[1]), UUID, socket.gethostname(), getpass.getuser()):
        assert private not in text
