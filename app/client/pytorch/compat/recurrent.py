"""Gives recurrent layers what cuDNN does on an NVIDIA lender: one buffer for their weights, and its autocast dtype."""

import functools
from typing import Any

import torch

from ....errors import ProtocolError
from ....protocol.ops.tensors import Service
from .. import internals, patches
from ..dispatch.devices import Devices
from ..dispatch.layout import DTYPES_BY_NAME
from ..dispatch.remote_device import RemoteDevice


def _uses_cudnn(remote: RemoteDevice) -> bool:
    return bool(remote.properties.cuda and torch.backends.cudnn.enabled)


def autocast_dtype(remote: RemoteDevice, low: torch.dtype) -> Any:
    """Before PyTorch 2.16, cuDNN's layers compute in float16 whichever dtype autocast was given."""
    return (
        DTYPES_BY_NAME.get(remote.services.ask_once(Service.RECURRENT_AUTOCAST, str, low), low)
        if _uses_cudnn(remote)
        else low
    )


def _flatten(remote: RemoteDevice, network: Any, weights: list[Any]) -> None:
    """Otherwise cuDNN would copy the weights into such a buffer at every call."""
    first, sizes = weights[0], (network.input_size, network.hidden_size, network.num_layers, network.proj_size)
    described = first.dtype, network.mode, sizes, bool(network.bias), bool(network.bidirectional)
    if not (places := remote.services.ask_once(Service.RECURRENT_PLACES, list[int], *described)):
        return
    size, *offsets = places
    if len(offsets) != len(weights):
        raise ProtocolError(f"{remote.lease.lender.name} described another recurrent network. Update NearGPU there.")
    storage = first.untyped_storage()
    if [each.storage_offset() if each.untyped_storage() is storage else None for each in weights] == offsets:
        return  # many models ask again at every step
    with torch.no_grad():
        buffer = first.new_empty(size)
        for weight, offset in zip(weights, offsets, strict=True):
            weight.set_(buffer[offset : offset + weight.numel()].view_as(weight).copy_(weight))


def install(devices: Devices) -> None:
    @functools.wraps(torch.nn.RNNBase.flatten_parameters)
    def flatten_parameters(network: Any) -> None:
        weights = internals.recurrent_weights(network)
        if not weights or not all(isinstance(each, torch.Tensor) and each.is_cuda for each in weights):
            return
        alike = len({(each.device, each.dtype) for each in weights}) == 1
        if alike and len({each.data_ptr() for each in weights}) == len(weights):
            remote = devices.remote(weights[0].get_device())
            if _uses_cudnn(remote):
                _flatten(remote, network, weights)

    patches.replace("nn.RNNBase.flatten_parameters", flatten_parameters)
