import asyncio
import os
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from neargpu.api import actions
from neargpu.broker.workers.interpreter import Interpreter
from neargpu.broker.workers.variables import worker_variables
from neargpu.devices.builds import suitable
from neargpu.devices.inventory import Inventory
from neargpu.devices.nvidia import NvidiaGpus
from neargpu.protocol.devices import Device, find_device
from neargpu.protocol.worker_ipc import Engines
from neargpu.system import has_nvidia_card

ANSWERS = {
    "nvmlInit": lambda: None,
    "nvmlShutdown": lambda: None,
    "nvmlSystemGetCudaDriverVersion": lambda: 12040,
    "nvmlDeviceGetCount": lambda: 2,
    "nvmlDeviceGetHandleByIndex": lambda index: index,
    "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}",
    "nvmlDeviceGetCudaComputeCapability": lambda handle: (8, 6),
    "nvmlDeviceGetName": lambda handle: b"Test card",
    "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=1000, free=400),
    "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=0),
    "nvmlDeviceGetTemperature": lambda handle, sensor: 54,
    "nvmlDeviceGetMigMode": lambda handle: not_supported(),
    "nvmlDeviceGetComputeRunningProcesses": lambda handle: [],
    "nvmlDeviceGetMPSComputeRunningProcesses": lambda handle: [],
}
WHOLE = {"name": "Test card", "memory_total": 1000, "memory_free": 400, "utilization": 0.0, "temperature": 54}


@pytest.fixture
def nvml(monkeypatch):
    """Stands in for drivers that a hollow card cannot play. Each name must exist in the real pynvml."""
    for name, answer in ANSWERS.items():
        monkeypatch.setattr(pynvml, name, answer)
    return lambda name, answer: monkeypatch.setattr(pynvml, name, answer)


def not_supported(*args):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def faults(*args):
    raise OSError("exception: access violation reading 0x0000000000000000")


@pytest.mark.parametrize(
    ("query", "lost"),
    [
        ("nvmlDeviceGetName", {"name": "NVIDIA GPU"}),
        ("nvmlDeviceGetMemoryInfo", {"memory_total": None, "memory_free": None}),
        ("nvmlDeviceGetUtilizationRates", {"utilization": None}),
        ("nvmlDeviceGetTemperature", {"temperature": None}),
    ],
)
@pytest.mark.parametrize("how", [not_supported, faults, None])
def test_a_missing_field_is_unknown_and_costs_no_other(nvml, monkeypatch, query, lost, how):
    nvml(query, how) if how else monkeypatch.delattr(pynvml, query)
    gpus, expected = (
        NvidiaGpus(),
        [Device(id=f"cuda:{n}", kind="cuda", uuid=f"GPU-{n}", **WHOLE | lost) for n in (0, 1)],
    )
    assert gpus.read() == gpus.read() == expected


@pytest.mark.parametrize("name", [*ANSWERS, "nvmlDeviceGetProcessUtilization"])
@pytest.mark.parametrize("how", [faults, None])
def test_no_call_that_faults_or_is_missing_reaches_the_node(nvml, monkeypatch, name, how):
    nvml("nvmlDeviceGetProcessUtilization", lambda handle, since: [])
    nvml(name, how) if how else monkeypatch.delattr(pynvml, name)
    inventory = Inventory()
    inventory.set_engines(Engines({"cpu": ["arrays"]}, {"cuda": "CuPy is not installed"}))
    assert asyncio.run(inventory.devices())[-1].engines == ["arrays"]
    assert inventory.memory_by_process("GPU-0") == {} and not inventory.owner_uses("GPU-0", [])


def test_nvml_is_started_again_after_the_driver_has_restarted(nvml):
    def count():
        return 2 if events[-1] == "started" else faults()

    events, gpus = [], NvidiaGpus()
    nvml("nvmlInit", lambda: events.append("started"))
    nvml("nvmlShutdown", lambda: events.append("shut down"))
    nvml("nvmlDeviceGetCount", count)
    assert len(gpus.read()) == len(gpus.read()) == 2 and events.count("started") == 1
    events.append("restarted")
    assert len(gpus.read()) == 2 and events[-2:] == ["shut down", "started"]


