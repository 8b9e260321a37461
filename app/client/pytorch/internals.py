"""Every private name of PyTorch's that the borrower uses or replaces.

Borrowed tensors are plain tensors of the PrivateUse1 back end. It is given the name "cuda", so that PyTorch itself,
its C++ included, takes that name to mean them.
"""

import ctypes
import functools
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from ...environments.startup.neargpu_imports import after_import

_C = torch._C
_Key = _C.DispatchKey
_CPU = _C.DispatchKeySet(_Key.CPU)
_AUTOCAST = _C.DispatchKeySet(_Key.AutocastPrivateUse1)

DEVICE_TYPE = _C._autograd.DeviceType.PrivateUse1
DeviceGuard, Hooks = _C._acc.DeviceGuard, _C._acc.PrivateUse1Hooks
HostGenerator = _C.Generator

blank_tensor = _C._acc.create_empty_tensor  # on device 0, contiguous, with no storage to speak of
storage_at = _C._construct_storage_from_data_pointer
swap_storage: Any = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)  # from 2.13
has_storage = _C._has_storage
is_view = torch.Tensor._is_view
as_subclass = torch.Tensor._make_subclass  # unlike the method of that name, it makes no view
suggested_format = torch._prims_common.suggest_memory_format
bump_versions = _C._increment_version
keeps_its_graph = _C._autograd._get_current_graph_task_keep_graph
rewrite_graph = _C._jit_pass_custom_pattern_based_rewrite_graph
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

# What PyTorch calls beneath its public functions. CPU wheels lack those that are CUDA's.
_UNDERNEATH = {
    "start": ["cuda._lazy_init"],
    "run_when_started": ["cuda._lazy_call"],
    "forked": ["cuda._is_in_bad_fork"],
    "current_index": ["_C._cuda_getDevice", "_C._accelerator_getDeviceIndex"],
    "set_index": ["_C._cuda_setDevice", "_C._accelerator_setDeviceIndex"],
    "exchange_index": [
        "cuda._exchange_device",
        "cuda._maybe_exchange_device",
        "_C._accelerator_exchangeDevice",
        "_C._accelerator_maybeExchangeDevice",
    ],
    "synchronize": ["_C._cuda_synchronize", "_C._accelerator_synchronizeDevice"],
    "started": ["_C._accelerator_isAllocatorInitialized"],
    "statistics": ["_C._cuda_memoryStats", "_C._accelerator_getDeviceStats"],
    "room": ["_C._accelerator_getMemoryInfo"],
    "reset_peak": ["_C._cuda_resetPeakMemoryStats", "_C._accelerator_resetPeakStats"],
    "empty_cache": ["_C._cuda_emptyCache", "_C._accelerator_emptyCache"],
    "nothing": [
        "_C._cuda_resetAccumulatedMemoryStats",
        "_C._accelerator_resetAccumulatedStats",
        "_C._accelerator_emptyHostCache",
    ],
    "current_stream": ["_C._accelerator_getStream"],
    "set_stream": ["_C._accelerator_setStream"],
    "raw_stream": ["_C._cuda_getCurrentRawStream"],
    "broadcast": ["_C._broadcast"],
    "broadcast_all": ["_C._broadcast_coalesced"],
    "scatter": ["_C._scatter"],
    "gather": ["_C._gather"],
    "share_storage": ["UntypedStorage._share_cuda_"],
    "record_memory_history": ["cuda.memory._record_memory_history"],
}

# Where PyTorch calls those, and what it calls that only some versions have or that we add.
_CALLERS = ("cuda/*.py", "accelerator/*.py", "storage.py", "nn/parallel/comm.py", "_dynamo/device_interface.py")
_OPTIONAL = {"_C._accelerator_emptyHostCache", "cuda.get_amp_supported_dtype"}

_DEFINE_SCRIPTS = """
_C._jit_script_compile _C._jit_script_compile_overload _C._jit_script_class_compile
_C.ConcreteModuleType._create_methods_and_properties _C.ConcreteModuleType._create_hooks
_C.ScriptModule._define _C.import_ir_module _C.import_ir_module_from_buffer _C._import_ir_module_from_package
""".split()

