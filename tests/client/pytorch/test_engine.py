"""The lender's engine by itself: what it refuses, and that it keeps every tensor on its own device."""

import asyncio
import functools

import msgspec
import numpy as np
import pytest
import torch

from neargpu.api.formatting import trial_verdict
from neargpu.api.records import Trial
from neargpu.client.checks import drive
from neargpu.client.lease.lease import Lease
from neargpu.devices.inventory import Inventory
from neargpu.protocol.codec import encode
from neargpu.protocol.devices import Device
from neargpu.protocol.lease import Call, Command, Define, Fetch, Free, Spec, Synchronize, Upload
from neargpu.protocol.ops.arguments import DTYPE
from neargpu.protocol.ops.graphs import Graph, Step
from neargpu.protocol.ops.tensors import CONSTANT, HELD, HOST, LIST, TENSOR
from neargpu.protocol.ops.torch_operations import OPERATORS, TORCHVISION
from neargpu.worker import probe
from neargpu.worker.permit import Permit
from neargpu.worker.session import Session
from neargpu.worker.start import start_engine
from testbed.workers import lone_budget

PAIR = Spec("float32", (2,), (1,))
ONES = torch.ones(2).numpy().tobytes()


def tensor(shape=(2,), strides=(1,), dtype="float32"):
    return [TENSOR, dtype, list(shape), list(strides), 0]


@pytest.fixture
def start():
    """An engine sets these for its thread."""
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(True):
        yield lambda kind, *limit: Session(
            functools.partial(start_engine, Permit("den"), Device(id=kind, name="", kind=kind)),
            "den",
            lone_budget(*limit),
        )


@pytest.mark.parametrize(
    ("operation", "args", "kwargs", "offset", "says"),
    [
        *(
            (name, [tensor()], {}, 0, "not an operation")
            for name in "from_file _print set_grad_enabled save _reshape_alias as_strided _unsafe_index.Tensor view "
            "_sparse_coo_tensor_unsafe empty.memory_format empty_like set_ resize_ record_stream __class__".split()
        ),
        ("mul.left_t", [[LIST, 1], 2], {}, 0, "lacks it"),  # one of TorchScript's built-ins
        ("add.no_such_overload", [tensor()], {}, 0, f"PyTorch {torch.__version__} lacks it"),
        ("clone", [tensor(strides=(2,))], {}, 0, "out of bounds"),
        ("clone", [tensor()], {}, 4, "out of bounds"),
        ("clone", [tensor()], {}, -4, "offset"),
        ("clone", [tensor(strides=(-1,))], {}, 4, "egative"),
        ("clone", [tensor(dtype="float64")], {}, 0, "out of bounds"),
        ("clone", [tensor(dtype="qint8")], {}, 0, "cannot hold"),
        ("clone", [[HELD]], {}, 0, "Stored"),
        ("clone", [{"a": 1}], {}, 0, "not plain data"),
        ("clone", [[HOST, "float32", [1 << 30]]], {}, 0, "too large"),
        ("ones", [[LIST, 2]], {"device": "meta"}, 0, "names a device"),
        ("ones", [[LIST, 2]], {"layout": [CONSTANT, "sparse_coo"]}, 0, "does not know"),
        ("ones", [[LIST, 2]], {"dtype": [CONSTANT, "load"]}, 0, "does not know"),
        ("ones", [[LIST, 3]], {}, 0, "shape (3,)"),
        ("ones", [[LIST, 2]], {"dtype": [CONSTANT, "int32"]}, 0, "torch.int32"),
    ],
)
def test_a_call_outside_the_allowlist_fails_and_the_lease_goes_on(start, operation, args, kwargs, offset, says):
    session = start("cpu")
    define = Define(0, "torch", operation, args, kwargs, [PAIR], [])
    session.execute([Upload(1, "torch", PAIR, ONES), define, Call(0, [1], [offset], 2)])
    for _ in range(2):
        assert says in session.answer(1, Fetch(2, "torch"))[0].failure.message
    assert session.answer(1, Fetch(1, "torch"))[0].data == ONES


