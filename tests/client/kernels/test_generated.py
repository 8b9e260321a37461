"""ElementwiseKernel and ReductionKernel, through real leases."""

import numpy as np
import pytest

import neargpu

HOST = np.arange(24, dtype="float32").reshape(2, 3, 4)


def test_only_the_first_launch_for_each_set_of_types_waits(gpu, cp):
    axpy = cp.ElementwiseKernel("T a, T x, T y", "T z", "z = a * x + y", "axpy")
    x, waits = cp.asarray(HOST), gpu.report().waits
    assert axpy(1, x[:0], x[:0]).shape == (0, 3, 4)  # which compiles nothing, and so proves nothing
    z = axpy(2, x, x[0, 0])
    assert gpu.report().waits == waits + 2
    z = axpy(np.float64(0.5), z[:, :2], x[0, 0])
    assert (z.shape, z.dtype, gpu.report().waits) == ((2, 2, 4), "float32", waits + 2)
    np.testing.assert_array_equal(z.get(), 0.5 * (2 * HOST + HOST[0, 0])[:, :2] + HOST[0, 0])


@pytest.mark.parametrize(("dtype", "scalar"), [("float16", 0.5), ("complex64", 2 - 1j), ("uint64", 2**63 + 1)])
def test_a_scalar_takes_the_dtype_of_its_parameter(cp, dtype, scalar):
    result = cp.ElementwiseKernel("T x, T s", "T y", "y = x + s")(cp.asarray(np.ones((), dtype)), scalar)
    assert (result.dtype, result.shape, result.item()) == (dtype, (), 1 + scalar)


def test_outputs_may_be_passed_in_or_returned_in_three_ways(cp):
    def split(**options):
        return cp.ElementwiseKernel("int32 x", "int32 half, bool odd", "half = x / 2; odd = x % 2", **options)

    x, half, odd = cp.asarray([4, 7], "int32"), cp.zeros(2, "int32"), cp.zeros(2, bool)
    assert [each.tolist() for each in split()(x)] == [[2, 3], [False, True]]
    assert split(no_return=True)(x, half, odd) is None and half.tolist() == [2, 3]
    assert [*map(id, split()(x + 2, half, odd))] == [id(half), id(odd)] and half.tolist() == [3, 4]
    (filled,) = cp.ElementwiseKernel("", "T y", "y = i", return_tuple=True)(half)
    assert filled is half and half.tolist() == [0, 1]


@pytest.mark.parametrize(("output", "target"), [("T y", "y"), ("raw T y", "y[i]")])
def test_with_raw_arrays_a_size_gives_the_result_and_what_is_not_written_is_zero(gpu, cp, output, target):
    operation = f"if (i < count) {target} = backwards(x, i)"
    preamble = "template <class A> __device__ T backwards(const A& all, int at) { return all[all.size() - 1 - at]; }"
    kernel = cp.ElementwiseKernel("raw T x", output, operation, preamble=preamble, loop_prep="int count = 2")
    x = cp.asarray([1, 2, 3], "int16")
    gpu.xp.full(5, 7, "int16")  # left for a pool to hand out again
    assert kernel(x, size=5, block_size=2).tolist() == [3, 2, 0, 0, 0]


def test_a_piece_may_end_with_a_directive(cp):
    x = cp.asarray([1, 2], "int32")
    assert cp.ElementwiseKernel("T x", "T y", "y = N + x", loop_prep="#define N 4\n")(x).tolist() == [5, 6]
    squared = "\n#ifdef PLAIN\n x\n#else\n x * x\n#endif\n"
    assert cp.ReductionKernel("T x", "T y", squared, "a + b", "y = a", "0")(x) == 5


def test_a_reduction_follows_axis_keepdims_and_out(gpu, cp):
    norm = cp.ReductionKernel("T x, T w", "T y", "w * x * x", "a + b", "y = a / 2", "0", "weighted")
    x = cp.asarray(HOST)
    norm(x, 2)
    waits = gpu.report().waits
    options = [{}, {"axis": -1}, {"axis": (2, 0), "keepdims": True}]
    results = [norm(x, 2, **each) for each in options]
    out = cp.zeros((2, 3), "float32")
    assert norm(x, 4, axis=2, out=out) is out and gpu.report().waits == waits
    for result, each in zip(results, options, strict=True):
        np.testing.assert_array_equal(result.get(), (HOST**2).sum(**each), strict=True)
    np.testing.assert_array_equal(out.get(), 2 * (HOST**2).sum(2))


