"""The stand-ins for `nvidia-smi` and `pynvml`."""

import json
import sys

import pytest

from neargpu.api.actions import GetPeers

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs sh")

ASKS = """
from pynvml import *
import json, pynvml
def tried(function, *arguments):
    try:
        return function(*arguments)
    except NVMLError as error:
        return f"{type(error).__name__} {error.value}"
nvmlInit()
handle = nvmlDeviceGetHandleByIndex(0)
print(json.dumps([
    nvmlDeviceGetCount(),
    nvmlDeviceGetName(handle),
    tried(lambda: nvmlDeviceGetMemoryInfo(handle).total),
    tried(lambda: 0 <= nvmlDeviceGetUtilizationRates(handle).gpu <= 100),
    tried(pynvml.nvmlDeviceGetSerial, handle),
    tried(nvmlDeviceGetHandleByIndex, 1),
]))
"""
QUERY = "nvidia-smi --query-gpu=index,gpu_name,memory.total,power.draw --format=csv"
OWN = "import neargpu.devices.nvidia as own; print(hasattr(own.pynvml, 'nvmlLib'))"
UNSUPPORTED = "NVMLError_NotSupported 3"


def test_they_tell_the_lenders_figures_and_none_once_it_has_gone(pair, tmp_path):
    lender, laptop = pair
    (device,) = next(peer for peer in laptop.ask(GetPeers()) if peer.paired).devices
    (tmp_path / "asks.py").write_text(ASKS)
    script = f'{QUERY}; nvidia-smi -L; {sys.executable} asks.py; {sys.executable} -c "{OWN}"; nvidia-smi; nvidia-smi -q'
    done = laptop.attempt("run", "sh", "-c", script, cwd=tmp_path)
    header, values, listed, asked, real, *table = done.stdout.splitlines()
    total = f"{device.memory_total // 2**20} MiB"
    assert (header, values) == ("index, name, memory.total [MiB], power.draw [W]", f"0, {device.name}, {total}, [N/A]")
    assert listed == f"CPU 0: {device.name} on {lender.name} (UUID: {device.uuid})" and "CPU" in device.name
    assert json.loads(asked) == [1, device.name, device.memory_total, True, UNSUPPORTED, "NVMLError_InvalidArgument 2"]
    assert real == "True" and lender.name in table[4] and f"/ {total}" in table[4]
    assert done.returncode == 2 and "nvidia-smi: unrecognized arguments: -q. This is NearGPU's" in done.stderr

    lender.stop()
    script = f"{QUERY},noheader,nounits; {sys.executable} asks.py"
    values, asked = laptop.cli("run", "sh", "-c", script, cwd=tmp_path).splitlines()
    assert values == f"0, {device.name}, [N/A], [N/A]" and json.loads(asked)[2:4] == [UNSUPPORTED] * 2


def test_dask_does_not_poll_the_stand_in(laptop):
    pytest.importorskip("distributed")
    assert laptop.cli("run", "-c", "from distributed.diagnostics import nvml; print(nvml.device_get_count())") == "0\n"
