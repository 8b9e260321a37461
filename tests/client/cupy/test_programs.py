"""Programs that say `import cupy`, under `neargpu run` and `neargpu.activate()`."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
PRELUDE = """
import cupy as cp, numpy as np, neargpu

def refused(work, *kinds):
    try:
        work()
    except neargpu.Error as error:
        assert all(isinstance(error, kind) for kind in kinds), type(error).__mro__
        return str(error)
    raise SystemExit("it was not refused")
"""


@pytest.fixture
def run(laptop, tmp_path):
    def run(source, *options, on=laptop):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(source) + "\nprint('done')")
        *printed, last = on.cli("run", *options, tmp_path / "job.py", cwd=tmp_path).splitlines()
        assert last == "done"
        return printed

    return run


def test_kmeans_finds_its_clusters_where_neither_cupy_nor_neargpu_is_installed(laptop, numpy_only):
    printed = laptop.cli("run", "--python", numpy_only, EXAMPLES / "kmeans.py", "20000")
    assert float(re.search(r"off by ([\d.]+)\.$", printed)[1]) < 0.2


def test_kmeans_runs_unchanged_on_webgpu(webgpu_laptop):
    printed = webgpu_laptop.cli("run", EXAMPLES / "kmeans.py", "4000")
    assert float(re.search(r"off by ([\d.]+)\.$", printed)[1]) < 0.5


def test_the_fft_filter_takes_out_the_noise_and_is_timed_on_the_lender(laptop):
    printed = laptop.cli("run", EXAMPLES / "fft_filter.py")
    before, after = map(float, re.findall(r"(-?[\d.]+) dB", printed))
    assert before < -4 and after > 16 and re.search(r"filtered: +CPU: [\d.]+ us.*GPU-0: [1-9][\d.]+ us", printed)


def test_importing_and_defining_opens_no_lease_and_what_is_missing_is_named(run):
    printed = run("""
        import importlib, cupyx.scipy.ndimage, cupy.cuda.runtime
        exec("from cupy import *", everything := {})
        from cupy.cuda.memory import OutOfMemoryError
        from cupyx.scipy.signal.windows import hann

        cp.random.seed(1), cp.ElementwiseKernel("T x", "T y", "y = x", "same")
        cp.cuda.Stream(), cp.cuda.Device(0).use()
        assert cp.is_available() and cupy.cuda.runtime.getDeviceCount() == 1 and everything["zeros"] is cp.zeros
        assert cp.get_default_memory_pool().used_bytes() == 0 and not neargpu.report().devices
        modules = "cupyx.scipy.special", "cupy.cuda.nvtx", "cupyx.scipy.sparse", "cupy.cublas"
        assert [bool(importlib.util.find_spec(name)) for name in modules] == [True, True, False, False]
        print(refused(lambda: cp.vectorize, AttributeError))
        print(refused(lambda: importlib.import_module("cupyx.scipy.sparse"), ImportError))
        print(refused(lambda: exec("from cupyx import jit"), ImportError))
        print(refused(lambda: cp.cuda.Stream().begin_capture, AttributeError))
        print(refused(lambda: cp.ones(1).data.ptr, AttributeError))
        print(refused(lambda: cp.ones(1).flags["OWNDATA"], AttributeError))
        print(refused(lambda: cp.ones(2) + np.ones(2), TypeError))
    """)
    names = [
        "cupy.vectorize",
        "cupyx.scipy.sparse",
        "cupyx.jit",
        "Stream.begin_capture",
        "ndarray.data",
        "flags.owndata",
        "cupy.asarray",
    ]
    assert all(name in line for name, line in zip(names, printed, strict=True))


def test_the_everyday_idioms(run):
    pytest.importorskip("scipy")
    printed = run("""
        import cupyx, cupyx.scipy.fft, scipy.fft
        x = cp.arange(6, dtype=cp.float32).reshape(2, 3)
        assert (cp.get_array_module(1, x), cp.get_array_module(np.ones(1)), x.__array_namespace__()) == (cp, np, cp)
        assert type(x) is cp.ndarray is type(np.sum(x)) is type(np.linalg.norm(x)) is type(np.exp(x))
        assert cp.asnumpy(x, order="F").flags.f_contiguous and cp.array(x, copy=False) is x
        assert cp.array(np.ones(2), copy=False).sum() == 2 and cp.ndarray((2, 1), "i1").dtype == np.int8
        print([x.sum(), x[0]])

        cp.save("x.npy", x), cp.savez("both.npz", x=x, y=-x), cp.savetxt("x.txt", x)
        with cp.load("both.npz") as both:
            for back in (cp.load("x.npy"), -both["y"], cp.loadtxt("x.txt")):
                assert isinstance(back, cp.ndarray)
                cp.testing.assert_array_equal(back, x)

        totals = cp.zeros(3, cp.float32)
        cupyx.scatter_add(totals, cp.array([0, 0, 2]), x[1])
        assert totals.tolist() == [7, 0, 5] and cupyx.rsqrt(x[1, 1]) == 0.5
        assert cp.fuse(kernel_name="twice")(lambda a: 2 * a)(x).sum() == 30
        with scipy.fft.set_backend(cupyx.scipy.fft), cupyx.scipy.fft.get_fft_plan(x):
            assert scipy.fft.fft(x)[1, 0] == 12 and type(scipy.fft.fft(np.ones(2))) is np.ndarray
        generator = cp.random.Generator(cp.random.XORWOW(3))
        assert isinstance(generator, cp.random.Generator) and generator.standard_normal(4, cp.float32).dtype == "f4"
    """)
    assert printed == ["[array(15., dtype=float32), array([0., 1., 2.], dtype=float32)]"]


def test_streams_and_events_time_the_device_and_wait_only_when_asked(run):
    run("""
        import time
        a, stream = cp.ones((1200, 1200)), cp.cuda.Stream(non_blocking=True)
        (a @ a).get()
        waits, began = neargpu.report().waits, time.perf_counter()
        with stream:
            assert cp.cuda.get_current_stream() is stream
            start = stream.record()
            a @ a
            end = stream.record(cp.cuda.Event())
        cp.cuda.Stream.null.wait_event(end)
        assert cp.cuda.get_current_stream() is cp.cuda.Stream.null and neargpu.report().waits == waits
        end.synchronize()
        waited_ms = 1000 * (time.perf_counter() - began)
        cp.cuda.Device().synchronize()
        assert 0 < cp.cuda.get_elapsed_time(start, end) < waited_ms and stream.done
        refused(lambda: cp.cuda.get_elapsed_time(start, cp.cuda.Event()), cp.cuda.runtime.CUDARuntimeError)
    """)


def test_the_memory_pool_counts_and_limits_the_lease(run):
    run("""
        pool = cp.get_default_memory_pool()
        cp.cuda.set_allocator(cp.cuda.MemoryPool(cp.cuda.malloc_managed).malloc)
        a = cp.ones(2**20)
        free, total = cp.cuda.Device().mem_info
        assert pool.used_bytes() == 8 * 2**20 <= pool.total_bytes() and 0 < free < total
        assert cp.cuda.runtime.getDeviceProperties(0)["totalGlobalMem"] == total
        pool.set_limit(size=12 * 2**20)
        assert "limited itself" in refused(lambda: (a + 1).get(), cp.cuda.memory.OutOfMemoryError, MemoryError)
        pool.set_limit()
        assert (a + 1)[0] == 2 and pool.get_limit() == 0
        pool.set_limit(fraction=0.5)
        assert pool.get_limit() == total // 2
        refused(lambda: pool.set_limit(1, 0.5), ValueError)
        del a
        pool.free_all_blocks(), cp.get_default_pinned_memory_pool().free_all_blocks()
        assert pool.used_bytes() == pool.total_bytes() == pool.free_bytes() == 0
    """)


def test_each_attached_device_is_an_ordinal_and_each_thread_has_its_own(run, machine):
    laptop, lenders = machine("laptop"), [machine("den"), machine("attic")]
    for lender in lenders:
        laptop.attach_to(lender)
    printed = run(
        """
        from concurrent.futures import ThreadPoolExecutor
        cp.random.seed(0)
        here = cp.random.rand(3)
        with cp.cuda.Device(1):
            there, moved, twice = cp.random.rand(3), cp.asarray(here), cp.add(here, here)
            assert cp.ones_like(here).device.id == 1
            assert ThreadPoolExecutor().submit(lambda: cp.ones(1).device.id).result() == 0
        assert [each.device.id for each in (here, there, moved, twice, cp.ones(1))] == [0, 1, 1, 0, 0]
        assert moved.tolist() == here.tolist() != there.tolist() and there.device == cp.cuda.Device(1)
        assert cp.zeros_like(here, device=there.device).device.id == here.to_device(there.device).device.id == 1
        print(refused(lambda: here + there, TypeError))
        print(refused(cp.cuda.Device(2).use, RuntimeError))
        print(refused(lambda: cp.cuda.Device().attributes["WarpSize"], KeyError))
        print(*neargpu.report().devices)
        """,
        on=laptop,
    )
    assert "another device" in printed[0] and "the last is 1" in printed[1] and "Only an NVIDIA GPU" in printed[2]
    assert all(lender.name in printed[3] for lender in lenders)


def test_activate_serves_this_process_and_those_that_it_starts(laptop, tmp_path):
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
        import multiprocessing, neargpu

        def work(count):
            import cupy
            return cupy.arange(count).sum().item()

        if __name__ == "__main__":
            neargpu.activate()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(work(4), *pool.map(work, [5]))
        """)
    )
    assert laptop.spawn(sys.executable, tmp_path / "job.py").communicate()[0].split() == ["6", "10"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_workers_draw_their_own_numbers_and_can_return_arrays(run):
    run("""
        import multiprocessing

        def draw(count):
            return cp.random.rand(count)

        pools = [multiprocessing.get_context("fork").Pool(1) for _ in range(2)]
        one, other = (pool.apply(draw, [3]) for pool in pools)
        assert isinstance(one, cp.ndarray) and (one != other).all()
        source = cp.random.XORWOW(1)
        assert cp.random.Generator(source).random() != cp.random.Generator(source).random()
    """)


def test_pytorch_and_cupy_share_one_lease(run):
    pytest.importorskip("torch")
    printed = run("""
        import torch
        a, b = cp.ones(3), torch.ones(3, device="cuda")
        for _ in range(50):
            a, b = a + 1, b + 1
        assert a.tolist() == b.tolist() == [51] * 3 and len(neargpu.report().devices) == 1
        print((cp.asarray(b) + a).tolist(), (torch.from_dlpack(a) + b).tolist())
    """)
    assert printed == ["[102.0, 102.0, 102.0] [102.0, 102.0, 102.0]"]
