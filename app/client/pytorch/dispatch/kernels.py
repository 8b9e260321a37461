"""Registers a kernel for each ATen operator that the lender runs, and a clear refusal for every other."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ....errors import OperationFailed, blended
from ....protocol.ops.torch_operations import allowed, refusal
from .. import internals
from .devices import Devices
from .doubts import check_resizable
from .generators import held_generator
from .operators import Operator
from .remote_device import Misfit, RemoteDevice

Kernel = Callable[..., Any]

VIEWS = """
_reshape_alias as_strided is_set_to set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor unfold
view view_as_complex view_as_real
""".split()

# PyTorch has one kernel for these on every device, and it takes the data to be on the CPU.
_READ_THE_POINTER = ("fbgemm_", "choose_qparams_optimized", "_choose_qparams_per_tensor", "_saturate_weight_to_fp16")

_INDEXING = ("index", "index_put", "_index_put_impl")
_TENSORS_AT_ONCE = 256  # in each list of a foreach or fused call, so that its template stays small

NOT_RUN = "is not an operation that a borrowed GPU runs"
_OTHER_KINDS = {
    "QuantizedPrivateUse1": "needs quantized tensors, which a borrowed GPU does not hold",
    "NestedTensorPrivateUse1": "needs strided nested tensors, which a borrowed GPU does not hold",
}


def forwarding(devices: Devices, operator: Operator) -> Kernel:
    """Return the kernel for the commonest case: tensors in, and one new tensor or the first argument out."""
    name = operator.name

    def one(*args: Any, **kwargs: Any) -> Any:
        remote = devices.only or devices.remote_for(name, args, kwargs)
        return remote.run(operator, args, kwargs)[0]

    def in_place(*args: Any, **kwargs: Any) -> Any:
        remote = devices.only or devices.remote_for(name, args, kwargs)
        remote.run(operator, args, kwargs)
        return args[0]

    def general(*args: Any, **kwargs: Any) -> Any:
        if "device" in operator.names:
            device = kwargs.pop("device", None)
            remote = devices.remote(devices.minded(device and device.index))
            kwargs.pop("pin_memory", None)
        else:
            remote = devices.only or devices.remote_for(name, args, kwargs)
        if drawn:
            args = tuple(_drawing(remote, value) for value in args)
            kwargs = {keyword: _drawing(remote, value) for keyword, value in kwargs.items()}
        if indexed:
            args = (args[0], [_index_on(remote, args[0], index) for index in args[1]], *args[2:])
        results = run(remote, operator, args, kwargs)
        if operator.in_place or returned == ["List[Tensor]"] or not isinstance(results, list):
            return (args[0] if returned else None) if operator.in_place else results
        return results[0] if len(returned) == 1 else tuple(results)

    returned = [str(result.type) for result in operator.returns]
    drawn, indexed = "generator" in operator.names, operator.base.removesuffix("_") in _INDEXING
    run = _with_outs if operator.outs else _in_pieces if operator.takes_lists else RemoteDevice.run
    if returned != ["Tensor"] or run is not RemoteDevice.run or drawn or indexed or "device" in operator.names:
        return general
    return in_place if operator.in_place else one


def _drawing(remote: RemoteDevice, value: Any) -> Any:
    return held_generator(remote, value) if isinstance(value, internals.HostGenerator) else value


def _index_on(remote: RemoteDevice, indexed: torch.Tensor, index: Any) -> Any:
    """CUDA takes indices from the CPU."""
    return index.to(remote.device) if index is not None and index.is_cpu and not indexed.is_cpu else index


def _with_outs(remote: RemoteDevice, operator: Operator, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Write into out= tensors if they fit. Otherwise compute new tensors, and move those in."""
    outs = [kwargs[name] for name in operator.outs]
    if all(out.numel() for out in outs):
        try:
            remote.run(operator, args, kwargs)
        except Misfit:
            pass
        else:
            return outs
    blanks = {name: out.new_empty(0) for name, out in zip(operator.outs, outs, strict=True)}
    for out, result in zip(outs, remote.run(operator, args, kwargs | blanks), strict=True):
        if out.shape != result.shape:
            check_resizable(operator, out, args)
        if not out.untyped_storage().nbytes() and not (out.is_conj() or out.is_neg()):
            out.set_(result)
        else:
            (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    return outs


def _in_pieces(remote: RemoteDevice, operator: Operator, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    count, results = len(args[0]) if isinstance(args[0], list) else len(args[1]), []
    if count <= _TENSORS_AT_ONCE:
        results = remote.run(operator, args, kwargs)
    else:
        for start in range(0, count, _TENSORS_AT_ONCE):
            piece = [
                arg[start : start + _TENSORS_AT_ONCE] if isinstance(arg, list) or name == "scalars" else arg
                for name, arg in zip(operator.names, args, strict=False)
            ]
            results += remote.run(operator, piece, kwargs)
    if operator.name.startswith("_foreach") and operator.in_place:
        internals.bump_versions(args[0])  # PyTorch leaves that to these kernels
        if not torch.is_inference_mode_enabled() and any(map(torch.Tensor.is_inference, args[0])):
            message = "Inplace update to inference tensor outside InferenceMode is not allowed. Clone it first."
            raise blended(OperationFailed, "RuntimeError", message)
    return results


def _refusing(why: str) -> Kernel:
    def refuse(operator: Any, *args: Any, **kwargs: Any) -> Any:
        raise refusal(f"{internals.schema_of(operator).name} {why}. Do this step on the CPU.")

    return refuse


def _forwardable(name: str) -> Any:
    """Return the overload, unless PyTorch can take it apart into others at no cost."""
    composite = internals.has_kernel(name, "CompositeImplicitAutograd") and not internals.has_kernel(name, "CPU")
    if composite or not allowed(name):
        return None
    overload = internals.overload(name)
    arguments = internals.schema_of(overload).arguments
    takes_tensors = any("Tensor" in str(argument.type) for argument in arguments)
    if (
        torch.Tag.generated in overload.tags
        or (takes_tensors and any(argument.name == "device" for argument in arguments))
        or any(argument.is_out and "List" in str(argument.type) for argument in arguments)
    ):
        return None
    return overload


def install(devices: Devices, special: dict[str, Kernel]) -> list[Operator]:
    """Return the operators that are simply forwarded."""
    forwarded = []
    for name in internals.operator_names():
        if name.startswith(_READ_THE_POINTER):
            internals.register(name, functools.partial(_refusing(NOT_RUN), internals.overload(name)))
        elif name not in special and (overload := _forwardable(name)):
            forwarded.append(Operator(name, overload))
            internals.register(name, forwarding(devices, forwarded[-1]))
    for name in VIEWS:
        internals.register(name, internals.on_metadata(name))
    for name, kernel in special.items():
        internals.register(name, kernel)
    for key, why in _OTHER_KINDS.items():
        internals.register_fallback(_refusing(why), key)
    return forwarded
