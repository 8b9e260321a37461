"""Holds the kernel classes against the real CuPy, as far as that goes without a GPU."""

import inspect
import itertools
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import neargpu
from neargpu.client.arrays.signature import array_type
from neargpu.client.kernels import kernel_classes
from neargpu.client.kernels.generated import plan_reduce
from neargpu.client.kernels.parameters import decide_dtypes, parse_parameters
from neargpu.protocol.ops import kernels as wire
from testbed.workers import Rig

OURS = kernel_classes(lambda: pytest.fail("it asked for a device"))
DECLARATIONS = [
    *("", "T x", " raw  T x ,\n float32 y_1", "raw _non_const Q q, bool b", "double d, half h, f4 f, int n, uint8 u"),
    *("x", " ", "T x,", "const T x", "raw x", "floaty x", "object x", "complex64 z, complex w, longlong n, _ u"),
]


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy")


def outcome(function, *args):
    try:
        return function(*args)
    except Exception:
        return "refused"


@pytest.mark.parametrize("name", ["RawKernel", "RawModule", "ElementwiseKernel", "ReductionKernel"])
def test_the_classes_take_cupys_arguments_in_cupys_order(cupy, name):
    documented = re.match(rf"{name}\((.*)\)", getattr(cupy, name).__doc__)[1]
    theirs = [each.partition("=")[0].split()[-1] for each in documented.split(", ") if each != "*"]
    if theirs[-1] == "**kwargs":  # which CuPy passes on to its code generator
        theirs[-1:] = "options", "loop_prep", "after_loop"
    assert [*inspect.signature(OURS[name]).parameters] == theirs


def test_the_lender_uses_only_what_cupy_has(cupy):
    assert all(hasattr(cupy.RawKernel, name) for name in (*wire.ATTRIBUTES, "attributes"))
    assert all(hasattr(kind, "nargs") for kind in (cupy.ElementwiseKernel, cupy.ReductionKernel))
    keywords = {
        cupy.RawKernel.__call__: "shared_mem",
        cupy.RawModule.compile: "log_stream",
        cupy.RawModule.get_function: "name",
        cupy.ElementwiseKernel.__call__: "size block_size",
        cupy.ReductionKernel.__call__: "axis keepdims",
    }
    assert [word for call, words in keywords.items() for word in words.split() if f"{word} (" not in call.__doc__] == []
    error = cupy.cuda.compiler.CompileException("log", "text", "name", ())
    assert (str(error), error.source) == ("log", "text") and issubclass(cupy.cuda.driver.CUDADriverError, RuntimeError)
    assert issubclass(OURS["CompileException"], neargpu.Error)
    assert {name for name in vars(type(error)) if name[0] != "_"} <= set(dir(OURS["CompileException"]))


@pytest.mark.parametrize("declared", DECLARATIONS)
def test_parameters_are_read_as_cupy_reads_them(cupy, declared):
    def theirs():
        parameters = cupy.ElementwiseKernel(declared, "", "").in_params
        return [(p.name, p.ctype if p.dtype is None else p.dtype.name, p.raw, p.is_const) for p in parameters]

    def ours():
        return [(p.name, p.type, p.raw, p.is_const) for p in parse_parameters(declared, True)]

    assert outcome(ours) == outcome(theirs)


@pytest.mark.parametrize(("inputs", "outputs"), [("T x, T y", "T z"), ("T x, U y", "U z"), ("int8 x, raw T y", "F z")])
def test_dtypes_are_decided_as_cupy_decides_them(cupy, inputs, outputs):
    kernel = cupy.ElementwiseKernel(inputs, outputs, "")
    parameters = parse_parameters(inputs, True) + parse_parameters(outputs, False)

    def theirs(x, y, z):
        decided = kernel._decide_params_type((x, y), () if z is None else (z,))
        return [*decided[0], *decided[1]]

    given = [*itertools.product([None, *map(np.dtype, ("int8", "float16", "complex128"))], repeat=3)]
    decided = [outcome(decide_dtypes, parameters, each) for each in given]
    assert decided == [outcome(theirs, *each) for each in given] and 0 < decided.count("refused") < len(given)


def test_a_reductions_shape_is_cupys(cupy):
    from cupy._core._reduction import _get_axis, _get_out_shape

    source = OURS["ReductionKernel"]("T x", "T y", "x", "a + b", "y = a", 0)._source

    def theirs(shape, axis, keepdims):
        return tuple(_get_out_shape(shape, *_get_axis(axis, len(shape)), keepdims))

    def ours(shape, axis, keepdims):
        return plan_reduce(source, (array_type(shape, "f4"),), axis, keepdims).launch.results[0].shape

    axes = [None, (), (0,), (-1,), (3,), (2, 0), (1, -2), (0, 1, 2)]
    for case in itertools.product([(), (5,), (2, 0, 4), (2, 3, 4)], axes, (False, True)):
        assert outcome(ours, *case) == outcome(theirs, *case), case


@pytest.mark.skipif(sys.platform != "linux", reason="needs the sandbox")
def test_cupy_compiles_in_the_sandbox_and_caches_in_the_pairings_own_folder(toolchain, hollow, machine, tmp_path):
    rig, laptop = Rig(machine("den", start=False)), machine("laptop")
    den = rig.machine
    den.variables |= {"PYTHONPATH": str(Path(toolchain.__file__).parents[1] / "intruder")}  # and no stand-in for CuPy
    den.variables |= {"CUPY_CACHE_DIR": str(tmp_path / "the-owners")}
    laptop.attach_to(den.start("--port", "0"))
    source = """
        import cupy
        from cupy.cuda import compiler
        core = cupy._core.core
        options = core.assemble_cupy_compiler_options(("-arch=sm_80", "-default-device"))
        options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(options))
        code = '#include <cupy/carray.cuh>\\n#include <cuda_fp16.h>\\n__global__ void k() {}'
        binary, _ = compiler._NVRTCProgram(code, method="cubin").compile(options)
        compiler._kernel_cache_backend.save("k.cubin", binary, code)
    """
    with laptop.borrow() as gpu:
        rig.intrude(gpu, source)
    assert [*tmp_path.rglob("k.cubin")] == [rig.scratch / ".cupy" / "kernel_cache" / "k.cubin"]