def test_mig_instances_are_devices_in_place_of_their_gpu(nvml):
    def instance(gpu, slot):
        return f"{gpu}/{slot}" if gpu == 0 and slot in (0, 2) else not_supported()

    nvml("nvmlDeviceGetMigMode", lambda handle: [1, 1])
    nvml("nvmlDeviceGetMaxMigDeviceCount", lambda handle: 7)
    nvml("nvmlDeviceGetMigDeviceHandleByIndex", instance)
    nvml("nvmlDeviceGetUUID", lambda handle: f"{'MIG' if '/' in str(handle) else 'GPU'}-{handle}")
    nvml("nvmlDeviceGetUtilizationRates", not_supported)
    inventory = Inventory()
    inventory.set_engines(Engines({"cuda": ["arrays"], "cpu": ["arrays"]}, {}))
    first, second, empty, _ = devices = asyncio.run(inventory.devices())
    assert [(each.id, each.uuid, each.engines) for each in (first, second, empty)] == [
        ("cuda:0.0", "MIG-0/0", ["arrays"]),
        ("cuda:0.2", "MIG-0/2", ["arrays"]),
        ("cuda:1", "GPU-1", []),
    ]
    assert (second.utilization, second.temperature) == (None, 54) and "has no instances" in empty.problem
    assert find_device(devices, "0.2") is second and inventory.builds_for(second) == inventory.builds_for(empty)
    assert worker_variables({}, second)["CUDA_VISIBLE_DEVICES"] == "MIG-0/2"
    assert worker_variables({"CUBLAS_WORKSPACE_CONFIG": ":16:8"}, second)["CUBLAS_WORKSPACE_CONFIG"] == ":16:8"
    nvml("nvmlDeviceGetComputeRunningProcesses", lambda handle: [SimpleNamespace(pid=os.getpid())] * (handle == "0/2"))
    assert [inventory.owner_uses(each.uuid, []) for each in (first, second)] == [False, True]


def test_the_owners_load_is_that_of_every_program_but_ours(nvml):
    def sample(pid, load):
        return SimpleNamespace(pid=pid, smUtil=load)

    def nobody(*args):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    gpus, owner, worker, elsewhere = NvidiaGpus(), os.getppid(), os.getpid(), 2**22 + 1
    gpus.read()
    samples = [sample(owner, 30), sample(owner, 10), sample(worker, 60), sample(elsewhere, 50), sample(0, 0)]
    for answer, load in ((lambda *_: samples, 30), (nobody, 0), (not_supported, None)):
        nvml("nvmlDeviceGetProcessUtilization", answer)
        assert gpus.load_beside("GPU-0", {worker}) == load


def test_a_gpu_that_fell_off_the_bus_hides_no_other(nvml):
    nvml("nvmlDeviceGetHandleByIndex", lambda index: index or not_supported())
    assert [device.id for device in NvidiaGpus().read()] == ["cuda:1"]


def test_without_a_driver_there_is_only_the_cpu_labelled_so(nvml):
    nvml("nvmlInit", not_supported)
    (cpu,) = asyncio.run(Inventory().devices())
    assert (cpu.id, cpu.kind, cpu.name[:3]) == ("cpu", "cpu", "CPU")
    assert 0 < cpu.memory_free <= cpu.memory_total and 0 <= cpu.utilization <= 100


@pytest.mark.parametrize(
    ("code", "card", "says"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, True, "driver is not installed"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, True, "driver is not running"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, False, "until this machine restarts"),
    ],
)
def test_a_gpu_without_a_driver_is_not_passed_over_in_silence(nvml, monkeypatch, code, card, says):
    def fail():
        raise pynvml.NVMLError(code)

    nvml("nvmlInit", fail)
    monkeypatch.setattr("neargpu.devices.nvidia.has_nvidia_card", lambda: card)
    (cpu,) = asyncio.run(Inventory().devices())
    assert says in cpu.problem and cpu.offered(paired=True).problem is None


