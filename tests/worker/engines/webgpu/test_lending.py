"""A WebGPU device as its owner and its borrower meet it: listing, limits, refusals."""

import contextlib

import numpy as np
import pytest

import neargpu
from neargpu.api import actions, records
from neargpu.client.checks import challenge, drive
from neargpu.client.opening import open_lease
from neargpu.protocol.devices import TORCH
from testbed.machine import until


def test_a_software_adapter_is_one_device_that_says_what_it_is_and_computes_in_the_sandbox(webgpu_laptop, lease):
    cpu, adapter = webgpu_laptop.lender.ask(actions.GetGpus())
    assert (cpu.id, adapter.id, adapter.engines, adapter.software) == ("cpu", "webgpu:0", ["webgpu"], True)
    assert adapter.name == "Software adapter (llvmpipe)" and adapter.sandbox.gaps == []
    assert lease.engine == "webgpu"
    with pytest.raises(neargpu.BadInput, match="no device 'gpu'"):
        webgpu_laptop.lender.ask(actions.Share("gpu"))


def test_gpu_xps_defaults_are_of_32_bits(xp):
    floats = xp.zeros(5), xp.asarray([1.5]), xp.arange(3) / 2, xp.random.rand(2), xp.random.normal(size=2)
    integers = xp.arange(10), xp.ones(3).argmax(), xp.arange(4).sum(), xp.asarray([1, 2]), xp.random.randint(5)
    assert {(each.dtype.name, each.get().dtype.name) for each in floats} == {("float32", "float32")}
    assert {(each.dtype.name, each.get().dtype.name) for each in integers} == {("int32", "int32")}


def test_float64_that_is_asked_for_or_uploaded_is_refused_with_the_next_step(xp):
    for work in (
        lambda: xp.asarray(np.array([1_700_000_030.0])),
        lambda: xp.asarray([1.5], float),
        lambda: xp.zeros(2, np.float64),
        lambda: xp.ones(2).astype(float, copy=False),
        lambda: xp.ones(2).sum(dtype="float64"),
        lambda: xp.random.rand(2, dtype=float),
        lambda: xp.asarray(np.arange(3)) / 2,
    ):
        with pytest.raises(neargpu.Unsupported, match=r"needs float64.*only WebGPU.*dtype=float32"):
            work()
    assert xp.asarray(np.array([1.5]), "float32").tolist() == [1.5]


def test_int64_that_is_asked_for_or_uploaded_is_right_or_refused(xp):
    host = np.array([[3, -(2**31)], [2**31 - 1, 0]])
    for work in (
        lambda xp, a: a.T[::-1].copy(),
        lambda xp, a: a[a > 0],
        lambda xp, a: xp.where(a > 0, a % 7, 5).cumsum(0),
        lambda xp, a: a.sum(),
        lambda xp, a: xp.arange(4, dtype="float32")[a.clip(0, 3)],
        lambda xp, a: xp.arange(5, dtype="int64").astype("int32").sum(dtype="int64"),
    ):
        found, expected = work(xp, xp.asarray(host)).get(), work(np, host)
        assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())
    a = xp.asarray(host)
    assert a.strides == host.strides and a.flags.c_contiguous
    for work in (lambda: a + 1, lambda: a @ a, lambda: -a, lambda: xp.ones(2).astype(int), lambda: a.fill(1e10)):
        with pytest.raises(neargpu.Unsupported, match=r"needs all of int64.*astype\(int32\)"):
            work()


@pytest.mark.parametrize("total", ["sum", "cumsum", "prod", "cumprod"])
def test_a_total_that_numpy_would_widen_never_wraps(xp, total):
    fitting, too_large = np.array([46_340, -46_340], "int32"), np.arange(1, 100_000, dtype="int32")
    assert getattr(xp.asarray(fitting), total)().tolist() == getattr(fitting, total)().tolist()
    with pytest.raises(OverflowError, match="does not fit int32"):
        getattr(xp.asarray(too_large), total)().get()
    wrapped = getattr(xp.asarray(too_large), total)(dtype="int32")
    assert wrapped.tolist() == getattr(too_large, total)(dtype="int32").tolist()


def test_under_cupy_nothing_is_narrowed(webgpu_laptop):
    program = """if True:
        import cupy as cp, neargpu
        x = cp.random.rand(100, dtype=cp.float32) + cp.arange(100, dtype=cp.float32)
        for array in (x.argmax(), (x >= 90).sum(), cp.nonzero(x >= 99.0)[0], x[cp.arange(100)][-1] >= 99):
            print(array.dtype, array.tolist())
        for line in "zeros(2)|asarray([1.5])|random.randn(2)|arange(3) * 2**30|ones(2, 'i4') > 0.5".split("|"):
            try:
                eval(f"cp.{line}")
            except neargpu.Unsupported as error:
                print(str(error).partition(",")[0])
    """
    assert webgpu_laptop.cli("run", "-c", program).splitlines() == [
        *("int64 99", "int64 10", "int64 [99]", "bool True"),
        *("zeros needs float64", "This upload needs float64", "astype needs float64"),
        *("multiply needs all of int64", "greater needs float64"),
    ]