_NOT_PLAIN = [_Key.Python, _Key.FuncTorchDynamicLayerBackMode, _Key.Functionalize]

_libraries = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_kept: list[Any] = []  # C++ holds these without a reference
_never_there: list[str] = []  # among the names that were replaced


def address_of(bound: object) -> int:
    """Return where the C++ object behind a pybind11 instance is."""
    return ctypes.c_void_p.from_address(id(bound) + object.__basicsize__).value or 0


def storage_fields(tensor: Any) -> bytes:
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


def replace(path: str, value: Any) -> None:
    """Set `torch.PATH`, and the names under which its package has imported what was there."""
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, torch)
    if isinstance(value, FunctionType):
        # The compiler's rule table wants each name to have an object of its own.
        defaults, keyword_defaults = value.__defaults__, value.__kwdefaults__
        value = FunctionType(value.__code__, value.__globals__, name, defaults, value.__closure__)
        value.__kwdefaults__ = keyword_defaults
    if (old := getattr(owner, name, None)) is None:
        _never_there.append(path)
    if hasattr(old, "cache_clear"):  # the compiler looks inside such functions
        value = functools.cache(value)
    setattr(owner, name, hide_from_compiler(value))
    if isinstance(value, FunctionType) and (builtin := torch.jit._builtins._find_builtin(old)):
        torch.jit._builtins._register_builtin(value, builtin)  # TorchScript knows functions by identity
    if owners[:1] == ["cuda"] and callable(old):
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("torch.cuda") and vars(module).get(name) is old:
                setattr(module, name, value)


def answer(**functions: Callable[..., Any]) -> None:
    for job, function in functions.items():
        for path in _UNDERNEATH[job]:
            replace(path, function)


def names_out_of_use() -> list[str]:
    """List the replaced names that this PyTorch lacks or never calls, where replacing them would change nothing."""
    root = Path(torch.__file__).parent
    source = "".join(file.read_text("utf-8") for pattern in _CALLERS for file in root.glob(pattern))
    underneath = [path for paths in _UNDERNEATH.values() for path in paths]
    unused = [path for path in underneath if not re.search(rf"\b{path.rpartition('.')[2]}\b", source)]
    lacking = [path for path in _never_there if not (path in underneath and path.startswith("_C."))]
    return [path for path in (*unused, *lacking) if path not in _OPTIONAL]


def mark_started() -> None:
    torch.cuda._initialized = True


def device_index(device: Any) -> int:
    """Read a device as torch.cuda's functions do. None is the current one."""
    return int(_device_index(device, optional=True))


def operator_names() -> list[str]:
    return [name[6:] for name in _C._dispatch_get_all_op_names() if name.startswith("aten::")]


def overload(name: str) -> Any:
    base, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, base), variant or "default")


def schema_of(operator: Any) -> Any:
    return operator._schema


def has_kernel(name: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key))


def register(name: str, kernel: Callable[..., Any], key: str = "PrivateUse1", with_keys: bool = False) -> None:
    _libraries[0].m.impl(name, key, hide_from_compiler(kernel), with_keys)


def override(name: str, kernel: Callable[..., Any], key: str, with_keys: bool = False) -> None:
    with warnings.catch_warnings(action="ignore"):  # that there was one already
        register(name, kernel, key, with_keys)


def override_collectives(kernel: Callable[..., Any]) -> None:
    library = torch.library.Library("c10d", "IMPL")
    _kept.append(library)
    with warnings.catch_warnings(action="ignore"):
        for name in _C._dispatch_get_all_op_names():
            if name.startswith("c10d::"):
                library.m.impl(name[6:], "PrivateUse1", kernel, False)


def register_fallback(kernel: Callable[..., Any], key: str) -> None:
    _libraries[1].fallback(hide_from_compiler(kernel), key)


def on_metadata(name: str) -> Callable[..., Any]:
    """Return the CPU's kernel for an operator that touches no data, such as a view."""
    return functools.partial(overload(name)._handle.redispatch_boxed, _CPU)


def decomposition(operator: Any) -> Callable[..., Any]:
    return functools.partial(operator._op_dk, _Key.CompositeImplicitAutograd)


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


