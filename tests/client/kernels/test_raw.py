"""RawKernel and RawModule, through real leases."""

import io
from types import SimpleNamespace

import numpy as np
import pytest

import neargpu
from neargpu.client.gpu import dispatcher_of
from neargpu.client.kernels import kernel_classes
from neargpu.protocol.limits import MAX_KERNEL_BYTES

SCALE = """
extern "C" __global__ void scale(const float* from, float* to, float by) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    to[at] = by * from[at];
}
"""


def classes_of(gpu):
    return SimpleNamespace(**kernel_classes(lambda: dispatcher_of(gpu)))


def waits(gpu):
    return gpu.report().waits


def test_a_kernel_waits_once_to_compile_even_if_it_is_made_again_and_again(gpu, cp):
    a, before = cp.asarray(np.arange(6, dtype="float32")), waits(gpu)
    for blocks in (1, 2, 3, 6):
        cp.RawKernel(SCALE, "scale")((blocks,), (6 // blocks,), (a, a, np.float32(2)), stream=object())
    assert waits(gpu) == before + 1
    assert a.tolist() == [0, 16, 32, 48, 64, 80]


def test_making_a_kernel_touches_no_device_and_it_runs_on_the_lease_of_its_arrays(borrower, gpu):
    classes = SimpleNamespace(**kernel_classes(lambda: pytest.fail("it asked for a device")))
    scale = classes.RawKernel(SCALE, "scale")
    classes.RawModule(code=SCALE), classes.ElementwiseKernel("T x", "T y", "y = x")
    with borrower.borrow() as other:
        arrays = [each.xp.ones(2, "float32") for each in (gpu, other)]
        for by, array in enumerate(arrays, 2):
            scale((1,), (2,), (array, array, np.float32(by)))
        assert [array.tolist() for array in arrays] == [[2, 2], [3, 3]]
        with pytest.raises(ValueError, match="arrays of two leases"):
            scale((1,), (2,), (*arrays, np.float32(1)))


def test_every_kind_of_argument_arrives_whole(cp):
    code = """
    #include <cupy/complex.cuh>
    #include <cuda_fp16.h>
    struct Pair { double big; int small[3]; };
    extern "C" __global__ void echo(double* out, long long a, unsigned long long b, double c, bool d, signed char e,
            half f, complex<float> g, complex<double> h, Pair pair, int one, float* nothing) {
        double all[] = {double(a), double(b % 1000), c, double(d), double(e), float(f), g.imag(), h.real(),
                        pair.big, double(pair.small[2]), double(one), double(nothing == 0)};
        for (int at = 0; at < 12; at++) out[at] = all[at];
    }"""
    pair = np.array((0.1, (1, 2, -3)), np.dtype([("big", "f8"), ("small", "i4", 3)], align=True))
    values = -(2**40), 2**64 - 1, 0.3, True, np.int8(-5), np.float16(1.5), np.complex64(2j), 7 + 1j
    out = cp.zeros(12)
    cp.RawKernel(code, "echo")((1,), (1,), (out, *values, pair, np.array([9], "int32"), None))
    assert out.tolist() == [-(2**40), 615, 0.3, 1, -5, 1.5, 2, 7, 0.1, -3, 9, 1]


def test_a_module_has_templates_macros_shared_memory_and_attributes(cp):
    code = """
    template <typename T, int SHIFT> __global__ void reverse(T* values) {
        extern __shared__ char bytes[];
        T* held = (T*)bytes;
        held[threadIdx.x] = values[threadIdx.x];
        __syncthreads();
        values[threadIdx.x] = TWICE(held[blockDim.x - 1 - threadIdx.x]) + SHIFT;
    }"""
    names, options = ["reverse<int, 1>", "reverse<double, -1>"], ("-DTWICE(x)=2 * (x)", "--std=c++17", "-lineinfo")
    module = cp.RawModule(code=code, name_expressions=names, options=options)
    for name, dtype, expected in zip(names, ("int32", "float64"), ([5, 3, 1], [3, 1, -1]), strict=True):
        reverse, values = module.get_function(name), cp.asarray([0, 1, 2], dtype)
        reverse.max_dynamic_shared_size_bytes = 50_000
        reverse((1,), (3,), (values,), shared_mem=50_000)
        assert values.tolist() == expected
    assert reverse.attributes["max_dynamic_shared_size_bytes"] == 50_000 and reverse.max_threads_per_block >= 256
    with pytest.raises(RuntimeError, match=r'NOT_FOUND.*extern "C" __global__`, or list it in name_expressions'):
        module.get_function("reverse")


def test_a_compiler_error_has_the_borrowers_line_and_none_of_the_lenders_folders(cp):
    code = (
        '#include <cuda_fp16.h>\n/* two\nlines */\n#define ONE \\\n  1\nextern "C" __global__ void k(int* a) {\n%s\n}'
    )
    a = cp.zeros(1, "int32")
    with pytest.raises(cp.CompileException) as raised:
        cp.RawKernel(code % "  a[0] = ONE + missing;\n  a = 0.5;", "k", ("-DX=1", "-DY"))((1,), (1,), (a,))
    first, _, place, quoted, caret, *rest = str(raised.value).splitlines()
    assert isinstance(raised.value, neargpu.Error) and "kernel.load k failed on den" in first
    assert place == 'code(7): error: identifier "missing" is undefined' and place in first
    assert caret.index("^") == quoted.index("missing") and any(line.startswith("code(8): error") for line in rest)
    assert "/" not in str(raised.value) and a.tolist() == [0]
    cp.RawKernel(code % "int unused;", "k").compile(log := io.StringIO())
    assert log.getvalue().startswith("code(7): warning") and "/" not in log.getvalue()


def test_what_a_lender_does_not_do_is_named(cp):
    a = cp.zeros(4, "float32")
    scale, args = cp.RawKernel(SCALE, "scale"), (a, a, np.float32(1))
    cases = {
        "no path": lambda: cp.RawModule(path="kernel.cubin"),
        "backend='nvcc'": lambda: cp.RawKernel(SCALE, "scale", backend="nvcc"),
        "jitify": lambda: cp.RawModule(code=SCALE, jitify=True),
        "RawKernel.kernel is not available": lambda: scale.kernel,
        "get_global": lambda: cp.RawModule(code=SCALE).get_global("table"),
        "option '-I/usr/include'": lambda: cp.RawKernel(SCALE, "scale", ("-I/usr/include",)).compile(),
        r"code\(2\).*only CUDA's and CuPy's": lambda: cp.RawModule(code='\n#include "mine.h"').compile(),
        "may take 240 KB": lambda: cp.RawModule(code=" " * MAX_KERNEL_BYTES).compile(),
        "tuple of strings": lambda: cp.RawKernel(SCALE, "scale", "--use_fast_math"),
        "asarray": lambda: scale((1,), (4,), (np.zeros(4), a, 1.0)),
        "grid must be a tuple": lambda: scale(1, (4,), args),
        "block takes integers": lambda: scale((1,), (4.0,), args),
        r"write \(a,\)": lambda: scale((1,), (4,), a),
        "threads on den.*not 4096": lambda: scale((1,), (64, 64), args),
    }
    for says, attempt in cases.items():
        with pytest.raises(neargpu.Error, match=says):
            attempt()
    assert a.tolist() == [0] * 4


def test_a_failed_launch_is_raised_at_the_next_wait_and_harms_nothing(gpu, cp):
    source, target = gpu.xp.ones(2, "float32"), gpu.xp.ones(2, "float32")
    cp.RawKernel(SCALE, "scale")((1,), (2,), (source, target, np.float32(2)), shared_mem=2**24)
    with pytest.raises(neargpu.OperationFailed, match=r"kernel.launch scale of \(2,\), \(2,\) failed.*INVALID"):
        target.get()
    assert source.tolist() == target.tolist() == [1, 1]


def test_the_grant_comes_and_goes_under_a_running_lease(borrower):
    ask = f"`neargpu allow {borrower.name} kernels`"
    borrower.permit(False)
    try:
        with borrower.borrow() as gpu:
            cp, a = classes_of(gpu), gpu.xp.ones(2, "float32")
            scale, twice = cp.RawKernel(SCALE, "scale"), cp.ElementwiseKernel("T x", "T y", "y = 2 * x")

            def scaled():
                scale((1,), (2,), (a, out := gpu.xp.zeros_like(a), np.float32(2)))
                return out

            for allowed in (False, True, False, True):
                borrower.permit(allowed)
                for launch in (scaled, lambda: twice(a)):
                    if allowed:
                        assert launch().tolist() == [2, 2]
                    else:
                        with pytest.raises(neargpu.NotAllowed, match=ask):
                            launch().get()
            borrower.permit(False)
            with pytest.raises(neargpu.NotAllowed):  # and not the compiler's opinion of it
                cp.RawModule(code="nonsense").compile()
    finally:
        borrower.permit(True)
