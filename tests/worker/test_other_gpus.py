"""Apple's and Intel's GPUs, as stand-ins that compute on the CPU and have the faults that PyTorch's issues report."""

from types import SimpleNamespace

import pytest

from neargpu.errors import Unsupported
from neargpu.protocol.devices import Device
from neargpu.protocol.lease import Define, Spec
from neargpu.protocol.ops.tensors import Service
from neargpu.worker.handles import Handles
from testbed.workers import lone_budget

torch = pytest.importorskip("torch")

from neargpu.worker.engines.pytorch import devices, engine  # noqa: E402

GB = 2**30


def open_gpu(monkeypatch, kind, limit=8 * GB, **module):
    monkeypatch.setattr(torch, "get_device_module", lambda _: SimpleNamespace(**module))
    return kind(Device(id="gpu:0", name="GPU", kind="gpu"), Handles(lone_budget(limit)), torch.device("cpu"))


def test_an_apple_gpu_is_timed_without_its_events(monkeypatch):
    now, queued_s = [0.0], [0.0]

    def synchronize():
        now[0], queued_s[0] = now[0] + queued_s[0], 0.0

    monkeypatch.setattr(devices, "perf_counter", lambda: now[0])
    gpu = open_gpu(monkeypatch, devices.AppleGpu, synchronize=synchronize)
    start = gpu.record()
    for queued in (2.0, 3.0):
        gpu.mark(busy=True)
        queued_s[0] = queued
        gpu.mark(busy=False)
        now[0] += 10  # idle
    end = gpu.record()
    assert gpu.synchronize() == 5.0 and gpu.milliseconds(start, end) == gpu.milliseconds(start, end) == 25_000


def test_float64_on_an_apple_gpu_is_refused_with_what_to_do(monkeypatch):
    gpu = open_gpu(monkeypatch, devices.AppleGpu)
    monkeypatch.setattr(engine, "open_device", lambda *_: gpu)
    for name in ("set_grad_enabled", "autograd.set_multithreading_enabled"):
        monkeypatch.setattr(f"torch.{name}", lambda _: None)
    apple = engine.TorchEngine(None, None, "mac-mini")
    double = Spec("float64", (2,), (1,))
    with pytest.raises(Unsupported, match=r"mac-mini has no torch\.float64.*GradScaler"):
        apple.prepare(Define(0, "torch", Service.STORAGE_NEW, [], {}, [double], []))
    with pytest.raises(Unsupported, match="float64"):
        apple.allocate(double)
    assert apple.allocate(Spec("float32", (2,), (1,))).nbytes == 8


def test_an_intel_gpu_that_cannot_say_what_is_free_goes_by_its_total(monkeypatch):
    def mem_get_info():
        raise RuntimeError("The device doesn't support querying the available free memory.")

    fractions = []
    gpu = open_gpu(
        monkeypatch,
        devices.IntelGpu,
        limit=12 * GB,
        mem_get_info=mem_get_info,
        set_device=lambda _: None,
        memory_reserved=lambda: GB,
        get_device_properties=lambda _: SimpleNamespace(total_memory=16 * GB),
        set_per_process_memory_fraction=fractions.append,
    )
    assert gpu.free() == 15 * GB and fractions == [0.75]
