"""NVIDIA GPUs, through NVML. GeForce cards, WSL, MIG and Windows each lack some field, so each is read by itself."""

import contextlib
import time
from typing import Any

import psutil
import pynvml

from ..protocol.devices import Device
from ..system import has_nvidia_card
from .builds import Builds, suitable
from .mps import is_mps

_RECENT_S = 1.5
_LOST = (
    pynvml.NVML_ERROR_UNINITIALIZED,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
)
_NO_INSTANCE = "It is in MIG mode and has no instances. Make one with nvidia-smi, or turn MIG off"


class _Nvml:
    """Calls NVML. Any call may be missing, or fault, as all do on Windows while the driver restarts."""

    def __init__(self) -> None:
        self.sound = False  # it has started, and nothing has faulted since

    def start(self) -> None:
        with contextlib.suppress(Exception):
            pynvml.nvmlShutdown()  # or it would only count one more user of the state that has failed
        pynvml.nvmlInit()
        self.sound = True

    def ask(self, name: str, *args: Any, if_none_found: Any = None) -> Any:
        """Call an NVML function, and return None for what it cannot say."""
        try:
            value = getattr(pynvml, f"nvml{name}")(*args)
        except pynvml.NVMLError as error:
            self.sound &= error.value not in _LOST
            return if_none_found if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS) else None
        except OSError:
            self.sound = False
            return None
        except (AttributeError, UnicodeDecodeError):  # some WSL drivers return a name that is not text
            return None
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _mig_instances(nvml: _Nvml, gpu: Any) -> dict[int, Any] | None:
    """Return a GPU's instances by slot, or None unless it is in MIG mode, in which only they compute."""
    if (nvml.ask("DeviceGetMigMode", gpu) or [0])[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    slots = range(nvml.ask("DeviceGetMaxMigDeviceCount", gpu) or 0)
    found = {slot: nvml.ask("DeviceGetMigDeviceHandleByIndex", gpu, slot) for slot in slots}
    return {slot: handle for slot, handle in found.items() if handle is not None}


def _described(nvml: _Nvml, device_id: str, uuid: str, handle: Any, gpu: Any, problem: str | None) -> Device:
    memory = nvml.ask("DeviceGetMemoryInfo", handle)
    rates = nvml.ask("DeviceGetUtilizationRates", handle)
    return Device(
        id=device_id,
        name=nvml.ask("DeviceGetName", handle) or "NVIDIA GPU",
        kind="cuda",
        uuid=uuid,
        memory_total=memory.total if memory and memory.total else None,
        memory_free=memory.free if memory and memory.total else None,
        utilization=float(rates.gpu) if rates and 0 <= rates.gpu <= 100 else None,
        temperature=nvml.ask("DeviceGetTemperature", gpu, pynvml.NVML_TEMPERATURE_GPU),
        problem=problem,
    )


def _foreign(pid: int, ours: set[int]) -> bool:
    """Whether a process is another program's. An unseen one has ended, or is ours by its id outside a container."""
    with contextlib.suppress(psutil.NoSuchProcess):
        with contextlib.suppress(psutil.AccessDenied):
            return pid not in ours and pid > 0 and not is_mps(psutil.Process(pid))
        return True
    return False


class NvidiaGpus:
    def __init__(self) -> None:
        self.problem: str | None = None  # why a GPU that is there cannot be listed
        self._nvml = _Nvml()
        self._handles: dict[str, Any] = {}  # by UUID
        self._has_card = has_nvidia_card()

    def read(self) -> list[Device]:
        devices = self._list() if self._nvml.sound else []
        if not self._nvml.sound:  # tried each time: a driver may load after the node starts, or restart
            self._handles = {}
            try:
                self._nvml.start()
            except (pynvml.NVMLError, OSError, AttributeError) as error:
                self.problem = self._explain(error)
                return []
            self.problem, devices = None, self._list()
        return devices

    def _list(self) -> list[Device]:
        handles: dict[str, Any] = {}
        devices = []
        for index in range(self._nvml.ask("DeviceGetCount") or 0):
            gpu = self._nvml.ask("DeviceGetHandleByIndex", index)
            instances = None if gpu is None else _mig_instances(self._nvml, gpu)
            parts = {f"cuda:{index}.{number}": handle for number, handle in (instances or {}).items()}
            for device_id, handle in (parts or {f"cuda:{index}": gpu}).items():
                # NVML's order is not CUDA's, so without a UUID a worker could not be given this very GPU.
                if handle is not None and (uuid := self._nvml.ask("DeviceGetUUID", handle)):
                    handles[uuid] = handle
                    devices.append(
                        _described(self._nvml, device_id, uuid, handle, gpu, _NO_INSTANCE if instances == {} else None)
                    )
        self._handles = handles
        return devices

    def memory_by_process(self, uuid: str) -> dict[int, int]:
        """Return each process's bytes. Windows and WSL do not say, and in a container the ids are the host's."""
        return {each.pid: each.usedGpuMemory for each in self._processes(uuid) if each.usedGpuMemory}

    def load_beside(self, uuid: str, ours: set[int]) -> float | None:
        """Return the recent load of all other programs, in per cent."""
        if (handle := self._handles.get(uuid)) is None:
            return None
        # Under MIG and MPS no load is known for each program, so one that holds the device counts as using it.
        mig = uuid.startswith("MIG-")
        clients = self._processes(uuid) if mig else self._nvml.ask("DeviceGetMPSComputeRunningProcesses", handle)
        if any(_foreign(each.pid, ours) for each in clients or ()):
            return 100.0
        loads = {} if mig else self.load_by_process(uuid)
        return None if loads is None else float(sum(load for pid, load in loads.items() if _foreign(pid, ours)))

    def load_by_process(self, uuid: str) -> dict[int, int] | None:
        """Return each process's highest recent load, in per cent, where the driver says."""
        handle, since = self._handles.get(uuid), int((time.time() - _RECENT_S) * 1e6)
        if handle is None:
            return None
        if (samples := self._nvml.ask("DeviceGetProcessUtilization", handle, since, if_none_found=[])) is None:
            return None
        return {each.pid: each.smUtil for each in sorted(samples, key=lambda each: each.smUtil) if each.smUtil <= 100}

    def _processes(self, uuid: str) -> list[Any]:
        queries = "DeviceGetComputeRunningProcesses", "DeviceGetMPSComputeRunningProcesses"
        handle = self._handles.get(uuid)
        return [] if handle is None else [each for query in queries for each in self._nvml.ask(query, handle) or ()]

    def _explain(self, error: Exception) -> str | None:
        code = getattr(error, "value", None)
        if code == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return "The NVIDIA driver has been updated, so its GPU cannot be used until this machine restarts"
        if self._has_card:
            state = "installed" if code == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else "running"
            return f"This machine has an NVIDIA GPU, but its driver is not {state}. Install the driver, and restart"
        return None

    def builds_for(self, device: Device) -> Builds | str:
        version = self._nvml.ask("SystemGetCudaDriverVersion")
        capabilities = {
            f"cuda:{index}": capability
            for index in range(self._nvml.ask("DeviceGetCount") or 0)
            if (handle := self._nvml.ask("DeviceGetHandleByIndex", index)) is not None
            if (capability := self._nvml.ask("DeviceGetCudaComputeCapability", handle))
        }
        driver = (version // 1000, version % 1000 // 10) if version else None
        return suitable(driver, capabilities.get(device.id.partition(".")[0]), list(capabilities.values()))
