"""What a borrower can ask of the engine besides ATen's operators: settings, memory, generators, events and so on."""

from collections.abc import Callable
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from ....protocol.ops.tensors import Service, Settings
from ....protocol.ops.torch_operations import allowed
from ...engine import Answer
from . import attention, recurrent, vision
from .devices import Host
from .internals import apply_settings, operators_for
from .stored import dtype_named


def services(device: Host, has_core: Callable[[], bool]) -> dict[str, Callable[..., Any]]:
    applied: list[tuple[Any, ...]] = []

    def settings(*values: Any) -> None:
        if values not in applied:  # as each graph starts with them
            checked = msgspec.convert(values, Settings)
            applied.clear()
            apply_settings(checked, dtype_named(checked.default_dtype))
            applied.append(values)

    def properties() -> Answer:
        found = replace(device.properties(), torch=str(torch.__version__), core=has_core())
        return Answer(replace(found, torchvision=bool(vision.libraries())))

    def generator(chosen: Any) -> Any:
        return device.default_generator() if chosen is None else chosen

    def seed(chosen: Any, value: int) -> None:
        generator(chosen).manual_seed(value ^ device.seed_mask)

    def new_generator() -> Any:
        made = torch.Generator(device.place)
        seed(made, made.initial_seed())  # which is the same for every new one, the host's too
        return made

    def set_state(chosen: Any, state: Any) -> None:
        generator(chosen).set_state(state.cpu().clone())  # it must start its storage

    def set_offset(chosen: Any, offset: int) -> None:
        generator(chosen).set_offset(offset)

    return {
        Service.DEVICE_PROPERTIES: properties,
        Service.OPERATORS: lambda: Answer([*filter(allowed, operators_for(device.place.type))]),
        Service.TORCHVISION_LOAD: lambda: Answer(vision.load()),
        Service.DEVICE_SETTINGS: settings,
        Service.MEMORY_ROOM: lambda: Answer(device.room()),
        Service.MEMORY_WATCH: device.watch,
        Service.MEMORY_STATISTICS: lambda: Answer(device.statistics()),
        Service.MEMORY_RESET_PEAK: device.reset_peak,
        Service.MEMORY_EMPTY_CACHE: device.release,
        Service.GENERATOR_NEW: new_generator,
        Service.GENERATOR_SEED: seed,
        Service.GENERATOR_INITIAL_SEED: lambda chosen: Answer(generator(chosen).initial_seed() ^ device.seed_mask),
        Service.GENERATOR_STATE: lambda chosen: Answer(generator(chosen).get_state().numpy().tobytes()),
        Service.GENERATOR_SET_STATE: set_state,
        Service.GENERATOR_OFFSET: lambda chosen: Answer(generator(chosen).get_offset()),
        Service.GENERATOR_SET_OFFSET: set_offset,
        Service.RECURRENT_PLACES: lambda *network: Answer(recurrent.weight_places(device.place, *network)),
        Service.RECURRENT_AUTOCAST: lambda low: Answer(recurrent.autocast_dtype(device.place, low)),
        Service.ATTENTION_IS_FLASH: lambda *call: Answer(attention.is_flash(*call)),
        Service.EVENT_RECORD: device.record,
        Service.EVENT_MILLISECONDS: lambda start, end: Answer(device.milliseconds(start, end)),
    }
