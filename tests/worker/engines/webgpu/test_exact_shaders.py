"""The exact operations inside the engine: their integer shaders against the NumPy reference, and what they dispatch."""

import re

import numpy as np
import pytest

from neargpu.errors import OutOfMemory, Unsupported
from neargpu.exact.arithmetic import compute
from neargpu.protocol.lease import Define, Spec
from neargpu.protocol.ops.arguments import ARRAY
from neargpu.worker.permit import Permit
from testbed.rational import EDGES, FAMILIES, assert_same_bits, hard_matrices
from testbed.workers import lone_budget

COUNT = 2**20


class Bench:
    """An engine in this process, whose operations take NumPy's arrays or its own."""

    def __init__(self, queue, *limit):
        from neargpu.worker.engines.webgpu.engine import WebGpuEngine
        from neargpu.worker.engines.webgpu.operations import FUNCTIONS

        self.engine = WebGpuEngine(queue, lone_budget(*limit), Permit("den", kernels=False))
        self.fusion, self._functions = self.engine.fusion, FUNCTIONS

    def put(self, value):
        return self.fusion.upload(value) if isinstance(value, np.ndarray) else value

    def call(self, name, *arguments):
        return self._functions[name](self.fusion, *map(self.put, arguments))

    def check(self, name, *operands, arrange=None):
        """`arrange` makes the same view of each operand on both sides."""
        views = [*map(self.put, operands)]
        if arrange:
            views, operands = [each.by_numpy(arrange) for each in views], [*map(arrange, operands)]
        assert_same_bits(self.fusion.download(self.call(f"exact.{name}", *views)), compute(np, name, *operands))


@pytest.fixture
def bench(queue):
    return Bench(queue)


@pytest.fixture
def totals(queue):
    from neargpu.worker.engines.webgpu import exact_totals

    return exact_totals


def patterns(seed, count=COUNT):
    return np.random.default_rng(seed).integers(0, 2**32, count, np.uint32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "maximum"])
def test_two_operands_of_any_bits(bench, name):
    x, y = patterns(1), patterns(2)
    short = np.uint32(0xFFFFF000)  # so that products and quotients are often ties, or exact
    close = x ^ (y >> (patterns(3) % 32)) ^ (y << 31)  # so that sums cancel
    for pair in ((x, y), (x & short, y & short), (x, close)):
        bench.check(name, *(each.view("f") for each in pair))
    bench.check(name, EDGES[:, None], EDGES)


