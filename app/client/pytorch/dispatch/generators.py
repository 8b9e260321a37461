"""Random number generators. Their state lives on the lender, so they draw what they would draw there."""

import secrets
import weakref
from collections.abc import Sequence
from typing import Any, Self

import torch

from ....environments.interpreters import untested_refusal
from ....errors import OperationFailed, blended
from ....protocol.ops.tensors import Service
from ...lease.lease import Held
from .. import internals, patches
from .devices import Devices
from .remote_device import RemoteDevice
from .stand_in import stand_in

_ours: weakref.WeakValueDictionary[int, "Generator"] = weakref.WeakValueDictionary()


class Generator(internals.HostGenerator):
    """Seeding one opens no lease, since `torch.manual_seed` seeds every device."""

    devices: Devices

    def __new__(cls, device: Any = "cuda", default: bool = False) -> Self:
        generator: Self = super().__new__(cls, "cpu")
        if not internals.claim_generator(generator):
            raise untested_refusal(torch.__version__, "its generators are laid out otherwise")
        return generator

    def __init__(self, device: Any = "cuda", default: bool = False) -> None:
        self._device = torch.device(device)
        self._index = self.devices.checked(self._device.index)
        self._default = default
        self._held: Held | None = None
        self._lease = ""  # that holds it
        self._unsent_seed: int | None = None
        _ours[internals.generator_id(self)] = self

    @property
    def device(self) -> Any:
        return self._device

    def on_lender(self, remote: RemoteDevice) -> Held | None:
        """None stands for the device's default generator."""
        if remote.device.index != self._index:
            if self._device.index is not None or self._held is not None:
                raise _misplaced(self._device, remote)
            self._index = remote.device.index
        if self._held is not None and self._lease != remote.lease.id:
            if self._unsent_seed is None:
                raise remote.lease.gone("This generator's state")
            self._held = None
        if self._held is None and not self._default:
            self._held, self._lease = remote.services.hold(Service.GENERATOR_NEW), remote.lease.id
        if self._unsent_seed is not None:
            remote.tell(Service.GENERATOR_SEED, self._held, self._unsent_seed)
            self._unsent_seed = None
        return self._held

    def _ask(self, service: str, answer: type) -> Any:
        remote = self.devices.remote(self._index)
        return remote.services.ask(service, answer, self.on_lender(remote))

    def _tell(self, service: str, value: Any) -> Self:
        remote = self.devices.remote(self._index)
        remote.tell(service, self.on_lender(remote), value)
        return self

    def manual_seed(self, seed: int) -> Self:
        if self._default and not self.devices.within_reach(self._index):
            return self
        super().manual_seed(seed)  # checks it
        self._unsent_seed = super().initial_seed()
        if remote := self.devices.working(self._index):
            self.on_lender(remote)
        return self

    def seed(self) -> int:
        seed = secrets.randbits(53)
        self.manual_seed(seed)
        return seed

    def initial_seed(self) -> int:
        return int(self._ask(Service.GENERATOR_INITIAL_SEED, int)) if self._unsent_seed is None else self._unsent_seed

    def get_state(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self._ask(Service.GENERATOR_STATE, bytes)), dtype=torch.uint8).clone()

    def set_state(self, state: Any) -> Self:
        if self._lease != self.devices.remote(self._index).lease.id:
            self._held = None
        return self._tell(Service.GENERATOR_SET_STATE, state.to(torch.device("cuda", self._index)))

    def get_offset(self) -> int:
        return int(self._ask(Service.GENERATOR_OFFSET, int))

    def set_offset(self, offset: int) -> Self:
        return self._tell(Service.GENERATOR_SET_OFFSET, offset)

    def clone_state(self) -> "Generator":
        return Generator(self._device).set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Generator, (self._device,), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)


def _misplaced(device: Any, remote: RemoteDevice) -> Exception:
    return blended(
        OperationFailed,
        "RuntimeError",
        f"Expected a 'cuda' device type for generator but found '{device}'. "
        f"Make it with torch.Generator('{remote.device}').",
    )


def held_generator(remote: RemoteDevice, received: Any) -> Held | None:
    generator = _ours.get(internals.generator_id(received))
    if generator is None:
        raise _misplaced(received.device, remote)
    return generator.on_lender(remote)


class _Defaults(Sequence[Generator]):
    """One for each device, however many a pool adds."""

    def __init__(self) -> None:
        self._made: dict[int, Generator] = {}

    def __len__(self) -> int:
        return Generator.devices.count

    def __getitem__(self, at: Any) -> Any:
        index = range(len(self))[at]
        if isinstance(index, range):
            return tuple(self[each] for each in index)
        if index not in self._made:
            self._made.setdefault(index, Generator(torch.device("cuda", index), default=True))
        return self._made[index]


def install(devices: Devices) -> None:
    Generator.devices = devices
    defaults = _Defaults()
    devices.on_open.append(lambda remote: defaults[remote.device.index].on_lender(remote))
    patches.replace("cuda.default_generators", defaults)
    internals.break_graphs_at(Generator)
    # The compiler also breaks its graph at a generator itself, which it knows by its exact type.
    patches.wrap(
        "torch._dynamo.variables.builder:VariableBuilder._wrap",
        lambda wrap: (
            lambda self, value: (type(self).wrap_user_defined if type(value) is Generator else wrap)(self, value)
        ),
    )
    stand_in("Generator", Generator, "cpu")
