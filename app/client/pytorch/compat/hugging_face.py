"""Lets `device_map` place a model on borrowed devices. Every name of transformers' or accelerate's that is replaced."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ....environments.startup.neargpu_imports import after_whole_import
from ...program import ABOUT_THE_LENDER
from ..dispatch.devices import Devices
from .transfers import Transfers

Function = Callable[..., Any]


def _wrap(module: str, name: str, wrap: Callable[[Function], Function]) -> None:
    def replace() -> None:
        if (old := vars(sys.modules[module]).get(name)) is None:
            return
        new = wrap(old)
        for other, loaded in list(sys.modules.items()):  # which have it by name if they came before activation
            if other.partition(".")[0] in ("accelerate", "transformers", "diffusers"):
                names = getattr(loaded, "__dict__", {})
                names |= {alias: new for alias, value in names.items() if value is old}

    after_whole_import(module, replace)


def _within_reach(devices: Devices, measure: Function) -> Function:
    """accelerate passes over a device that fails, in silence. With none left, the model would run on this CPU."""

    @functools.wraps(measure)
    def get_max_memory(max_memory: Any = None) -> Any:
        if max_memory is None and devices.current.confined:  # a pool's task has one device
            host = importlib.import_module("psutil").virtual_memory().available  # which accelerate needs too
            return {devices.current.index: torch.cuda.mem_get_info()[0], "cpu": host}
        failures = {}
        for index in range(devices.count if max_memory is None else 0):
            try:
                devices.remote(index).synchronize()
            except ABOUT_THE_LENDER as error:
                failures[index] = error
        if len(failures) == devices.count:
            raise failures[0]
        for index, failure in failures.items():
            warnings.warn(f"The model is placed without cuda:{index}. {failure}", stacklevel=2)
        return measure(max_memory)

    return get_max_memory


def install(devices: Devices, transfers: Transfers) -> None:
    # The warm-up saves nothing beside an upload, and asks for a negative size where the owner lends under 1.2 GB.
    _wrap("transformers.modeling_utils", "caching_allocator_warmup", lambda _: lambda *args, **kwargs: None)
    _wrap("accelerate.utils.modeling", "get_max_memory", functools.partial(_within_reach, devices))
    _wrap("transformers.core_model_loading", "_materialize_copy", transfers.as_weights)
    # An offloaded layer is uploaded for each call.
    _wrap("accelerate.utils.modeling", "set_module_tensor_to_device", transfers.as_weights)
