"""A notebook's kernel goes on after its lender is lost and comes back."""

import os
import sys

import pytest

from neargpu.api import actions
from testbed.machine import until


class Notebook:
    def __init__(self, client):
        self.client = client

    def run(self, cell):
        """Return what a cell prints, or its error."""
        printed = []

        def collect(message):
            printed.append(message["content"].get("text", "") * (message["content"].get("name") == "stdout"))

        reply = self.client.execute_interactive(cell, output_hook=collect, timeout=300)["content"]
        return "".join(printed).strip() if reply["status"] == "ok" else f"{reply['ename']}: {reply['evalue']}"


@pytest.fixture
def notebook(lan):
    manager = pytest.importorskip("jupyter_client.manager")
    den, laptop = lan.host("den").start(), lan.host("laptop").start()
    if python := os.environ.get("NEARGPU_TEST_LENDER_PYTHON"):
        den.ask(actions.ChangePreferences(worker_python=python))
    laptop.attach_to(den)
    with laptop.inside():
        kernel, client = manager.start_new_kernel(startup_timeout=300, env=os.environ | laptop.variables)
        yield den, Notebook(client)
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


TRAIN = """
model = torch.nn.Linear(4, 1).cuda()
for _ in range(3):
    model(torch.ones(2, 4, device="cuda")).sum().backward()
print(model.weight.grad.tolist(), int(cupy.arange(4).sum()))
"""
WORKS = "[[6.0, 6.0, 6.0, 6.0]] 6"
OLD_USES = [
    "old + 1",
    "old.tolist()",
    "new.add_(old)",
    "old.double()",
    "torch.cat([new, old])",
    "torch.rand(1, device='cuda', generator=generator)",
    "loss.backward()",
    "cupy.from_dlpack(old)",
    "array + 1",
    "cupy.ones(3) + array",
    "array.get()",
    "torch.from_dlpack(array)",
]


@pytest.mark.skipif(sys.platform != "linux", reason="needs namespaces")
def test_new_tensors_and_arrays_work_old_ones_keep_raising_and_the_owners_end_holds(notebook):
    den, cells = notebook
    before = """
%load_ext neargpu
import torch, cupy
torch.manual_seed(0)
first = torch.rand(3, device="cuda").tolist()
old, array, generator = torch.ones(3, device="cuda") + 1, cupy.ones(3), torch.Generator("cuda").manual_seed(1)
drawn = torch.rand(3, device="cuda", generator=generator).tolist()
loss = torch.ones(3, device="cuda", requires_grad=True).square().sum()
"""
    assert cells.run(before + TRAIN) == WORKS
    seen = []
    for revive in ("torch.cuda.synchronize()", "cupy.zeros(1)"):
        den.node.kill()
        den.node.wait()
        for cell in ("model.weight.sum().item()", TRAIN, "cupy.ones(1)"):
            assert (error := cells.run(cell)).startswith(
                "LenderLost: den "
            ) and "New ones work once it is back" in error
        den.start()
        until(lambda: den.ask(actions.GetStatus()).port)
        assert cells.run(f"{revive}\n{TRAIN}") == WORKS
        assert cells.run("new = torch.ones(3, device='cuda')\nfor _ in range(3): new.add_(new * 0), new + 1") == ""
        assert [use for use in OLD_USES if not cells.run(use).startswith("LenderLost")] == []
        assert cells.run("print(new.tolist())") == "[1.0, 1.0, 1.0]"  # a refused call has spoilt nothing
        seen.append(cells.run("print(torch.rand(3, device='cuda').tolist())"))
    assert len({*seen, cells.run("print(first)")}) == 3  # no lease repeats another's numbers unasked
    again = (
        "torch.manual_seed(0), generator.manual_seed(1)\nprint([torch.rand(3, device='cuda', generator=each).tolist()"
    )
    assert cells.run(f"{again} for each in (None, generator)] == [first, drawn])") == "True"

    den.cli("end", den.ask(actions.GetStatus()).leases[0].id)
    for cell in ("new.sum().item()", TRAIN, "cupy.ones(1)", "torch.cuda.synchronize()"):
        assert "owner of den ended this lease" in cells.run(cell)
    assert den.ask(actions.GetStatus()).leases == []
