"""Runs each test on every engine, through a real lease."""

import numpy as np
import pytest

from testbed.vulkan import NO_VULKAN

ON_A_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "webgpu-on-a-gpu")]


@pytest.fixture(scope="session", params=["numpy", "webgpu", *ON_A_GPU])
def lease(request, lasting_machine):
    engine = "webgpu" if "webgpu" in request.param else "arrays"
    if request.param == "webgpu":
        laptop = request.getfixturevalue("webgpu_laptop")
    else:
        with pytest.MonkeyPatch.context() as patch:
            for name in NO_VULKAN if engine == "webgpu" else ():
                pytest.importorskip("wgpu")
                patch.delenv(name)
            lender, laptop = lasting_machine("lender"), lasting_machine("borrower")
        laptop.attach_to(lender, {"numpy": "cpu", "cupy": "cuda:0"}.get(request.param, "gpu"))
    with laptop.borrow(engine=engine) as gpu:
        gpu.kind = request.param
        yield gpu


@pytest.fixture
def xp(lease):
    return lease.xp


@pytest.fixture
def check(lease):
    """Runs a function on host arrays with NumPy and on their copies with `gpu.xp`, and compares what it returns."""

    def check(function, *hosts, rtol=1e-6, atol=0.0, label=""):
        with np.errstate(all="ignore"):
            expected = function(np, *(host.copy() for host in hosts))
        found = function(lease.xp, *map(lease.xp.asarray, hosts))
        pairs = zip(found, expected, strict=True) if isinstance(expected, tuple | list) else [(found, expected)]
        for at, (array, wanted) in enumerate(pairs):
            wanted, where = np.asarray(wanted), f"{label} result {at}"
            if lease.engine == "webgpu":
                with np.errstate(over="ignore"):
                    wanted = wanted.astype({"f": "float32", "i": "int32", "b": "bool"}[wanted.dtype.kind])
            assert (array.shape, array.dtype) == (wanted.shape, wanted.dtype), where
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(array.get(), wanted, rtol=rtol, atol=atol, err_msg=where)
            else:
                np.testing.assert_array_equal(array.get(), wanted, err_msg=where)

    return check
