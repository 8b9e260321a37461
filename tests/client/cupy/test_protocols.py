"""NumPy's dispatch protocols, and the parts of the array API standard that NumPy cannot judge."""

import numpy as np
import pytest

import neargpu


def test_numpys_functions_and_ufuncs_compute_on_the_lender_without_waiting(gpu):
    host, waits = np.arange(1.0, 7).reshape(2, 3), gpu.report().waits
    calls = [
        lambda a: np.concatenate([a, a], axis=1),
        lambda a: np.fft.fft(a).real.round(9),
        lambda a: np.add.reduce(np.maximum(a, 2)),
        lambda a: np.multiply(a, np.float32(2), out=np.zeros_like(a)),
        lambda a: np.linalg.vector_norm(a, ord=1, axis=0),
    ]
    a = gpu.xp.asarray(host)
    found = [call(a) for call in calls]
    assert gpu.report().waits == waits and (np.shape(a), np.result_type(a, 1j)) == ((2, 3), np.complex128)
    assert [each.tolist() for each in found] == [call(host).tolist() for call in calls]
    with pytest.raises(TypeError, match=r"xp\.nanpercentile is not an operation"):
        np.nanpercentile(a, 50)


def test_a_wrapper_of_arrays_has_its_turn(gpu):
    class Wrapper:
        def __array_ufunc__(self, *args, **kwargs):
            return "ufunc"

        def __array_function__(self, *args):
            return "function"

    a = gpu.xp.ones(2)
    assert (np.add(a, Wrapper()), np.dot(a, Wrapper())) == ("ufunc", "function")


def test_an_array_leads_to_its_namespace_and_its_device(gpu, laptop):
    a, info = gpu.xp.ones(2), gpu.xp.__array_namespace_info__()
    assert a.__array_namespace__(api_version="2023.12") is gpu.xp and info.devices() == [a.device]
    assert info.default_dtypes()["real floating"] == a.dtype and a.to_device(a.device) is a
    with laptop.borrow() as other:
        there = other.xp.zeros(1).device
        assert a.to_device(there).device == gpu.xp.full(2, 3, device=there).device == there != a.device
    for mistake in (lambda: a.to_device("cpu"), lambda: a.__array_namespace__(api_version="1999.12")):
        with pytest.raises(neargpu.BadInput):
            mistake()


def test_dlpack_copies_to_the_host_only_when_asked(gpu):
    a = gpu.xp.from_dlpack(np.arange(3))
    assert np.from_dlpack(a, device="cpu").tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match=r"\.get\(\)"):
        np.from_dlpack(a)


def test_what_would_lose_data_or_a_view_is_refused(gpu):
    a = gpu.xp.zeros((2, 3), np.int32)
    mistakes = [
        lambda: a.set(np.full((2, 3), 0.5)),
        lambda: a.set(np.zeros(3, np.int32)),
        lambda: gpu.xp.asarray(a.T, order="c", copy=False),
        lambda: gpu.xp.random.multivariate_normal([0, 0], [[1, 2], [2, 1]], 5, "raise"),
        lambda: (gpu.xp.put(a, [6], 1), gpu.synchronize()),
    ]
    for mistake in mistakes:
        with pytest.raises(neargpu.Error):
            mistake()


def test_a_descending_sort_keeps_ties_in_order(gpu):
    a = gpu.xp.asarray([[1, 3, 1, 3], [2, 2, 0, 5]])
    assert gpu.xp.argsort(a, descending=True).tolist() == [[1, 3, 0, 2], [3, 0, 1, 2]]
    assert gpu.xp.sort(a, None, descending=True).tolist() == [5, 3, 3, 2, 2, 1, 1, 0]


def test_a_new_shape_keeps_the_memory_and_frees_it_in_the_end(gpu):
    before, a = gpu.memory_used(), gpu.xp.zeros(2**10)
    view = a[:]
    a.shape = (2, -1)
    a[1, 0] = 7
    assert view[512] == 7 and a.strides == (4096, 8)
    with pytest.raises(ValueError, match="needs a copy"):
        a.T.shape = -1
    del a, view
    assert gpu.memory_used() == before
