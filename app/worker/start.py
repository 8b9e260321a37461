"""Starts an engine on a device. Each imports its library only then, since that takes time and memory."""

from collections.abc import Container
from importlib import import_module

from ..errors import Error, SetupError, Unsupported, VersionMismatch
from ..protocol.devices import ARRAYS, TORCH, WEBGPU, Device
from ..protocol.ops.tensors import REQUIREMENT
from ..protocol.worker_ipc import SOFTWARE
from ..system import pip_command
from .engine import Engine
from .engines.webgpu.adapters import open_adapter, wgpu_problem
from .handles import Handles
from .permit import Permit
from .probe import numpy_problem, torch_build, torch_problem


def _arrays(permit: Permit, device: Device, handles: Handles) -> Engine:
    if device.kind == "cuda":
        from .engines.arrays.cuda import CupyEngine

        return CupyEngine(handles.budget, permit)
    if device.kind != "cpu":
        raise SetupError(
            f"{device.name} on {permit.lender} runs only PyTorch programs. Use `neargpu run` with one of those, "
            "or ask its owner to add the WebGPU engine with `neargpu install`."
        )
    from .engines.arrays.engine import NumpyEngine

    return NumpyEngine(permit)


def _torch(permit: Permit, device: Device, handles: Handles) -> Engine:
    if device.kind == WEBGPU:
        raise Unsupported(
            f"{device.name} on {permit.lender} has only the WebGPU engine, which PyTorch cannot use. "
            "Compute on it with neargpu.borrow() and gpu.xp, or attach another GPU with `neargpu attach`."
        )
    if problem := torch_problem():
        kind = VersionMismatch if torch_build() else SetupError
        raise kind(f"On {permit.lender}, {problem}. Its owner should run: {pip_command(REQUIREMENT)}")
    from .engines.pytorch.engine import TorchEngine

    return TorchEngine(device, handles, permit.lender)


def _webgpu(permit: Permit, device: Device, handles: Handles) -> Engine:
    if WEBGPU not in device.engines:
        if not device.is_gpu:
            advice = "Borrow a GPU, or leave the choice of engine to NearGPU"
        elif problem := wgpu_problem():
            advice = f"There, {problem}. Its owner should run `neargpu install {device.id}`"
        else:
            advice = "No Vulkan, Metal or DirectX 12 driver is known to be this GPU's. Its owner should install one"
        raise Unsupported(f"{device.name} on {permit.lender} has no WebGPU engine. {advice}.")
    from .engines.webgpu.engine import WebGpuEngine
    from .engines.webgpu.queue import Queue

    return WebGpuEngine(Queue(open_adapter(device.adapter)), handles.budget, permit)


_STARTERS = {ARRAYS: _arrays, TORCH: _torch, WEBGPU: _webgpu}
_failed_to_load: dict[str, Exception] = {}


def load_libraries(kind: str, engines: list[str]) -> None:
    """Import the engines' libraries, and keep a failure for that engine's start: a retry would hide its cause."""
    arrays = ".engines.arrays.cuda" if kind == "cuda" else ".engines.arrays.engine"
    modules = {ARRAYS: arrays, TORCH: ".engines.pytorch.engine", WEBGPU: ".engines.webgpu.engine"}
    for name in [WEBGPU] if kind in (WEBGPU, SOFTWARE) else engines:
        try:
            if name != TORCH or not torch_problem():
                import_module(modules[name], __package__)
        except Exception as error:
            _failed_to_load[name] = error


def start_engine(
    permit: Permit, device: Device, name: str, handles: Handles, failed: Container[str] = (), core: str | None = None
) -> Engine:
    lender = permit.lender
    if name in failed:
        raise SetupError(
            f"{device.libraries([name])[0]} does not compute on {device.name} on {lender}",
            "Its owner should check `neargpu gpus`.",
        )
    if name in (ARRAYS, WEBGPU) and (problem := numpy_problem()):
        raise SetupError(f"On {lender}, {problem}. Its owner should run: {pip_command('numpy>=2')}")
    if name not in _STARTERS:
        raise Unsupported(f"There is no {name[:40]} engine. Update NearGPU on {lender}.")
    try:
        if name in _failed_to_load and name in device.engines:
            raise _failed_to_load[name]
        engine = _STARTERS[name](permit, device, handles)
        if core is not None:
            engine.load_core(core)
        return engine
    except Error:
        raise
    except Exception as error:
        raise SetupError(
            f"{lender} could not start the {name} engine on its {device.name}: {error}. "
            "Its owner should check `neargpu gpus`."
        ) from error


def try_engine(name: str, engine: Engine) -> None:
    try:
        if not engine.computes():
            raise ArithmeticError("a known sum came out wrong")
    except Exception as error:
        raise SetupError(f"The {name} engine failed ({str(error).strip()[:300]})") from error