def test_a_reduction_may_have_a_type_of_its_own_and_a_second_output(cp):
    preamble = """struct Span {
        int low, high;
        __device__ Span(int low = 99, int high = -99) : low(low), high(high) {}
    };"""
    pieces = "Span(x, x)", "Span(min(a.low, b.low), max(a.high, b.high))", "low = a.low, high = a.high", None
    span = cp.ReductionKernel("int32 x", "int32 low, int64 high", *pieces, reduce_type="Span", preamble=preamble)
    x, low, high = cp.asarray([3, -2, 8], "int32"), cp.zeros((), "int32"), cp.zeros((), "int64")
    assert span(x) == -2 and span(x, low, high) is low and high == 8


def test_a_compiler_error_names_the_piece_and_its_line(cp):
    x = cp.asarray(HOST)
    pieces = {"preamble": "\n\nint one = bad1;", "loop_prep": "bad2", "after_loop": "\nbad4"}
    with pytest.raises(cp.CompileException) as raised:
        cp.ElementwiseKernel("T x", "T y", "y = x;  // fine\ny = bad3", options=("-DUNUSED",), **pieces)(x)
    with pytest.raises(cp.CompileException) as other:
        cp.ReductionKernel("T x", "T y", "x +\nbad5", "a + bad6", "y = bad7", "0 + bad8")(x)
    places = (
        "preamble(3) loop_prep(1) operation(2) after_loop(2) map_expr(2) reduce_expr(1) post_map_expr(1) identity(1)"
    )
    for number, place in enumerate(places.split(), 1):
        assert f'\n{place}: error: identifier "bad{number}" is undefined' in f"{raised.value}{other.value}"


def test_an_error_in_one_set_of_types_leaves_the_others_and_is_raised_each_time(cp):
    low_bit = cp.ElementwiseKernel("T x", "T y", "y = x & 1")
    assert low_bit(cp.asarray([2, 3])).tolist() == [0, 1]
    for _ in range(2):
        with pytest.raises(cp.CompileException, match=r"operation\(1\): error"):
            low_bit(cp.asarray([2.0]))


def test_wrong_calls_raise_at_once_as_in_cupy(gpu, cp):
    add, fill = cp.ElementwiseKernel("T x, T y", "T z", ""), cp.ElementwiseKernel("int8 x", "raw T z", "")
    total = cp.ReductionKernel("T x", "T y", "x", "a + b", "y = a", None)
    x, waits = cp.asarray(HOST), gpu.report().waits
    cases = [
        (TypeError, "takes 2 arguments, or 3", lambda: add(x)),
        (TypeError, "`T y` takes float32 here, not float64", lambda: add(x, x.astype(float))),
        (TypeError, "asarray", lambda: add(x, HOST)),
        (TypeError, "must be an array", lambda: add(x, x, 1)),
        (TypeError, "No array says what T is", lambda: fill(1, size=2)),
        (TypeError, "cannot be a kernel's float32", lambda: add(x, 1j)),
        (OverflowError, "300 cannot be a kernel's int8", lambda: fill(300, x, size=2)),
        (ValueError, "could not be broadcast", lambda: add(x, x[:, 0])),
        (ValueError, r"needs shape \(2, 3, 4\)", lambda: add(x, x, x[0])),
        (ValueError, "only if all of its arrays are raw", lambda: add(x, x, size=3)),
        (ValueError, "loop size .* is undecided", lambda: fill(1, x)),
        (ValueError, "raw output .* is undecided", lambda: fill(x.astype("int8"))),
        (ValueError, "block_size above 0", lambda: add(x, x, block_size=0)),
        (ValueError, "cannot be called i", lambda: cp.ElementwiseKernel("T i", "T z", "")),
        (ValueError, "cannot be a kernel's name", lambda: cp.ElementwiseKernel("T x", "T z", "", "my kernel")),
        (np.exceptions.AxisError, "axis 3", lambda: total(x, axis=3)),
        (ValueError, "repeated axis", lambda: total(x, axis=(0, -3))),
        (ValueError, "no identity", lambda: total(x[:0])),
        (ValueError, "both by position and as out", lambda: total(x, x, out=x)),
    ]
    for kind, says, attempt in cases:
        with pytest.raises(kind, match=says) as raised:
            attempt()
        assert isinstance(raised.value, neargpu.Error)
    assert gpu.report().waits == waits
