"""Holds the allowlist against the real CuPy, which imports without a GPU, and against NumPy."""

import inspect
import re

import numpy as np
import pytest

from neargpu.protocol.operations import OPERATIONS, resolve

# Compiled, with no signature to inspect. Their docstrings list the parameters.
DOCUMENTED = ("astype", "view", "flatten")
PASSED_ON = {"einsum": "optimize", "pad": "constant_values", "meshgrid": "indexing sparse"}  # read from **kwargs


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("name", OPERATIONS)
def test_cupy_has_the_operation_and_takes_its_keywords(cupy, name):
    operation, function = OPERATIONS[name], resolve(cupy, name)
    keywords = [parameter for parameter in operation.marks if parameter not in operation.required]
    if isinstance(function, cupy.ufunc):
        assert function.nin == len(operation.required) and set(keywords) <= {"out", "dtype", "casting"}
    elif name in DOCUMENTED or name == "setitem":
        assert set(keywords) <= set(re.findall(r"\w+", function.__doc__.splitlines()[0]))
    else:
        inspect.signature(function).bind(*operation.required, **dict.fromkeys(keywords))
        named = inspect.signature(function).parameters
        for keyword in set(keywords) - set(named):
            assert keyword in PASSED_ON[name] and f"'{keyword}'" in inspect.getsource(inspect.getmodule(function))


@pytest.mark.parametrize("name", OPERATIONS)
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


def test_the_cuda_backend_uses_only_what_cupy_has(cupy):
    import cupyx

    previous = cupyx.seterr(linalg="raise")
    assert cupyx.seterr(linalg=previous["linalg"])["linalg"] == "raise"
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    wanted = {
        cupy.get_default_memory_pool(): "set_limit",
        cupy.cuda: "get_current_stream get_elapsed_time",
        cupy.cuda.runtime: "getDeviceCount",
        cupy.cuda.Stream: "record synchronize",
        cupy.cuda.Event: "done",
        cupy.cuda.MemoryPointer: "mem ptr",
        cupy.cuda.BaseMemory: "size",
        cupy.ndarray: "data get set nbytes",
    }
    assert [name for owner, names in wanted.items() for name in names.split() if not hasattr(owner, name)] == []
