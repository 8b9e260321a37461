"""Every private name of PyTorch's that the borrower uses. Those that it replaces are in patches.py.

Borrowed tensors are plain tensors of the PrivateUse1 back end. It is given the name "cuda", so that PyTorch itself,
its C++ included, takes that name to mean them.
"""

import contextlib
import ctypes
import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from types import FunctionType
from typing import Any

import torch

_C: Any = torch._C  # its stubs lag behind it
_Key = _C.DispatchKey
_CPU = _C.DispatchKeySet(_Key.CPU)
_AUTOCAST = _C.DispatchKeySet(_Key.AutocastPrivateUse1)

DEVICE_TYPE = _C._autograd.DeviceType.PrivateUse1
DeviceGuard: Any = _C._acc.DeviceGuard
Hooks: Any = _C._acc.PrivateUse1Hooks
HostGenerator: Any = _C.Generator
CompilationUnit = _C.CompilationUnit
python_scripts: Any = torch.jit._state._python_cu

blank_tensor: Callable[..., torch.Tensor] = (
    _C._acc.create_empty_tensor
)  # on device 0, contiguous, with no storage to speak of
storage_at = _C._construct_storage_from_data_pointer
swap_storage: Any = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)  # from 2.13
has_storage = _C._has_storage
is_view = torch.Tensor._is_view
as_subclass = torch.Tensor._make_subclass  # unlike the method of that name, it makes no view
suggested_format = torch._prims_common.suggest_memory_format
bump_versions = _C._increment_version
keeps_its_graph = _C._autograd._get_current_graph_task_keep_graph
rewrite_graph = _C._jit_pass_custom_pattern_based_rewrite_graph
inline_calls, script_from_graph = _C._jit_pass_inline, _C._create_function_from_graph
profiled_range = _C._profiler._RecordFunctionFast
without_autocast = _C._DisableAutocast
# Looked up now, though they are used later or seldom, so that a PyTorch which lacks one fails as it is activated.
_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
_dispatch_modes, _functorch_transform = _C._len_torch_dispatch_stack, _C._functorch.peek_interpreter_stack
_tensor_guards, _wrapper_subclass = _C._dynamo.guards.TensorGuards, torch.Tensor._make_wrapper_subclass
_excluding, _no_torch_function = _C._ExcludeDispatchKeyGuard, _C._disabled_torch_function_impl
_device_index = torch.cuda._get_device_index
is_deterministic, only_warns = _C._get_deterministic_algorithms, _C._get_deterministic_algorithms_warn_only

_ATTENTION = (
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    _C._get_math_sdp_allow_fp16_bf16_reduction,
    _C._get_sdp_priority_order,
)
_CUDNN = _C._get_cudnn_enabled, _C._get_cudnn_benchmark, _C._get_cudnn_deterministic
_CUBLAS = (
    _C._get_cublas_allow_fp16_accumulation,
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
)
_MATMUL, _CONVOLUTION, _RECURRENT = (
    functools.partial(_C._get_fp32_precision_getter, "cuda", family) for family in ("matmul", "conv", "rnn")
)

# What reads the settings on which each family of operators depends. "all" is the rest of protocol.tensors.Settings.
SETTINGS = {
    "all": (*_ATTENTION, *_CUDNN, *_CUBLAS, _MATMUL, _CONVOLUTION, _RECURRENT),
    "matmul": (*_CUBLAS, _MATMUL),
    "convolution": (*_CUDNN, _CONVOLUTION),
    "cudnn": _CUDNN[:1],
}

_NOT_PLAIN = [_Key.Python, _Key.FuncTorchDynamicLayerBackMode, _Key.Functionalize]
_NOT_PLAIN += map(_C._dispatch_key_parse, ("SparsePrivateUse1", "SparseCsrPrivateUse1"))

_libraries: Any = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_kept: list[Any] = []  # C++ holds these without a reference


def address_of(bound: object) -> int:
    """Return where the C++ object behind a pybind11 instance is."""
    return ctypes.c_void_p.from_address(id(bound) + object.__basicsize__).value or 0


def storage_fields(tensor: torch.Tensor) -> bytes:
    """Return the start of the C++ object behind a tensor's storage, which has the address of its allocator."""
    storage = tensor.untyped_storage()
    return ctypes.string_at(storage._cdata, 96)


