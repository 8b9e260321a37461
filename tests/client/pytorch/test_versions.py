"""A PyTorch that is newer than the tested ones is used only after a self-check, on either side."""

import textwrap

import pytest

from neargpu.api import actions
from neargpu.protocol.ops import tensors
from testbed.environments import TORCH_VERSIONS

SUMS = "import torch; print(torch.arange(4, device='cuda').sum().item())"

# A tested PyTorch passes for an untested one, once the tested range is cut short. It can then be damaged, too.
FROM_THE_FUTURE = """
import sys
from neargpu.environments.startup.neargpu_imports import after_import
from neargpu.protocol.ops import tensors

tensors.NEWEST = (2, 0)
if {damage!r}:
    finders = sys.meta_path.copy()
    after_import("torch", lambda: exec({damage!r}, {{"torch": sys.modules["torch"]}}))
    sys.meta_path[:] = [*finders[:-3], sys.meta_path[0], *finders[-3:]]  # it acts before NearGPU does
"""


@pytest.fixture
def future(tmp_path):
    def variables(damage=""):
        (tmp_path / "future").mkdir()
        source = FROM_THE_FUTURE.format(damage=textwrap.dedent(damage))
        (tmp_path / "future" / "sitecustomize.py").write_text(source)
        return {"PYTHONPATH": str(tmp_path / "future")}

    return variables


def test_the_tests_environments_cover_the_supported_range():
    major, (oldest, newest) = tensors.OLDEST[0], (tensors.OLDEST[1], tensors.NEWEST[1])
    assert [f"{major}.{minor}" for minor in range(oldest, newest + 1)] == TORCH_VERSIONS
    assert tensors.is_untested(f"2.{newest + 1}.0a0+git1") and not tensors.is_untested(f"2.{newest}.9+cpu")


def test_a_newer_pytorch_that_passes_runs_on_both_sides_with_the_programs_random_numbers(machine, future):
    den, laptop, variables = machine("den", start=False), machine("laptop"), future()
    den.variables |= variables
    laptop.attach_to(den.start("--port", "0"))
    program = """if True:
        import torch, neargpu
        torch.manual_seed(1)
        with torch.inference_mode(), torch.autocast("cuda"):  # the check is not misled by the modes of first use
            drawn = torch.rand(2, device="cuda")
        torch.manual_seed(1)
        print(drawn.equal(torch.rand(2, device="cuda")), neargpu.report().ops > 20)
    """
    assert laptop.cli("run", "-c", program, env=variables) == "True True\n"


@pytest.mark.parametrize(
    ("damage", "names"),
    [
        ("del torch._C._construct_storage_from_data_pointer", "_construct_storage_from_data_pointer"),
        ("del torch.cuda.ipc_collect", "torch.cuda.ipc_collect"),
        (
            "torch.Tensor.mul_ = lambda x, n: x.add_(x.device.type == 'cpu')",
            "views: Tensor-likes are not close",
        ),
    ],
    ids=["a private name", "a replaced name", "an answer"],
)
def test_a_newer_borrower_that_fails_is_refused_with_what_failed(borrower, future, damage, names):
    done = borrower.attempt("run", "-c", SUMS, env=future(damage))
    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr
    assert all(part in done.stderr for part in ("has failed its self-check", names, "pip install")), done.stderr


@pytest.mark.usefixtures("arrays_too")
def test_a_newer_lender_that_fails_offers_no_pytorch_and_names_what_failed(machine, future):
    den, laptop = machine("den", start=False), machine("laptop")
    den.variables |= future("del torch._C._set_sdp_use_flash")
    laptop.attach_to(den.start("--port", "0"))
    assert den.ask(actions.GetGpus())[-1].engines == ["arrays"]
    done = laptop.attempt("run", "-c", SUMS)
    assert done.returncode == 1 and "failed its self-check" in done.stderr and "_set_sdp_use_flash" in done.stderr


def test_a_lender_from_before_memory_was_measured_is_told_to_update(machine, tmp_path):
    den, laptop = machine("den", start=False), machine("laptop")
    (tmp_path / "sitecustomize.py").write_text("from neargpu.protocol import version; version.FEATURES = ('resume',)")
    den.variables["PYTHONPATH"] = str(tmp_path)
    laptop.attach_to(den.start("--port", "0"))
    done = laptop.attempt("run", "-c", SUMS)
    assert done.returncode == 1 and f"Update NearGPU on {den.name}" in done.stderr
