"""Lets `device_map` place a model on borrowed devices."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ...program import ABOUT_THE_LENDER
from .. import patches
from ..dispatch.devices import Devices
from .transfers import Transfers

Function = Callable[..., Any]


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
    patches.wrap("transformers.modeling_utils:caching_allocator_warmup", lambda _: lambda *args, **kwargs: None)
    patches.wrap("accelerate.utils.modeling:get_max_memory", functools.partial(_within_reach, devices))
    patches.wrap("transformers.core_model_loading:_materialize_copy", transfers.as_weights)
    # An offloaded layer is uploaded for each call.
    patches.wrap("accelerate.utils.modeling:set_module_tensor_to_device", transfers.as_weights)