def take_the_name(guard: Any, hooks: Any) -> bool:
    """PyTorch refuses "cuda" as a back end's name, but lowers the case of any other. Return whether it worked."""
    if _C._get_privateuse1_backend_name() != "privateuseone":
        return False
    _C._rename_privateuse1_backend("CUDA")
    _kept.extend([guard, hooks])
    _C._acc.register_python_privateuseone_hook(hooks)
    _C._acc.register_python_privateuseone_device_guard(guard)
    return bool(_C._dispatch_key_for_device("cuda") == "PrivateUse1")


def hide_from_compiler(function: Any) -> Any:
    """Keep torch.compile from tracing this function, or anything that it calls, when it runs."""
    if isinstance(function, FunctionType):
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def script_methods(module: Any) -> list[Any]:
    return [module._get_method(name) for name in module._method_names()]


def script_as(function: Any, original: Any) -> None:
    """Have TorchScript, which knows functions by identity, take one for another."""
    if isinstance(function, FunctionType) and (builtin := torch.jit._builtins._find_builtin(original)):
        torch.jit._builtins._register_builtin(function, builtin)


def device_index(device: Any) -> int:
    """Read a device as torch.cuda's functions do. None is the current one."""
    return int(_device_index(device, optional=True))


def operator_names() -> list[str]:
    return [name[6:] for name in _C._dispatch_get_all_op_names() if name.startswith("aten::")]


def overload(name: str, namespace: str = "aten") -> Any:
    base, _, variant = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base), variant or "default")


def schema_of(operator: Any) -> Any:
    return operator._schema


def has_kernel(name: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key))


def kernel_for(operator: Any, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))


def python_kernel_for_cuda(operator: Any) -> Callable[..., Any] | None:
    """Return the kernel that a library has registered from Python under the key of PyTorch's own CUDA back end."""
    registered = operator.namespace != "aten" and f"{operator.name().replace('::', '/')}/CUDA" in torch.library._impls
    return functools.partial(operator._op_dk, _Key.CUDA) if registered else None


def finished_work(results: Any) -> Any:
    """Return a collective's Work that is already done."""
    future: Any = torch.futures.Future()
    future.set_result(results)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def register(name: str, kernel: Callable[..., Any], key: str = "PrivateUse1", with_keys: bool = False) -> None:
    _libraries[0].m.impl(name, key, hide_from_compiler(kernel), with_keys)


def override(name: str, kernel: Callable[..., Any], key: str, with_keys: bool = False) -> None:
    with warnings.catch_warnings(action="ignore"):  # that there was one already
        register(name, kernel, key, with_keys)


def operators_of(namespace: str) -> list[Any]:
    names = [name.partition("::")[2] for name in _C._dispatch_get_all_op_names() if name.startswith(f"{namespace}::")]
    return [overload(name, namespace) for name in names]


def override_outside(operator: Any, kernel: Callable[..., Any], key: str) -> None:
    """Register a kernel for an operator that is not ATen's."""
    library: Any = torch.library.Library(operator.namespace, "IMPL")
    _kept.append(library)
    with warnings.catch_warnings(action="ignore"):  # that there was one already
        library.m.impl(operator.name().partition("::")[2], key, hide_from_compiler(kernel), False)


def define_operator(schema: str, kernel: Callable[..., Any]) -> None:
    """Make an operator in the namespace `neargpu`, by which C++ calls Python."""
    library: Any = torch.library.Library("neargpu", "FRAGMENT")
    _kept.append(library)
    library.m.impl(library.define(schema), "CPU", hide_from_compiler(kernel), False)


@functools.cache
def dtype_number(dtype: torch.dtype) -> int:
    """Return a dtype as C++ knows it, which is how TorchScript stores one."""
    return int(_C._jit_get_operation("prim::dtype")[0](blank_tensor((), dtype)))


def register_fallback(kernel: Callable[..., Any], key: str) -> None:
    _libraries[1].fallback(hide_from_compiler(kernel), key)


def on_metadata(name: str) -> Callable[..., torch.Tensor]:
    """Return the CPU's kernel for an operator that touches no data, such as a view."""
    return functools.partial(overload(name)._handle.redispatch_boxed, _CPU)


def kernel_at(name: str, key: str) -> Callable[..., Any]:
    return functools.partial(overload(name)._op_dk, _C._dispatch_key_parse(key))


