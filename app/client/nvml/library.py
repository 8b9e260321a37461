"""What `import pynvml` gives. A figure that the lender does not tell is NVML's "not supported" error."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn, TypeVar

from ...protocol.devices import Device
from ...store.targets import Target
from .figures import active_targets, device_figures

T = TypeVar("T")

_CODES = {
    "UNINITIALIZED": 1,
    "INVALID_ARGUMENT": 2,
    "NOT_SUPPORTED": 3,
    "NO_PERMISSION": 4,
    "NOT_FOUND": 6,
    "INSUFFICIENT_SIZE": 7,
    "DRIVER_NOT_LOADED": 9,
    "TIMEOUT": 10,
    "LIBRARY_NOT_FOUND": 12,
    "FUNCTION_NOT_FOUND": 13,
    "GPU_IS_LOST": 15,
    "LIB_RM_VERSION_MISMATCH": 18,
    "UNKNOWN": 999,
}
_CONSTANTS = {
    "NVML_SUCCESS": 0,
    "NVML_TEMPERATURE_GPU": 0,
    "NVML_DEVICE_MIG_DISABLE": 0,
    "NVML_DEVICE_MIG_ENABLE": 1,
    "NVML_CLOCK_GRAPHICS": 0,
    "NVML_CLOCK_SM": 1,
    "NVML_CLOCK_MEM": 2,
    "NVML_CLOCK_VIDEO": 3,
    "NVML_PCIE_UTIL_TX_BYTES": 0,
    "NVML_PCIE_UTIL_RX_BYTES": 1,
    **{f"NVML_ERROR_{name}": code for name, code in _CODES.items()},
}
# For `from pynvml import *`. Every other function is unsupported too, when it is asked for by name.
_UNSUPPORTED = """
SystemGetDriverVersion SystemGetNVMLVersion SystemGetCudaDriverVersion DeviceGetTemperature DeviceGetPowerUsage
DeviceGetEnforcedPowerLimit DeviceGetFanSpeed DeviceGetClockInfo DeviceGetPciInfo DeviceGetCudaComputeCapability
DeviceGetComputeRunningProcesses DeviceGetGraphicsRunningProcesses
"""


class NVMLError(Exception):
    def __init__(self, value: int) -> None:
        super().__init__(value)
        self.value = value

    def __str__(self) -> str:
        return next((name for name, code in _CODES.items() if code == self.value), "UNKNOWN").replace("_", " ").title()


_ERRORS = {name: type(f"NVMLError_{name.title().replace('_', '')}", (NVMLError,), {}) for name in _CODES}


def _fail(name: str) -> NoReturn:
    raise _ERRORS[name](_CODES[name])


def _unsupported(*arguments: object, **options: object) -> NoReturn:
    _fail("NOT_SUPPORTED")


def _known(value: T | None) -> T:
    return _unsupported() if value is None else value


@dataclass(frozen=True, eq=False)
class Handle:
    index: int
    target: Target


@dataclass(frozen=True)
class Memory:
    total: int
    free: int
    used: int


@dataclass(frozen=True)
class Utilization:
    gpu: int

    @property
    def memory(self) -> int:
        _unsupported()


def _device(handle: Handle) -> Device:
    return device_figures(handle.target) if isinstance(handle, Handle) else _fail("INVALID_ARGUMENT")


def _by_index(index: int) -> Handle:
    targets = active_targets()
    return Handle(index, targets[index]) if 0 <= index < len(targets) else _fail("INVALID_ARGUMENT")


def _by_uuid(uuid: str | bytes) -> Handle:
    wanted = uuid.decode() if isinstance(uuid, bytes) else uuid
    handles = (Handle(*each) for each in enumerate(active_targets()))
    return next((handle for handle in handles if _device(handle).uuid == wanted), None) or _fail("NOT_FOUND")


def _memory(handle: Handle, version: int | None = None) -> Memory:
    device = _device(handle)
    return Memory(_known(device.memory_total), _known(device.memory_free), _known(device.memory_used))


_FUNCTIONS = {
    **dict.fromkeys(_UNSUPPORTED.split(), _unsupported),
    **dict.fromkeys(("Init", "InitWithFlags", "Shutdown"), lambda *flags: None),
    "DeviceGetCount": lambda: len(active_targets()),
    "DeviceGetHandleByIndex": _by_index,
    "DeviceGetHandleByUUID": _by_uuid,
    "DeviceGetIndex": lambda handle: handle.index,
    "DeviceGetName": lambda handle: _device(handle).name,
    "DeviceGetUUID": lambda handle: _known(_device(handle).uuid),
    "DeviceGetMemoryInfo": _memory,
    "DeviceGetUtilizationRates": lambda handle: Utilization(round(_known(_device(handle).utilization))),
}


def _missing(name: str) -> Any:
    if name.startswith("nvml"):
        return _unsupported
    raise AttributeError(f"NearGPU's stand-in for pynvml has no {name}.")


def module(name: str) -> ModuleType:
    if name != "pynvml":
        raise ModuleNotFoundError(f"NearGPU's stand-in for pynvml has no {name}.", name=name)
    made = ModuleType(name, __doc__)
    vars(made).update({f"nvml{name}": function for name, function in _FUNCTIONS.items()})
    vars(made).update({error.__name__: error for error in (NVMLError, *_ERRORS.values())})
    vars(made).update(_CONSTANTS, __getattr__=_missing)
    return made