def guard_on(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Return a check, in C++, that other tensors have these ones' types, devices, layouts and need of gradients."""
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    guards = _tensor_guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    check: Callable[..., bool] = guards.check
    return check


def version_of(tensor: Any) -> int | None:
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


def blank_tensor_on(device: Any, dtype: Any) -> Any:
    """A wrapper subclass is the one way to a tensor on another device than 0, and its view is a plain tensor."""

    class Wrapper(torch.Tensor):
        __torch_function__ = _no_torch_function
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    wrapper = _wrapper_subclass(Wrapper, (0,), dtype=dtype, device=device)
    return on_metadata("as_strided")(wrapper, (0,), (1,), 0)


def wrap_backward(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    engine = torch.autograd.Variable._execution_engine

    class Engine:
        run_backward = staticmethod(wrap(engine.run_backward))
        __getattr__ = staticmethod(functools.partial(getattr, engine))

    torch.autograd.Variable._execution_engine = Engine()


def recurrent_weights(network: Any) -> list[Any]:
    """Return them in the order in which its operator takes them, or none while some are yet to be made."""
    return [*network._flat_weights] if len(network._flat_weights) == len(network._flat_weights_names) else []


def allow_on_lazy_parameters(method: Callable[..., Any]) -> None:
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(method)


def follow_default_device(factories: Iterable[Any]) -> None:
    """`with torch.device(...)` knows the factories by identity, and must know those that we wrap both ways."""
    import_module("torch.utils._device")._device_constructors().update(factories)


def wrap_inductor(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    def swap() -> None:
        module: Any = sys.modules["torch._inductor.compile_fx"]
        module.compile_fx = wrap(module.compile_fx)

    after_import("torch._inductor.compile_fx", swap)


def break_graphs_at(kind: type) -> None:
    """The compiler does so at a generator, which it knows by its exact type, and at each of its methods."""
    for method in vars(kind).values():
        if isinstance(method, FunctionType):
            hide_from_compiler(method)._torchdynamo_disable = True

    def swap() -> None:
        builder = sys.modules["torch._dynamo.variables.builder"].VariableBuilder
        wrap = builder._wrap
        builder._wrap = lambda self, value: self.wrap_user_defined(value) if type(value) is kind else wrap(self, value)

    after_import("torch._dynamo.variables.builder", swap)


def after_scripting(mend: Callable[[Any], None]) -> None:
    """Give `mend` each TorchScript graph that is compiled or loaded, before anything runs or inlines it."""
    nesting = threading.local()
    python_unit, mended = torch.jit._state._python_cu, set[str]()

    def sweep(unit: Any) -> None:
        seen = mended if unit is python_unit else set()
        for function in unit.get_functions():
            if function.qualified_name not in seen:
                seen.add(function.qualified_name)
                mend(function.graph)

    def sweeping(define: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            nesting.depth = (outer := getattr(nesting, "depth", 0)) + 1
            try:
                result = define(*args, **kwargs)
            finally:
                nesting.depth = outer
            if isinstance(args[0], _C.CompilationUnit):
                sweep(args[0])
            elif not outer:  # a graph that is still being compiled cannot be looked at
                sweep(python_unit)
            return result

        return run

    start, define = _C.CompilationUnit.__init__, _C.CompilationUnit.define

    # These two find a script's free names in their caller's frame, which is now one further up.
    def start_unit(unit: Any, lang: str = "", _frames_up: int = 0) -> None:
        start(unit, lang, _frames_up + 1)
        sweep(unit)

    def define_in_unit(unit: Any, src: str, rcb: Any = None, _frames_up: int = 0) -> None:
        define(unit, src, rcb, _frames_up + 1)
        sweep(unit)

    replace("_C.CompilationUnit.__init__", start_unit)
    replace("_C.CompilationUnit.define", define_in_unit)
    for path in _DEFINE_SCRIPTS:
        replace(path, sweeping(functools.reduce(getattr, path.split("."), torch)))
    sweep(python_unit)


def deny_triton() -> None:
    name = "torch.utils._triton"
    after_import(name, lambda: setattr(sys.modules[name], "has_triton", functools.cache(lambda *_, **__: False)))