def test_no_gap_and_no_overrun_can_be_read(start):
    session = start("cpu")
    gaps = Define(0, "torch", "storage.new", [], {}, [Spec("float32", (2,), (100,))], [])
    session.execute([Upload(1, "torch", PAIR, ONES), gaps, Call(0, [], [], 2)])
    assert "fill its storage" in session.answer(1, Fetch(2, "torch"))[0].failure.message
    assert "exceeds" in session.answer(1, Fetch(1, "torch", (4, 8)))[0].failure.message


def test_no_allowed_operator_is_a_view_or_takes_a_storage_or_a_file():
    known = {name[6:].partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
    assert len(OPERATORS - TORCHVISION - known) <= 8  # the few that older versions lack, or that exist only in place
    for name in OPERATORS & known:
        packet = getattr(torch.ops.aten, name)
        for overload in (getattr(packet, each) for each in packet.overloads()):
            if torch._C._dispatch_has_kernel(overload.name()):
                assert not overload.is_view and not any(word in str(overload._schema) for word in ("Storage", "file"))


def test_a_training_step_replayed_on_the_meta_device_misplaces_no_tensor(cuda, start, monkeypatch):
    """Meta tensors mix with CPU tensors no more than CUDA's do."""
    from neargpu.client.pytorch.dispatch.generators import Generator
    from neargpu.client.pytorch.dispatch.library import PROFILING, pause

    def step():
        nn = torch.nn
        layers = nn.Embedding(9, 4), nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.RMSNorm(4), nn.Dropout(), nn.GRU(4, 4)
        model = nn.Sequential(*layers).cuda()
        x = model(torch.arange(8, device="cuda").view(2, 4))[0][None]
        x = nn.functional.scaled_dot_product_attention(x, x, x)[0, torch.tensor([0, 1])] * torch.tensor(2.0)
        torch.where(x > 0, x, 0.5).remainder(3).sum().backward()
        torch.optim.Adam(model.parameters()).step()
        torch.zeros(2, device="cuda").resize_(5)
        return model, x

    step()  # after which few calls wait
    remote, commands, send, ask = Generator.devices.remote(), [], Lease._send, Lease._ask
    for owner in (remote, remote.services):
        monkeypatch.setattr(owner, "_plans", {})
    monkeypatch.setattr(Lease, "_send", lambda lease, command: commands.append(encode(command)) or send(lease, command))
    monkeypatch.setattr(Lease, "_ask", lambda lease, call: commands.append(call) or ask(lease, call))
    monkeypatch.setattr(Lease, "_batch_limit", property(lambda _: 0, lambda *_: None), raising=False)  # no short cut
    pause(PROFILING, True)  # or the core would send them
    _kept = step()
    pause(PROFILING, False)
    monkeypatch.undo()

    session = start("meta")
    for command in commands:
        if isinstance(command, bytes):
            session.execute([msgspec.msgpack.decode(command, type=Command)])
        else:
            assert session.answer(1, command)[0].failure is None
    assert len(commands) > 100 and session.answer(1, Synchronize())[0].failure is None
    kept = [value.base for value, _ in session._handles._entries.values() if value.tape is None]
    assert len(kept) > 40 and all(tensor.is_meta for tensor in kept)


SETTINGS = """
    import sys, torch, msgspec
    from neargpu.client.pytorch.internals import SETTINGS
    from neargpu.protocol.ops.tensors import Settings
    from neargpu.worker.engines.pytorch.internals import apply_settings

    def read():
        return msgspec.convert(["float32", False, False, *(each() for each in SETTINGS["all"])], Settings)

    usual = read()
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    changed = read()
    assert (changed.matmul_precision, changed.cudnn_benchmark, changed.flash_attention) == ("tf32", True, False)
    for settings in (usual, changed, usual):
        apply_settings(settings, torch.float32)
        assert read() == settings
        assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.benchmark == (settings is changed)
        assert torch.backends.cudnn.allow_tf32 == (settings is usual)
    import os
    assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ
    apply_settings(msgspec.structs.replace(usual, deterministic=True), torch.float32)
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    print("same")
"""


def test_the_settings_that_a_borrower_reads_are_those_that_a_lender_sets(script, natively):
    assert natively(script(SETTINGS)) == "same\n"


def test_a_change_of_matmul_precision_is_sent_before_the_next_matmul(cuda, monkeypatch):
    x, sent, send = torch.ones(2, 2, device="cuda"), [], Lease._send
    x @ x
    monkeypatch.setattr(Lease, "_send", lambda lease, command: sent.append(command) or send(lease, command))
    torch.set_float32_matmul_precision("high")
    try:
        x @ x
    finally:
        torch.set_float32_matmul_precision("highest")
    assert sent[0].operation == "device.settings" and sent[0].args[-3] == "tf32"


@pytest.mark.usefixtures("arrays_too")
def test_a_test_drive_works_on_a_device_that_has_only_this_engine(borrower, monkeypatch):
    for name, value in {"_SIDES": (256,), "_WAITS": 5, "_TRANSFER_S": 0.02, "_MATMUL_S": 0.02}.items():
        monkeypatch.setattr(drive, name, value)
    found = Trial(peer_id="", device="", label="")
    with borrower.borrow() as gpu:
        gpu.device.engines = ["torch"]
        list(drive._measure(gpu, found))  # which checks the product
    assert found.checked_flops > 0 and found.known_answers == 0
    assert "No known answers were asked of it. Only PyTorch" in trial_verdict(found)


@pytest.mark.usefixtures("arrays_too")
def test_a_gpu_that_only_pytorch_can_see_is_listed_with_that_engine(monkeypatch):
    """No such GPU is here, so PyTorch's answers are stood in for."""
    monkeypatch.setattr(probe, "torch_build", lambda: {"__version__": torch.__version__, "xpu": "1"})
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1 << 34)
    inventory = Inventory()
    inventory.set_engines(probe.probe(["cpu"]))
    apple, cpu = asyncio.run(inventory.devices())[-2:]
    assert (apple.id, apple.engines, apple.memory_total, apple.utilization) == ("mps:0", ["torch"], 1 << 34, None)
    assert cpu.engines == ["arrays", "torch"]


