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
from .remote_device import RemoteDevice


def mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Change each tensor in a call's arguments or results."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: mapped(item, change) for name, item in value.items()}
    return type(value)(mapped(item, change) for item in value) if type(value) in (list, tuple) else value


def _has_changed(host: torch.Tensor, before: torch.Tensor) -> bool:
    def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)

    return host.shape != before.shape or not bytes_of(host).equal(bytes_of(before))


def can_run_here(overload: Any) -> bool:
    """Whether the CPU's kernel, run on copies, gives what the device's would."""
    schema = internals.schema_of(overload)
    gives_a_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    placed = any(argument.name == "device" for argument in schema.arguments)
    draws = torch.Tag.nondeterministic_seeded in overload.tags  # it would use this machine's generator
    return not (gives_a_view or placed or draws)


def _on_copies(overload: Any, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
    """An argument goes back if its bytes have changed, since many an extension's schema does not say what it writes."""
    schema = internals.schema_of(overload)
    tensors = {id(each): each for each in tensors_in([args, [*kwargs.values()]]) if each.is_cuda}
    hosts = {key: each.detach().cpu() for key, each in tensors.items()}
    if schema.name == "aten::_sparse_mm_reduce_impl":  # which saves what its backward pass reads only if so
        hosts = {key: host.requires_grad_(tensors[key].requires_grad) for key, host in hosts.items()}
    before = {key: host.clone() for key, host in hosts.items() if host.layout is torch.strided}
    host_args, host_kwargs = mapped((args, kwargs), lambda each: hosts.get(id(each), each))
    results = overload(*host_args, **host_kwargs)
    if any(each.is_quantized or each.is_nested or each.is_mkldnn for each in tensors_in([results])):
        raise refusal(
            f"{schema.name} gives a kind of tensor that a borrowed GPU does not hold. Do this step on the CPU."
        )
    named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written = {id(named.get(argument.name)) for argument in schema.arguments if argument.is_write}
    for key, host in hosts.items():
        if key in before and _has_changed(host, before[key]):
            (tensors[key] if host.shape == before[key].shape else tensors[key].resize_(host.shape)).data.copy_(host)
        elif key not in before and key in written:  # a sparse tensor, whose entries may be others now
            moved = host.to(device)
            (tensors[key] if host.is_sparse else tensors[key].resize_as_sparse_(moved)).copy_(moved)
    originals = {id(host): tensors[key] for key, host in hosts.items()}
    return mapped(results, lambda each: originals[id(each)] if id(each) in originals else each.to(device))


def run_here(devices: Devices, overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator on this machine's CPU, say so once, and count it for the report."""
    name = internals.schema_of(overload).name
    remote, started = devices.remote_for(name, args, kwargs), perf_counter()
    results = _on_copies(overload, remote.device, args, kwargs)
    remote.lease.note_local(name, perf_counter() - started)
    _give_notice(name)
    return results


@functools.cache
def _give_notice(name: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # it may be closed, or None
        sys.stderr.write(f"neargpu: The lender cannot run {name}, so it runs on this machine's CPU.\n")


def _mind_what_it_lacks(devices: Devices, remote: RemoteDevice) -> None:
    """A lender with another PyTorch, or with a GPU that PyTorch covers only in part, lacks some allowed operators."""
    version = remote.properties.torch
    alike = version and version.partition("+")[0] == torch.__version__.partition("+")[0]
    if version is None or (alike and remote.lease.device.kind in ("cpu", "cuda", "rocm")):
        return
    known = set(remote.services.ask(Service.OPERATORS, list[str]))

    def elsewhere(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        overload = operator.overload
        if overload is None or operator.name in known or "::" in operator.name or not can_run_here(overload):
            return None
        results = run_here(devices, overload, args, kwargs)
        return [results] if isinstance(results, torch.Tensor) else [] if results is None else results

    remote.elsewhere = elsewhere


def install(devices: Devices) -> None:
    devices.on_open.append(functools.partial(_mind_what_it_lacks, devices))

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
        if not (internals.kernel_for(overload, "CPU") and can_run_here(overload)):
            if name.startswith("aten::"):
                raise refusal(f"{name} {NOT_RUN}. Do this step on the CPU.")
            raise refusal(f"{name} is compiled code for CUDA alone, which a borrowed GPU cannot run. {PLAIN_PATH}")
        return run_here(devices, overload, args, kwargs)

    internals.register_fallback(fallback, "PrivateUse1")