def test_no_integer_is_lost_on_its_way_there(xp):
    assert xp.asarray([2**31 - 1, -(2**31)]).tolist() == [2**31 - 1, -(2**31)]
    for work in (
        lambda: xp.asarray(np.array([1, 2**31])),
        lambda: xp.ones(3)[[-(2**40)]],
        lambda: xp.full(2, 2**31).get(),
        lambda: xp.arange(2**31 - 2, 2**31 + 2).get(),
        lambda: (xp.arange(2) * np.int64(2**32)).get(),
        lambda: xp.random.randint(2**32, size=2).get(),
    ):
        with pytest.raises(OverflowError, match="int32"):
            work()


def test_what_the_engine_lacks_is_refused_by_name_at_the_call(lease, xp):
    a = xp.ones((2, 2))
    for work, says in [
        (lambda: xp.sort(a), "does not run sort"),
        (lambda: xp.linalg.inv(a), "does not run linalg.inv"),
        (lambda: xp.linalg.norm(a, "nuc"), "linalg.norm with that ord"),
        (lambda: xp.random.choice(2, p=[0.5, 0.5]), "random.choice with p"),
        (lambda: xp.repeat(a, [1, 2], 0), "repeat with a count for each"),
        (lambda: a.astype("float16"), "no dtype float16"),
        (lambda: xp.asarray(np.zeros(2, np.uint8)), "no dtype uint8"),
        (lambda: a * 1j, "no dtype complex64"),
        (lambda: xp.zeros((2**16, 2**16)), "2,147,483,647 elements"),
    ]:
        with pytest.raises(neargpu.Unsupported, match=says):
            work()
    lease.synchronize()


def test_an_array_fills_one_binding_and_a_larger_one_is_refused(xp):
    most = 128 * 2**20 // 4
    full = xp.arange(most)
    assert full[-2:].tolist() == [most - 2, most - 1]
    for larger in (
        lambda: xp.ones(most + 1),
        lambda: xp.concatenate([full, full[:1]]),
        lambda: full[:, None] + full[:2],
    ):
        with pytest.raises(neargpu.Unsupported, match="one WebGPU binding on this device holds at most 128"):
            larger()[-1].get()


def test_the_owners_limit_holds_and_the_lease_goes_on(webgpu_laptop):
    def finds_room():  # once the other lease, being idle, has emptied its cache
        with contextlib.suppress(neargpu.OutOfMemory):
            return gpu.xp.ones(12 * 2**20)[-1].item()

    webgpu_laptop.lender.ask(actions.Share("webgpu:0", "64M"))
    try:
        with webgpu_laptop.borrow() as gpu:
            until(finds_room)
            held = [gpu.xp.ones(2**22) * count for count in range(2)]
            with pytest.raises(neargpu.OutOfMemory, match="owner lends"):
                gpu.xp.zeros(2**24, bool).get()  # a bool takes four bytes
            assert (held[0] + held[1]).sum().item() == 2**22
    finally:
        webgpu_laptop.lender.ask(actions.Share("webgpu:0", "none"))


def test_a_pytorch_program_is_told_what_the_device_runs(webgpu_laptop):
    with webgpu_laptop._as_its_user(), pytest.raises(neargpu.Unsupported, match="only the WebGPU engine"):
        open_lease(None, None, TORCH)


def test_an_engine_that_the_device_lacks_is_refused(laptop, gpu):
    with pytest.raises(neargpu.Unsupported, match="has no WebGPU engine"), laptop.borrow(engine="webgpu"):
        pass
    with pytest.raises(neargpu.BadInput, match="not an engine"), laptop.borrow(engine="vulkan"):
        pass
    with pytest.raises(neargpu.Unsupported, match='engine="webgpu"'):
        gpu.wgsl("")


def test_the_test_drive_runs_on_it(lease, monkeypatch):
    for name, value in {"_SIDES": (256,), "_WAITS": 5, "_TRANSFER_S": 0.02, "_MATMUL_S": 0.02}.items():
        monkeypatch.setattr(drive, name, value)
    monkeypatch.setattr(challenge, "_RUN_S", 0.02)
    figures = records.Trial(peer_id="", device="", label="It")
    list(drive._measure(lease, figures))  # which checks the product
    assert figures.matmul_size == 256 and figures.checked_flops > 0 and figures.known_answers > 0
