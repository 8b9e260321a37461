"""Holds the allowlist against the real CuPy, which imports without a GPU, and against NumPy."""

import inspect
import re
import sys
from importlib import import_module
from unittest import mock

import numpy as np
import pytest

from neargpu.client.cupy import _modules
from neargpu.protocol.ops.operations import OPERATIONS, resolve
from neargpu.protocol.ops.scipy_operations import TABLES

FORWARDED = [name for name, operation in OPERATIONS.items() if operation.family != "exact"]
# Compiled, with no signature to inspect. Their docstrings list the parameters.
DOCUMENTED = ("astype", "view", "flatten")
PASSED_ON = {"einsum": "optimize", "pad": "constant_values", "meshgrid": "indexing sparse"}
PASSED_ON |= dict.fromkeys(
    ("scipy.ndimage.gaussian_gradient_magnitude", "scipy.ndimage.gaussian_laplace"), "truncate"
)  # read from **kwargs


@pytest.fixture(scope="module")
def cupy():
    """Parts of cupyx load NVIDIA's libraries as they are imported. Only their Python is looked at here."""
    cupy, libraries = pytest.importorskip("cupy"), import_module("cupy_backends.cuda.libs")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("cublas", "cusparse", "cusolver"):
            patch.setitem(vars(libraries), name, mock.Mock())
        patch.setitem(vars(import_module("cupyx")), "cusparse", mock.Mock())
        patch.setitem(sys.modules, "cupyx.cusparse", mock.Mock())
        for module in (*(f"scipy.{name}" for name in TABLES), "scipy.signal.windows", "profiler"):
            import_module(f"cupyx.{module}")
    return cupy


def in_scipy(package, name):
    module, _, member = name.removeprefix("scipy.").rpartition(".")
    return getattr(import_module(f"{package}.{module}"), member)


@pytest.mark.parametrize("name", FORWARDED)
def test_cupy_has_the_operation_and_takes_its_keywords(cupy, name):
    operation = OPERATIONS[name]
    function = in_scipy("cupyx.scipy", name) if name.startswith("scipy.") else resolve(cupy, name)
    keywords = [parameter for parameter in operation.marks if parameter not in operation.required]
    if isinstance(function, cupy.ufunc):
        assert function.nin == len(operation.required) and set(keywords) <= {"out", "dtype", "casting"}
    elif name in DOCUMENTED or name == "setitem":
        assert set(keywords) <= set(re.findall(r"\w+", function.__doc__.splitlines()[0]))
    elif isinstance(getattr(function, "__self__", None), cupy.ufunc):
        assert name == "add.reduceat" or function.__self__._scatter_op  # the others raise
        assert set(keywords) <= set(re.findall(r"\w+", function.__doc__.splitlines()[0]))
    else:
        inspect.signature(function).bind(*operation.required, **dict.fromkeys(keywords))
        named = inspect.signature(function).parameters
        if name.startswith("scipy."):
            assert operation.spreads or list(named)[len(operation.required) : len(operation.ordered)] == [
                *operation.ordered[len(operation.required) :]
            ]
        for keyword in set(keywords) - set(named):
            assert keyword in PASSED_ON[name] and f"'{keyword}'" in inspect.getsource(inspect.getmodule(function))


@pytest.mark.parametrize("name", [name for name in FORWARDED if not name.startswith("scipy.")])
def test_optional_arguments_are_in_numpys_order(name):
    operation, function = OPERATIONS[name], resolve(np, name)
    optional = operation.ordered[len(operation.required) :]
    try:
        parameters = list(inspect.signature(function).parameters)
    except ValueError:  # older NumPy has no signatures for compiled functions
        parameters = None
    if parameters and not operation.spreads and name != "arange":
        assert optional == tuple(parameters[len(operation.required) : len(operation.ordered)])
    else:
        assert callable(function)


def test_the_stand_in_has_no_name_that_cupy_lacks_but_for_those_of_numpy_and_the_standard(cupy):
    modules, numpys = (
        _modules(mock.Mock(targets=[None])),
        {"cupy": np, "cupy.linalg": np.linalg, "cupy.random": np.random},
    )
    extra = [
        f"{path}.{name}"
        for path, module in modules.items()
        for name in vars(module)
        if name[0] != "_" and not any(hasattr(real, name) for real in (import_module(path), numpys.get(path)))
    ]
    assert len(modules) > 20 and extra == ["cupy.CompileException"]


def test_the_cuda_backend_uses_only_what_cupy_has(cupy):
    import cupyx

    previous = cupyx.seterr(linalg="raise")
    assert cupyx.seterr(linalg=previous["linalg"])["linalg"] == "raise"
    # The sandbox has it search for the headers beforehand, and counts on the answer being remembered.
    assert import_module("cuda.pathfinder").locate_nvidia_header_directory.cache_info()
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    wanted = {
        cupy.get_default_memory_pool(): "set_limit malloc",
        cupy.cuda: "get_current_stream get_elapsed_time using_allocator",
        cupy.cuda.runtime: "getDeviceCount getDeviceProperties memGetInfo runtimeGetVersion driverGetVersion",
        cupy.fft.config: "get_plan_cache",
        cupy.fft._cache.PlanCache: "get_curr_size clear",
        cupy.cuda.Stream: "record synchronize",
        cupy.cuda.Event: "done",
        cupy.cuda.Device: "attributes",
        cupy.cuda.MemoryPointer: "mem ptr memset_async",
        cupy.cuda.BaseMemory: "size",
        cupy.ndarray: "data get set nbytes strides",
    }
    assert [name for owner, names in wanted.items() for name in names.split() if not hasattr(owner, name)] == []
