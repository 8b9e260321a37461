"""Every name that activation replaces, with the reason. Nothing is replaced that the table does not list.

A target is a path under `torch`, or `module:path` for one that is replaced when its module is imported. A question
mark follows one that may be absent. Kernels are no patches: they are registered as any back end's are.
"""

import functools
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from ...environments.startup.neargpu_imports import after_whole_import
from . import internals

_BENEATH = "PyTorch calls these beneath its public functions. CPU wheels lack those that are CUDA's"
DEFINE_SCRIPTS = "TorchScript's graphs name that back end too, and are rewritten as they are made"

TABLE = {
    "They would ask this machine's driver, and the lender answers": """
        cuda.is_available cuda.device_count cuda.init cuda.get_device_properties cuda.get_arch_list cuda.cudart
        cuda.is_bf16_supported cuda.can_device_access_peer cuda.get_allocator_backend cuda.memory_summary
        cuda.host_memory_stats cuda.get_per_process_memory_fraction cuda.get_sync_debug_mode
        cuda.is_current_stream_capturing cuda.utilization cuda.device_memory_used cuda._initialized version.cuda""",
    _BENEATH: """
        cuda._lazy_init cuda._lazy_call cuda._is_in_bad_fork cuda._exchange_device cuda._maybe_exchange_device
        _C._cuda_getDevice? _C._cuda_setDevice? _C._cuda_synchronize? _C._cuda_memoryStats? _C._cuda_emptyCache?
        _C._cuda_resetPeakMemoryStats? _C._cuda_resetAccumulatedMemoryStats? _C._cuda_getCurrentRawStream?
        _C._accelerator_getDeviceIndex _C._accelerator_setDeviceIndex _C._accelerator_exchangeDevice
        _C._accelerator_maybeExchangeDevice _C._accelerator_synchronizeDevice _C._accelerator_isAllocatorInitialized
        _C._accelerator_getDeviceStats _C._accelerator_getMemoryInfo _C._accelerator_resetPeakStats
        _C._accelerator_resetAccumulatedStats _C._accelerator_emptyCache _C._accelerator_getStream
        _C._accelerator_setStream _C._broadcast? _C._broadcast_coalesced? _C._scatter? _C._gather?""",
    "They have no counterpart across a network, and change no result": """
        cuda.ipc_collect cuda.set_per_process_memory_fraction cuda.set_sync_debug_mode cuda.nvtx.range_push
        cuda.nvtx.range_pop cuda.nvtx.range_start cuda.nvtx.range_end cuda.nvtx.mark _C._accelerator_emptyHostCache?""",
    "They cannot work on a borrowed device, and say what to do": """
        cuda.make_graphed_callables cuda.graph_pool_handle cuda.CUDAGraph.__new__ cuda.memory_usage
        cuda.temperature cuda.power_draw cuda.clock_rate cuda.list_gpu_processes
        cuda.caching_allocator_alloc cuda.change_current_allocator cuda.memory_snapshot
        cuda.memory._record_memory_history""",
    "Streams, events and generators live on the lender": """
        cuda.Stream cuda.Event cuda.current_stream cuda.default_stream cuda.set_stream Event cuda.default_generators
        Generator torch._dynamo.variables.builder:VariableBuilder._wrap""",
    "They name PyTorch's own CUDA back end, whatever is called cuda": """
        Tensor.cuda Tensor.is_cuda Tensor.type Tensor.__new__ set_default_tensor_type cuda.ByteTensor cuda.CharTensor
        cuda.ShortTensor cuda.IntTensor cuda.LongTensor cuda.HalfTensor cuda.BFloat16Tensor cuda.FloatTensor
        cuda.DoubleTensor cuda.BoolTensor is_autocast_enabled set_autocast_enabled set_autocast_dtype
        get_autocast_gpu_dtype set_autocast_gpu_dtype clear_autocast_cache cuda.get_amp_supported_dtype?
        nn.RNNBase.flatten_parameters""",
    DEFINE_SCRIPTS: """
        _C._jit_script_compile _C._jit_script_compile_overload _C._jit_script_class_compile _C.ScriptModule._define
        _C.ConcreteModuleType._create_methods_and_properties _C.ConcreteModuleType._create_hooks _C.import_ir_module
        _C.import_ir_module_from_buffer _C._import_ir_module_from_package""",
    "So are those that are made from text": "_C.CompilationUnit.__init__ _C.CompilationUnit.define",
    "Those from before activation are rewritten as they are first used": """
        _C.ScriptFunction.__call__ _C.ScriptMethod.__call__ _C._freeze_module""",
    "With several devices, C++ would read a bare cuda as device 0": """
        tensor as_tensor asarray Tensor.to Tensor.new_tensor Tensor.new""",
    "A storage's pointer is made up, and nothing may read through it or hand it on": """
        UntypedStorage.__new__ UntypedStorage.new UntypedStorage.resize_ UntypedStorage.byteswap
        UntypedStorage._share_cuda_ Tensor.__cuda_array_interface__ Tensor.__dlpack__
        importlib.machinery:ExtensionFileLoader.exec_module triton.runtime.jit:KernelInterface.__getitem__""",
    "Libraries must not choose this machine's own GPU, NCCL or Triton": """
        backends.mps.is_available mps.is_available mps.device_count xpu.is_available xpu.device_count
        cuda.nccl.is_available torch.utils._triton:has_triton""",
    "A library that asks whether it may use native CUDA code must hear no": "importlib.machinery:PathFinder.find_spec",
    "bitsandbytes must use its PyTorch kernels, and keep an optimizer's state on the device": """
        bitsandbytes.cuda_specs:get_cuda_specs? bitsandbytes.functional:get_ptr?
        bitsandbytes.optim.optimizer:Optimizer8bit.__init__?""",
    "Collectives pass through this machine by Gloo, whichever back end is named": """
        distributed.init_process_group? distributed.new_group?""",
    "The profiler must trace only this machine's CPU, and gets the device's time from the lender": """
        autograd._supported_activities autograd.profiler.profile.__init__ autograd.profiler.profile._start_trace
        autograd.profiler.profile.__exit__ autograd.profiler.profile._parse_kineto_results
        autograd.profiler.profile.export_chrome_trace""",
    "CuPy's arrays and tensors share memory on the lender, where DLPack would pass a pointer": """
        from_dlpack to_dlpack utils.dlpack.from_dlpack utils.dlpack.to_dlpack Tensor.__neargpu_array__?""",
    "torch.compile records a graph for the lender": "torch._inductor.compile_fx:compile_fx",
    "A backward pass stays on its caller's thread, and can be interrupted": "autograd.Variable._execution_engine",
    "A lender that is lost in mid-save must not cost the earlier checkpoint": "save serialization.save",
    "It would make a nested tensor": "nn.TransformerEncoder.forward",
    "A module's tensors move together: one progress bar, the upload cache, few waits, and one task's claim": """
        nn.Module.to nn.Module.cuda nn.Module.cpu nn.Module.load_state_dict""",
    "device_map must place a model on what is within reach, and its weights belong in the upload cache": """
        transformers.modeling_utils:caching_allocator_warmup? transformers.core_model_loading:_materialize_copy?
        accelerate.utils.modeling:get_max_memory? accelerate.utils.modeling:set_module_tensor_to_device?""",
    "In a pool, transformers must load one model at a time, with a default dtype of its own meanwhile": """
        transformers.modeling_utils:PreTrainedModel.from_pretrained? get_default_dtype set_default_dtype
        transformers.modeling_utils:PreTrainedModel._from_config?""",
    "A signal's handler waits until a call is over. Any lease does this, in lease/signals.py": """
        _signal:signal _signal:getsignal""",
}
MAY_BE_ABSENT = {target.rstrip("?"): target.endswith("?") for row in TABLE.values() for target in row.split()}