@pytest.mark.parametrize("name", ["sqrt", "exp", "tanh"])
def test_one_operand_of_any_bits(bench, name):
    ordinary = np.random.default_rng(4).uniform(-1, 1, (3, COUNT // 8)) * [[1], [11], [110]]
    bounds = np.array([2**-26, 2**-12, 10, 89, 104], "f").view("i")[:, None] + np.arange(-2, 3, dtype="i")
    parts = patterns(5).view("f"), ordinary.astype("f"), EDGES, bounds.view("f"), -bounds.view("f")
    bench.check(name, np.concatenate(parts, axis=None))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_accumulator_gives_the_reference_product(bench, totals, monkeypatch, family):
    for fewest in (0, 2**62):
        monkeypatch.setattr(totals, "FEWEST_NARROW_TERMS", fewest)
        for inner in (3, 70, 600):
            bench.check("matmul", *hard_matrices(family, inner, 13, inner, 10))


def test_the_narrow_accumulator_takes_lines_of_48_bits_and_no_more(bench, totals, monkeypatch):
    a, b = (
        np.full((4, totals.MOST_NARROW_TERMS), 2**24 - 1, "f"),
        np.full((totals.MOST_NARROW_TERMS, 4), 1 - 2**24, "f"),
    )
    a[:, 0], b[0] = [2**-24, 2**-25, 0, np.inf], 2**-24
    a[2] = 0
    bench.check("matmul", a, b)
    monkeypatch.setattr(totals._Wide, "fill", lambda self: None)
    undecided = np.isnan(bench.fusion.download(bench.call("exact.matmul", a, b)))
    assert undecided.tolist() == [[each] * 4 for each in (False, True, False, True)]


def test_the_fullest_digits_overflow_no_limb(bench, totals, monkeypatch):
    monkeypatch.setattr(totals, "BUSY_THREADS", 1)  # so that each thread takes as many terms as it may
    largest = np.full(2 * totals.MOST_TERMS * totals.MOST_MERGED, np.finfo("f").max)
    signs = np.repeat(np.array([1, -1], "f"), len(largest) // 2)
    a, b = np.append(largest, np.float32(3)), np.append(largest * signs, np.float32(2**-149))
    bench.check("matmul", a[None], np.stack([b, a, -a], 1))
    bench.check("sum", np.full_like(largest, 2**24 - 1))


def test_a_long_sum_is_shared_by_many_threads(bench, queue, monkeypatch):
    x, dispatch, groups = (
        normal(2, COUNT + 5) * np.float32(2) ** (patterns(6, COUNT + 5) % 99).astype("f"),
        queue.dispatch,
        [],
    )
    monkeypatch.setattr(queue, "dispatch", lambda *args: groups.append(args[3][0]) or dispatch(*args))
    bench.check("sum", x)
    assert groups[0] >= 32
    x[:, 77], x[1, -1] = np.inf, -np.inf
    bench.check("sum", x)


def test_large_work_is_cut_into_submissions(bench, queue, totals, monkeypatch):
    from neargpu.worker.engines.webgpu import exact_shaders

    monkeypatch.setattr(exact_shaders, "MAX_WORK", 20_000)
    monkeypatch.setattr(totals, "MOST_TERMS", 50)
    monkeypatch.setattr(totals, "MOST_MERGED", 3)
    monkeypatch.setattr(totals, "BUSY_THREADS", 500)
    a, b = hard_matrices("plain", 0, 21, 333, 18)
    a[::3, 5] = 1e-30  # too wide for the narrow accumulator
    for name, operands in {"tanh": [a], "sum": [np.tile(a, (20, 1))], "matmul": [a, b]}.items():
        views, before = [*map(bench.put, operands)], queue.submissions
        result = bench.call(f"exact.{name}", *views)
        assert queue.submissions - before >= 10
        assert_same_bits(bench.fusion.download(result), compute(np, name, *operands))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x[::-1, 1::2, ::-2],
        lambda x: x.transpose(0, 2, 1)[:, 3:40, 5:42],
        lambda x: np.broadcast_to(x[1:2, :1], (2, 74, 74)),
        lambda x: x[:0],
        lambda x: x[:, :0, :0],
    ],
)
def test_operands_may_be_any_views(bench, arrange):
    a, b = normal(3, 74, 74), normal(4, 74, 74)[1:]
    for name, operands in {"matmul": (a, b), "divide": (a, b), "maximum": (a, b), "sum": (a,)}.items():
        bench.check(name, *operands, arrange=arrange)


def test_batches_broadcast_and_an_empty_total_is_zero(bench):
    bench.check("matmul", normal(2, 1, 17, 40), normal(3, 40, 19))
    bench.check("matmul", normal(5, 0), normal(0, 4))


def test_operands_may_be_waiting_to_be_computed(bench):
    a = normal(48, 48)
    for name, count in {"add": 2, "maximum": 2, "matmul": 2, "sum": 1, "max": 1}.items():
        result = bench.call(f"exact.{name}", *(bench.call("negative", a) for _ in range(count)))
        assert_same_bits(bench.fusion.download(result), compute(np, name, *[-a] * count))


def test_no_shader_that_exact_data_passes_has_a_float(bench, queue, monkeypatch):
    """lavapipe keeps a subnormal that it only moves. Another driver need not, so this reads the shaders."""
    pipeline, sources = queue.pipeline, []
    monkeypatch.setattr(queue, "pipeline", lambda *args: sources.append(args[0]) or pipeline(*args))
    host = np.resize(EDGES, (42, 42))
    turned = bench.call("transpose", host)
    assert_same_bits(bench.fusion.download(turned), host.T)
    assert_same_bits(bench.fusion.download(bench.call("reshape", turned, -1)), host.T.reshape(-1))
    assert_same_bits(bench.fusion.download(bench.call("copy", bench.call("copy", turned))), host.T)
    assert len(sources) == 3
    for name, operands in {"tanh": [host], "max": [host], "sum": [host], "matmul": [host, host]}.items():
        bench.check(name, *operands)
    code = re.sub("//.*", "", "".join(sources))
    assert not re.findall(r"f32|vec\df|\d\.\d|\b(?:keep|bits)\(", code)


def test_partial_totals_count_against_the_limit(queue):
    x = normal(2**16)
    bench = Bench(queue, x.nbytes + 1000)
    line = bench.put(x)
    with pytest.raises(OutOfMemory, match="with its temporaries"):
        bench.call("exact.sum", line)
    assert_same_bits(bench.fusion.download(bench.call("exact.sum", line.part(0, 0, 9))), compute(np, "sum", x[:9]))


def test_a_result_past_one_binding_is_refused(bench):
    with pytest.raises(Unsupported, match="Work on it in parts"):
        bench.call("exact.matmul", normal(2**15, 1), normal(1, 2**15))


@pytest.mark.parametrize(
    ("name", "operands", "says"),
    [
        ("add", [("float32", (3,)), ("int32", (3,))], "on float32 arrays"),
        ("sqrt", [("bool", (3,))], "on float32 arrays"),
        ("add", [("float32", (3,)), ("float32", (4,))], "broadcast"),
        ("matmul", [("float32", (2, 3)), ("float32", (4, 2))], "can be multiplied"),
        ("matmul", [("float32", (3,)), ("float32", (3, 2))], "can be multiplied"),
        ("matmul", [("float32", (2, 1, 1)), ("float32", (3, 1, 1))], "broadcast"),
        ("sum", [("float32", ())], "no last axis"),
        ("max", [("float32", (3, 0))], "no maximum"),
        ("exp", [("float32", (4,))], "did not predict"),
    ],
)
def test_the_lender_checks_operands_itself(bench, name, operands, says):
    define = Define(0, "webgpu", f"exact.{name}", [[ARRAY]] * len(operands), {}, [Spec("float32", (3,))], [])
    with pytest.raises((ValueError, Unsupported), match=says):
        bench.engine.prepare(define).run([bench.engine.allocate(Spec(*each)) for each in operands], [])
