"""What a borrower can ask of the engine besides ATen's operators: settings, memory, generators, events and so on."""

from collections.abc import Callable
from typing import Any

import msgspec
import torch

from ....protocol.ops.tensors import Settings
from ...engine import Answer
from . import recurrent
from .devices import Host
from .internals import apply_settings
from .stored import dtype_named


def services(device: Host) -> dict[str, Callable[..., Any]]:
    def settings(*values: Any) -> None:
        checked = msgspec.convert(values, Settings)
        apply_settings(checked, dtype_named(checked.default_dtype))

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
        "device.properties": lambda: Answer(device.properties()),
        "device.settings": settings,
        "memory.room": lambda: Answer(device.room()),
        "memory.watch": device.watch,
        "memory.statistics": lambda: Answer(device.statistics()),
        "memory.reset_peak": device.reset_peak,
        "memory.empty_cache": device.release,
        "generator.new": new_generator,
        "generator.seed": seed,
        "generator.initial_seed": lambda chosen: Answer(generator(chosen).initial_seed() ^ device.seed_mask),
        "generator.state": lambda chosen: Answer(generator(chosen).get_state().numpy().tobytes()),
        "generator.set_state": set_state,
        "generator.offset": lambda chosen: Answer(generator(chosen).get_offset()),
        "generator.set_offset": set_offset,
        "recurrent.places": lambda *network: Answer(recurrent.weight_places(device.place, *network)),
        "recurrent.autocast": lambda low: Answer(recurrent.autocast_dtype(device.place, low)),
        "event.record": device.record,
        "event.milliseconds": lambda start, end: Answer(device.milliseconds(start, end)),
    }
