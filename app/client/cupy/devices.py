"""The devices that CuPy's ordinals stand for, and each thread's current one."""

import operator
import threading
from typing import Any, NoReturn, Self

from ...errors import Error, Unsupported, blended
from ...protocol.devices import ARRAYS
from ...protocol.ops import services
from ..arrays.dispatch import Dispatcher
from ..lease.lease import FORKED
from ..registry import Registry
from ..webgpu.dispatch import dispatcher_for


class CUDARuntimeError(Error, RuntimeError):
    pass


class NotReported(Unsupported, KeyError):
    __str__ = Unsupported.__str__  # a KeyError would put quotes around it


class Facts(dict[str, Any]):
    """A device's figures, in a dict that says why a key is missing."""

    def __init__(self, facts: dict[str, Any], owner: str) -> None:
        super().__init__(facts)
        self._owner = owner

    def __missing__(self, key: str) -> NoReturn:
        raise NotReported(f"{self._owner} does not report {key!r}. Only an NVIDIA GPU has CUDA's figures.")


class _Entered(threading.local):
    def __init__(self) -> None:
        self.before: list[int] = []


class Devices:
    def __init__(self, registry: Registry) -> None:
        self.current = registry.current
        self.entered = _Entered()
        self.xp: Any = None
        self.Device: type[Device] = type("Device", (Device,), {"_devices": self})
        self._registry = registry
        self._open: dict[int, Dispatcher] = {}
        self._properties: dict[int, services.Properties] = {}
        registry.on_dropped.append(lambda index: (self._open.pop(index, None), self._properties.pop(index, None)))

    @property
    def count(self) -> int:
        return len(self._registry.slots)

    def checked(self, index: int) -> int:
        if not 0 <= (index := operator.index(index)) < self.count:
            raise CUDARuntimeError(
                f"There is no device {index} (invalid device ordinal): the last is {self.count - 1}. "
                "Attach another GPU with `neargpu attach`."
            )
        return index

    def current_dispatcher(self) -> Dispatcher:
        return self.dispatcher(self.current.index)

    def dispatcher(self, index: int) -> Dispatcher:
        if self._registry.forked:
            raise blended(Error, "RuntimeError", FORKED)
        if (found := self._open.get(index := operator.index(index))) is None or found.lease.over:
            with self._registry.slots[self.checked(index)].lock:
                lease = self._registry.lease(index, ARRAYS)  # a new one, if it was lost
                if (found := self._open.get(index)) is None:
                    found = self._open[index] = dispatcher_for(lease, ARRAYS, stands_in=True)
                    found.xp, found.device = self.xp, self.Device(index)
        return found

    def is_open(self, index: int) -> bool:
        return index in self._open

    def synchronize(self, index: int) -> None:
        if self.is_open(self.checked(index)):
            self._open[index].lease.raise_lost_work()
            self.dispatcher(index).lease.synchronize()

    def memory(self, index: int) -> services.Memory:
        return self.dispatcher(index).services.ask(services.MEMORY, services.Memory)

    def facts(self, index: int, kind: str) -> Facts:
        """Return the figures in the field of `services.Properties` that `kind` names."""
        dispatcher = self.dispatcher(index)
        if index not in self._properties:
            self._properties[index] = dispatcher.services.ask(services.PROPERTIES, services.Properties)
        return Facts(getattr(self._properties[index], kind), dispatcher.lease.label)

    def show(self) -> None:
        print(f"CuPy's interface {self.xp.__version__}, forwarded by NearGPU")
        for index in range(self.count):
            print(f"Device {index}: {self.dispatcher(index).lease.label}")


class Device:
    _devices: Devices

    def __init__(self, device: Any = None) -> None:
        self.id: int = self._devices.current.index if device is None else operator.index(device)

    @property
    def _served_by(self) -> Dispatcher:
        return self._devices.dispatcher(self.id)

    def use(self) -> Self:
        self._devices.current.index = self._devices.checked(self.id)
        return self

    def __enter__(self) -> Self:
        before = self._devices.current.index
        self.use()
        self._devices.entered.before.append(before)
        return self

    def __exit__(self, *details: object) -> None:
        self._devices.current.index = self._devices.entered.before.pop()

    def synchronize(self) -> None:
        self._devices.synchronize(self.id)

    @property
    def mem_info(self) -> tuple[int, int]:
        """What is free and what there is in all, within the owner's limit."""
        memory, device = self._devices.memory(self.id), self._served_by.lease.device
        if (total := memory.total or device.memory_total) is None:
            raise NotReported(f"{device.name} does not report its memory. Ask its owner to set a limit.")
        return total - memory.reserved if memory.free is None else memory.free, total

    @property
    def attributes(self) -> Facts:
        return self._devices.facts(self.id, "attributes")

    @property
    def compute_capability(self) -> str:
        """Return the major and minor numbers as one string: "00" for a device that has no CUDA."""
        facts = self._devices.facts(self.id, "properties")
        return f"{facts.get('major', 0)}{facts.get('minor', 0)}"

    def __getattr__(self, name: str) -> NoReturn:
        raise lacking(f"cupy.cuda.Device.{name}")

    def __index__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other.id == self.id

    def __hash__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"<CUDA Device {self.id}>"


def lacking(name: str) -> Error:
    message = f"{name} is not there on a borrowed device. Leave it out, or use the array functions."
    return blended(Unsupported, "AttributeError", message)