def coo_parts(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a COO tensor's indices and values, coalesced or not."""
    return sparse._indices(), sparse._values()


def decomposition(operator: Any, explicit: bool = False) -> Callable[..., Any]:
    key = _Key.CompositeExplicitAutograd if explicit else _Key.CompositeImplicitAutograd
    return functools.partial(operator._op_dk, key)


def untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a kernel that the tracer calls without pausing. Every size that it read would be a traced tensor."""

    def set_state(state: Any) -> None:
        with _C._SetExcludeDispatchKeyGuard(_C._dispatch_key_parse("Tracer"), False):  # which PyTorch insists on
            _C._set_tracing_state(state)

    def run(*args: Any, **kwargs: Any) -> Any:
        if (state := _C._get_tracing_state()) is None:
            return kernel(*args, **kwargs)
        try:
            set_state(None)
            return kernel(*args, **kwargs)
        finally:
            set_state(state)

    return run


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    try:
        _C._autograd._enable_record_function(False)
        yield
    finally:
        _C._autograd._enable_record_function(True)


def outside_autocast() -> Any:
    return _excluding(_AUTOCAST)


@functools.cache
def _plain_keys(bits: int) -> bool:
    return not any(map(_C.DispatchKeySet.from_raw_repr(bits).has, _NOT_PLAIN))


def is_plain_call(keys: Any) -> bool:
    """Whether no subclass, dispatch mode, functorch transform or forward-mode derivative is involved."""
    return _plain_keys(keys.raw_repr()) and torch.autograd.forward_ad._current_level < 0


def saved_tensors_keep_their_storage() -> bool:
    """Checkpointing computes saved tensors afresh. Other hooks, such as `save_on_cpu`, make copies."""
    hooks = _saved_tensor_hooks(True)
    return hooks is None or getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_plain_context() -> bool:
    """Whether no dispatch mode, functorch transform, forward-mode derivative or saved-tensor hook is in force."""
    return not (
        _dispatch_modes()
        or _functorch_transform() is not None
        or torch.autograd.forward_ad._current_level >= 0
        or _saved_tensor_hooks(True) is not None
    )


def thread_state() -> list[Any]:
    """Return every setting that can change which calls an operation forwards."""
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), is_deterministic(), only_warns()
    casts = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu")]
    return [*modes, *casts, torch.get_default_dtype(), *(read() for read in SETTINGS["all"])]


def guard_on(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a check, in C++, that other tensors have these ones' types, devices, layouts and need of gradients."""
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    guards = _tensor_guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    check: Callable[..., bool] = guards.check
    return check


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


def generator_id(generator: Any) -> int:
    """Return what a generator has in common with the stand-in that a kernel receives for it."""
    return int(generator._cdata)


def claim_generator(generator: Any) -> bool:
    """Have C++ take a CPU generator for this back end's, so that the CPU's kernels refuse it. Return whether it does.

    Python can make no other kind. The device's type is one byte of the object, and its dispatch keys come next.
    """
    head = (ctypes.c_char * 256).from_address(generator_id(generator))  # of some 2,500 bytes
    keys = re.escape(_CPU.raw_repr().to_bytes(8, sys.byteorder))
    if found := re.search(rb"\x00\xff.{6}" + keys, head.raw, re.DOTALL):
        head[found.start()] = bytes([int(DEVICE_TYPE)])
    return bool(HostGenerator.device.__get__(generator).type == "cuda")


def blank_tensor_on(device: Any, dtype: torch.dtype) -> torch.Tensor:
    """A wrapper subclass is the one way to a tensor on another device than 0, and its view is a plain tensor."""

    class Wrapper(torch.Tensor):
        __torch_function__ = _no_torch_function
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)  # type: ignore[assignment]

    wrapper = _wrapper_subclass(Wrapper, (0,), dtype=dtype, device=device)
    return on_metadata("as_strided")(wrapper, (0,), (1,), 0)


def recurrent_weights(network: Any) -> list[Any]:
    """Return them in the order in which its operator takes them, or none while some are yet to be made."""
    return [*network._flat_weights] if len(network._flat_weights) == len(network._flat_weights_names) else []


def allow_on_lazy_parameters(method: Callable[..., Any]) -> None:
    vars(torch.nn.parameter)["UninitializedTensorMixin"]._allowed_methods.append(method)


def follow_default_device(factories: Iterable[Any]) -> None:
    """`with torch.device(...)` knows the factories by identity, and must know those that we wrap both ways."""
    import_module("torch.utils._device")._device_constructors().update(factories)


def break_graphs_at(kind: type) -> None:
    """Have the compiler break its graph at each of a class's methods."""
    for method in vars(kind).values():
        if isinstance(method, FunctionType):
            hide_from_compiler(method)._torchdynamo_disable = True
