"""torchvision and bitsandbytes, beside a CUDA build of PyTorch as PyPI gives it."""

import json
import os
from pathlib import Path

import pytest

from neargpu.api.actions import ChangePreferences
from testbed.environments import OUTSIDE_LIBRARIES, unpacked

PROGRAM = Path(__file__).parent / "programs" / "native_libraries.py"


@pytest.mark.parametrize("lender_has_torchvision", [True, False])
def test_their_operators_agree_with_the_cpu(machine, cuda_python, lender_has_torchvision):
    vision, quantization = (unpacked(*library) for library in OUTSIDE_LIBRARIES.items())
    den, laptop = machine("den", start=False), machine("laptop")
    den.variables |= {"PYTHONPATH": str(vision)} if lender_has_torchvision else {}
    den.start("--port", "0").ask(ChangePreferences(worker_python=str(cuda_python)))
    laptop.attach_to(den)
    # bitsandbytes would have Inductor compile its kernels for the CPU, which takes minutes.
    variables = {"PYTHONPATH": os.pathsep.join(map(str, (vision, quantization))), "TORCHDYNAMO_DISABLE": "1"}
    mode = "guarded" if lender_has_torchvision else "plain"
    seen = json.loads(laptop.cli("run", "--python", cuda_python, PROGRAM, mode, env=variables))
    assert (seen["packed"], seen["eight"], seen["state"]) == ("torch.uint8", "torch.int8", "torch.uint8")
    assert "native code" in seen["pointer"]
    if lender_has_torchvision:
        assert seen["here"] == [] and "batch index is out of range" in seen["stray"]
    else:
        assert len(seen["here"]) == 10 and all(name.startswith("torchvision::") for name in seen["here"])
