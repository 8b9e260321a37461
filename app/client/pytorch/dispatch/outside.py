"""Serves the operators that have no kernel of ours: libraries' own, and those of ATen's that no lender runs.

In order of choice, one runs on the lender, as its kernel in Python for CUDA, or on this machine's CPU.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from ....protocol.ops.tensors import Service
from ....protocol.ops.torch_operations import TORCHVISION, refusal
from .. import internals
from .arguments import tensors_in
from .devices import Devices
from .kernels import NOT_RUN, Kernel, forwarding
from .operators import Operator
from .refusals import PLAIN_PATH


def mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Change each tensor in a call's arguments or results."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: mapped(item, change) for name, item in value.items()}
    return type(value)(mapped(item, change) for item in value) if type(value) in (list, tuple) else value


def _bytes_of(host: torch.Tensor) -> torch.Tensor:
    return host.resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)


def _can_run_here(overload: Any) -> bool:
    """Whether the CPU's kernel, run on copies, gives what the device's would."""
    schema = internals.schema_of(overload)
    gives_a_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    placed = any(argument.name == "device" for argument in schema.arguments)
    draws = torch.Tag.nondeterministic_seeded in overload.tags  # it would use this machine's generator
    return internals.kernel_for(overload, "CPU") and not (gives_a_view or placed or draws)


def _run_here(name: str, overload: Any, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
    """An argument goes back if its bytes have changed, since many an extension's schema does not say what it writes."""
    tensors = {id(each): each for each in tensors_in([args, [*kwargs.values()]]) if each.is_cuda}
    hosts = {key: each.detach().cpu() for key, each in tensors.items()}
    before = {key: host.clone() for key, host in hosts.items()}
    host_args, host_kwargs = mapped((args, kwargs), lambda each: hosts.get(id(each), each))
    results = overload(*host_args, **host_kwargs)
    if any(each.layout is not torch.strided or each.is_quantized or each.is_nested for each in tensors_in([results])):
        raise refusal(f"{name} gives a kind of tensor that a borrowed GPU does not hold. Do this step on the CPU.")
    for key, host in hosts.items():
        if host.shape != before[key].shape:
            tensors[key].resize_(host.shape)
        if host.shape != before[key].shape or not _bytes_of(host).equal(_bytes_of(before[key])):
            tensors[key].data.copy_(host)
    originals = {id(host): tensors[key] for key, host in hosts.items()}
    return mapped(results, lambda each: originals[id(each)] if id(each) in originals else each.to(device))


@functools.cache
def _give_notice(name: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # it may be closed, or None
        sys.stderr.write(f"neargpu: The lender cannot run {name}, so it runs on this machine's CPU.\n")


def install(devices: Devices) -> None:
    @functools.cache
    def on_lender(overload: Any) -> Kernel:
        return forwarding(devices, Operator(internals.schema_of(overload).name, overload))

    def fallback(overload: Any, *args: Any, **kwargs: Any) -> Any:
        name = internals.schema_of(overload).name
        if name in TORCHVISION:
            remote = devices.remote_for(name, args, kwargs)
            if remote.properties.torchvision and remote.services.ask_once(Service.TORCHVISION_LOAD, bool):
                return on_lender(overload)(*args, **kwargs)
        if kernel := internals.python_kernel_for_cuda(overload):
            return kernel(*args, **kwargs)
        if not _can_run_here(overload):
            if name.startswith("aten::"):
                raise refusal(f"{name} {NOT_RUN}. Do this step on the CPU.")
            raise refusal(f"{name} is compiled code for CUDA alone, which a borrowed GPU cannot run. {PLAIN_PATH}")
        remote, started = devices.remote_for(name, args, kwargs), perf_counter()
        results = _run_here(name, overload, remote.device, args, kwargs)
        remote.lease.note_local(name, perf_counter() - started)
        _give_notice(name)
        return results

    internals.register_fallback(fallback, "PrivateUse1")
