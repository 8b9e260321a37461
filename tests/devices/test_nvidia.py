import asyncio
from types import SimpleNamespace

import pynvml
import pytest

from neargpu.broker.workers import Interpreter
from neargpu.devices.inventory import Inventory
from neargpu.devices.nvidia import NvidiaGpus
from neargpu.protocol import control as api
from neargpu.protocol.devices import Device
from neargpu.protocol.lease import Engines

ANSWERS = {
    "nvmlInit": lambda: None,
    "nvmlSystemGetCudaDriverVersion": lambda: 12040,
    "nvmlDeviceGetCount": lambda: 2,
    "nvmlDeviceGetHandleByIndex": lambda index: index,
    "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}",
    "nvmlDeviceGetName": lambda handle: b"Test card",
    "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=1000, free=400),
    "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=0),
    "nvmlDeviceGetTemperature": lambda handle, sensor: 54,
}
WHOLE = {"name": "Test card", "memory_total": 1000, "memory_free": 400, "utilization": 0.0, "temperature": 54}


@pytest.fixture
def nvml(monkeypatch):
    """Stands in for the driver. Each name must exist in the real pynvml."""
    for name, answer in ANSWERS.items():
        monkeypatch.setattr(pynvml, name, answer)
    return lambda name, answer: monkeypatch.setattr(pynvml, name, answer)


def not_supported(*args):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.mark.parametrize(
    ("query", "lost"),
    [
        ("nvmlDeviceGetName", {"name": "NVIDIA GPU"}),
        ("nvmlDeviceGetMemoryInfo", {"memory_total": None, "memory_free": None}),
        ("nvmlDeviceGetUtilizationRates", {"utilization": None}),
        ("nvmlDeviceGetTemperature", {"temperature": None}),
    ],
)
def test_a_missing_field_is_unknown_and_costs_no_other(nvml, query, lost):
    nvml(query, not_supported)
    assert NvidiaGpus().read() == [Device(id=f"cuda:{n}", kind="cuda", uuid=f"GPU-{n}", **WHOLE | lost) for n in (0, 1)]


def test_a_gpu_that_fell_off_the_bus_hides_no_other(nvml):
    nvml("nvmlDeviceGetHandleByIndex", lambda index: index or not_supported())
    assert [device.id for device in NvidiaGpus().read()] == ["cuda:1"]


def test_without_a_driver_there_is_only_the_cpu_labelled_so(nvml):
    nvml("nvmlInit", not_supported)
    (cpu,) = asyncio.run(Inventory().devices())
    assert (cpu.id, cpu.kind, cpu.name[:3]) == ("cpu", "cpu", "CPU")
    assert 0 < cpu.memory_free <= cpu.memory_total and 0 <= cpu.utilization <= 100


def test_a_gpu_without_cupy_says_which_build_to_install(nvml):
    inventory = Inventory()
    inventory.set_engines(Engines({"cpu": ["arrays"], "cuda": ["torch"]}, {"cuda": "CuPy is not installed"}), "python")
    first = asyncio.run(inventory.devices())[0]
    assert first.engines == ["torch"]
    assert first.problem == 'CuPy is not installed. Run: python -m pip install "cupy-cuda12x[ctk]"'


def test_a_gpu_in_an_environment_with_no_engine_for_it_says_what_to_install(nvml, numpy_only, tmp_path):
    interpreter, inventory = Interpreter.prepare(str(numpy_only), tmp_path), Inventory()
    inventory.set_engines(interpreter.probe_engines({"cuda", "cpu"}), "python")
    first, *_, cpu = asyncio.run(inventory.devices())
    assert (first.engines, cpu.engines) == ([], ["arrays"])
    assert first.problem == (
        "PyTorch is not installed, and CuPy is not installed. "
        'Run: python -m pip install "cupy-cuda12x[ctk]" "torch>=2.11,<2.15"'
    )


@pytest.mark.gpu
def test_a_real_gpu_is_listed_with_its_engine(machine):
    first = machine("den").ask(api.GetGpus())[0]
    assert (first.id, first.engines, first.uuid[:4]) == ("cuda:0", ["arrays", "torch"], "GPU-")
    assert first.memory_total > 2**30