@pytest.mark.usefixtures("arrays_too")
def test_both_engines_of_one_lease_draw_on_one_budget(start):
    with np.errstate():
        session, kinds = start("cpu", 100), []
        arrays = Define(0, "arrays", "zeros", [60], {"dtype": [DTYPE, "uint8"]}, [Spec("uint8", (60,))], [])
        session.execute([arrays, Define(1, "torch", "storage.new", [], {}, [Spec("uint8", (60,), (1,))], [])])
        for freed, slot in (([], 0), ([], 1), ([1], 1), ([], 0)):
            session.execute([Free(freed)])
            failure = session.answer(1, Call(slot, [], [], slot + 1))[0].failure
            kinds.append(failure and failure.kind)
    assert kinds == [None, "OutOfMemory", None, "OutOfMemory"]


def test_the_trial_passes_on_an_engine_that_computes(start):
    assert start("cpu").engine("torch").computes()


@pytest.mark.parametrize(
    ("operation", "inputs", "results", "says"),
    [
        ("from_file", [0], [1], "not an operation"),
        ("graph.run", [0], [1], "not an operation"),
        ("generator.new", [0], [1], "not an operation"),
        ("clone", [1], [1], "not there yet"),
        ("clone", [0], [0], "must be its own"),
        ("clone", [0], [1, 1], "distinct"),
    ],
)
def test_a_graph_can_do_nothing_that_calls_could_not(start, operation, inputs, results, says):
    step = Define(0, "torch", operation, [tensor()], {}, [PAIR], [])
    graph = encode(Graph(1, 0, [step], [Step(0, inputs, [0])], results, []))
    session = start("cpu")
    session.execute([Upload(1, "torch", PAIR, ONES), Define(0, "torch", "graph.run", [graph], {}, [PAIR], [])])
    assert says in session.answer(1, Call(0, [1], [False], 2))[0].failure.message