_CALLERS = ("cuda/*.py", "accelerator/*.py", "nn/parallel/comm.py", "_dynamo/device_interface.py")  # of _BENEATH
_HAVE_IT_BY_NAME = ("accelerate", "transformers", "diffusers")


def locate(target: str) -> tuple[Any, str]:
    """Return a target's owner and its name there. Raise if it is not in the table, or is wrongly absent."""
    module, _, path = target.rpartition(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, sys.modules[module or "torch"])
    if not (MAY_BE_ABSENT[target] or hasattr(owner, name)):
        raise AttributeError(f"it no longer has {module or 'torch'}.{path}")
    return owner, name


def put(target: str, value: Any) -> None:
    setattr(*locate(target), value)


def wrap(target: str, wrapper: Callable[[Any], Any]) -> None:
    """Put `wrapper(original)` in a target's place. The compiler traces it as it would the original."""

    def apply() -> None:
        owner, name = locate(target)
        if (old := vars(owner).get(name)) is not None:
            setattr(owner, name, new := wrapper(old))
            for other, loaded in list(sys.modules.items()) if target.startswith(_HAVE_IT_BY_NAME) else ():
                if other.partition(".")[0] in _HAVE_IT_BY_NAME:  # if they came before activation
                    names = getattr(loaded, "__dict__", {})
                    names |= {alias: new for alias, value in names.items() if value is old}

    if ":" in target:
        after_whole_import(target.partition(":")[0], apply)
    else:
        apply()


def replace(target: str, value: Any) -> None:
    """Set a target, hidden from the compiler, and the names under which torch.cuda has imported what was there."""
    owner, name = locate(target)
    old = getattr(owner, name, None)
    if isinstance(value, FunctionType):
        # The compiler's rule table wants each name to have an object of its own.
        defaults, keyword_defaults = value.__defaults__, value.__kwdefaults__
        value = FunctionType(value.__code__, value.__globals__, name, defaults, value.__closure__)
        value.__kwdefaults__ = keyword_defaults
    if hasattr(old, "cache_clear"):  # the compiler looks inside such functions
        value = functools.cache(value)
    setattr(owner, name, internals.hide_from_compiler(value))
    internals.script_as(value, old)
    if target.startswith("cuda.") and callable(old):
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("torch.cuda") and vars(module).get(name) is old:
                setattr(module, name, value)


def replace_all(values: Mapping[str, Any]) -> None:
    """Replace each target. A key may name several, with spaces between."""
    for targets, value in values.items():
        for target in targets.split():
            replace(target, value)


def names_out_of_use() -> list[str]:
    """List the private names that this PyTorch never calls, where replacing them would change nothing."""
    root = Path(torch.__file__).parent
    source = "".join(file.read_text("utf-8") for pattern in _CALLERS for file in root.glob(pattern))
    targets = [target.rstrip("?") for target in TABLE[_BENEATH].split()]
    return [target for target in targets if not re.search(rf"\b{target.rpartition('.')[2]}\b", source)]