@pytest.mark.parametrize(
    ("vendor", "kind", "found"),
    [("0x10de", "0x030200", True), ("0x10de", "0x040300", False), ("0x1002", "0x03", False)],
)
def test_the_pci_bus_shows_an_nvidia_gpu(tmp_path, vendor, kind, found):
    (slot := tmp_path / "0000:01:00.0").mkdir()
    (slot / "vendor").write_text(f"{vendor}\n")
    (slot / "class").write_text(f"{kind}\n")
    assert has_nvidia_card(tmp_path) is found


@pytest.mark.parametrize(
    ("driver", "capability", "cupy", "torch"),
    [
        (13020, (8, 9), "cupy-cuda13x", "cu130"),
        (13000, (6, 1), "cupy-cuda12x", "cu126"),  # CUDA 13 has no Pascal
        (12040, (8, 6), "cupy-cuda12x", "cu126"),
        (12080, (12, 0), "cupy-cuda12x", "cu128"),
    ],
)
def test_the_builds_suit_the_driver_and_the_gpu(nvml, monkeypatch, driver, capability, cupy, torch):
    nvml("nvmlSystemGetCudaDriverVersion", lambda: driver)
    nvml("nvmlDeviceGetCudaComputeCapability", lambda handle: capability)
    gpus = NvidiaGpus()
    builds = gpus.builds_for(gpus.read()[0])
    monkeypatch.setattr("neargpu.devices.builds.sys", SimpleNamespace(platform="win32"))
    extras = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert (
        builds.pip_arguments("arrays") == extras[f"cuda{builds.cuda[0]}"]
        and extras[f"cuda{builds.cuda[0]}"][0] == f"{cupy}>=14"
    )
    assert ("update the NVIDIA driver" in (builds.advice or "")) == (torch == "cu128")
    assert builds.pip_arguments("torch")[-1].endswith(f"/{torch}")


@pytest.mark.parametrize(
    ("driver", "wanted", "other", "cuda"),
    [((13, 0), (8, 6), (6, 1), (12, 6)), ((13, 0), (12, 0), (6, 1), (13, 0)), ((12, 8), (8, 6), (12, 0), (12, 8))],
)
def test_the_builds_suit_a_second_gpu_where_they_can(driver, wanted, other, cuda):
    assert suitable(driver, wanted, [wanted, other]).cuda == cuda


@pytest.mark.parametrize(("driver", "installable", "adds"), [(12040, ["arrays"], ""), (11080, [], "update the NVIDIA")])
def test_a_gpu_without_cupy_offers_it_if_the_driver_will_do(nvml, driver, installable, adds):
    nvml("nvmlSystemGetCudaDriverVersion", lambda: driver)
    inventory = Inventory()
    inventory.set_engines(Engines({"cpu": ["arrays"], "cuda": ["torch"]}, {"cuda": "CuPy is not installed"}))
    first = asyncio.run(inventory.devices())[0]
    assert (first.engines, first.installable) == (["torch"], [*installable, "llama"])
    assert first.problem.startswith("CuPy is not installed") and adds in first.problem


def test_a_gpu_in_an_environment_with_no_engine_for_it_says_what_is_missing(nvml, numpy_only, tmp_path):
    interpreter, inventory = Interpreter.prepare(str(numpy_only), tmp_path), Inventory()
    inventory.set_engines(interpreter.probe_engines({"cuda", "cpu"}))
    first, *_, cpu = asyncio.run(inventory.devices())
    assert (first.engines, first.installable, cpu.engines) == ([], ["arrays", "torch", "llama"], ["arrays"])
    assert first.problem == "PyTorch is not installed, and CuPy is not installed"
    assert inventory.packages_for(first)["llama"] == ["llama.cpp * cuda12*", "llama.cpp * *"]


@pytest.mark.gpu
def test_a_real_gpu_is_listed_with_its_engine(machine):
    first = machine("den").ask(actions.GetGpus())[0]
    assert (first.id, first.engines, first.uuid[:4]) == ("cuda:0", ["arrays", "torch"], "GPU-")
    assert first.memory_total > 2**30
