"""Unchanged programs give the results of a process that never imported NearGPU, and the lender does the work."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.machine import NEARGPU
from testbed.models import CHAT, MODELS, NO_CHAT, is_cached
from testbed.patience import HANG_S

PROGRAMS = Path(__file__).parent / "programs" / "libraries.py"
EXAMPLES = Path(__file__).parents[3] / "examples"
OFFLINE = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def outcomes(borrower):
    for library in ("transformers", "accelerate", "diffusers", "lightning"):
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    if not all(map(is_cached, MODELS)):
        pytest.skip("needs the models that `python -m testbed.models` downloads")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if borrower.device == "cpu" else {}
    left_out = [] if is_cached(CHAT) else ["chat"]
    runs = [
        borrower.spawn(sys.executable, PROGRAMS, *left_out, env=OFFLINE | hidden, stderr=subprocess.DEVNULL),
        borrower.spawn(*NEARGPU, "run", PROGRAMS, *left_out, env=OFFLINE),
    ]
    borrowed, errors = runs[1].communicate()
    assert runs[1].returncode == 0, errors
    return [json.loads(output.splitlines()[-1]) for output in (runs[0].communicate()[0], borrowed)]


@pytest.mark.parametrize(
    ("program", "tolerance"),
    [
        ("generation", None),
        ("chat", None),
        ("embeddings", None),
        ("resnet", 1e-4),
        ("fine_tuning", 2e-2),  # bfloat16, under two autocast policies
        ("diffusion", 1e-4),
        ("lightning_fit", 1e-5),
    ],
)
def test_a_library_gives_its_native_results(outcomes, program, tolerance):
    if program == "chat" and not is_cached(CHAT):
        pytest.skip(NO_CHAT)
    native, borrowed = (outcome[program] for outcome in outcomes)
    assert borrowed["result"] == (pytest.approx(native["result"], abs=tolerance) if tolerance else native["result"])
    assert native["calls"] == 0 and borrowed["calls"] > 100


def test_the_training_example_learns_as_it_does_natively(borrower, natively, tmp_path, on_cpu_lender):
    printed = borrower.cli("run", "--report", tmp_path / "report.json", EXAMPLES / "train.py")
    report = json.loads((tmp_path / "report.json").read_text())
    assert float(printed.split()[-2].rstrip("%")) > 90 and report["ops"] > 2000 and report["device_busy_s"] > 0
    assert report["wait_sites"][0]["site"].rpartition(":")[0].endswith("train.py")
    assert not on_cpu_lender or printed == natively(EXAMPLES / "train.py")


def test_a_notebook_keeps_its_tensors_when_a_cell_is_interrupted(borrower):
    manager = pytest.importorskip("jupyter_client").KernelManager()
    pytest.importorskip("ipykernel")
    manager.start_kernel(env=os.environ | borrower.variables)
    client = manager.client()
    client.start_channels()

    def cell(source, interrupt=False):
        printed = []

        def collect(message):
            printed.append(message["content"].get("text", ""))
            if interrupt and printed[-1].startswith("training"):
                manager.interrupt_kernel()

        reply = client.execute_interactive(source, output_hook=collect, timeout=HANG_S)["content"]
        return reply.get("ename") or "".join(printed).strip()

    try:
        client.wait_for_ready(HANG_S)
        assert cell("import torch; print(torch.cuda.is_initialized())") == "False"
        cell("%load_ext neargpu")
        cell("kept = torch.arange(4.0, device='cuda'); model = torch.nn.LSTM(4, 4).cuda()")
        loop = "print('training', flush=True)\nwhile True: model(kept[None])[0].sum().backward()"
        for _ in range(5):
            assert cell(loop, interrupt=True) == "KeyboardInterrupt"
            assert cell("print(kept * 2)") == "tensor([0., 2., 4., 6.], device='cuda:0')"
        assert cell("import neargpu; print(neargpu.report().ops > 10)") == "True"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
